"""A tensor of full shape that stands for values which are spread over the ranks.

Norms and scaling by a number run on the shards. Any other operation gets a gathered copy, and what
it writes to that goes back to the owners.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._foreach_utils import _foreach_supported_types
from torch.utils._pytree import tree_leaves, tree_map_only

from .._bridge.libraries import standing_in
from .copies import Copies, NeedsElements
from .parameter import is_metadata, no_override


class Live:
    """Which values a tensor and its aliases stand for."""

    def __init__(self, source: Copies[Any], key: Any) -> None:
        # The garbage collector can't see into `param.grad`, so that must not keep the engine.
        self._source, self.key = weakref.ref(source), key
        self._expired: str | None = None

    def move_to(self, source: Copies[Any]) -> None:
        self._source = weakref.ref(source)

    def expire(self, message: str) -> None:
        self._expired = message

    @property
    def source(self) -> Copies[Any]:
        if self._expired or (source := self._source()) is None:
            raise RuntimeError(
                self._expired or "this tensor's engine is gone; clone it before that"
            )
        return source


class LiveTensor(Tensor):
    live: Live
    # Whether PyTorch's own tensor would be part of a graph.
    has_graph = False
    is_moment = False

    def __new__(cls, live: Live, like: Tensor) -> LiveTensor:
        tensor = Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )
        tensor.live = live
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if is_metadata(func) or name in ("is_contiguous", "stride"):
            with no_override():
                return func(*args, **kwargs)
        if name in ("__get__", "__set__") and func.__self__.__name__ == "data":  # type: ignore[attr-defined]
            name = "detach" if name == "__get__" else "assign"
        if name != "detach" and torch.is_grad_enabled():
            _check_no_graph(args)
        if name == "assign":
            return _assign(*args)
        if name in _ON_SHARDS and args:
            try:
                return _ON_SHARDS[name](name, *args, **kwargs)
            except NeedsElements:
                pass
        return _call_whole(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _call_whole(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.clone())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.clone())


# So that PyTorch clips a list of them with one call.
_foreach_supported_types.append(LiveTensor)  # type: ignore[arg-type]


def _call_whole(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, LiveTensor)]
    if not found:
        raise RuntimeError(
            f"{func} got a sharded tensor inside a container that zeroshard can't look into; "
            "pass a plain list or tuple"
        )
    sources = {tensor.live.source: None for tensor in found}
    for source in sources:
        source.take_writes()
    wholes = {t.live: t.live.source.whole(t.live.key) for t in found}
    args, kwargs = tree_map_only(LiveTensor, lambda t: wholes[t.live], (args, kwargs))
    # In-place operations and conversions that change nothing return their operand.
    operands = {id(wholes[tensor.live]): tensor for tensor in found}
    result = func(*args, **kwargs)
    if isinstance(result, dist.Work):  # its writes must be complete before they are taken over
        result.wait()
    if type(result) in (list, tuple):
        result = type(result)(operands.get(id(item), item) for item in result)
    result = operands.get(id(result), result)
    for source in sources:
        source.take_writes()
    return result


def _check_no_graph(args: tuple[Any, ...]) -> None:
    if any(isinstance(leaf, LiveTensor) and leaf.has_graph for leaf in tree_leaves(args)):
        raise RuntimeError(
            "param.grad keeps no graph, even after create_graph=True; differentiate what "
            "torch.autograd.grad returns, or read param.grad.detach()"
        )


def _assign(target: LiveTensor, value: Tensor) -> None:
    """``target.data = value``."""
    old = target.live
    if getattr(value, "live", None) is not old:
        target.detach().copy_(value.detach())
        target.live = Live(old.source, old.key)
        old.expire("this tensor's values were replaced; to keep them, clone it before that")


def _lives(tensors: Sequence[Any]) -> list[LiveTensor]:
    if not (lives := [tensor for tensor in tensors if isinstance(tensor, LiveTensor)]):
        raise NeedsElements
    return lives


def _detach(_: str, tensor: LiveTensor) -> Tensor:
    with no_override():
        return LiveTensor(tensor.live, tensor)


def _norm(name: str, tensors: Any, order: Any = None, *rest: Any, **options: Any) -> Any:
    is_list, dtype = name == "_foreach_norm", options.pop("dtype", None)
    order = options.pop("p", options.pop("ord", order))
    order = 2 if order is None or (order == "fro" and name == "norm") else order
    is_whole = all(value is None or value is False for value in (*rest, *options.values()))
    if not (is_whole and isinstance(order, Real) and float(order) > 0):
        raise NeedsElements
    tensors = tensors if is_list else [tensors]
    lives = _lives(tensors)
    values = [tensor.live.source.norm(tensor.live.key, float(order)) for tensor in lives]
    norms = iter(torch.tensor(values, dtype=torch.float32, device=lives[0].device))
    each = [
        next(norms).to(dtype or tensor.dtype)
        if isinstance(tensor, LiveTensor)
        else torch.linalg.vector_norm(tensor, order, dtype=dtype)
        for tensor in tensors
    ]
    return tuple(each) if is_list else each[0]


def _scale(name: str, tensors: Any, *operands: Any, **options: Any) -> Any:
    listed, factor = tensors if name.startswith("_foreach") else [tensors], None
    if options:
        raise NeedsElements
    if "zero" not in name:
        number = operands[0]
        is_number = type(number) is Tensor and number.numel() == 1 and not number.is_complex()
        if not (is_number or isinstance(number, Real)) or ("div" in name and number == 0):
            raise NeedsElements
        factor = 1 / float(number) if "div" in name else float(number)
    by_source = defaultdict[Copies[Any], list[Any]](list)
    for tensor in _lives(listed):
        by_source[tensor.live.source].append(tensor.live.key)
    for source, keys in by_source.items():
        source.scale(keys, factor)
    for tensor in listed:
        if not isinstance(tensor, LiveTensor):
            tensor.zero_() if factor is None else tensor.mul_(factor)
    return tensors


def _unscale(_: str, tensors: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """``GradScaler``'s call. The norms are the same on all ranks, so all skip or none."""
    if not all(t.live.source.is_complete() for t in tensors if isinstance(t, LiveTensor)):
        raise RuntimeError(
            "GradScaler would unscale this micro-batch's gradient again with the next; call it "
            "only after a window's last backward, or use fp16 in the config in its place"
        )
    norms = _norm("_foreach_norm", tensors, dtype=torch.float32)
    found_inf.masked_fill_(~torch.stack(norms).isfinite().all(), 1.0)
    _scale("_foreach_mul_", tensors, inverse)


def _to(_: str, tensor: LiveTensor, *targets: Any, **options: Any) -> Tensor:
    """Lightning moves every moment to the CPU after a run, which would gather them all."""
    devices = [type(target) is torch.device and target.type for target in targets]
    is_move = devices == ["cpu"] and options.keys() <= {"non_blocking"}
    if not (is_move and getattr(tensor, "is_moment", False) and standing_in()):
        raise NeedsElements
    return tensor


_ON_SHARDS: dict[str, Callable[..., Any]] = {
    "to": _to,
    "detach": _detach,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
    **dict.fromkeys(("norm", "linalg_vector_norm", "_foreach_norm"), _norm),
    **dict.fromkeys(("mul_", "div_", "zero_", "__imul__", "__idiv__", "__itruediv__"), _scale),
    **dict.fromkeys(("_foreach_mul_", "_foreach_div_", "_foreach_zero_"), _scale),
}
