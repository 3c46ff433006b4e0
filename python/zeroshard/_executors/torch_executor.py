"""The torch executor: buffers on any torch device, collectives from torch.distributed.

It is the GPU path, and the path across machines. On CPU tensors the same code runs over gloo. Only
the step waits for the device. ``Request`` in Rust says what each request asks for.
"""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._bridge.layout import Bucket
from .._bridge.tensors import DTYPES, view
from .._core import Request
from .._ranks.world import World
from . import kernels
from .base import Executor
from .casts import E4M3, cast
from .device_state import DeviceState
from .offload import HostBuffers
from .wire import Pending, Wire


class TorchExecutor(Executor):
    def __init__(
        self, world: World, core: _core.Engine, device: torch.device, settings: dict[str, Any]
    ) -> None:
        super().__init__(world, core)
        self._device, self.offloaded = device, settings["offloads"]
        self.state_device = torch.device("cpu") if self.offloaded else device
        offloads = [settings["offload_optimizer"], settings["offload_param"]]
        self._in_flight = 1 if settings["overlap_comm"] else 0
        self._wire = Wire(world, device)
        self._state = DeviceState(self.layout, device, sharded_weights=offloads[1] == "none")
        self._host = HostBuffers(core, self.layout.buckets, device) if self.offloaded else None
        if self._host and any(o != "none" and o.get("cpu", {}).get("pin_memory") for o in offloads):
            self._host.pin(self.layout.buckets)
        for bucket in self.layout.buckets:
            if not bucket.frozen:
                self._activate(bucket)
        self._gradients = defaultdict[int, deque[Tensor]](deque)
        self._held: dict[int, Tensor] = {}
        self._reducing: deque[tuple[Pending, list[tuple[int, bool]]]] = deque()
        # The norms of this rank's own gradients, which say whose overflowed.
        self._own_norms: list[Tensor] = []

    def kept(self, bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
        return self._state.weights[bucket.index], self._state.whole(bucket)

    def submit(self, param: int, gradient: Tensor) -> None:
        self._gradients[param].append(gradient)
        self._world.run(self._core.gradient(param, None))

    def write(self, param: int, whole: Tensor) -> None:
        if self._host is not None:
            self._host.synchronize()  # the old weights may still be on their way up
            super().write(param, whole)
        else:
            self._state.write(param, "master", self.layout.params[param].of_whole(whole))

    def piece(self, param: int, name: str) -> Tensor:
        return self._state.piece(param, name) if self._host is None else super().piece(param, name)

    def carry_out(self, request: Request) -> Tensor | None:
        buckets, state = self.layout.buckets, self._state
        match request:
            case Request.Expose() | Request.Release() | Request.ReadForeign():
                return super().carry_out(request)
            case Request.Gather(gather, bucket, scales, keep):
                self._gather(gather, buckets[bucket], scales, keep)
            case Request.Reduce(bucket, sums, own, factor, held):
                take = self._held.pop if held else lambda p: self._gradients[p].popleft()
                self._reduce(buckets[bucket], sums, {p: take(p) for p in own}, factor)
            case Request.Hold(param, factor, True):
                gradient = self._gradients[param].popleft()
                self._held[param] = gradient.to(torch.float32, copy=True).mul_(factor)
            case Request.Hold(param, factor, False):
                self._held[param].add_(self._gradients[param].popleft(), alpha=factor)
            case Request.Discard(param):
                self._gradients[param].popleft()
            case Request.FinishReduces():
                self._finish_reduces()
            case Request.Measure(params):
                self._finish_reduces()
                self._held.clear()  # of a window that was dropped
                norms, self._own_norms = self._own_norms, []
                norms += kernels.norms(state.pieces(params, "grad"))
                return torch.stack(norms) if norms else None
            case Request.Norms(params, order):
                self._finish_reduces()
                norms = kernels.norms(state.pieces(params, "grad"), order)
                return torch.stack(norms) if norms else None
            case Request.LambMoments(batches):
                return torch.cat([kernels.lamb_moments(state, batch) for batch in batches])
            case Request.Update(batches, foreign):
                for batch in batches:
                    kernels.update(state, batch)
                state.cast_masters(foreign + [p for batch in batches for p in batch["params"]])
            case Request.Publish(indices):
                self._publish([buckets[index] for index in indices])
            case Request.Activate(bucket):
                self._activate(buckets[bucket])
            case Request.Amaxes(params):
                pieces = state.pieces(params, "weight")
                amaxes = [p.abs().amax() if p.numel() else p.new_zeros(()) for p in pieces]
                return torch.stack([amax.float() for amax in amaxes])
            case Request.Read(param, name):
                return state.piece(param, name).float()
            case Request.ReadReplica(param):
                place = self.layout.params[param]
                return place.shaped(state.weights[place.bucket], place.offset).float()
            case Request.Write(param, name, dtype, values):
                state.write(param, name, view(values, DTYPES[dtype]))
        return None

    def _gather(self, gather: int, bucket: Bucket, scales: list[float] | None, keep: bool) -> None:
        shard = self._shard(bucket)
        if scales is not None:
            weights, shard = shard, torch.zeros_like(shard, dtype=torch.uint8)
            for place, scale in zip(bucket.params, scales, strict=True):
                factor = torch.full((), scale, dtype=torch.float32, device=self._device)
                values = cast(place.in_shard(weights), E4M3, factor)[0].values
                place.in_shard(shard).copy_(values.view(torch.uint8))
        pending, unpack = self._wire.gather(bucket, shard), self._wire.unpack
        if keep:
            self._arriving[gather].append((bucket, lambda: unpack(bucket, pending())))
        else:
            pending()

    def _shard(self, bucket: Bucket) -> Tensor:
        if self._host is not None and (bucket.kept or bucket.index not in self._state.weights):
            return self._host.weights(bucket).to(self._device, non_blocking=True)
        return self._state.shard(bucket)

    def _reduce(
        self, bucket: Bucket, sums: list[tuple[int, bool]], own: dict[int, Tensor], factor: float
    ) -> None:
        self._activate(bucket)
        self._own_norms += kernels.norms(list(own.values()))
        joined = self._wire.pack(bucket, own)
        if own and factor != 1:
            joined.mul_(factor)
        self._reducing.append((self._wire.reduce(bucket, joined), sums))
        while len(self._reducing) > self._in_flight:
            self._accumulate(*self._reducing.popleft())

    def _accumulate(self, pending: Pending, sums: list[tuple[int, bool]]) -> None:
        shard = pending()
        places = [(self.layout.params[param], fresh) for param, fresh in sums]
        if self._host is not None:
            with self._host.side_stream(shard):
                for place, fresh in places:
                    self._host.accumulate(place, place.in_shard(shard), fresh)
            return
        for replaces in (True, False):
            operation: Any = torch._foreach_copy_ if replaces else torch._foreach_add_
            if chosen := [place for place, fresh in places if fresh == replaces]:
                totals = self._state.pieces([place.index for place in chosen], "grad")
                operation(totals, [place.in_shard(shard) for place in chosen])

    def _activate(self, bucket: Bucket) -> None:
        if self._host is None:
            self._state.activate(bucket)

    def _finish_reduces(self) -> None:
        while self._reducing:
            self._accumulate(*self._reducing.popleft())
        if self._host is not None:
            self._host.synchronize()

    def _publish(self, buckets: list[Bucket]) -> None:
        gathers: deque[tuple[Bucket, Pending]] = deque()
        for bucket in buckets:
            if bucket.kept and (bucket.cut is not None or self._host is not None):
                gathers.append((bucket, self._wire.gather(bucket, self._shard(bucket))))
            elif self._host is not None and bucket.index in self._state.weights:
                shard = self._state.weights[bucket.index]
                shard.copy_(self._host.weights(bucket), non_blocking=True)
            while len(gathers) > (self._in_flight if bucket is not buckets[-1] else 0):
                done, pending = gathers.popleft()
                torch._foreach_copy_(self._state.whole(done), self._wire.unpack(done, pending()))
        if self._host is not None:
            self._host.synchronize()
