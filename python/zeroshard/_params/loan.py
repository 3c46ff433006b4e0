"""Lends modules plain tensors in place of their sharded parameters, for compiled code to read."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .._bridge.tensors import PlainTensors
from .handle import EngineHandle
from .parameter import ShardedParameter, no_override
from .saved import Lent, recognising
from .sharded import ShardedParams

_ABSENT = object()


class Borrower(nn.Module):
    """An FP8 layer, which needs more than its parameters, and takes its weight as bytes."""

    def _is_on(self) -> bool:
        raise NotImplementedError

    def _borrow(self, loan: "Loan", is_on: bool) -> None:
        raise NotImplementedError


class _StandIn(torch.autograd.Function):
    """A tensor whose gradient is the parameter's. A view would lead the compiler to its base."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, values: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return values[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


def stand_in(param: Tensor, values: Tensor) -> Tensor:
    return _StandIn.apply(param, [values])  # type: ignore[no-any-return]


class Loan(ExitStack):
    """What has been changed for the length of one call. Closing it changes that back."""

    def __init__(self) -> None:
        super().__init__()
        self._weights: dict[EngineHandle, tuple[Tensor, int]] = {}
        self._lent = Lent()

    def swap(self, place: dict[str, Any], key: str, value: object) -> None:
        old, place[key] = place.get(key, _ABSENT), value

        def restore() -> None:
            if place.get(key) is value:
                place.pop(key) if old is _ABSENT else place.update({key: old})

        self.callback(restore)

    def lend(self, sharded: ShardedParams, modules: Iterable[nn.Module]) -> None:
        """Gathers all that ``modules`` need at once, and gives it to them."""
        slots, in_fp8, borrowers = [], [], []
        for module in modules:
            is_on = isinstance(module, Borrower) and module._is_on()
            if isinstance(module, Borrower):
                borrowers.append((module, is_on))
            for name, param in module._parameters.items():
                handle = param._zeroshard if issubclass(type(param), ShardedParameter) else None  # type: ignore[union-attr]
                if not isinstance(handle, EngineHandle) or handle.owner is not sharded:
                    continue
                if is_on and name == "weight" and handle.fp8_gather is not None:
                    in_fp8.append(handle)
                else:
                    slots.append((module, name, handle))
        if slots or in_fp8:
            sharded.use_both([handle for *_, handle in slots], in_fp8)
            self.enter_context(recognising(self._lent))
        for module, name, handle in slots:
            self.swap(module._parameters, name, self._weight(handle))
        for module, is_on in borrowers:
            module._borrow(self, is_on)

    def _weight(self, handle: EngineHandle) -> Tensor:
        if handle not in self._weights:
            values = handle.detached()
            self._lent.add(values, handle, in_fp8=False)
            self._weights[handle] = stand_in(handle.param, values), values.data_ptr()
        return self._weights[handle][0]

    def fp8_weight(self, handle: EngineHandle, dtype: torch.dtype) -> Tensor:
        assert handle.fp8_bytes is not None
        with PlainTensors(), no_override():
            values = handle.fp8_bytes.view(dtype).detach()
        self._lent.add(values, handle, in_fp8=True)
        return values

    def watch(self) -> None:
        """Makes even a write that passes by the version counter show, at the cost of checksums."""
        for handle in self._weights:
            handle.watch()

    def has_writes(self) -> bool:
        for handle, (tensor, address) in self._weights.items():
            if tensor.data_ptr() != address:
                raise RuntimeError(
                    f"the parameter {handle.name} is sharded, and a compiled module replaced its "
                    "data; write in place under torch.no_grad(), or don't compile that module"
                )
        return any(handle.is_written() for handle in self._weights)
