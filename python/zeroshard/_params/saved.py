"""Makes autograd save sharded weights by reference, so that a graph keeps no unit gathered."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .casts import original_of
from .handle import EngineHandle
from .parameter import ShardedParameter

_Geometry = tuple[torch.Size, tuple[int, ...], int]


class _Saved(NamedTuple):
    # The tensor, or for a weight a stand-in with its version counter.
    tensor: Tensor
    version: int
    handle: EngineHandle | None = None
    # The size, strides and offset of the saved view of the weight.
    geometry: _Geometry | None = None
    # For a view of a lent weight: its loan, its dtype, and whether it is of the FP8 bytes.
    lent: "tuple[Lent, torch.dtype, bool] | None" = None
    # For a view of a cast copy of the weight: its dtype.
    cast: torch.dtype | None = None


class Lent:
    """The weights that one call of a compiled module has as plain tensors, known by address."""

    def __init__(self) -> None:
        # Each tensor is held, so that no other can take its address.
        self.tensors: list[tuple[range, Tensor, EngineHandle, bool]] = []
        # Those that were saved, plain and in FP8. A compiled backward needs them all at once.
        self.saved: tuple[list[EngineHandle], list[EngineHandle]] = ([], [])

    def add(self, tensor: Tensor, handle: EngineHandle, in_fp8: bool) -> None:
        start = tensor.data_ptr()
        self.tensors.append((range(start, start + tensor.nbytes), tensor, handle, in_fp8))

    def pack(self, tensor: Tensor) -> _Saved | None:
        if type(tensor) is not Tensor or tensor.is_nested or not torch._C._has_storage(tensor):
            return None
        address = tensor.data_ptr()
        for span, whole, handle, in_fp8 in self.tensors:
            if address in span and (tensor.device, tensor.itemsize) == (
                whole.device,
                whole.itemsize,
            ):
                self.saved[in_fp8].append(handle)
                geometry = (
                    tensor.size(),
                    tensor.stride(),
                    (address - span.start) // whole.itemsize,
                )
                how = (self, tensor.dtype, in_fp8)
                return _Saved(handle.versioned, handle.versioned._version, handle, geometry, how)
        return None


_loans: list[Lent] = []


@contextmanager
def recognising(lent: Lent) -> Iterator[None]:
    _loans.append(lent)
    try:
        yield
    finally:
        _loans.remove(lent)
        lent.tensors.clear()


def saving_by_reference() -> AbstractContextManager[object]:
    """Only the innermost hooks count, so the user's own, or activation checkpointing's, win."""
    innermost = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    is_taken = innermost is not None and innermost(True) is not None
    if is_taken or not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


@contextmanager
def saving_parameters_themselves() -> Iterator[None]:
    """Suspends our hooks, under which an ``autograd.Function`` gets back only a weight's values.

    A library that gathers a weight for such a function does so again in its backward.
    """
    autograd: Any = torch._C._autograd
    innermost = getattr(autograd, "_top_saved_tensors_default_hooks", lambda _: None)(True)
    if are_ours := innermost is not None and innermost[0] is _pack:
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        if are_ours:
            autograd._push_saved_tensors_default_hooks(_pack, _unpack)


@torch.compiler.disable
def _pack(tensor: Tensor) -> _Saved:
    weight: Any = tensor if issubclass(type(tensor), ShardedParameter) else tensor._base
    if issubclass(type(weight), ShardedParameter) and type(weight._zeroshard) is EngineHandle:
        handle = weight._zeroshard
        versioned = handle.versioned
        if weight is tensor:
            return _Saved(versioned, versioned._version, handle)
        if tensor.dtype == versioned.dtype:
            geometry = (tensor.size(), tensor.stride(), int(tensor.storage_offset()))
            return _Saved(versioned, versioned._version, handle, geometry)
    elif type(tensor) is Tensor and tensor.is_floating_point():
        weight = original_of(tensor if weight is None else weight)
        if issubclass(type(weight), ShardedParameter) and type(weight._zeroshard) is EngineHandle:
            handle, geometry = (
                weight._zeroshard,
                (tensor.size(), tensor.stride(), int(tensor.storage_offset())),
            )
            return _Saved(
                handle.versioned, handle.versioned._version, handle, geometry, None, tensor.dtype
            )
    for lent in _loans:
        if (saved := lent.pack(tensor)) is not None:
            return saved
    # Detached, or an output would keep its own graph alive for ever.
    return _Saved(tensor.detach(), tensor._version)


# Selective checkpointing refuses to run under a user's hooks, and passes over those with this mark.
vars(_pack).update(_checkpoint_internal=True, _user_hooks=None)


@torch.compiler.disable
def _unpack(saved: _Saved) -> Tensor:
    tensor, version, handle, geometry, lent, cast = saved
    # Autograd makes this check only for tensors that it saved without hooks.
    if tensor._version != version:
        what = (
            f"the parameter {handle.name}" if handle else f"a tensor of shape {list(tensor.shape)}"
        )
        raise RuntimeError(
            f"{what}, which is needed for gradient computation, has been modified by an inplace "
            "operation or a step since forward; run forward again, or work on a clone"
        )
    if handle is None:
        return tensor
    if lent is not None and geometry is not None:
        return _unpack_lent(handle, geometry, *lent)
    handle.owner.use([handle])
    assert handle.gathered is not None
    whole = handle.gathered if cast is None else handle.gathered.to(cast, copy=True)
    return whole.detach() if geometry is None else whole.as_strided(*geometry)


def _unpack_lent(
    handle: EngineHandle, geometry: _Geometry, lent: Lent, dtype: torch.dtype, in_fp8: bool
) -> Tensor:
    owner: Any = handle.owner
    owner.use_both(*lent.saved)
    whole = handle.fp8_bytes if in_fp8 else handle.gathered
    assert whole is not None
    size, strides, offset = geometry
    return whole.view(dtype).as_strided(size, strides, int(whole.storage_offset()) + offset)
