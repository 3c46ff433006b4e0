"""Copies between the device and Rust's host buffers or files, on a stream for each direction."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._bridge.fetch import Fetch
from .._bridge.layout import Bucket
from .._bridge.tensors import export, view

# The sums that may be on their way down: about two units' worth.
_DOWNLOADS = 4


def _viewed(
    stored: _core.Buffer | _core.Disk, dtype: torch.dtype, count: int
) -> Tensor | _core.Disk:
    return view(stored, dtype, count=count) if isinstance(stored, _core.Buffer) else stored


class HostBuffers:
    def __init__(self, core: _core.Engine, buckets: list[Bucket], device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._has_streams = device.type != "cpu"
        self._up, self._down = self._module.Stream(), self._module.Stream()
        # Held until the main stream has waited for their copy. `record_stream` would leave it to
        # chance when their memory is free again.
        self._downloading: deque[tuple[Tensor, Any]] = deque()
        # A fetch that comes after every copy so far.
        self._covered_by: Fetch | None = None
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

    def grads(self, bucket: Bucket, run: slice) -> Tensor:
        """A part of this rank's sums, on the device."""
        if not isinstance(shard := self._grads[bucket.index], Tensor):
            count = run.stop - run.start
            return view(shard.read(4 * run.start, 4 * count), torch.float32).to(self._device)
        return shard[run].to(self._device, non_blocking=True)

    def accumulate(self, bucket: Bucket, sums: Tensor, runs: list[tuple[slice, bool]]) -> None:
        """Adds parts of ``sums``, which it may overwrite, to this rank's, or replaces those."""
        with self._on(self._down):
            for run, fresh in runs:
                part = sums[run] if fresh else sums[run].add_(self.grads(bucket, run))
                if isinstance(shard := self._grads[bucket.index], Tensor):
                    shard[run].copy_(part, non_blocking=True)
                else:
                    shard.write(4 * run.start, export(part))
        if self._has_streams:
            self._downloading.append((sums, self._down.record_event()))
            self._let_go(_DOWNLOADS)

    def _let_go(self, keep: int) -> None:
        while len(self._downloading) > keep:
            self._module.current_stream().wait_event(self._downloading[0][1])
            self._downloading.popleft()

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
                weakref.finalize(self, _unpin, [self._up, self._down], start).atexit = False

    def upload(self, start: Callable[[], Callable[[], Tensor]]) -> Callable[[], Tensor]:
        """Runs ``start`` beside the main stream. Returns its wait, which covers the copy too."""
        with self._on(self._up):
            pending = start()
        if not self._has_streams:
            return pending
        copied = self._up.record_event()

        def finish() -> Tensor:
            self._module.current_stream().wait_event(copied)
            return pending()

        return finish

    @contextmanager
    def _on(self, stream: Any) -> Iterator[None]:
        """Runs the block after what is queued so far, without holding up what follows."""
        self._covered_by = None
        if not self._has_streams:
            yield
            return
        stream.wait_stream(self._module.current_stream())
        with self._module.stream(stream):
            yield

    def finish_with(self, fetch: Fetch | None) -> None:
        """Orders the main stream, and so ``fetch``, after every copy."""
        if self._has_streams:
            self._let_go(0)
            self._module.current_stream().wait_stream(self._up)
            self._covered_by = fetch

    def synchronize(self) -> None:
        """Rust may touch the buffers once this returns."""
        if self._covered_by is None or not self._covered_by.has_waited:
            self._module.synchronize(self._device)
            self._downloading.clear()


def _unpin(streams: list[Any], start: int) -> None:
    """This may run inside another engine's pass, whose collectives it must not wait for."""
    for stream in streams:
        stream.synchronize()
    torch.cuda.cudart().cudaHostUnregister(start)
