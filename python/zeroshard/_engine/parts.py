"""Puts together the parts behind one engine, in the order in which they need each other."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .. import _core
from .._bridge.fetch import Fetch
from .._cpu import matmul
from .._executors.base import Executor
from .._executors.host import HostExecutor
from .._executors.torch_executor import TorchExecutor
from .._fp8.attach import attach, find_layers
from .._fp8.table import Table
from .._optim import optimizer as _optimizer
from .._optim.foreign import Foreign
from .._optim.trial import check_layout
from .._optim.updating import Updating
from .._params import model as _model
from .._params.stored import Stored
from .._params.weights import Weights
from .._passes.backward import Backward
from .._passes.forward import Forward
from .._ranks.world import World


@dataclass
class Parts:
    config: _core.Config
    settings: dict[str, Any]
    device: torch.device
    world: World
    core: _core.Engine
    executor: Executor
    weights: Weights
    forward: Forward
    backward: Backward
    updating: Updating | None
    fp8: Table | None
    hooks: list[RemovableHandle]

    @property
    def foreign(self) -> Foreign | None:
        return None if self.updating is None else self.updating.foreign

    def sync(self, for_step: bool = False, fetch: Fetch | None = None) -> None:
        """Takes over what the script has changed in the optimizer and the weights."""
        if self.updating is not None:
            self.updating.sync()
        self.weights.sync_writes(for_step, fetch)


def assemble(
    model: nn.Module,
    optimizer: Optimizer | None,
    config: _core.Config,
    group: dist.ProcessGroup,
    path: str | os.PathLike[str] | None,
    default: torch.device,
) -> Parts:
    """Everything that can be refused is refused before the model is touched.

    A model on the CPU moves to the ``default`` device, unless the config asks for ``shm``.
    """
    settings = config.settings()
    shapes = repr([(name, b.shape, b.dtype) for name, b in _model.buffers(model).items()])
    facts = {
        "problems": "none",
        "weights": "none" if path is None else "a path",
        "buffers": f"those with checksum {crc32(shapes.encode()):x}",
    }
    try:
        params = _model.parameters(model)
        Weights.check_unowned(params)
        _model.check_disjoint(params)
        stored = None if path is None else Stored(model, path, warn=group.rank() == 0)
        if stored is None:
            _model.check_has_values(model)
        device, transport = _placement(params, settings["transport"], default)
        groups = optimizer.param_groups if optimizer is not None else []
        fp8_layers = find_layers(model, settings["fp8"])
        specs = _model.describe(model, params, groups, settings["precision"], fp8_layers)
        updaters = _optimizer.updaters(optimizer)
        if optimizer is not None and any("Foreign" in updater for updater in updaters):
            check_layout(optimizer, settings, group.size(), device)
    except ValueError as error:
        # The other ranks must hear of it, or they would wait for this one.
        with suppress(_core.RanksError):
            World.join(group, "auto", settings["timeout"], facts | {"problems": f"'{error}'"})
        raise

    if device.type == "cuda":
        torch.cuda.set_device(device)
    world = World.join(group, transport, settings["timeout"], facts)
    if settings["monitor"]["breakdown"]:
        world.timed_device = device
    headroom = _model.headroom(params.values(), device)
    core = world.run(world.core.engine(config, specs, updaters, headroom))
    executor = (
        HostExecutor(world, core) if world.shared else TorchExecutor(world, core, device, settings)
    )
    weights = Weights(world, core, executor, params, device)
    updating = None
    if optimizer is not None:
        check = partial(check_layout, optimizer, settings, group.size(), device)
        updating = Updating(world, core, executor, weights, optimizer, check)
    weights.take_over(model, stored)
    if settings["stage"] == 3:
        weights.mark()

    fp8 = attach(fp8_layers, core, weights.index_of, settings["fp8"], device)
    if fp8 is not None:
        weights.sharded.on_change = fp8.pull
    context = matmul.context(device, {bucket.dtype for bucket in executor.layout.buckets})
    scales_loss, accumulation = settings["precision"] == "fp16", config.batch(group.size())[1]
    backward = Backward(world, core, executor, weights, context, scales_loss, accumulation)
    if updating is not None:
        backward.find_untrained, updating.dropped = updating.untrained, backward.gradients.dropped
    forward = Forward(world, core, weights, backward)
    hooks = backward.hook() + forward.hook(model)
    return Parts(
        config,
        settings,
        device,
        world,
        core,
        executor,
        weights,
        forward,
        backward,
        updating,
        fp8,
        hooks,
    )


def _placement(
    params: dict[str, nn.Parameter], transport: str, default: torch.device
) -> tuple[torch.device, str]:
    if not params:
        raise ValueError("the model has no parameters, so there is nothing to shard")
    if transport == "mpi":
        raise ValueError('zeroshard.transport "mpi" is for Rust programs; set it to "auto"')
    devices = {param.device for param in params.values()} - {
        torch.device("cpu"),
        torch.device("meta"),
    }
    if len(devices) > 1:
        raise ValueError(f"the model is on {len(devices)} devices; give each rank one")
    if transport == "shm" and devices:
        raise ValueError('zeroshard.transport "shm" needs a model on the CPU; set it to "auto"')
    if transport == "shm":
        return torch.device("cpu"), transport
    device = devices.pop() if devices else default
    # `model.cuda()` before the rank has chosen its GPU puts every rank's model on the first.
    if device.type == default.type and not device.index:
        device = default
    return device, transport if device.type == "cpu" else "torch"
