"""Recognises the copy that autocast makes of a sharded weight, so that it can be made again.

Only a copy made inside an operation counts. One that the script has seen may have been edited.
"""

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

# The sharded parameters of the operation under way, by id, if autocast is on.
_operands: list[set[int]] = []


def cast_ahead(func: Callable[..., Any], param: Tensor, alias: Tensor) -> Tensor:
    """A frozen weight's cast would have no graph to know it by, so it is made here, and marked."""
    kind = alias.device.type
    if func not in _PRODUCTS or alias.requires_grad or not torch.is_autocast_enabled(kind):
        return alias
    if not alias.is_floating_point() or (cast := alias.to(torch.get_autocast_dtype(kind))) is alias:
        return alias
    vars(cast)[_MARK] = param
    return cast


def call_on(params: list[Any], func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _operands.append(set(map(id, params)) if torch._C._is_any_autocast_enabled() else set())
    try:
        return func(*args, **kwargs)
    finally:
        _operands.pop()


def original_of(copy: Tensor) -> Tensor | None:
    """The parameter whose elements ``copy`` has in the same order in memory, in another dtype."""
    if not (_operands and _operands[-1]) or copy.is_inference() or copy._version != 0:
        return None
    if (node := copy.grad_fn) is None or not node.name().startswith("ToCopy"):
        return vars(copy).get(_MARK)
    source: Any = node.next_functions[0][0]
    while source is not None and source.name().startswith("AliasBackward"):
        source = source.next_functions[0][0]
    leaf: Any = getattr(source, "variable", None)
    if id(leaf) not in _operands[-1]:
        return None
    is_alike = (copy.shape, copy.device) == (leaf.shape, leaf.device) and copy.is_contiguous()
    return leaf if is_alike else None
