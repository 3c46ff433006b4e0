"""Puts together the parts behind one engine, in the order in which they need each other."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from . import _config, _core, _cpu16, _model, _optimizer
from ._backward import Backward
from ._executor import Executor, HostExecutor
from ._foreign import Foreign, check_layout
from ._forward import Forward
from ._fp8.attach import attach, find_layers
from ._fp8.table import Table
from ._plan import Plan
from ._room import room
from ._stored import Stored
from ._torch_executor import TorchExecutor
from ._weights import Weights
from ._world import World


@dataclass
class Parts:
    config: _core.Config
    settings: dict[str, Any]
    device: torch.device
    world: World
    core: _core.Engine
    plan: Plan
    executor: Executor
    weights: Weights
    forward: Forward
    backward: Backward
    foreign: Foreign | None
    fp8: Table | None
    hooks: list[RemovableHandle]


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
    settings = _config.settings(config)
    shapes = repr([(name, b.shape, b.dtype) for name, b in _model.buffers(model).items()])
    facts = {
        "problems": "none",
        "weights": "none" if path is None else "a path",
        "buffers": f"those with checksum {crc32(shapes.encode()):x}",
    }
    try:
        params = _model.parameters(model)
        Weights.check_unowned(params)
        stored = None if path is None else Stored(model, path, warn=group.rank() == 0)
        if stored is None:
            _model.check_has_values(model)
        device, transport = _placement(params, settings["transport"], default)
        groups = optimizer.param_groups if optimizer is not None else []
        fp8_layers = find_layers(model, settings["fp8"])
        specs = _model.describe(model, params, groups, settings["precision"], fp8_layers)
        hypers = _optimizer.hypers(optimizer)
        if is_foreign := optimizer is not None and hypers == "[]":
            check_layout(optimizer, settings, group.size(), device)
    except ValueError as error:
        # The other ranks must hear of it, or they would wait for this one.
        with suppress(_core.RanksError):
            World.join(group, "auto", settings["timeout"], facts | {"problems": f"'{error}'"})
        raise

    if device.type == "cuda":
        torch.cuda.set_device(device)
    world = World.join(group, transport, settings["timeout"], facts)
    if device.type == "cuda" and settings["monitor"]["breakdown"]:
        world.timed_gpu = device
    core: _core.Engine = world.run(
        world.core.engine(config, specs, hypers, room(params.values(), device))
    )
    number, layout = core.plan()
    plan = Plan(layout)
    executor: Executor
    if world.shared:
        executor = HostExecutor(world, core, plan)
    else:
        executor = world.executors[number] = TorchExecutor(world, core, plan, device, settings)
    weights = Weights(world, core, executor, plan, params, device)
    foreign = None
    if optimizer is not None:
        foreign = Foreign(optimizer, plan, weights.index_of, executor) if is_foreign else None
        optimizer.state.clear()
    weights.take_over(model, stored)

    fp8 = attach(fp8_layers, core, weights.index_of, settings["fp8"], device)
    if fp8 is not None:
        weights.store.on_change = fp8.pull
    context = _cpu16.context(device, {bucket.dtype for bucket in plan.buckets})
    untrained = {index for index, spec in enumerate(specs) if spec[3] is None}
    scales_loss = settings["precision"] == "fp16"
    backward = Backward(world, core, executor, weights, context, scales_loss, untrained)
    forward = Forward(world, core, weights, backward)
    hooks = backward.hook() + forward.hook(model)
    return Parts(
        config,
        settings,
        device,
        world,
        core,
        plan,
        executor,
        weights,
        forward,
        backward,
        foreign,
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
    return device, transport if device.type == "cpu" else "torch"
