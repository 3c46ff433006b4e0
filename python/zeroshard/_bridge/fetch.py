"""Brings small tensors to the host together, so that the host waits for the device just once."""

from collections.abc import Callable

import torch
from torch import Tensor


class Fetch:
    def __init__(self) -> None:
        self._waiting: list[Tensor] = []
        self._arrived: list[Tensor] = []

    def add(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Gives a function for the flat copy. The first that is called fetches all added so far."""
        if tensor.is_cpu:
            return lambda: tensor.reshape(-1)
        number = len(self._arrived) + len(self._waiting)
        self._waiting.append(tensor.reshape(-1))
        return lambda: self._get(number)

    @property
    def has_waited(self) -> bool:
        return bool(self._arrived)

    def _get(self, number: int) -> Tensor:
        if number >= len(self._arrived):
            waiting, self._waiting = self._waiting, []
            joined = torch.cat([tensor.view(torch.uint8) for tensor in waiting]).cpu()
            parts = zip(joined.split([tensor.nbytes for tensor in waiting]), waiting, strict=True)
            self._arrived += [part.clone().view(like.dtype) for part, like in parts]
        return self._arrived[number]
