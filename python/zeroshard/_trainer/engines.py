"""Gives a Trainer's model its engine, and takes over from an earlier one with no loss of bits."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .. import _core
from .._bridge.log import logger
from .._engine.engine import Engine, engines_of
from .._engine.parts import assemble
from .._optim import optimizer as _optimizer
from .._ranks.distributed import init_distributed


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
    for earlier in _own_engines(model):  # a PEFT model may wrap one that was trained before
        earlier._destroy(earlier._dtypes)
    dtypes = {name: param.dtype for name, param in model.named_parameters(remove_duplicate=False)}

    init_distributed()
    group = dist.group.WORLD
    assert group is not None
    parts = assemble(model, [] if optimizer is None else [optimizer], config, group, None, device)
    parts.backward.plain_is_divided = True
    engine = TrainerEngine(model, optimizer, None, None, group, parts)
    engine._dtypes, engine._steps_scheduler = dtypes, False
    engine.set_gradient_accumulation_boundary(True)
    # Accelerate neither moves nor wraps what carries its mark.
    vars(model)["_is_accelerate_prepared"] = True
    if group.rank() == 0:
        settings = config.settings()
        if "rescue" in settings:
            logger.warning(
                "a rescue has no trainer_state.json, so train can't resume from it; "
                "`zeroshard export` and engine.load_checkpoint can read it"
            )
        name = None if settings["optimizer"] or optimizer is None else type(optimizer).__name__
        logger.info(parts.core.summary(name, None if settings["scheduler"] else "the Trainer's"))
    return engine


def has_engine(model: nn.Module) -> bool:
    return bool(_own_engines(model))


def _own_engines(model: nn.Module) -> list[TrainerEngine]:
    return [engine for engine in engines_of(model) if isinstance(engine, TrainerEngine)]


def outline(optimizer: Optimizer | None) -> Any:
    """Equal for two optimizers that would do the same from the start."""
    if optimizer is None:
        return None
    groups = [(list(map(id, g["params"])), _optimizer.options(g)) for g in optimizer.param_groups]
    return _optimizer.original_class(optimizer), groups
