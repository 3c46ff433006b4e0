"""Makes autograd save sharded weights by reference, so that a graph keeps no unit gathered."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .handle import EngineHandle
from .parameter import ShardedParameter


class _Saved(NamedTuple):
    # The tensor, or for a weight a stand-in with its version counter.
    tensor: Tensor
    version: int
    handle: EngineHandle | None = None
    # The size, strides and offset of the saved view of the weight.
    geometry: tuple[torch.Size, tuple[int, ...], int] | None = None


def saving_by_reference() -> AbstractContextManager[object]:
    """Only the innermost hooks count, so the user's own, or activation checkpointing's, win."""
    innermost = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    is_taken = innermost is not None and innermost(True) is not None
    if is_taken or not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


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
    # Detached, or an output would keep its own graph alive for ever.
    return _Saved(tensor.detach(), tensor._version)


# Selective checkpointing refuses to run under a user's hooks, and passes over those with this mark.
vars(_pack).update(_checkpoint_internal=True, _user_hooks=None)


def _unpack(saved: _Saved) -> Tensor:
    tensor, version, handle, geometry = saved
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
    handle.owner.use([handle])
    assert handle.gathered is not None
    return handle.gathered.detach() if geometry is None else handle.gathered.as_strided(*geometry)
