"""The config's learning-rate schedule, as the scheduler object that scripts expect."""

from typing import Any

import torch
from torch.optim import Optimizer

from .. import _core
from .optimizer import make_by_name


class Schedule:
    """Writes the rates that Rust computes into the optimizer's groups. The engine steps it."""

    def __init__(self, config: _core.Config, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._config = config
        self._base_lrs: list[float] = []
        self.step(-1)

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        self.note_groups()
        rates = self._config.rates(last_batch_iteration + 1, self._base_lrs)
        for group, (lr, betas) in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(lr) if torch.is_tensor(group["lr"]) else lr
            if betas is not None and "betas" in group:
                group["betas"] = tuple(betas)

    def note_groups(self) -> None:
        """A group's schedule is relative to the rate that it was added with."""
        added = self.optimizer.param_groups[len(self._base_lrs) :]
        self._base_lrs += [float(group["lr"]) for group in added]

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step(state["last_batch_iteration"])


def from_config(config: _core.Config, choice: dict[str, Any], optimizer: Optimizer) -> Any:
    if "BuiltIn" in choice:
        return Schedule(config, optimizer)
    if choice["Torch"]["name"].lower() == "reducelronplateau":
        raise ValueError("the engine has no metric for ReduceLROnPlateau; step it in your script")
    return make_by_name(torch.optim.lr_scheduler, "scheduler", choice["Torch"], optimizer)
