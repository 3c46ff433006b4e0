"""Carries out the engine's commands with torch calls. Only the step waits for the device."""

import json
from array import array
from collections import deque
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._executor import Gathered
from .._fp8.cast import E4M3, cast
from .._plan import Bucket, Plan
from .._tensors import DTYPES, memory, to_bytes, view
from .._world import World
from .offload import HostBuffers
from .state import DeviceState
from .update import RULES, Batch
from .wire import Pending, Wire


class TorchExecutor:
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        plan: Plan,
        device: torch.device,
        settings: dict[str, Any],
    ) -> None:
        self._run, self._plan, self._device = world.run, plan, device
        self._core = core
        offloads = [settings["offload_optimizer"], settings["offload_param"]]
        self.offloaded = offloads != ["none", "none"]
        self._in_flight = 1 if settings["overlap_comm"] else 0
        self._wire = Wire(world, device)
        self._state = DeviceState(plan, device, sharded_weights=offloads[1] == "none")
        self._host = HostBuffers(core, plan.buckets, device) if self.offloaded else None
        if self._host and any(o != "none" and o.get("cpu", {}).get("pin_memory") for o in offloads):
            self._host.pin(plan.buckets)
        for bucket in plan.buckets:
            if not bucket.frozen:
                self.activate(bucket.index)
        self._gathered: dict[int, Pending] = {}
        self._gradients: dict[int, Tensor] = {}
        self._held: dict[int, Tensor] = {}
        self._reducing: deque[tuple[Pending, Bucket, list[tuple[int, bool]]]] = deque()
        # Parameters with the norms of this rank's own gradients, which say whose overflowed.
        self._own_norms: list[tuple[list[int], Tensor]] = []

    # The calls of the front end.

    def kept(self, bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
        return self._state.weights[bucket.index], self._state.whole(bucket)

    def fetch(self, buckets: list[Bucket]) -> dict[int, Gathered]:
        self._run(self._core.gather([bucket.index for bucket in buckets]))
        return {b.index: partial(self._unpack, b, self._gathered.pop(b.index)) for b in buckets}

    def _unpack(self, bucket: Bucket, pending: Pending) -> list[Tensor]:
        return self._wire.unpack(bucket, pending())

    def submit(self, gradients: dict[int, Tensor]) -> None:
        self._gradients = gradients
        try:
            self._run(self._core.reduce([(param, None) for param in gradients]))
        finally:
            self._gradients = {}

    def master_and_grad(self, param: int) -> tuple[Tensor, Tensor]:
        if self._host is None:
            return self._state.piece(param, "weight"), self._state.piece(param, "grad")
        master, grad = self._core.piece_buffers(param)
        return view(master, torch.float32), view(grad, torch.float32)

    def update(self, params: list[int], grad_scale: float) -> None:
        if self._host is not None:
            self._run(self._core.run_kernels())
            return
        for batch in json.loads(self._core.batches()):
            hyper, pieces = batch["hyper"], partial(self._pieces, batch["params"])
            torch._foreach_mul_(pieces("grad"), grad_scale)
            [(rule, options)] = hyper["rule"].items()
            arguments = Batch(
                weights=pieces("weight"),
                grads=pieces("grad"),
                moment=lambda index, pieces=pieces: pieces(f"moment{index}"),  # type: ignore[misc]
                lr=hyper["lr"],
                weight_decay=hyper["weight_decay"],
                count=batch["count"],
                step_size=batch["step_size"],
                trust_ratios=partial(self._trust_ratios, batch["params"]),
            )
            RULES[rule](arguments, **options)
        self._state.cast_masters(params)

    def _pieces(self, params: list[int], slot: str) -> list[Tensor]:
        return [self._state.piece(param, slot) for param in params]

    def _trust_ratios(self, params: list[int], *kinds: list[Tensor]) -> list[float]:
        norms = torch.stack([_norms(tensors) for tensors in kinds], dim=1).tolist()
        ratios: list[float] = self._run(
            self._core.trust_ratios(list(zip(params, norms, strict=True)))
        )
        return ratios

    # The commands of the engine: `Executor` in Rust says what each must do.

    def gather(self, index: int, wants: bool) -> None:
        self._gather(self._plan.buckets[index], self._shard(index), wants)

    def gather_fp8(self, index: int, scales: list[float], wants: bool) -> None:
        bucket, shard = self._plan.buckets[index], self._shard(index)
        narrow = torch.zeros_like(shard, dtype=torch.uint8)
        for place, scale in zip(bucket.params, scales, strict=True):
            factor = torch.full((), scale, dtype=torch.float32, device=self._device)
            values = cast(place.in_shard(shard), E4M3, factor)[0].values
            place.in_shard(narrow).copy_(values.view(torch.uint8))
        self._gather(bucket.as_fp8(), narrow, wants)

    def _gather(self, bucket: Bucket, shard: Tensor, wants: bool) -> None:
        pending = self._wire.gather(bucket, shard)
        if wants:
            self._gathered[bucket.index] = pending
        else:
            pending()

    def amaxes(self, params: list[int]) -> list[bytes]:
        pieces = [self._state.weight_pieces[param] for param in params]
        amaxes = [piece.abs().amax() if piece.numel() else piece.new_zeros(()) for piece in pieces]
        return [to_bytes(torch.stack([amax.float() for amax in amaxes]))]

    def _shard(self, index: int) -> Tensor:
        bucket = self._plan.buckets[index]
        if self._host is not None and (bucket.kept or index not in self._state.weights):
            return self._host.weights(bucket).to(self._device, non_blocking=True)
        return self._state.shard(bucket)

    def hold(self, param: int, factor: float, fresh: bool) -> None:
        gradient = self._gradients[param]
        if fresh:
            self._held[param] = gradient.to(torch.float32, copy=True).mul_(factor)
        else:
            self._held[param].add_(gradient, alpha=factor)

    def reduce(
        self, index: int, sums: list[tuple[int, bool]], own: list[tuple[int, float, bool]]
    ) -> None:
        bucket = self._plan.buckets[index]
        self.activate(index)
        joined = self._wire.empty(bucket, torch.float32)
        if len(own) < len(bucket.params):
            joined.zero_()
        if own:
            params = [param for param, _, _ in own]
            _, factor, held = own[0]
            grads = [self._held.pop(p) if held else self._gradients[p] for p in params]
            self._own_norms.append((params, _norms(grads)))
            places = [self._plan.params[param] for param in params]
            self._wire.pack(bucket, joined, dict(zip(places, grads, strict=True)))
            if factor != 1:
                joined.mul_(factor)
        self._reducing.append((self._wire.reduce(bucket, joined), bucket, sums))
        while len(self._reducing) > self._in_flight:
            self._accumulate(*self._reducing.popleft())

    def _accumulate(self, pending: Pending, bucket: Bucket, sums: list[tuple[int, bool]]) -> None:
        shard = pending()
        with self._host.side_stream(shard) if self._host else nullcontext():
            for param, fresh in sums:
                place = self._plan.params[param]
                piece = place.in_shard(shard)
                if self._host is None:
                    total = self._state.piece(param, "grad")
                    total.copy_(piece) if fresh else total.add_(piece)
                else:
                    self._host.accumulate(place, piece, fresh)

    def activate(self, index: int) -> None:
        if self._host is None:
            self._state.activate(self._plan.buckets[index])

    def settle(self) -> None:
        """Finishes the reductions that are under way."""
        while self._reducing:
            self._accumulate(*self._reducing.popleft())
        if self._host is not None:
            self._host.synchronize()

    def measure(self, params: list[int]) -> list[bytes]:
        self.settle()
        norms = to_bytes(_norms(self._pieces(params, "grad"))) if params else b""
        own, self._own_norms = self._own_norms, []
        finite = torch.cat([norms for _, norms in own]).isfinite().tolist() if own else []
        senders = (param for params, _ in own for param in params)
        faults = [param for param, is_finite in zip(senders, finite, strict=True) if not is_finite]
        return [norms, array("I", faults).tobytes()]

    def publish(self, indices: list[int]) -> None:
        gathers: deque[tuple[Bucket, Pending]] = deque()
        for index in indices:
            bucket = self._plan.buckets[index]
            if bucket.kept and (bucket.cut is not None or self._host is not None):
                gathers.append((bucket, self._wire.gather(bucket, self._shard(index))))
            elif self._host is not None and index in self._state.weights:
                self._state.weights[index].copy_(self._host.weights(bucket), non_blocking=True)
            while len(gathers) > (self._in_flight if index != indices[-1] else 0):
                bucket, pending = gathers.popleft()
                torch._foreach_copy_(self._state.whole(bucket), self._unpack(bucket, pending))
        if self._host is not None:
            self._host.synchronize()

    def read(self, param: int, slot: str, address: int) -> None:
        piece = self._state.piece(param, slot)
        view(memory(address, 4 * piece.numel()), torch.float32).copy_(piece)

    def write(self, param: int, slot: str, source: tuple[int, int, str]) -> None:
        values = view(memory(*source[:2]), DTYPES[source[2]])
        self._state.piece(param, slot).copy_(values)
        if slot == "weight":
            self._state.cast_masters([param])


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32))
