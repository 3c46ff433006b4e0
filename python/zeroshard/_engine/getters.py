"""What a script can ask of an engine, under DeepSpeed's names. None of it communicates."""

import os
from typing import Any

import torch
from torch.optim import Optimizer

from .._optim.optimizers import all_groups
from .parts import Parts


def as_list(given: Any) -> list[Any]:
    """Of optimizers or schedulers."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


class Getters:
    optimizer: Any
    """An optimizer, a list of them, or None."""
    _live: Parts | None
    _grad_norm: float | None
    _step_applied: bool

    @property
    def _parts(self) -> Parts:
        if self._live is None:
            raise RuntimeError("this engine was destroyed; call initialize again")
        return self._live

    @property
    def _optimizers(self) -> list[Optimizer]:
        return as_list(self.optimizer)

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self._parts.device

    @property
    def global_rank(self) -> int:
        return self._parts.world.rank

    @property
    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def world_size(self) -> int:
        return self._parts.world.size

    dp_world_size = world_size

    @property
    def global_steps(self) -> int:
        """The accumulation windows that have ended, skipped ones included."""
        return self._parts.core.progress()[0]

    @property
    def global_samples(self) -> int:
        """``global_steps`` times the batch size, or 0 if the config gives none."""
        return self.global_steps * (self.train_batch_size() or 0)

    @property
    def skipped_steps(self) -> int:
        """The steps that were skipped because a gradient was not finite."""
        return self._parts.core.progress()[1]

    @property
    def loss_scale(self) -> float:
        return self._parts.core.progress()[2]

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next ``step`` updates the weights."""
        return self._parts.core.progress()[3]

    def was_step_applied(self) -> bool:
        """Whether the last ``step`` updated the weights."""
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """The last step's gradient norm, before clipping. Infinite if it was skipped."""
        return self._grad_norm

    def get_lr(self) -> list[Any]:
        """Each group's learning rate for the next step."""
        return [group["lr"] for group in all_groups(self._optimizers)]

    def gradient_accumulation_steps(self) -> int:
        return self._parts.config.batch(self.world_size)[1]

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._parts.config.batch(self.world_size)[0]

    def train_batch_size(self) -> int | None:
        micro, accumulation = self._parts.config.batch(self.world_size)
        return micro and micro * accumulation * self.world_size

    def gradient_clipping(self) -> float:
        """The norm that gradients are clipped to, or 0."""
        return float(self._parts.settings["clip"] or 0)

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_stage(self) -> int:
        return int(self._parts.settings["stage"])

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return bool(self._parts.settings["gather_16bit_weights_on_model_save"])

    def fp16_enabled(self) -> bool:
        return bool(self._parts.settings["precision"] == "fp16")

    def bfloat16_enabled(self) -> bool:
        return bool(self._parts.settings["precision"] == "bf16")
