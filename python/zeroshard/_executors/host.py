"""The host executor, whose work is all in Rust."""

import torch
from torch import Tensor

from .. import _core
from .._bridge.layout import Bucket
from .._bridge.tensors import export, memory, view
from .._core import Request
from .base import Executor


class HostExecutor(Executor):
    def kept(self, bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
        buffer = self._core.stored(bucket.index, "weight")
        assert isinstance(buffer, _core.Buffer), "a kept bucket is never on disk"
        return view(buffer, bucket.dtype), _split(buffer, bucket, bucket.dtype)

    def submit(self, param: int, gradient: Tensor) -> None:
        self._world.run(self._core.gradient(param, export(gradient)))

    def master_and_grad(self, param: int) -> tuple[Tensor, Tensor]:
        master, grad = super().master_and_grad(param)
        place = self.layout.params[param]
        bucket = self.layout.buckets[place.bucket]
        if bucket.kept and bucket.dtype == torch.float32:  # stored gathered, for the model
            master = self._stored(bucket.index, "weight")[place.offset :][place.start : place.stop]
        return master, grad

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
