"""Copies between the device and Rust's host buffers or files, on a side stream."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import _core
from .._bridge.layout import Bucket, Place
from .._bridge.tensors import export, view


def _viewed(
    stored: _core.Buffer | _core.Disk, dtype: torch.dtype, count: int
) -> Tensor | _core.Disk:
    return view(stored, dtype, count=count) if isinstance(stored, _core.Buffer) else stored


class HostBuffers:
    def __init__(self, core: _core.Engine, buckets: list[Bucket], device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()
        stored = [[core.stored(b.index, name) for b in buckets] for name in ("weight", "grad")]
        # By bucket: this rank's shard, or where that is on disk.
        self._weights = [_viewed(stored[0][b.index], b.dtype, b.shard_len) for b in buckets]
        self._grads = [_viewed(stored[1][b.index], torch.float32, b.shard_len) for b in buckets]

    def weights(self, bucket: Bucket) -> Tensor:
        """This rank's shard."""
        if isinstance(shard := self._weights[bucket.index], Tensor):
            return shard
        size = bucket.shard_len * bucket.dtype.itemsize
        return view(shard.read(0, size), bucket.dtype, count=bucket.shard_len)

    def accumulate(self, place: Place, piece: Tensor, fresh: bool) -> None:
        """Adds ``piece``, which it may overwrite, to this rank's sum for a parameter."""
        if isinstance(shard := self._grads[place.bucket], Tensor):
            total = place.in_shard(shard)
            if not fresh:
                piece += total.to(self._device, non_blocking=True)
            total.copy_(piece, non_blocking=True)
            return
        piece = piece.cpu()
        if not fresh:
            piece += view(shard.read(4 * place.at, piece.nbytes), torch.float32)
        shard.write(4 * place.at, export(piece))

    def pin(self, buckets: list[Bucket]) -> None:
        """Page-locks the buffers that are in use from the start, so that copies are asynchronous.

        CUDA refuses to lock a page twice, so each kind of buffer is locked as one range.
        """
        if self._device.type != "cuda":
            return
        cudart = torch.cuda.cudart()
        for shards in (self._weights, [self._grads[b.index] for b in buckets if not b.frozen]):
            if used := [shard for shard in shards if isinstance(shard, Tensor) and shard.numel()]:
                start = min(tensor.data_ptr() for tensor in used)
                end = max(tensor.data_ptr() + tensor.nbytes for tensor in used)
                torch.cuda.check_error(cudart.cudaHostRegister(start, end - start, 0))
                weakref.finalize(self, cudart.cudaHostUnregister, start).atexit = False

    @contextmanager
    def side_stream(self, source: Tensor) -> Iterator[None]:
        """Runs the block after what is queued so far, without holding up what follows."""
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            yield
        if not source.is_cpu:
            source.record_stream(self._stream)

    def synchronize(self) -> None:
        """Rust may touch the buffers once this returns."""
        self._module.synchronize(self._device)
