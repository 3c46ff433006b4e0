"""The host executor, whose work is all in Rust."""

import torch
from torch import Tensor

from .. import _core
from .._bridge.layout import Bucket
from .._bridge.tensors import export, memory, view
from .._core import Request
from .base import Executor


class HostExecutor(Executor):
    def kept(self, bucket: Bucket) -> list[Tensor]:
        return _split(self._weights(bucket), bucket, bucket.dtype)

    def regions(self) -> list[tuple[Tensor, list[Bucket]]]:
        return [(view(self._weights(b), b.dtype), [b]) for b in self.layout.buckets if b.kept]

    def _weights(self, bucket: Bucket) -> _core.Buffer:
        buffer = self._core.stored(bucket.index, "weight")
        assert isinstance(buffer, _core.Buffer), "a kept bucket is never on disk"
        return buffer

    def submit(self, param: int, gradient: Tensor) -> None:
        self._world.run(self._core.gradient(param, export(gradient)))

    def piece(self, param: int, name: str) -> Tensor:
        place = self.layout.params[param]
        bucket = self.layout.buckets[place.bucket]
        if name == "master" and bucket.kept and bucket.dtype == torch.float32:  # stored gathered
            return self._stored(bucket.index, "weight")[place.offset :][place.start : place.stop]
        return super().piece(param, name)

    def carry_out(self, request: Request) -> Tensor | None:
        if not isinstance(request, Request.Gathered):
            return super().carry_out(request)
        bucket, in_fp8 = self.layout.buckets[request.bucket], self.layout.gathers[request.gather][1]
        tensors = _split(request.buffer, bucket, torch.uint8 if in_fp8 else bucket.dtype)
        self._arriving[request.gather].append((bucket, tensors.copy))
        return None


def _split(buffer: _core.Buffer, bucket: Bucket, dtype: torch.dtype) -> list[Tensor]:
    """Each parameter gets a storage of its own, so that saving one doesn't save its neighbours."""
    raw = memory(buffer)
    return [view(raw, dtype, p.offset, p.numel).view(p.shape) for p in bucket.params]
