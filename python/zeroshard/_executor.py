"""What the front end needs of an executor, and the host executor, whose work is all in Rust."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from . import _core
from ._plan import Bucket, Plan
from ._tensors import memory, on_host, pointer, view
from ._world import World

# Waits for a bucket, and returns its parameters. Called once.
Gathered = Callable[[], list[Tensor]]


class Executor(Protocol):
    offloaded: bool
    """Whether the masters are apart from the weights that the model sees, even in fp32."""

    def kept(self, bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
        """The buffer of a bucket that stays whole, and its parameters as views of it."""

    def fetch(self, buckets: list[Bucket]) -> dict[int, Gathered]:
        """Starts gathering sharded buckets."""

    def submit(self, gradients: dict[int, Tensor]) -> None:
        """Adds gradients of one unit to the window."""

    def master_and_grad(self, param: int) -> tuple[Tensor, Tensor]:
        """This rank's flat pieces, for an optimizer that we have no kernel for."""

    def update(self, params: list[int], grad_scale: float) -> None:
        """Runs the kernels of the step under way, and casts the new masters."""


class HostExecutor:
    offloaded = False

    def __init__(self, world: World, core: _core.Engine, plan: Plan) -> None:
        self._run, self._core, self._plan = world.run, core, plan

    def kept(self, bucket: Bucket) -> tuple[Tensor, list[Tensor]]:
        buffer = self._core.bucket_buffers(bucket.index)[0]
        return view(buffer, bucket.dtype), _split(buffer, bucket)

    def fetch(self, buckets: list[Bucket]) -> dict[int, Gathered]:
        buffers = self._run(self._core.gather([bucket.index for bucket in buckets]))
        return {b.index: _split(buffers[b.index], b).copy for b in buckets}

    def submit(self, gradients: dict[int, Tensor]) -> None:
        dense = {param: on_host(gradient) for param, gradient in gradients.items()}
        self._run(self._core.reduce([(param, pointer(grad)) for param, grad in dense.items()]))

    def master_and_grad(self, param: int) -> tuple[Tensor, Tensor]:
        master, grad = self._core.piece_buffers(param)
        return view(master, torch.float32), view(grad, torch.float32)

    def update(self, params: list[int], grad_scale: float) -> None:
        self._run(self._core.run_kernels())


def _split(buffer: _core.Buffer, bucket: Bucket) -> list[Tensor]:
    """Each parameter gets a storage of its own, so that saving one doesn't save its neighbours."""
    raw = memory(buffer.address, buffer.size, buffer)
    return [view(raw, bucket.dtype, p.offset, p.numel).view(p.shape) for p in bucket.params]
