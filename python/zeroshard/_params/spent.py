"""Gradients that a step has used. As in PyTorch, they stay until the script clears them."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .copies import Copies, NeedsElements
from .live import LiveTensor


class Spent(Copies[int]):
    """Reads go to the engine. What is written stays here, as the start of the next gradient."""

    def __init__(self, gradients: Copies[int], tensors: dict[int, LiveTensor]) -> None:
        super().__init__()
        self._gradients: Any = weakref.proxy(gradients)
        self.tensors = tensors
        # `None` stands for zeros.
        self.written: dict[int, Tensor | None] = {}
        for tensor in tensors.values():
            tensor.live.move_to(self)

    def norm(self, key: int, order: float) -> float:
        self.take_writes()
        if key in self.written:
            raise NeedsElements
        return float(self._gradients.norm(key, order))

    def scale(self, keys: list[int], factor: float | None) -> None:
        if factor is not None:
            raise NeedsElements
        self.take_writes()
        self.written.update(dict.fromkeys(keys))
        self._scale_copies(keys, None)

    def read(self, key: int) -> Tensor:
        if key not in self.written:
            return self._gradients.read(key)  # type: ignore[no-any-return]
        value, like = self.written[key], self.tensors[key]
        if value is None:
            return torch.zeros(like.shape, dtype=like.dtype, device=like.device)
        return value.clone()

    def _write(self, key: int, value: Tensor) -> None:
        self.written[key] = value.clone()
