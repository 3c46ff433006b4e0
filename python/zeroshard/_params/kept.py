"""The parameters that stay whole. They are plain views, so only checksums show a write to them."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import _core
from .._bridge.fetch import Fetch
from .._bridge.layout import Bucket
from .._bridge.tensors import export, fingerprint, forbid, with_own_storage
from .._executors.base import Executor
from .._ranks.world import World
from .parameter import held_on

_SAMPLES = 64  # for each parameter


@dataclass(eq=False)
class _Region:
    buffer: Tensor
    buckets: list[Bucket]
    # As the engine left it. There is none where the weights are the masters themselves.
    checksum: Tensor | None = None


def tie_error(first: str, second: str) -> RuntimeError:
    return RuntimeError(
        f"the parameters {first} and {second} now share memory; tie them before initialize, or "
        "assign a clone"
    )


class KeptParams:
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        executor: Executor,
        names: list[str],
        params: list[nn.Parameter],
    ) -> None:
        self._world, self._core, self._names, self._params = world, core, names, params
        self._is_offloaded = executor.offloaded
        self._regions = [_Region(*region) for region in executor.regions()]
        self._region_of: dict[int, _Region] = {}
        self._buffers: dict[int, Tensor] = {}
        for region in self._regions:
            for bucket in region.buckets:
                for place, tensor in zip(bucket.params, executor.kept(bucket), strict=True):
                    self._region_of[place.index] = region
                    self._buffers[place.index] = place.typed(tensor)
        # The model's aliases of the buffers.
        self.views = {index: with_own_storage(tensor) for index, tensor in self._buffers.items()}

    def changed(self, params: Iterable[int]) -> None:
        """The engine has written ``params``."""
        own = [index for index in params if index in self.views]
        torch.autograd.graph.increment_version([self._params[index] for index in own])
        for region in {self._region_of[index] for index in own}:
            if region.buffer.dtype != torch.float32 or self._is_offloaded:
                region.checksum = fingerprint(region.buffer)

    def sync_writes(self, for_step: bool, fetch: Fetch) -> None:
        assigned = [
            i for i, own in self.views.items() if self._params[i].data_ptr() != own.data_ptr()
        ]
        if assigned:
            self._check_untied()
        # All are read first, since in a swap each is another's old `data`.
        old = {self.views[index].data_ptr() for index in assigned}
        for index, value in [(index, self._assigned(index, old)) for index in assigned]:
            self._take(index, value)

        watched = []
        for region in self._regions:
            compared = [bucket for bucket in region.buckets if self._is_compared(bucket, for_step)]
            if compared or region.checksum is not None:
                now = fingerprint(region.buffer)
                before = None if region.checksum is None else fetch.add(region.checksum)
                watched.append((region, compared, before, fetch.add(now)))
                region.checksum = None if before is None else now
        fingerprints = []
        for region, compared, before, after in watched:
            if before is not None and not torch.equal(before(), after()):
                for place in (place for bucket in region.buckets for place in bucket.params):
                    whole = export(place.flat(self.views[place.index]))
                    self._world.run(self._core.adopt(place.index, whole))
            number = hash(tuple(after().tolist()))
            fingerprints += [(bucket.index, number) for bucket in compared]
        self._core.set_fingerprints(fingerprints)

    def samples(self) -> list[Tensor]:
        """Some bytes of the weights that are their own masters. A write to all of a weight, as when
        it is perturbed or swapped, changes them."""
        own = [r for r in self._regions if r.checksum is None or any(b.frozen for b in r.buckets)]
        counts = [_SAMPLES * sum(len(bucket.params) for bucket in r.buckets) for r in own]
        return [
            r.buffer[:: len(r.buffer) // count | 1].clone().view(torch.uint8)
            for r, count in zip(own, counts, strict=True)
        ]

    def _is_compared(self, bucket: Bucket, for_step: bool) -> bool:
        """Whether differences between the ranks' copies would be lost."""
        is_used = not for_step or any(self._params[p.index].requires_grad for p in bucket.params)
        return is_used and bucket.cut is not None and self._world.size > 1

    def _check_untied(self) -> None:
        first: dict[int, int] = {}
        for index in (index for index in self.views if self._params[index].numel()):
            if (other := first.setdefault(self._params[index].data_ptr(), index)) != index:
                raise tie_error(self._names[other], self._names[index])

    def _assigned(self, index: int, addresses: set[int]) -> Tensor:
        param, old, name = self._params[index], self.views[index], self._names[index]
        value = held_on(old.device, param.data)
        if (value.shape, value.dtype, value.device) != (old.shape, old.dtype, old.device):
            raise RuntimeError(
                f"the parameter {name} changed its shape, dtype or device after initialize; "
                "change the model before initialize"
            )
        return value.clone() if value.untyped_storage().data_ptr() in addresses else value

    def _take(self, index: int, value: Tensor) -> None:
        """After ``param.data = value``. The script may still have the old ``data`` as a backup."""
        param, name = self._params[index], self._names[index]
        storage = self.views[index].untyped_storage()
        if hasattr(storage, "_swap_data_ptr_"):
            storage._swap_data_ptr_(storage.clone())
        else:
            forbid(storage, f"this data of {name} was overwritten; clone it before that")
        param.data = self.views[index] = with_own_storage(self._buffers[index]).copy_(value)
