"""Sums gradients over the ranks onto their owners, a unit at a time, beside later backward work."""

from collections import defaultdict, deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._bridge.layout import Bucket, Layout
from .._core import Request
from . import kernels
from .device_state import DeviceState
from .offload import HostBuffers
from .wire import Pending, Wire


class _Flight(NamedTuple):
    bucket: Bucket
    pending: Pending
    # The parts of the shard to add, each with whether it replaces what is there.
    runs: list[tuple[slice, bool]]
    # Where the sum was asked to arrive.
    into: Tensor | None


class Reduces:
    def __init__(
        self,
        layout: Layout,
        wire: Wire,
        state: DeviceState,
        host: HostBuffers | None,
        dtype: torch.dtype,
        overlaps: bool,
    ) -> None:
        self._layout, self._wire, self._state, self._host = layout, wire, state, host
        self._dtype, self._overlaps = dtype, overlaps
        # A little over the largest unit, so that a small one after it needn't wait for it.
        sizes = [sum(b.gathered_len for b in buckets) for buckets, _ in layout.gathers]
        self._budget = max(sizes) * 9 // 8
        self.gradients = defaultdict[int, deque[Tensor]](deque)
        self.held: dict[int, Tensor] = {}
        # The norms of this rank's own gradients, which say whose overflowed.
        self.own_norms: list[Tensor] = []
        self._unit: list[Request.Reduce] = []
        self._flights: deque[_Flight] = deque()
        # On a hybrid mesh: the buckets that have only their group's sum.
        self.partial: set[int] = set()

    def hold(self, param: int, factor: float, fresh: bool) -> None:
        gradient = self.gradients[param].popleft()
        if fresh:
            self.held[param] = gradient.to(torch.float32, copy=True).mul_(factor)
        else:
            self.held[param].add_(gradient, alpha=factor)

    def add(self, request: Request.Reduce) -> None:
        self._unit.append(request)
        if not request.is_last:
            return
        unit, self._unit = self._unit, []
        buckets = [self._layout.buckets[request.bucket] for request in unit]
        room = self._budget - sum(bucket.gathered_len for bucket in buckets)
        while self._flights and sum(flight.bucket.gathered_len for flight in self._flights) > room:
            self._land(self._flights.popleft())
        self._start(list(zip(buckets, unit, strict=True)))
        if not self._overlaps:
            self.finish()

    def _start(self, unit: list[tuple[Bucket, Request.Reduce]]) -> None:
        """One copy packs all buckets of the unit."""
        packed, pairs, measured = [], [], list[Tensor]()
        for bucket, request in unit:
            take = self.held.pop if request.held else lambda p: self.gradients[p].popleft()
            own, runs = (
                {param: take(param) for param in request.own},
                self._runs(bucket, request.sums),
            )
            into = None
            if self._host is None and runs == [(slice(0, bucket.shard_len), True)]:
                into = self._state.buffer(bucket, "grad", zeroed=False)
            if into is not None and self._wire.sums_in_place(bucket) and into.dtype == self._dtype:
                joined = into
            else:
                joined = self._wire.empty(bucket, self._dtype)
            if len(own) < len(bucket.params):
                joined.zero_()
            pairs += self._wire.places(bucket, joined, own)
            measured += own.values() if request.measure else ()
            packed.append((bucket, joined, runs, into, request.factor if own else 1))
        self.own_norms += kernels.norms(measured)
        if pairs:
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
        for bucket, joined, runs, into, factor in packed:
            pending = self._wire.reduce(
                bucket, joined if factor == 1 else joined.mul_(factor), into
            )
            self._flights.append(_Flight(bucket, pending, runs, into))

    def _runs(self, bucket: Bucket, sums: list[tuple[int, bool]]) -> list[tuple[slice, bool]]:
        if len(sums) == len(bucket.params) and len({fresh for _, fresh in sums}) == 1:
            return [(slice(0, bucket.shard_len), sums[0][1])]
        places = [(self._layout.params[param], fresh) for param, fresh in sums]
        return [(slice(p.at, p.at + p.stop - p.start), fresh) for p, fresh in places]

    def _land(self, flight: _Flight) -> None:
        bucket, pending, runs, into = flight
        sums, whole = pending(), slice(0, bucket.shard_len)
        if self._wire.groups > 1 and bucket.index not in self.partial:
            self.partial.add(bucket.index)
            # Every group has all of the sum so far, and must count for its share of that.
            if runs != [(whole, True)]:
                self._put(bucket, self._get(bucket).div_(self._wire.groups))
        if self._host is not None:
            self._host.accumulate(bucket, sums.float(), runs)
        elif sums is not into:
            totals = self._state.buffer(bucket, "grad")
            for replaces in (True, False):
                operation: Any = torch._foreach_copy_ if replaces else torch._foreach_add_
                if chosen := [run for run, fresh in runs if fresh == replaces]:
                    operation([totals[run] for run in chosen], [sums[run] for run in chosen])

    def finish(self) -> None:
        while self._flights:
            self._land(self._flights.popleft())

    def sum_groups(self) -> None:
        self.finish()
        flights: deque[tuple[Bucket, Pending]] = deque()
        for index in sorted(self.partial):
            bucket = self._layout.buckets[index]
            flights.append((bucket, self._wire.sum_groups(self._get(bucket).to(self._dtype))))
            while len(flights) > (2 if len(self.partial) > 1 else 0):
                self._put(flights[0][0], flights.popleft()[1]())
            self.partial.remove(index)

    def _get(self, bucket: Bucket) -> Tensor:
        if self._host is None:
            return self._state.buffer(bucket, "grad")
        self._host.finish_with(None)
        return self._host.grads(bucket, slice(0, bucket.shard_len))

    def _put(self, bucket: Bucket, sums: Tensor) -> None:
        if self._host is not None:
            self._host.accumulate(bucket, sums.float(), [(slice(0, bucket.shard_len), True)])
        elif sums is not (totals := self._state.buffer(bucket, "grad")):
            totals.copy_(sums)
