"""Whole copies of sharded values, and taking over what a script writes to them."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .._bridge.tensors import PlainTensors, checksum, forbid

Key = TypeVar("Key")
_OUTDATED = (
    "this view of a gradient or of the optimizer's state is from before the last backward or step, "
    "and doesn't follow them; take the view anew, or clone it to keep its values"
)


class NeedsElements(Exception):
    """This form of a call can't run on the shards."""


class _Copy:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._storage = tensor, tensor.untyped_storage()
        self._own_uses = self._uses()
        self.note_taken()

    def _uses(self) -> int:
        return torch._C._storage_Use_Count(self._storage._cdata) + self.tensor._use_count()

    def is_in_use(self) -> bool:
        """Whether the script has a view of it, or a collective of the script's is under way."""
        return self._uses() > self._own_uses

    def forbid(self) -> bool:
        """Returns whether every use will now raise. NumPy's arrays, which fix its size, won't."""
        return self._storage.resizable() and forbid(self._storage, _OUTDATED)

    def note_taken(self) -> None:
        self._version, self._checksum = self.tensor._version, checksum(self.tensor)

    def is_written(self) -> bool:
        """NumPy and collectives write without a trace in the version counter."""
        is_counted = self.tensor._version != self._version
        return is_counted or bool(checksum(self.tensor) != self._checksum)


class Copies(ABC, Generic[Key]):
    """The source of some live tensors. A copy stays only for as long as it is in use."""

    def __init__(self) -> None:
        self._copies: dict[Key, _Copy] = {}
        # Those that NumPy still has views of, though the values have moved on.
        self._outdated: list[_Copy] = []

    @abstractmethod
    def read(self, key: Key) -> Tensor: ...

    @abstractmethod
    def _write(self, key: Key, value: Tensor) -> None: ...

    def is_complete(self) -> bool:
        """Whether nothing more will be added to the values."""
        return True

    def norm(self, key: Key, order: float) -> float:
        raise NeedsElements

    def scale(self, keys: list[Key], factor: float | None) -> None:
        """A factor of ``None`` gives zeros, even for values that are not finite."""
        raise NeedsElements

    def whole(self, key: Key) -> Tensor:
        if key not in self._copies:
            with PlainTensors():
                self._copies[key] = _Copy(self.read(key))
        return self._copies[key].tensor

    def take_writes(self) -> None:
        if self._outdated:
            self._check_outdated()
        # Every rank must write in the same order, whatever it has read by itself.
        for key, copy in sorted(self._copies.items()):
            with PlainTensors():
                if is_written := copy.is_written():
                    copy.note_taken()
            if not copy.is_in_use():
                del self._copies[key]
            if is_written:
                self._write(key, copy.tensor)

    def _scale_copies(self, keys: list[Key], factor: float | None) -> None:
        """Keeps the script's views in step with a change to the shards."""
        for copy in filter(None, map(self._copies.get, keys)):
            with PlainTensors():
                copy.tensor.zero_() if factor is None else copy.tensor.mul_(factor)
                copy.note_taken()

    def _check_outdated(self) -> None:
        outdated, self._outdated = self._outdated, []
        with PlainTensors():
            if any(copy.is_written() for copy in outdated):
                raise RuntimeError(f"a write had no effect, because {_OUTDATED}")
        self._outdated = [copy for copy in outdated if copy.is_in_use()]

    def outdate_copies(self) -> None:
        """The values have moved on, and the script's views have not."""
        copies, self._copies = [c for c in self._copies.values() if c.is_in_use()], {}
        with PlainTensors():
            self._outdated += [copy for copy in copies if copy.is_written() or not copy.forbid()]
