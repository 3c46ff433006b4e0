"""Notices an optimizer making fewer numbers out of many, which on a piece gives other numbers."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_SELECTING = ("new_", "index", "masked_select", "nonzero")
# The last operations of a check that all is finite, which it always is.
_FINITE = ("isfinite", "isnan", "isinf", "mul", "bitwise_not", "bitwise_or", "logical_not")


class Reductions(TorchDispatchMode):
    found: str | None = None
    """The first such operation."""
    _last = ""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or an optimizer's compiled step would run uncompiled

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        is_check = name in ("all", "any") and self._last in _FINITE and args[0].dtype == torch.bool
        self._last = name
        if not (self.found or is_check or func.is_view or name.startswith(_SELECTING)):
            sizes = [size for size in _sizes(args) if size > 1]
            is_paired = name.startswith(("_foreach_", "_fused_")) and not name.endswith(
                ("norm", "_max", "powsum")
            )
            if sizes and not is_paired and min(_sizes(result), default=min(sizes)) < min(sizes):
                self.found = name
        return result


def _sizes(value: Any) -> list[int]:
    return [t.numel() if torch.is_tensor(t) else 1 for t in tree_leaves(value) if t is not None]
