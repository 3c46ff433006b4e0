"""The sharded parameters of one engine: reporting their uses, and taking over writes to them."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._bridge.layout import Bucket, Place
from .._bridge.tensors import export
from .._executors.base import Executor
from .._ranks.world import World
from .handle import EngineHandle
from .kept import tie_error


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class ShardedParams:
    def __init__(
        self, world: World, core: _core.Engine, executor: Executor, device: torch.device
    ) -> None:
        self._world, self._core, self._layout, self.device = world, core, executor.layout, device
        executor.consumer = weakref.ref(self)
        self.handles: dict[int, EngineHandle] = {}
        self.exposed: dict[int, EngineHandle] = {}
        # The gathers of the last use, unless something was released since. Another use is no news.
        self._last: list[int] = []
        # Parameters whose writes `GatheredParameters` will take over.
        self.deferred: set[int] = set()
        # Pairs of which one was given the other's `data`.
        self._ties: list[tuple[EngineHandle, EngineHandle]] = []
        self.on_backward: Callable[[], None] = lambda: None
        self.on_change: Callable[[], None] = lambda: None

    def add(self, name: str, param: nn.Parameter, place: Place) -> None:
        bucket = self._layout.buckets[place.bucket]
        self.handles[place.index] = EngineHandle(self, name, param, place, bucket)

    def use(self, handles: list[Any], in_fp8: bool = False) -> None:
        """Makes sure that ``handles`` have their weights, or their FP8 bytes."""
        self._use(list({h.fp8_gather if in_fp8 else h.gather: None for h in handles}), handles)

    def use_both(self, plain: list[Any], in_fp8: list[Any]) -> None:
        """As one use, so that gathering some of them releases none of the others."""
        gathers = {h.gather for h in plain} | {h.fp8_gather for h in in_fp8}
        self._use(sorted(gathers), plain + in_fp8)

    def _use(self, gathers: list[int], handles: list[EngineHandle]) -> None:
        if in_backward():
            self.on_backward()
        if gathers == self._last:
            return
        # Before anything is released, and before a gather could hide a lost write.
        self.sync_writes([*self.exposed.values(), *handles])
        try:
            with self._world.timed("gather", "gather"):
                self._world.run(self._core.use(gathers))
        except BaseException:
            # The schedule takes for granted that its requests were carried out.
            if not self._world.core.has_failed():
                self.release_all()
            raise
        self._last = gathers

    def expose(self, bucket: Bucket, in_fp8: bool, tensors: list[Tensor] | None) -> None:
        self._last = []
        for nth, place in enumerate(bucket.params):
            handle = self.handles[place.index]
            if in_fp8:
                handle.fp8_bytes = None if tensors is None else tensors[nth]
            elif tensors is not None:
                self.exposed[place.index] = handle
                handle.expose(place.typed(tensors[nth]) if place.raw else tensors[nth])
            elif self.exposed.pop(place.index, None):
                handle.expose(None)

    def before_release(self) -> None:
        """Must come before any event that may release weights."""
        self._last = []
        self.sync_writes(self.exposed.values())

    def release_all(self) -> None:
        self._last = []
        self._world.run(self._core.release_all())

    def note_assigned(self, handle: EngineHandle, value: Tensor) -> None:
        """A tie may be only the first half of a swap, so ``check_untied`` judges it later."""
        self._ties = [pair for pair in self._ties if handle not in pair]
        if type(value) is Tensor and value.numel():
            for other in self.exposed.values():
                assert other.gathered is not None
                if other is not handle and other.gathered.data_ptr() == value.data_ptr():
                    self._ties.append((other, handle))

    def check_untied(self) -> None:
        if self._ties:
            first, second = self._ties[0]
            raise tie_error(first.name, second.name)

    def sync_writes(self, handles: Iterable[EngineHandle]) -> None:
        """Moves what the user wrote to gathered copies into the shards."""
        written = {h.place.index: h for h in handles if h.is_written()}
        # An update that was cut short looks like a write, and has an error of its own.
        if written and not self._world.core.has_failed():
            self.adopt([written[index] for index in sorted(written.keys() - self.deferred)])

    def adopt(self, written: list[EngineHandle]) -> None:
        for handle in written:
            handle.note_taken()
        copies = {
            h.place.index: export(h.place.flat(h.gathered))
            for h in written
            if h.gathered is not None
        }
        try:
            changed = bool(copies) and self._world.run(self._core.adopt_together([*copies.items()]))
        except RuntimeError:
            self.release_all()
            raise
        for handle in written:
            is_suspect = not changed and handle.place.index not in self.deferred
            if handle.place.index not in copies or (is_suspect and handle.may_have_lost_a_write()):
                handle.refuse("a write went to a copy that had been released, so it had no effect")
        if any(handle.fp8_gather is not None for handle in written):
            self.changed([])  # what was cast before is stale

    def changed(self, params: Iterable[int]) -> None:
        """The engine has written ``params``, so graphs that saved them are stale."""
        self.release_all()
        self.on_change()
        handles = [self.handles[index] for index in params if index in self.handles]
        torch.autograd.graph.increment_version([handle.versioned for handle in handles])
        for handle in handles:
            handle.version = handle.versioned._version
            handle.outdate_copies()
