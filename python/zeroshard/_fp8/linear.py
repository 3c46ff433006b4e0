"""The FP8 linear layer, and the switch that turns FP8 on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .._bridge.tensors import PlainTensors, forbid
from .._executors.casts import E4M3, Cast, product
from .._params.handle import EngineHandle
from .._params.loan import Borrower, Loan, stand_in
from .._params.sharded import in_backward
from .table import GRAD, INPUT, WEIGHT, Scaling, Table
from .traced import Borrowed, TracedProduct, ticket_for

_enabled: ContextVar[bool | None] = ContextVar("zeroshard.fp8", default=None)
# Whether `autocast` was entered inside a compiled module, after its layers had read the switch.
_switch = {"is_stale": False}


@contextmanager
def autocast(enabled: bool = True) -> Iterator[None]:
    """Turns FP8 on or off for the forward passes in a ``with`` block.

    Outside any block it is on if the config has ``zeroshard.fp8.enabled``. Backward follows its
    forward, inside the block or not.
    """
    token, was_stale, _switch["is_stale"] = _enabled.set(enabled), _switch["is_stale"], True
    try:
        yield
    finally:
        _switch["is_stale"] = was_stale
        _enabled.reset(token)


class Link:
    """A layer's row in a table."""

    def __init__(self, table: Table, param: int, has_engine: bool) -> None:
        self.table, self.param, self.has_engine = table, param, has_engine
        self._ends_in: int | None = None
        self.ticket = ticket_for(table, param)
        self._stand_ins: tuple[Tensor, Tensor] | None = None

    def stand_ins(self, handle: EngineHandle) -> tuple[Tensor, Tensor]:
        """Two tensors of the weight's shape that take no memory: zeros, and an unreadable one."""
        if self._stand_ins is None:
            like = handle.placeholder
            with PlainTensors():
                zeros, unreadable = (like.new_zeros(()).expand(like.shape) for _ in range(2))
                self._stand_ins = zeros.detach(), unreadable.detach()
            forbid(
                unreadable.untyped_storage(),
                f"a compiled module uses {handle.name} outside its FP8 layer, where it is gathered "
                "only in FP8; leave that layer out with the filter of zeroshard.fp8.convert",
            )
        return self._stand_ins

    def note_backward(self) -> None:
        """An engine's ``step`` ends a micro-step. Without one, the end of backward does."""
        task = torch._C._current_graph_task_id()
        if not self.has_engine and self._ends_in != task:
            self._ends_in = task
            torch.autograd.Variable._execution_engine.queue_callback(self.table.advance_alone)


# Not an attribute, so that a copy or a pickle of a layer doesn't take its engine along.
links: WeakKeyDictionary["Linear", Link] = WeakKeyDictionary()


class Linear(nn.Linear, Borrower):
    """An ``nn.Linear`` whose input, weight and output gradient are cast to FP8 while that is on."""

    _was_on = False
    _borrowed: Borrowed | None = None

    @property
    def fp8_meta(self) -> dict[str, Scaling]:
        """A copy of the scaling state, under ``scaling_fwd`` and ``scaling_bwd``."""
        link = self._link()
        return link.table.meta(link.param)

    def _link(self) -> Link:
        if self not in links or links[self].table.device != self.weight.device:
            links[self] = Link(Table.alone(self.weight.device), 0, has_engine=False)
        return links[self]

    def _is_on(self) -> bool:
        if in_backward():  # a recomputation
            return self._was_on
        on = _enabled.get()
        on = self._link().table.on_by_default if on is None else on
        # Reentrant checkpointing runs its first pass with both kinds of gradient off.
        first_pass = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if torch.is_grad_enabled() or first_pass:
            self._was_on = on
        return on

    def _borrow(self, loan: Loan, is_on: bool) -> None:
        link, weight = self._link(), self.weight
        if not link.has_engine:
            return
        table, edge, values = link.table, weight, None
        if is_on and _is_sharded(weight):
            handle = weight._zeroshard  # type: ignore[attr-defined]
            values = loan.fp8_weight(handle, E4M3)
            zeros, unreadable = link.stand_ins(handle)
            edge = stand_in(weight, zeros.detach())
            loan.swap(self._parameters, "weight", unreadable)
            for tensor in (edge, values):  # as a parameter's shape is
                torch._dynamo.mark_static(tensor)
        scales, recipe = table.scales(link.param), (table.delayed, table.dtypes)
        borrowed = Borrowed(is_on, weight, edge, values, scales, link.ticket, *recipe)
        loan.swap(vars(self), "_borrowed", borrowed)
        loan.swap(_switch, "is_stale", False)

    def forward(self, input: Tensor) -> Tensor:
        borrowed = self._borrowed
        if borrowed is None or not torch.compiler.is_compiling() or _switch["is_stale"]:
            return self._eager(input)  # type: ignore[no-any-return]
        # PyTorch 2.11 fails if it learns a dynamic width only inside the product.
        if not borrowed.is_on or input.shape[-1] != self.in_features:
            return super().forward(input)
        return self._around(TracedProduct.apply, input, borrowed.edge, borrowed)

    @torch.compiler.disable
    def _eager(self, input: Tensor) -> Tensor:
        weight = self.weight if self._borrowed is None else self._borrowed.weight
        if not self._is_on():
            return nn.functional.linear(input, weight, self.bias)
        return self._around(_Product.apply, input, weight, self._link())

    def _around(
        self, multiply: Callable[..., Tensor], input: Tensor, weight: Tensor, state: object
    ) -> Tensor:
        device, dtype = input.device.type, input.dtype
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        trains = self.training and torch.is_grad_enabled()
        output = multiply(input.reshape(-1, input.shape[-1]), weight, state, dtype, trains)
        if self.bias is not None:
            output = output + self.bias.to(dtype)
        return output.view(*input.shape[:-1], self.out_features)


def _is_sharded(weight: Tensor) -> bool:
    return getattr(getattr(weight, "_zeroshard", None), "fp8_gather", None) is not None


def _cast_weight(link: Link, weight: Any) -> tuple[Cast, Tensor]:
    if _is_sharded(weight):
        return link.table.sharded_weight(link.param, weight._zeroshard.in_fp8())
    return link.table.cast(link.param, WEIGHT, weight)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, link: Link, dtype: torch.dtype, trains: bool
    ) -> Tensor:
        x, x_amax = link.table.cast(link.param, INPUT, rows)
        w, w_amax = _cast_weight(link, weight)
        ctx.link, ctx.amaxes, ctx.dtypes = link, (x_amax, w_amax), (rows.dtype, weight.dtype)
        if trains:  # even if no gradient comes this way
            _observe(ctx)
        # A sharded weight is gathered again, so that the graph doesn't keep the model.
        ctx.sharded = (weight, weight._version) if _is_sharded(weight) else None
        ctx.save_for_backward(*x, *(() if ctx.sharded else w))
        return product(x, w.t(), dtype, forward=True).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "an FP8 layer has no gradients of gradients; turn FP8 off for this pass"
            )
        link, saved = ctx.link, ctx.saved_tensors
        g, amax = link.table.cast(link.param, GRAD, grad)
        link.table.observe(link.param, GRAD, amax)
        _observe(ctx)
        link.note_backward()
        if ctx.sharded and ctx.sharded[0]._version != ctx.sharded[1]:
            raise RuntimeError("an FP8 layer's weight has changed since forward; run forward again")

        def weight() -> Cast:
            return _cast_weight(link, ctx.sharded[0])[0] if ctx.sharded else Cast(*saved[2:])

        factors: list[Callable[[], tuple[Cast, Cast]]]
        factors = [lambda: (g, weight()), lambda: (g.t(), Cast(*saved[:2]))]
        grads = [
            product(*pair(), dtype, forward=False).to(dtype) if needed else None
            for pair, dtype, needed in zip(factors, ctx.dtypes, ctx.needs_input_grad, strict=False)
        ]
        return *grads, None, None, None


def _observe(ctx: Any) -> None:
    """A maximum, so that seeing an amax again changes nothing."""
    for operand, amax in zip((INPUT, WEIGHT), ctx.amaxes, strict=True):
        ctx.link.table.observe(ctx.link.param, operand, amax)


def convertible(model: nn.Module) -> dict[str, nn.Linear]:
    """The plain linear layers whose sizes FP8 hardware takes."""
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) is nn.Linear and not (module.in_features % 16 or module.out_features % 16)
    }
