"""The state of one sharded parameter of an engine, and noticing writes to it."""

from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._bridge.layout import Bucket, Place
from .._bridge.tensors import PlainTensors, checksum, forbid
from .parameter import Handle, Owner, held_on, no_override, placeholder, sharded_class


class _Released(NamedTuple):
    """A gathered copy that something may still refer to. A write to it would be lost."""

    weak: StorageWeakRef
    offset: int
    checksum: Tensor | None

    def storage(self) -> torch.UntypedStorage | None:
        return torch.UntypedStorage._new_with_weak_ptr(self.weak.cdata)


class EngineOwner(Owner, Protocol):
    def note_assigned(self, handle: "EngineHandle", value: Tensor) -> None: ...


class EngineHandle(Handle):
    owner: EngineOwner

    def __init__(
        self, owner: EngineOwner, name: str, param: nn.Parameter, place: Place, bucket: Bucket
    ) -> None:
        self.owner, self.name, self.param, self.place = owner, name, param, place
        self.gather, self.fp8_gather = bucket.gather, bucket.fp8_gather
        dtype, shape = place.raw or (bucket.dtype, place.shape)
        self.placeholder = param.data = placeholder(name, list(shape), dtype, owner.device)
        self.gathered: Tensor | None = None
        self.fp8_bytes: Tensor | None = None
        self._released: list[_Released] = []
        self._has_alias = False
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
        if self.gathered is not None and self._has_alias:
            weak = StorageWeakRef(self.gathered.untyped_storage())
            self._released = [copy for copy in self._released if not copy.weak.expired()]
            self._released.append(
                _Released(weak, int(self.gathered.storage_offset()), self._checksum)
            )
        self.gathered, self._checksum, self._has_alias = gathered, None, False
        with no_override():
            self.param.data = self.placeholder if gathered is None else gathered

    def alias(self) -> Tensor:
        self._has_alias = True
        return super().alias()

    def detached(self) -> Tensor:
        """The gathered copy, with the parameter's version counter."""
        self._has_alias = True
        with PlainTensors(), no_override():
            return self.param.detach()

    def may_have_lost_a_write(self) -> bool:
        for copy in self._released:
            if (storage := copy.storage()) is not None:
                with PlainTensors():
                    empty = self.placeholder.new_empty(0)
                    like = torch.empty(self.placeholder.shape, device="meta")
                    values = empty.set_(storage, copy.offset, like.shape, like.stride())
                    if copy.checksum is None or checksum(values) != copy.checksum:
                        return True
        return False

    def outdate_copies(self) -> None:
        """The weights have moved on, and the script's views of released copies have not."""
        for copy in self._released:
            if (storage := copy.storage()) is not None:
                forbid(
                    storage,
                    f"this view of {self.name}, or of a parameter beside it, is from before the "
                    "last step or load, and at stage 3 it doesn't follow them; take it anew, or "
                    "clone it to keep its values",
                )
        self._released = []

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
        like, value = self.placeholder, held_on(self.placeholder.device, value)
        if (value.shape, value.dtype, value.device) != (like.shape, like.dtype, like.device):
            self.refuse(f"it can't become {value.dtype} {list(value.shape)} on {value.device}")
        # Into a new copy, because the old `.data` may be the user's backup.
        value = value.detach()
        self.owner.note_assigned(self, value)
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
