"""A large embedding's gradient on the CPU, in pages that cost nothing where it is zero.

PyTorch fills a whole table with zeros in every backward, to then write a few rows. The gradient
here is as dense as that one, and has the same bits.
"""

import mmap
import sys
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

# From this size on glibc maps fresh pages for every allocation, and each faults when it is filled.
LARGE_BYTES = 32 << 20
# Maps the one page of zeros in all other places at once, and not a fault at a time.
_POPULATE_READ = 22

_dense_backward = torch.ops.aten.embedding_dense_backward


def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, *args: Any, **options: Any
) -> Any:
    """``torch.nn.functional.embedding``."""
    is_plain = (
        type(input) is Tensor
        and input.layout == torch.strided
        and not (input.is_nested or args or torch._C._are_functorch_transforms_active())
        and options.get("max_norm") is None
        and not (options.get("scale_grad_by_freq") or options.get("sparse"))
    )
    if is_plain and weight.is_cpu and weight.requires_grad and weight.nbytes >= LARGE_BYTES:
        return _Lookup.apply(input, weight, padding_idx)
    return torch.nn.functional.embedding(input, weight, padding_idx, *args, **options)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        # A view could not be changed in place afterwards.
        rows = torch.nn.functional.embedding(ids, weight, padding_idx).detach()
        ctx.save_for_backward(ids)
        ctx.count = len(weight)
        ctx.padding = -1 if padding_idx is None else padding_idx % ctx.count
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        [ids] = ctx.saved_tensors
        if torch.is_grad_enabled():  # for gradients of gradients
            return None, _dense_backward(grad, ids, ctx.count, ctx.padding, False), None
        rows, places = ids.unique(return_inverse=True)
        sums = _dense_backward(grad, places, len(rows), -1, False)
        sums[rows == ctx.padding] = 0
        pages = mmap.mmap(-1, ctx.count * grad.shape[-1] * grad.itemsize, mmap.MAP_PRIVATE)
        table = torch.frombuffer(pages, dtype=grad.dtype).view(ctx.count, -1).detach()
        table[rows] = sums
        if sys.platform == "linux":
            with suppress(OSError):  # before Linux 5.14
                pages.madvise(_POPULATE_READ)
        return None, table, None
