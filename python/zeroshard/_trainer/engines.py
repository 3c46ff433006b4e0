"""Gives a Trainer's model its engine, and takes over from an earlier one with no loss of bits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .. import _core
from .._bridge.log import logger
from .._engine.engine import Engine
from .._engine.parts import assemble
from .._optim import optimizer as _optimizer
from .._ranks.distributed import init_distributed

# The model's attribute that ends its engine. It is a function, which a deep copy leaves alone.
_RELEASE = "_zeroshard_release"


class TrainerEngine(Engine):
    # What each weight was before the engine cast it.
    _dtypes: dict[str, torch.dtype]

    def _owns(self, model: nn.Module) -> bool:
        return self._live is not None and self.module is model


def start(
    model: nn.Module, optimizer: Optimizer | None, config: _core.Config, device: torch.device
) -> TrainerEngine:
    if optimizer is not None:
        _optimizer.check_fresh(optimizer)
    for module in model.modules():  # a PEFT model may wrap one that was trained before
        vars(module).pop(_RELEASE, lambda _: None)(module)
    dtypes = {name: param.dtype for name, param in model.named_parameters(remove_duplicate=False)}

    init_distributed()
    group = dist.group.WORLD
    assert group is not None
    parts = assemble(model, optimizer, config, group, None, device)
    parts.backward.plain_is_divided = True
    engine = TrainerEngine(model, optimizer, None, None, group, parts)
    engine._dtypes, engine._steps_scheduler = dtypes, False
    engine.set_gradient_accumulation_boundary(True)

    def release(module: nn.Module) -> None:
        if module is model:
            engine._destroy(dtypes)

    # Accelerate neither moves nor wraps what carries its mark.
    vars(model).update({_RELEASE: release, "_is_accelerate_prepared": True})
    if group.rank() == 0:
        settings = config.settings()
        name = None if settings["optimizer"] or optimizer is None else type(optimizer).__name__
        logger.info(parts.core.summary(name, None if settings["scheduler"] else "the Trainer's"))
    return engine


def has_engine(model: nn.Module) -> bool:
    return any(_RELEASE in vars(module) for module in model.modules())


def outline(optimizer: Optimizer | None) -> Any:
    """Equal for two optimizers that would do the same from the start."""
    if optimizer is None:
        return None
    groups = [(list(map(id, g["params"])), _optimizer.options(g)) for g in optimizer.param_groups]
    return _optimizer.original_class(optimizer), groups
