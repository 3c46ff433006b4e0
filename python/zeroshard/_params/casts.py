"""Recognises a cast copy of a sharded weight, as autocast makes, so that it can be made again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# Autocast casts their operands on every device.
_PRODUCTS = {
    *(functional.linear, functional.conv1d, functional.conv2d, functional.conv3d),
    *(torch.addmm, torch.mm, torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__),
}
_MARK = "_zeroshard_cast_of"


def cast_ahead(func: Callable[..., Any], param: Tensor, alias: Tensor) -> Tensor:
    """A frozen weight's cast would have no graph to know it by, so it is made here, and marked."""
    kind = alias.device.type
    if func not in _PRODUCTS or alias.requires_grad or not torch.is_autocast_enabled(kind):
        return alias
    if not alias.is_floating_point() or (cast := alias.to(torch.get_autocast_dtype(kind))) is alias:
        return alias
    vars(cast)[_MARK] = param
    return cast


def original_of(copy: Tensor) -> Tensor | None:
    """The leaf whose elements ``copy`` has in the same order in memory, in another dtype."""
    if copy.is_inference() or copy._version != 0:
        return None
    if (node := copy.grad_fn) is None or not node.name().startswith("ToCopy"):
        return vars(copy).get(_MARK)
    source: Any = node.next_functions[0][0]
    is_transposed = False
    while source is not None and source.name().startswith(("AliasBackward", "TBackward")):
        is_transposed ^= source.name().startswith("TBackward")
        source = source.next_functions[0][0]
    if (leaf := getattr(source, "variable", None)) is None or leaf.device != copy.device:
        return None
    # A cast may have been asked for another order in memory.
    like = copy.t() if is_transposed else copy
    return leaf if like.shape == leaf.shape and like.is_contiguous() else None
