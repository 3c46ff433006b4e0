"""The state of one sharded parameter of an engine, and noticing writes to it."""

from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._bridge.layout import Bucket, Place
from .._bridge.tensors import PlainTensors, checksum
from .parameter import Handle, Owner, no_override, placeholder, sharded_class


class EngineHandle(Handle):
    def __init__(
        self, owner: Owner, name: str, param: nn.Parameter, place: Place, bucket: Bucket
    ) -> None:
        self.owner, self.name, self.param, self.place = owner, name, param, place
        self.gather, self.fp8_gather = bucket.gather, bucket.fp8_gather
        self.placeholder = param.data = placeholder(name, place.shape, bucket.dtype, owner.device)
        self.gathered: Tensor | None = None
        self.fp8_bytes: Tensor | None = None
        # Released copies that something may still refer to. A write to one of them would be lost.
        self._released: list[StorageWeakRef] = []
        # The gathered copy's checksum, once it has been handed out.
        self._checksum: Tensor | None = None
        # It shares the parameter's version counter, and is quicker to ask.
        self.versioned = param.detach()
        self.version = self.versioned._version
        self._original_class = type(param)
        param._zeroshard = self  # type: ignore[attr-defined]
        param.__class__ = sharded_class(type(param))

    def parameter(self) -> nn.Parameter:
        return self.param

    def restore(self) -> None:
        self.param.__class__ = self._original_class
        del self.param._zeroshard  # type: ignore[attr-defined]

    def expose(self, gathered: Tensor | None) -> None:
        """Extensions that read the parameter behind Python's back see this data."""
        if self.gathered is not None:
            self._released = [copy for copy in self._released if not copy.expired()]
            self._released.append(StorageWeakRef(self.gathered.untyped_storage()))
        self.gathered, self._checksum = gathered, None
        with no_override():
            self.param.data = self.placeholder if gathered is None else gathered

    def has_released_copies(self) -> bool:
        return not all(copy.expired() for copy in self._released)

    def watch(self) -> None:
        if self._checksum is None and self.gathered is not None:
            with PlainTensors():
                self._checksum = checksum(self.gathered)

    def is_written(self) -> bool:
        if self.versioned._version != self.version:
            return True
        if self._checksum is None or self.gathered is None:
            return False
        with PlainTensors():
            return bool(checksum(self.gathered) != self._checksum)

    def note_taken(self) -> None:
        was_watched, self._checksum = self._checksum is not None, None
        self.version = self.versioned._version
        if was_watched:
            self.watch()

    def in_fp8(self) -> Tensor:
        """The weight's bytes, as its owners cast them."""
        self.owner.use([self], in_fp8=True)
        assert self.fp8_bytes is not None
        return self.fp8_bytes

    def assign(self, value: Tensor) -> None:
        like = self.placeholder
        if (value.shape, value.dtype, value.device) != (like.shape, like.dtype, like.device):
            self.refuse(f"it can't become {value.dtype} {list(value.shape)} on {value.device}")
        # Into a new copy, because the old `.data` may be the user's backup.
        value = value.detach()
        self.owner.use([self])
        with PlainTensors():
            self.expose(value.clone(memory_format=torch.contiguous_format))
        self._released = []
        torch.autograd.graph.increment_version(self.versioned)

    def refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(
            f"the parameter {self.name} is sharded, and {reason}; change the model before "
            "initialize, or write inside zeroshard.zero.GatheredParameters"
        )
