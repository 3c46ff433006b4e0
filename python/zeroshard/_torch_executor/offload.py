"""Copies between the device and Rust's host buffers or files, on a side stream."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import _core
from .._plan import Bucket, Place
from .._tensors import on_host, pointer, view


class HostBuffers:
    def __init__(self, core: _core.Engine, buckets: list[Bucket], device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()
        buffers = [core.bucket_buffers(bucket.index) for bucket in buckets]
        self._weights = [view(buffers[b.index][0], b.dtype, count=b.shard_len) for b in buckets]
        self._grads = [view(own[1], torch.float32) for own in buffers]
        # What has a file is not in the buffers.
        files = [core.bucket_files(bucket.index) for bucket in buckets]
        self._weight_files, self._grad_files = [own[0] for own in files], [own[1] for own in files]

    def weights(self, bucket: Bucket) -> Tensor:
        """This rank's shard."""
        if (file := self._weight_files[bucket.index]) is None:
            return self._weights[bucket.index]
        size = bucket.shard_len * bucket.dtype.itemsize
        return view(file.read(0, size), bucket.dtype, count=bucket.shard_len)

    def accumulate(self, place: Place, piece: Tensor, fresh: bool) -> None:
        """Adds ``piece``, which it may overwrite, to this rank's sum for a parameter."""
        if (file := self._grad_files[place.bucket]) is None:
            total = place.in_shard(self._grads[place.bucket])
            if not fresh:
                piece += total.to(self._device, non_blocking=True)
            total.copy_(piece, non_blocking=True)
            return
        piece = on_host(piece)
        if not fresh:
            piece += view(file.read(4 * place.at, piece.nbytes), torch.float32)
        file.write(4 * place.at, pointer(piece))

    def pin(self, buckets: list[Bucket]) -> None:
        """Page-locks the buffers that are in use from the start, so that copies are asynchronous.

        CUDA refuses to lock a page twice, so each kind of buffer is locked as one range.
        """
        if self._device.type != "cuda":
            return
        cudart = torch.cuda.cudart()
        weights = [self._weights[b.index] for b in buckets if not self._weight_files[b.index]]
        trained = [b.index for b in buckets if not b.frozen and not self._grad_files[b.index]]
        for tensors in (weights, [self._grads[index] for index in trained]):
            if used := [tensor for tensor in tensors if tensor.numel()]:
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
