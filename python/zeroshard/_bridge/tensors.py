"""Tensors as views of Rust's memory, and as capsules for Rust."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .. import _core

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# By their names in safetensors.
STORED_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
STORED_NAMES = {dtype: name for name, dtype in STORED_DTYPES.items()}
_EXPORTED = {*DTYPE_NAMES, torch.uint8}
# Prime, so that swapping two rows of a matrix moves their words to other columns.
_COLUMNS = 251
FINGERPRINT_ROW = 8 * _COLUMNS


def memory(owner: _core.Buffer | Tensor) -> Any:
    """The bytes of a buffer or of a contiguous CPU tensor, in an object that keeps them alive."""
    if isinstance(owner, Tensor):
        assert owner.is_cpu and owner.is_contiguous()
        raw: Any = (ctypes.c_char * owner.nbytes).from_address(owner.data_ptr())
    else:
        raw = (ctypes.c_char * owner.size).from_address(owner.address)
    raw.owner = owner
    return raw


def view(raw: Any, dtype: torch.dtype, offset: int = 0, count: int | None = None) -> Tensor:
    """A flat tensor over ``count`` elements of a buffer, from element ``offset`` on."""
    if isinstance(raw, _core.Buffer):
        raw = memory(raw)
    if count is None:
        count = len(raw) // dtype.itemsize
    if count == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(raw, dtype=dtype, count=count, offset=offset * dtype.itemsize)


def export(tensor: Tensor) -> object:
    """The elements of ``tensor`` as a DLPack capsule for Rust. They are copied only if need be."""
    dtype = tensor.dtype if tensor.dtype in _EXPORTED else torch.float32
    if tensor._is_zerotensor():  # as some derivatives are: it has no storage
        tensor = torch.zeros(tensor.shape, dtype=dtype, device="cpu")
    flat = tensor.detach().to("cpu", dtype).resolve_neg().contiguous().view(-1)
    # A tensor that is mapped from a file may start at any byte.
    return torch._C._to_dlpack(flat.clone() if flat.data_ptr() % flat.itemsize else flat)


def empty_bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def freed(size: int) -> None:
    """Returns a large tensor's pages to the system. glibc would keep and seldom reuse them."""
    if size >= 1 << 20 and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def export_bytes(tensor: Tensor) -> object:
    """The same for the bytes of a tensor of any dtype."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return export(flat.view(torch.uint8) if flat.numel() else empty_bytes(0))


def to_bytes(tensor: Tensor) -> bytes:
    return bytes(memory(tensor.detach().cpu().contiguous()))


def from_bytes(data: bytes) -> Tensor:
    return view(bytearray(data), torch.uint8)


def forbid(storage: torch.UntypedStorage, message: str) -> bool:
    """Makes every access to ``storage`` raise ``message``. Returns whether PyTorch can do that."""
    if setter := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        setter(storage._cdata, message)
    return setter is not None


def with_own_storage(tensor: Tensor) -> Tensor:
    """An alias of a contiguous tensor, whose storage has just its elements."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    storage: Any = tensor.untyped_storage()[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def checksum(tensor: Tensor) -> Tensor:
    """Changes with nearly any write, also one that a version counter doesn't see."""
    if tensor.is_cpu:
        return torch.tensor(_core.checksum(export_bytes(tensor)), device="cpu")
    flat = tensor.view(-1)
    halves = flat.view(torch.int16) if flat.itemsize > 1 else flat.view(torch.uint8).short()
    whole = halves.numel() // (4 * _COLUMNS) * (4 * _COLUMNS)
    sums = halves[whole:]
    if whole:
        sums = torch.cat([halves[:whole].view(torch.int64).view(-1, _COLUMNS).sum(0), sums])
    return (sums * torch.arange(1, 2 * len(sums) + 1, 2, device=tensor.device)).sum()


def fingerprint(buffer: Tensor) -> Tensor:
    """A checksum in one operation. On a device the bytes must fill rows of ``FINGERPRINT_ROW``."""
    if buffer.is_cpu:
        return checksum(buffer)
    return buffer.view(torch.int64).view(-1, _COLUMNS).sum(0)


class PlainTensors(torch._C._InferenceMode):
    """Makes ordinary tensors in a ``with`` block, whatever mode or transform the caller is in.

    Dispatch modes don't see it, or selective checkpointing would expect its work in both passes.

    These guards act as they are made. The base class restores the grad mode and all dispatch keys,
    and the others end with the object. An ``__exit__`` in Python could be interrupted at its start.
    """

    def __init__(self) -> None:
        c = torch._C
        try:
            super().__init__(False)
            self._guards: tuple[object, ...] = (c._DisableFuncTorch(), c._DisableTorchDispatch())
            c._set_grad_enabled(False)
        except BaseException:
            self._guards = ()
            self.__exit__(None, None, None)
            raise


@contextmanager
def traceable() -> Iterator[None]:
    """Lets the compiler use fake tensors inside ``PlainTensors``. The caller's modes stay out."""
    c, keys = torch._C, torch._C.DispatchKey
    with (
        _disable_current_modes(),
        c._SetExcludeDispatchKeyGuard(keys.Python, False),
        c._SetExcludeDispatchKeyGuard(keys.PythonTLSSnapshot, False),
    ):
        yield
