"""Keeps a model sharded from its constructor until an engine takes it over.

A parameter is whole while it is in use. When the next one is needed, each rank keeps a slice of
rank 0's values, so the model comes out as rank 0 would have built it alone.
"""

from __future__ import annotations

import json
import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from . import _core
from ._parameter import ShardedParameter, no_override
from ._tensors import empty_bytes, freed, pointer, view
from ._world import World

_CALL = "a use of a parameter from zero.Init, which every rank must make"


class NewParameter(ShardedParameter):
    """A parameter that no engine has yet."""

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        # Some constructors make their layers as copies of the first.
        copy = super().__deepcopy__(memo)
        if (slot := slot_of(self)) is not None:
            slot.store.adopt(copy, slot.name)
        return copy

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Parametrizations replace a weight this way."""
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self


def slot_of(param: object) -> Slot | None:
    slot = getattr(param, "_zeroshard", None)
    return slot if isinstance(slot, Slot) and slot.param() is param else None


class Slot:
    """The state of one new parameter. It doesn't keep the parameter alive."""

    def __init__(self, store: Construction, number: int, name: str, param: nn.Parameter) -> None:
        self.store, self.number, self.name = store, number, name
        self.param = weakref.ref(param)
        self.is_whole = True
        self.pins = 0
        # While it is not whole, this rank's slice: in memory, or at a place in the store's file.
        self.slice: Tensor | None = None
        self.place = range(0)

    @property
    def data(self) -> Tensor:
        with no_override():
            return self.parameter().data

    @data.setter
    def data(self, value: Tensor) -> None:
        with no_override():
            self.parameter().data = value

    def parameter(self) -> nn.Parameter:
        param = self.param()
        assert param is not None
        return param

    def alias(self) -> Tensor:
        with no_override():
            return torch.ops.aten.alias.default(self.parameter())  # type: ignore[no-any-return]

    def assign(self, value: Tensor) -> None:
        """``param.data = value``, which may change its shape, dtype or device."""
        if value is not self.param():
            value = value.detach()
            self.store.use([self], gather=False)
            self.data = value

    def mark(self) -> None:
        """No write needs noticing: the whole values are cut anew whenever they are released."""

    def refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(
            f"the parameter {self.name} was built under zero.Init, and {reason}; assign a new "
            "tensor to its .data instead"
        )

    def is_idle(self) -> bool:
        """Whether nothing could still write to its whole values, through a view or otherwise."""
        storage = self.data.untyped_storage()
        # One reference is the parameter's, and one is ours.
        return self.pins == 0 and torch._C._storage_Use_Count(storage._cdata) <= 2

    def host_bytes(self) -> int:
        held = self.data if self.is_whole else self.slice
        return held.nbytes if held is not None and held.is_cpu else 0

    def restore(self) -> None:
        """Makes it a plain, whole parameter. Every rank must call it."""
        self.store.use([self])
        self.store.whole.pop(self.number, None)
        param = self.parameter()
        param.__class__ = nn.Parameter
        del param._zeroshard  # type: ignore[attr-defined]


class Construction:
    """The parameters of one ``zero.Init``."""

    def __init__(
        self, world: World, small: int, dtype: torch.dtype | None, disk: _core.Disk | None
    ) -> None:
        """Parameters of at most ``small`` elements stay whole. With ``disk``, slices go there."""
        self._world, self._small, self._dtype, self._disk = world, small, dtype, disk
        self._count = self._disk_end = 0
        # By number: those that are whole, but too large to stay so.
        self.whole: dict[int, Slot] = {}

    def adopt(self, param: nn.Parameter | None, name: str) -> None:
        """Takes a plain float parameter. Lazy, meta and quantized ones stay as they are."""
        if type(param) is not nn.Parameter or param.is_meta or param.layout != torch.strided:
            return
        if not param.is_floating_point() or slot_of(param) is not None:
            return
        if self._dtype is not None:
            param.data = param.data.to(self._dtype)
        slot = Slot(self, self._count, name, param)
        self._count += 1
        if param.numel() > self._small:
            self._make_room([slot], [])
            self.whole[slot.number] = slot
        param._zeroshard = slot  # type: ignore[attr-defined]
        param.__class__ = NewParameter

    def use(self, slots: list[Slot], gather: bool = True) -> None:
        """Makes sure that ``slots`` are whole. Without ``gather``, the caller gives the values."""
        missing = [slot for slot in dict.fromkeys(slots) if not slot.is_whole]
        if missing:
            self._make_room(missing, slots)
        for slot in missing:
            if gather:
                self._gather(slot)
            slot.is_whole, slot.slice, self.whole[slot.number] = True, None, slot

    @contextmanager
    def gathered(self, slots: list[Slot], source: int | None) -> Iterator[None]:
        """Keeps ``slots`` whole and plain for the block, then takes rank ``source``'s values."""
        if source is not None and not 0 <= source < self._world.size:
            raise ValueError(f"modifier_rank is {source}, but there are {self._world.size} ranks")
        self.use(slots)
        params = [slot.parameter() for slot in slots]
        for slot, param in zip(slots, params, strict=True):
            slot.pins += 1
            param.__class__ = nn.Parameter
        try:
            yield
            if source is not None:
                self._world.share("GatheredParameters", "")
                for slot in slots:
                    slot.data.copy_(self._from_rank(source, slot))
        finally:
            for slot, param in zip(slots, params, strict=True):
                slot.pins -= 1
                if slot.pins == 0 and slot_of(param) is slot:
                    param.__class__ = NewParameter

    def _make_room(self, needed: list[Slot], kept: list[Slot]) -> None:
        """Checks that all ranks need the same, and shards what is idle on all of them."""
        # Held, so that the garbage collector takes none between the agreement and the release.
        alive = {number: slot.param() for number, slot in self.whole.items()}
        self.whole = {n: slot for n, slot in self.whole.items() if alive[n] is not None}
        idle = [n for n, slot in self.whole.items() if slot not in kept and slot.is_idle()]
        need = ", ".join(f"{s.name} {list(s.data.shape)} (number {s.number})" for s in needed)
        offers = [[n, self.whole[n].data.nbytes] for n in idle]
        notes = [json.loads(note) for note in self._world.share(_CALL, json.dumps([need, offers]))]
        if other := next((rank for rank, note in enumerate(notes) if note[0] != notes[0][0]), 0):
            raise _core.RanksError(
                f"under zero.Init, rank 0 came to the parameter {notes[0][0]}, but rank {other} "
                f"to {notes[other][0]}; build and initialise the model alike on every rank"
            )
        for offer in notes[0][1]:
            if all(offer in note[1] for note in notes):
                self._release(self.whole.pop(offer[0]))
                freed(offer[1])

    def _from_rank(self, source: int, slot: Slot) -> Tensor:
        values = slot.data.cpu().contiguous()
        self._world.broadcast(values, source)
        return values

    def _slices(self, whole: Tensor) -> tuple[Tensor, ...]:
        return whole.view(-1).view(torch.uint8).tensor_split(self._world.size)

    def _release(self, slot: Slot) -> None:
        own, like = self._slices(self._from_rank(0, slot))[self._world.rank], slot.data
        # A mapping of its own goes back to the system when it is dropped. The heap's may not.
        room = mmap.mmap(-1, len(own) // 4 * 4 + 4, flags=mmap.MAP_PRIVATE)
        view(room, torch.uint8)[: len(own)] = own
        if self._disk is None:
            slot.slice = view(room, torch.uint8)
        else:
            if len(slot.place) != len(room):
                slot.place = range(self._disk_end, self._disk_end + len(room))
                self._disk_end += len(room)
            words = view(room, torch.float32)
            self._disk.write(slot.place.start, pointer(words))
        slot.data, slot.is_whole = like.new_full((), torch.nan).expand(like.shape), False

    def _gather(self, slot: Slot) -> None:
        like, stored = slot.data, slot.slice
        if stored is None:
            assert self._disk is not None
            stored = view(self._disk.read(slot.place.start, len(slot.place)), torch.uint8)
        with torch.inference_mode(False):
            whole = empty_bytes(like.nbytes).view(like.dtype).view(like.shape)
            for owner, part in enumerate(self._slices(whole)):
                if owner == self._world.rank:
                    part.copy_(stored[: len(part)])
                self._world.broadcast(part, owner)
            slot.data = whole.to(like.device)
