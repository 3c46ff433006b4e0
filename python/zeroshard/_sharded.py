"""Gathers and releases the sharded parameters of one engine, and notices writes to them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from . import _core
from ._executor import Executor, Gathered
from ._parameter import no_override, sharded_class
from ._plan import Bucket, Place, Plan
from ._tensors import checksum, on_host, plain_tensors, pointer
from ._timing import labelled
from ._world import World

_LARGE = 1 << 20  # elements


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _forbid_reading(placeholder: Tensor, name: str) -> None:
    """Turns a read that bypasses ``__torch_function__`` into an error, and not a NaN."""
    if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        forbid(
            placeholder.untyped_storage()._cdata,
            f"the parameter {name} is sharded, and this call reads it without gathering it; pass "
            "it param.view_as(param), or make the call inside zeroshard.zero.GatheredParameters",
        )


def _without_base(grads: tuple[Tensor | None], _: object) -> tuple[Tensor] | None:
    """Autograd adds a tied weight's second gradient in place only if the first is no view."""
    return None if grads[0] is None or grads[0].requires_grad else (grads[0].detach(),)


class Slot:
    """The state of one sharded parameter."""

    def __init__(
        self,
        store: "ShardedStore",
        name: str,
        param: nn.Parameter,
        place: Place,
        bucket: Bucket,
        nan: Tensor,
    ) -> None:
        self.store, self.name, self.param, self.place = store, name, param, place
        self.placeholder = nan.expand(place.shape)
        _forbid_reading(nan, name)
        self.group, self.fp8_group = bucket.group, bucket.in_fp8[1] if bucket.in_fp8 else None
        self.gathered: Tensor | None = None
        self.narrow: Tensor | None = None
        # Released copies that something still refers to. A write to one of them would be lost.
        self.strays: list[StorageWeakRef] = []
        # The gathered copy's checksum, once it has been handed out.
        self._mark: Tensor | None = None
        param.data = self.placeholder
        # It shares the parameter's version counter, and is quicker to ask.
        self.watch = param.detach()
        self.version = self.watch._version
        self._original_class = type(param)
        param._zeroshard = self  # type: ignore[attr-defined]
        param.__class__ = sharded_class(type(param))

    def restore(self) -> None:
        self.param.__class__ = self._original_class
        del self.param._zeroshard  # type: ignore[attr-defined]

    def show(self, gathered: Tensor | None) -> None:
        """Extensions that read the parameter behind Python's back see this data."""
        if self.gathered is not None:
            self.strays = [copy for copy in self.strays if not copy.expired()]
            self.strays.append(StorageWeakRef(self.gathered.untyped_storage()))
        self.gathered, self._mark = gathered, None
        with plain_tensors(), no_override():
            self.param.data = self.placeholder if gathered is None else gathered

    def mark(self) -> None:
        if self._mark is None and self.gathered is not None:
            with plain_tensors():
                self._mark = checksum(self.gathered)

    def is_written(self) -> bool:
        if self.watch._version != self.version:
            return True
        if self._mark is None or self.gathered is None:
            return False
        with plain_tensors():
            return bool(checksum(self.gathered) != self._mark)

    def note_taken(self) -> None:
        self.version, was_marked, self._mark = self.watch._version, self._mark is not None, None
        if was_marked:
            self.mark()

    def in_fp8(self) -> Tensor:
        """The weight's bytes, as its owners cast them."""
        assert self.fp8_group is not None
        self.store.use([self], [self.fp8_group])
        assert self.narrow is not None
        return self.narrow

    def alias(self) -> Tensor:
        with torch._C._DisableFuncTorch(), no_override():
            alias: Tensor = torch.ops.aten.alias.default(self.param)
        if self.place.numel >= _LARGE and alias.grad_fn is not None:
            alias.grad_fn.register_hook(_without_base)
        return alias

    def assign(self, value: Tensor) -> None:
        """``param.data = value``."""
        like = self.placeholder
        if value is self.param:
            return
        if (value.shape, value.dtype, value.device) != (like.shape, like.dtype, like.device):
            self.refuse(f"it can't become {value.dtype} {list(value.shape)} on {value.device}")
        # Into a new copy, because the old `.data` may be the user's backup.
        with plain_tensors():
            copy = value.clone(memory_format=torch.contiguous_format)
        self.store.use([self])
        self.show(copy)
        self.strays = []
        torch.autograd.graph.increment_version(self.watch)

    def refuse(self, reason: str) -> NoReturn:
        raise RuntimeError(
            f"the parameter {self.name} is sharded, and {reason}; change the model before "
            "initialize, or write inside zeroshard.zero.GatheredParameters"
        )


class ShardedStore:
    def __init__(self, world: World, core: _core.Engine, executor: Executor, plan: Plan) -> None:
        self._world, self._core, self._executor, self._plan = world, core, executor, plan
        self.slots: dict[int, Slot] = {}
        self._groups: dict[int, list[Bucket]] = defaultdict(list)
        for bucket in (bucket for bucket in plan.buckets if not bucket.kept):
            for form in [bucket, bucket.as_fp8()] if bucket.in_fp8 else [bucket]:
                self._groups[form.group].append(form)
        self._arriving: dict[int, Gathered] = {}
        self._shown: dict[int, Slot] = {}
        self._last: list[int] = []
        self._phase = "idle"
        # Parameters whose writes `GatheredParameters` will take over.
        self.lent: set[int] = set()
        self.on_backward: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None

    def add(self, name: str, param: nn.Parameter, place: Place, nan: Tensor) -> None:
        bucket = self._plan.buckets[place.bucket]
        self.slots[place.index] = Slot(self, name, param, place, bucket, nan)

    def use(self, slots: list[Slot], groups: list[int] | None = None) -> None:
        """Makes sure that ``slots`` are gathered, or else these other ``groups`` of theirs."""
        if in_backward():
            self.on_backward()
        groups = groups or list(dict.fromkeys(slot.group for slot in slots))
        if groups == self._last:
            return
        # Before anything is released, and before a gather could hide a lost write.
        self.settle([*self._shown.values(), *slots])
        release, gather = self._core.touch(groups)
        # Hidden from dispatch modes, or selective checkpointing would expect it in both passes.
        with labelled("gather"), torch._C._DisableTorchDispatch(), plain_tensors():
            self._release(release)
            if gather:
                self._arriving |= self._executor.fetch(self._buckets(gather))
            for bucket in self._buckets(groups):
                if (arrive := self._arriving.pop(bucket.index, None)) is not None:
                    for place, tensor in zip(bucket.params, arrive(), strict=True):
                        self._show(bucket, self.slots[place.index], tensor)
        self._last = groups

    def _buckets(self, groups: list[int]) -> list[Bucket]:
        return [bucket for group in groups for bucket in self._groups[group]]

    def _show(self, bucket: Bucket, slot: Slot, tensor: Tensor | None) -> None:
        if bucket.group == slot.fp8_group:
            slot.narrow = tensor
        elif tensor is not None:
            self._shown[slot.place.index] = slot
            slot.show(tensor)
        elif self._shown.pop(slot.place.index, None):
            slot.show(None)

    def turn(self, phase: str, keep: bool = False) -> None:
        """Starts a ``forward``, a ``backward`` or an ``idle`` time."""
        self._phase = phase
        if self.slots:
            self.settle(self._shown.values())
            self._release(self._core.turn(phase, keep))

    def release_idle(self) -> None:
        if self._phase == "idle":
            self.turn("idle")

    def release_all(self) -> None:
        self._release(self._core.release_all())

    def _release(self, groups: list[int]) -> None:
        self._last = []
        for bucket in self._buckets(groups):
            # A collective can't be withdrawn, and it reads shards that a step will write.
            if (arrive := self._arriving.pop(bucket.index, None)) is not None:
                arrive()
            for place in bucket.params:
                self._show(bucket, self.slots[place.index], None)

    def settle(self, slots: Iterable[Slot]) -> None:
        """Moves what the user wrote to gathered copies into the shards."""
        written = {s.place.index: s for s in slots if s.is_written()}
        self.adopt([written[index] for index in sorted(written.keys() - self.lent)])

    def adopt(self, written: list[Slot]) -> None:
        if not written:
            return
        lost = "a write went to a copy that had been released, so it had no effect"
        copies = {}
        for slot in written:
            slot.note_taken()
            if slot.gathered is not None:
                copies[slot.place.index] = on_host(slot.gathered)
        writes = [(index, pointer(copy)) for index, copy in copies.items()]
        try:
            changed = copies and self._world.run(self._core.adopt_together(writes))
        except RuntimeError:
            self.release_all()
            raise
        for slot in written:
            has_strays = not all(copy.expired() for copy in slot.strays)
            is_lent = slot.place.index in self.lent
            if slot.place.index not in copies or (has_strays and not changed and not is_lent):
                slot.refuse(lost)
        if any(slot.fp8_group is not None for slot in written):
            self.changed([])  # what was cast before is stale

    def changed(self, params: Iterable[int]) -> None:
        """The engine has written ``params``, so graphs that saved them are stale."""
        self.release_all()
        self.on_change()
        for slot in (self.slots[index] for index in params if index in self.slots):
            torch.autograd.graph.increment_version(slot.watch)
            slot.version = slot.watch._version
