"""The torch executor: buffers on any torch device, collectives from torch.distributed.

It is the GPU path, and the path across machines. On CPU tensors the same code runs over gloo. Only
the step waits for the device. ``Request`` in Rust says what each request asks for.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._bridge.fetch import Fetch
from .._bridge.layout import Bucket
from .._bridge.tensors import DTYPES, PlainTensors, view
from .._core import Request
from .._ranks.world import World
from . import kernels, muon
from .base import Executor
from .device_state import DeviceState
from .offload import HostBuffers
from .reduces import Reduces
from .wire import Pending, Wire

# The gathers under way after an update. Each needs a buffer, unless it is in place.
_PUBLISHED_AHEAD = 2
_FOR_FORWARD = (Request.Gather, Request.Expose, Request.Release)


class TorchExecutor(Executor):
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        device: torch.device,
        settings: dict[str, Any],
        raw: dict[int, Any],
    ) -> None:
        super().__init__(world, core, raw)
        self.device, self.offloaded = device, settings["offloads"]
        self.state_device = torch.device("cpu") if self.offloaded else device
        offloads = [settings["offload_optimizer"], settings["offload_param"]]
        self._has_shards = offloads[1] == "none"
        self._wire = Wire(world, device, self.layout.group_size)
        self._state = DeviceState(self.layout, device, self._wire, settings["optimizer_state"])
        self._host = HostBuffers(core, self.layout.buckets, device) if self.offloaded else None
        if self._host and any(o != "none" and o.get("cpu", {}).get("pin_memory") for o in offloads):
            self._host.pin(self.layout.buckets)
        dtype, overlaps = DTYPES[settings.get("reduce_dtype", "fp32")], settings["overlap_comm"]
        self._reduces = Reduces(self.layout, self._wire, self._state, self._host, dtype, overlaps)
        # By bucket: the wait for the weights that the host has updated.
        self._uploads: dict[int, Pending] = {}
        # The norms of some parameters' pieces of the sums as they are now.
        self._norms: tuple[list[int], Callable[[], Tensor]] | None = None
        self._own_norms: list[Callable[[], Tensor]] = []
        self._is_parked = False
        for bucket in self.layout.buckets:
            if not bucket.frozen:
                self._activate(bucket)

    def kept(self, bucket: Bucket) -> list[Tensor]:
        return self._state.whole(bucket)

    def regions(self) -> list[tuple[Tensor, list[Bucket]]]:
        return self._state.regions

    def park(self, is_chosen: Callable[[str], bool] | None) -> None:
        if is_chosen is not None:
            with PlainTensors():
                self._finish_reduces()
                self._state.move(is_chosen, torch.device("cpu"))
        elif self._is_parked:
            with PlainTensors():
                self._state.move(lambda _: True, self.device)
        self._is_parked = is_chosen is not None

    def submit(self, param: int, gradient: Tensor) -> None:
        self._reduces.gradients[param].append(gradient)
        self._world.run(self._core.gradient(param, None))

    def drop_unreported(self) -> None:
        self._reduces.gradients.clear()

    def write(self, param: int, whole: Tensor) -> None:
        self.park(None)
        if self._host is not None:
            super().write(param, whole)
        else:
            self._state.write(param, "master", self.layout.params[param].of_whole(whole))

    def piece(self, param: int, name: str) -> Tensor:
        self.park(None)
        return self._state.piece(param, name) if self._host is None else super().piece(param, name)

    def measure_early(self, fetch: Fetch) -> None:
        if self.device.type == "cpu":
            return
        self.park(None)
        params = self._core.with_gradients()
        with PlainTensors():
            self._reduces.finish()
            self._fetch_own_norms(fetch)
            if self._host is not None:
                self._host.finish_with(fetch)
            elif not self._reduces.partial:
                self._fetch_norms(params, fetch)

    def carry_out(self, request: Request) -> Tensor | None:
        buckets, state, reduces = self.layout.buckets, self._state, self._reduces
        # A gather can take its shard from the host.
        if self._is_parked and not isinstance(request, _FOR_FORWARD):
            self.park(None)
        match request:
            case (
                Request.Expose()
                | Request.Release()
                | Request.ReadForeign()
                | Request.Orthogonalize()
            ):
                return super().carry_out(request)
            case Request.Gather(gather, bucket, scales, keep):
                self._gather(gather, buckets[bucket], scales, keep)
            case Request.Reduce(bucket):
                self._norms = None
                self._activate(buckets[bucket])
                reduces.add(request)
            case Request.Hold(param, factor, fresh):
                reduces.hold(param, factor, fresh)
            case Request.Discard(param):
                reduces.gradients[param].popleft()
            case Request.FinishReduces():
                self._finish_reduces()
            case Request.SumGroups():
                self._norms = None if reduces.partial else self._norms
                reduces.sum_groups()
            case Request.FreeGradients():
                self._norms = None
                for each in buckets:
                    state.free(each, "grad")
            case Request.Measure(params):
                return self._measure(params)
            case Request.Norms(params, order):
                self._finish_reduces()
                if order == 2:
                    return self._sum_norms(params, Fetch())
                norms = kernels.norms(state.pieces(params, "grad"), order)
                return torch.stack(norms) if norms else None
            case Request.LambMoments(batches):
                return torch.cat([kernels.lamb_moments(state, batch) for batch in batches])
            case Request.Update(batches, foreign):
                for batch in batches:
                    kernels.update(state, batch)
                state.follow_masters(foreign + [p for batch in batches for p in batch["params"]])
            case Request.Muon(batches, routes):
                for batch in batches:
                    kernels.update(state, batch)
                for route in routes:
                    muon.run_batch(state, route, self._wire.all_to_all)
            case Request.AllToAll(values, sent, received):
                return self._wire.all_to_all(
                    view(values, torch.float32).to(self.device), sent, received
                )
            case Request.Upload(bucket):
                self._upload(buckets[bucket])
            case Request.Publish(indices):
                self._publish([buckets[index] for index in indices])
            case Request.Activate(bucket):
                self._activate(buckets[bucket])
            case Request.Amaxes(params):
                dtypes = [buckets[self.layout.params[param].bucket].dtype for param in params]
                return kernels.amaxes(state.weights_or_masters(params), dtypes)
            case Request.GatherMasters(bucket, dtype, given, keep):
                chosen = buckets[bucket]
                shard = (
                    state.shard(chosen, "master") if given is None else view(given, DTYPES[dtype])
                )
                joined = self._wire.empty(chosen, DTYPES[dtype])
                self._wire.gather(chosen, shard, joined)()
                return joined if keep else None
            case Request.Read(param, name):
                return state.read(param, name)
            case Request.ReadReplica(param):
                place = self.layout.params[param]
                return place.shaped(state.buffer(buckets[place.bucket], "weight"), place.offset)
            case Request.Write(param, name, dtype, values):
                self._norms = None if name == "grad" else self._norms
                state.write(param, name, view(values, DTYPES.get(dtype, torch.uint8)))
        return None

    def _gather(self, gather: int, bucket: Bucket, scales: list[float] | None, keep: bool) -> None:
        wire, host = self._wire, None if self._has_shards else self._host
        shard = self._state.shard(bucket) if host is None else host.weights(bucket)
        joined = wire.empty(bucket, bucket.dtype if scales is None else torch.uint8)
        if scales is not None:
            weights = shard.to(self.device, non_blocking=True).to(bucket.dtype)
            pending = wire.gather(bucket, kernels.to_fp8(bucket, weights, scales), joined)
        elif host is not None:
            pending = host.upload(lambda: wire.gather(bucket, shard, joined))
        else:
            pending = wire.gather(bucket, shard, joined)
        if keep:
            self._arriving[gather].append((bucket, lambda: wire.unpack(bucket, pending())))
        else:
            pending()

    def _activate(self, bucket: Bucket) -> None:
        if self._host is None:
            self._state.activate(bucket)

    def _finish_reduces(self) -> None:
        self._reduces.finish()
        if self._host is not None:
            self._host.synchronize()

    def _measure(self, params: list[int]) -> Tensor:
        self._finish_reduces()
        self._reduces.held.clear()  # of a window that was dropped
        self._fetch_own_norms(fetch := Fetch())
        sums = self._sum_norms(params, fetch)
        own, self._own_norms, self._norms = self._own_norms, [], None
        return torch.cat([*(norms() for norms in own), sums])

    def _fetch_own_norms(self, fetch: Fetch) -> None:
        if self._reduces.own_norms:
            self._own_norms.append(fetch.add(torch.stack(self._reduces.own_norms)))
            self._reduces.own_norms = []

    def _fetch_norms(self, params: list[int], fetch: Fetch) -> None:
        """Unless they are known, as after the script has clipped."""
        places = self.layout.params
        params = [param for param in params if places[param].stop > places[param].start]
        if params and (self._norms is None or not set(params) <= set(self._norms[0])):
            norms = kernels.norms(self._state.pieces(params, "grad"))
            self._norms = params, fetch.add(torch.stack(norms))

    def _sum_norms(self, params: list[int], fetch: Fetch) -> Tensor:
        self._fetch_norms(params, fetch)
        known = (
            dict(zip(self._norms[0], self._norms[1]().tolist(), strict=True)) if self._norms else {}
        )
        return torch.tensor([known.get(p, 0) for p in params], dtype=torch.float32, device="cpu")

    def _upload(self, bucket: Bucket) -> None:
        """Starts to copy this rank's weights to where they are gathered from, if that is there."""
        host, in_place = (
            self._host,
            bucket.is_joined_as_gathered if bucket.kept else self._has_shards,
        )
        if host is not None and in_place and bucket.index not in self._uploads:
            target = self._state.shard(bucket)

            def start() -> Pending:
                target.copy_(host.weights(bucket), non_blocking=True)
                return lambda: target

            self._uploads[bucket.index] = host.upload(start)

    def _publish(self, buckets: list[Bucket]) -> None:
        state, wire, gathers = self._state, self._wire, deque[tuple[Bucket, Pending]]()
        for bucket in buckets:
            self._upload(bucket)
            uploaded = self._uploads.pop(bucket.index, lambda: None)()
            if bucket.kept and bucket.cut is not None:
                is_on_host = self._host is not None and uploaded is None
                shard = self._host.weights(bucket) if is_on_host else state.shard(bucket)  # type: ignore[union-attr]
                in_place = bucket.is_joined_as_gathered
                joined = (
                    state.buffer(bucket, "weight") if in_place else wire.empty(bucket, bucket.dtype)
                )
                gathers.append((bucket, wire.gather(bucket, shard, joined)))
            while len(gathers) > (_PUBLISHED_AHEAD if bucket is not buckets[-1] else 0):
                done, pending = gathers.popleft()
                joined = pending()
                if not done.is_joined_as_gathered:
                    torch._foreach_copy_(state.whole(done), wire.unpack(done, joined))
