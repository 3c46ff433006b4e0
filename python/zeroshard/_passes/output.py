"""Lets a plain ``loss.backward()`` reach the engine, where the engine has to run it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._params.parameter import ShardedParameter


class Output(Tensor):
    """A 16-bit model's output, or a tensor that is computed from one and needs gradients."""

    run_backward: Callable[..., None]

    @classmethod
    def mark(cls, value: Any, run_backward: Callable[..., None]) -> Any:
        for leaf in tree_leaves(value):
            if type(leaf) is Tensor and leaf.grad_fn is not None:
                # In place, because an alias would part it from its hooks and its `retain_grad`.
                leaf.__class__ = cls
                leaf.run_backward = run_backward  # type: ignore[attr-defined]
        return value

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if any(issubclass(kind, ShardedParameter) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        marked: list[Any] = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls]
        if not marked:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        run_backward = marked[0].run_backward
        # Not by turning overrides off: a backward that starts here must still gather weights.
        for tensor in marked:
            tensor.__class__ = Tensor
        try:
            if func is Tensor.backward:
                return run_backward(*args, **kwargs)
            result = func(*args, **kwargs)
        finally:
            for tensor in marked:
                tensor.__class__ = cls
        return cls.mark(result, run_backward)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)
