"""Copies between the device and Rust's host buffers, on a side stream."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import _core
from .._plan import Bucket
from .._tensors import view


class HostBuffers:
    def __init__(self, core: _core.Engine, buckets: list[Bucket], device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()
        buffers = [core.bucket_buffers(bucket.index) for bucket in buckets]
        self.weights = [view(buffers[b.index][0], b.dtype, count=b.shard_len) for b in buckets]
        self.grads = [view(own[1], torch.float32) for own in buffers]

    def pin(self, buckets: list[Bucket]) -> None:
        """Page-locks the buffers that are in use from the start, so that copies are asynchronous.

        CUDA refuses to lock a page twice, so each kind of buffer is locked as one range.
        """
        if self._device.type != "cuda":
            return
        cudart = torch.cuda.cudart()
        for tensors in (self.weights, [self.grads[b.index] for b in buckets if not b.frozen]):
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
