"""Tensors as views of Rust's memory, and as pointers for Rust."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import _core

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# Prime, so that swapping two rows of a matrix moves their words to other columns.
_COLUMNS = 251


def memory(address: int, size: int, owner: object = None) -> Any:
    """``size`` bytes at ``address``, as a buffer that keeps ``owner`` alive."""
    raw: Any = (ctypes.c_char * size).from_address(address)
    raw.owner = owner
    return raw


def view(raw: Any, dtype: torch.dtype, offset: int = 0, count: int | None = None) -> Tensor:
    """A flat tensor over ``count`` elements of a buffer, from element ``offset`` on."""
    if isinstance(raw, _core.Buffer):
        raw = memory(raw.address, raw.size, raw)
    if count is None:
        count = len(raw) // dtype.itemsize
    if count == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(raw, dtype=dtype, count=count, offset=offset * dtype.itemsize)


def on_host(tensor: Tensor) -> Tensor:
    """``tensor`` in a form that has a pointer. It is copied only if it must be."""
    dtype = tensor.dtype if tensor.dtype in DTYPE_NAMES else torch.float32
    dense = tensor.detach().to("cpu", dtype).contiguous()
    # A tensor that is mapped from a file may start at any byte.
    return dense.clone() if dense.data_ptr() % dense.itemsize else dense


def pointer(tensor: Tensor) -> tuple[int, int, str]:
    """Rust reads this memory, so keep ``tensor`` alive until the task has ended."""
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise RuntimeError("only a contiguous CPU tensor has a pointer")
    return tensor.data_ptr(), tensor.nbytes, DTYPE_NAMES[tensor.dtype]


def empty_bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def freed(size: int) -> None:
    """Returns a large tensor's pages to the system. glibc would keep and seldom reuse them."""
    if size >= 1 << 20 and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def to_bytes(tensor: Tensor) -> bytes:
    tensor = tensor.detach().cpu().contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def from_bytes(data: bytes) -> Tensor:
    return view(bytearray(data), torch.uint8)


def checksum(tensor: Tensor) -> Tensor:
    """Changes with nearly any write, also one that a version counter doesn't see."""
    halves = tensor.view(-1).view(torch.int16)
    whole = halves.numel() // (4 * _COLUMNS) * (4 * _COLUMNS)
    sums = halves[whole:]
    if whole:
        sums = torch.cat([halves[:whole].view(torch.int64).view(-1, _COLUMNS).sum(0), sums])
    return (sums * torch.arange(1, 2 * len(sums) + 1, 2, device=tensor.device)).sum()


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Makes ordinary tensors, whatever mode or function transform the caller is in."""
    with torch._C._DisableFuncTorch(), torch.inference_mode(False), torch.no_grad():
        yield
