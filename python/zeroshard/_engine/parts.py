"""Puts together the parts behind one engine, in the order in which they need each other."""

import os
from collections.abc import Callable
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
from .._bridge.tensors import DTYPES
from .._cpu import matmul
from .._executors.base import Executor
from .._executors.host import HostExecutor
from .._executors.torch_executor import TorchExecutor
from .._fp8.attach import attach, find_layers
from .._fp8.table import Table
from .._optim import optimizer as _optimizer
from .._optim.foreign import Foreign
from .._optim.optimizers import Optimizers, all_groups, check_disjoint
from .._optim.trial import needs_whole
from .._params import model as _model
from .._params import quantized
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
    updating: Optimizers | None
    fp8: Table | None
    hooks: list[RemovableHandle]

    @property
    def foreign(self) -> list[Foreign]:
        return [] if self.updating is None else self.updating.foreign

    def sync(self, for_step: bool = False, fetch: Fetch | None = None) -> None:
        """Takes over what the script has changed in the optimizer and the weights."""
        if self.updating is not None:
            self.updating.sync()
        self.weights.sync_writes(for_step, fetch)


def assemble(
    model: nn.Module,
    optimizers: list[Optimizer],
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
        check_disjoint(optimizers, {id(param): name for name, param in params.items()})
        fp8_layers, groups = find_layers(model, settings["fp8"]), all_groups(optimizers)
        _model.groups_of(groups, list(params.values()))
        updaters = [updater for each in optimizers for updater in _optimizer.updaters(each)]
        is_picky = partial(needs_whole, settings=settings, ranks=group.size(), device=device)
        foreign = [o for o in optimizers if any("Foreign" in u for u in _optimizer.updaters(o))]
        uncut = {
            id(p) for own in all_groups(list(filter(is_picky, foreign))) for p in own["params"]
        }
        specs = _model.describe(model, params, groups, settings["precision"], fp8_layers, uncut)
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
    raw = {i: (p.dtype, p.shape) for i, p in enumerate(params.values()) if "raw" in specs[i]}
    executor = (
        HostExecutor(world, core, raw)
        if world.shared
        else TorchExecutor(world, core, device, settings, raw)
    )
    weights = Weights(world, core, executor, params, device)
    updating = None
    if optimizers:
        check = partial(_check_joiners, is_picky, uncut)
        updating = Optimizers(world, core, executor, weights, optimizers, check)
    weights.take_over(model, stored)
    if settings["stage"] == 3:
        weights.mark()

    fp8 = attach(fp8_layers, core, weights.index_of, settings["fp8"], device)
    if fp8 is not None:
        weights.sharded.on_change = fp8.pull
    autocast = DTYPES.get(settings.get("autocast", ""))
    dtypes = {*(bucket.dtype for bucket in executor.layout.buckets), autocast or torch.float32}
    context = matmul.context(device, dtypes - {torch.uint8})
    scales_loss = "fp16" in (settings["precision"], settings.get("autocast"))
    accumulation = config.batch(group.size())[1]
    backward = Backward(world, core, executor, weights, context, scales_loss, accumulation)
    if updating is not None:
        backward.find_untrained, updating.dropped = updating.untrained, backward.gradients.dropped
    forward = Forward(world, core, weights, backward, autocast)
    hooks = backward.hook() + forward.hook(model)
    hooks += quantized.hook(model, list(weights.sharded.handles.values()))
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


def _check_joiners(
    is_picky: Callable[[Optimizer], bool], uncut: set[int], optimizer: Optimizer
) -> None:
    """Its groups have changed."""
    ids = {id(param) for group in optimizer.param_groups for param in group["params"]}
    if is_picky(optimizer) and not ids <= uncut:
        raise ValueError(
            f"{type(optimizer).__name__} needs whole matrices, but was given some that are already "
            'cut; give it all at the start, or set zeroshard.layout to "whole"'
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
