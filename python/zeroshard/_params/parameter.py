"""A parameter whose elements are spread over the ranks, and that gathers them when it is used.

It keeps its identity, shape and dtype. Between uses its data can't be read. An operation
never gets the parameter itself, but an alias of the gathered weights: what autograd saves then
stays right however early the unit is released.
"""

from __future__ import annotations

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .._bridge.libraries import standing_in
from .._bridge.tensors import DTYPE_NAMES, forbid
from .._cpu.embedding import embedding
from .casts import call_on, cast_ahead

no_override = torch._C.DisableTorchFunctionSubclass

_LARGE = 1 << 20  # elements
# Functions that don't look at the elements.
_METADATA = frozenset(
    """
    __dir__ __hash__ __len__ _is_view
    _has_compatible_shallow_copy_type dim element_size empty_like
    full_like get_device is_complex is_conj is_floating_point is_inference is_neg is_same_size
    ndimension nelement new_empty new_full new_ones new_zeros numel ones_like rand_like
    randn_like register_hook register_post_accumulate_grad_hook requires_grad_ result_type
    retain_grad size zeros_like
    """.split()  # noqa: SIM905
)
# The properties that do.
_VALUES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"})
_UNTRACED = (torch.detach, Tensor.detach, Tensor.numpy)
_RESHAPING = frozenset({"resize_", "resize_as_", "t_", "transpose_", "squeeze_"})


class Owner(Protocol):
    """An engine, or ``zero.Init``."""

    device: torch.device

    def use(self, handles: list[Any], in_fp8: bool = False) -> None:
        """Makes sure that the parameters of ``handles`` have their values."""


class Handle(ABC):
    """What a sharded parameter asks when it is used."""

    owner: Owner
    name: str
    # What the last state dict got for it.
    deferred: weakref.ref[Deferred] | None = None

    @abstractmethod
    def parameter(self) -> nn.Parameter: ...

    @abstractmethod
    def assign(self, value: Tensor) -> None:
        """``param.data = value``."""

    @abstractmethod
    def refuse(self, reason: str) -> NoReturn: ...

    def watch(self) -> None:  # noqa: B027
        """The values are handed to something that can write without a trace."""

    def alias(self) -> Tensor:
        with torch._C._DisableFuncTorch(), no_override():
            alias = self.parameter()[...]
        if alias.numel() >= _LARGE and alias.grad_fn is not None:
            alias.grad_fn.register_hook(_without_base)
        return alias


def _without_base(grads: tuple[Tensor | None], _: object) -> tuple[Tensor] | None:
    """Autograd adds a tied weight's second gradient in place only if the first is no view."""
    return None if grads[0] is None or grads[0].requires_grad else (grads[0].detach(),)


def placeholder(name: str, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """What a parameter holds between uses. A read that bypasses ``__torch_function__`` raises."""
    nan = (
        torch.full((), torch.nan, dtype=dtype, device=device)
        if dtype in DTYPE_NAMES
        else torch.empty((), dtype=dtype, device=device)
    )
    expanded = nan.expand(shape)
    forbid(
        nan.untyped_storage(),
        f"the parameter {name} is sharded, and this call reads it without gathering it; pass it "
        "param.view_as(param), or make the call inside zeroshard.zero.GatheredParameters",
    )
    return expanded


def held_on(device: torch.device, value: Tensor) -> Tensor:
    """Lightning moves a model to the CPU after a run, and may then still save or test it."""
    return value.to(device) if standing_in() and value.is_cpu else value


class ShardedParameter(nn.Parameter):
    _zeroshard: Handle

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if is_metadata(func):
            with no_override():
                return func(*args, **kwargs)
        if name in ("is_contiguous", "stride"):
            return func(torch.empty(args[0].shape, device="meta"), *args[1:], **kwargs)
        if func in (torch.autograd.grad, torch.autograd.backward):
            # They name parameters, and the backward that they start must still gather.
            return func(*_replace(args, _edge), **_replace(kwargs, _edge))
        if name == "__set__":
            return None if args[1] is args[0] else args[0]._zeroshard.assign(args[1])
        if name in _RESHAPING and isinstance(args[0], ShardedParameter):
            args[0]._zeroshard.refuse(f"{name} would change its shape or storage")
        if name == "__get__" and _is_data(func):
            func = torch.detach
        if func is nn.functional.embedding:
            func = embedding
        return _call_gathered(func, args, kwargs)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """It is the one write that PyTorch doesn't pass to ``__torch_function__``."""
        self._zeroshard.refuse("set_ would replace its storage")

    @torch.compiler.disable
    def detach(self) -> Tensor:
        """Libraries take ``state_dict()`` for its names, since DeepSpeed's costs nothing."""
        if standing_in() and _is_for_state_dict():
            return Deferred.of(self)
        return torch.detach(self)

    def as_subclass(self, cls: Any) -> Any:
        return self.view_as(self).as_subclass(cls)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), self._plain())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def _plain(self) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)


def _is_for_state_dict() -> bool:
    """Whether ``Module.state_dict`` has called ``detach``, through the compiler's wrapper."""
    return sys._getframe(3).f_code is nn.Module._save_to_state_dict.__code__


class Deferred(Tensor):
    """A sharded parameter's ``detach()``, which it turns into when its elements are first used."""

    _param: ShardedParameter

    @classmethod
    def of(cls, param: ShardedParameter) -> Deferred:
        # A tied weight's keys share one, so that they still share memory once it is gathered.
        handle = param._zeroshard
        if handle.deferred is not None and isinstance(earlier := handle.deferred(), cls):
            return earlier
        like = placeholder(handle.name, list(param.shape), param.dtype, param.device)
        tensor = Tensor._make_subclass(cls, like)
        tensor._param, handle.deferred = param, weakref.ref(tensor)
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if is_metadata(func):
            with no_override():
                return func(*args, **kwargs)
        for tensor in tree_leaves((args, kwargs)):
            if type(tensor) is Deferred:
                value = torch.detach(tensor._param)
                del tensor._param
                tensor.__class__, tensor.data = Tensor, value  # type: ignore[assignment]
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.clone())  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.detach(self._param).clone().__reduce_ex__(protocol)


@cache
def sharded_class(original: type[nn.Parameter]) -> type[ShardedParameter]:
    if original is nn.Parameter:
        return ShardedParameter
    return type(original.__name__, (ShardedParameter, original), {})


def is_metadata(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return func.__self__.__name__ not in _VALUES
    return name in _METADATA


def _is_data(getter: Any) -> bool:
    """``.data`` is served by ``detach``, whose writes show in the parameter's version."""
    return bool(getter.__self__.__name__ == "data")


def _is_collective(func: Callable[..., Any]) -> bool:
    return (getattr(func, "__module__", None) or "").startswith("torch.distributed")


def _edge(param: ShardedParameter) -> Any:
    with no_override():
        return torch.autograd.graph.get_gradient_edge(param)


def _replace(value: Any, swap: Callable[[ShardedParameter], Any]) -> Any:
    if issubclass(type(value), ShardedParameter):  # a parameter's `isinstance` runs in Python
        return swap(value)
    if type(value) is dict:
        return {key: _replace(item, swap) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_replace(item, swap) for item in value])
    return value


def _call_gathered(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found: list[ShardedParameter] = []
    _replace(args, found.append)
    _replace(kwargs, found.append)
    if not found:
        raise RuntimeError(
            f"{func} got a sharded parameter inside a container that zeroshard can't look into; "
            "pass a plain list or tuple"
        )
    by_owner: dict[Owner, list[Handle]] = {}
    for param in found:
        by_owner.setdefault(param._zeroshard.owner, []).append(param._zeroshard)
    # NumPy and collectives write to what these give them without a trace in the version counter.
    is_watched = func in _UNTRACED or _is_collective(func)
    aliases: dict[Handle, Tensor] = {}
    for owner, handles in by_owner.items():
        owner.use(handles)
        for handle in handles:
            aliases[handle] = cast_ahead(func, handle.parameter(), handle.alias())
            if is_watched:
                handle.watch()

    def swap(param: ShardedParameter) -> Tensor:
        return aliases[param._zeroshard]

    result = call_on(found, func, _replace(args, swap), _replace(kwargs, swap))
    # In-place operations and conversions that change nothing return their operand.
    return next((param for param in found if swap(param) is result), result)
