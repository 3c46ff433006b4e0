"""An FP8 layer's product as the compiler sees it: tensors in, and nothing that names the layer."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .._executors.casts import Cast, cast, product
from .table import GRAD, INPUT, SHARDED, WEIGHT, Table

_tables: WeakValueDictionary[int, Table] = WeakValueDictionary()


def ticket_for(table: Table, param: int) -> Tensor:
    """Names a layer by a tensor's values, so that all layers can share a graph."""
    _tables[id(table)] = table
    with torch.inference_mode(False):
        return torch.tensor([id(table), param], device="cpu")


def _observe(ticket: Tensor, amaxes: Tensor, scale: Tensor) -> Tensor:
    """Notes ``amaxes``, and passes ``scale`` on, so that a graph that needs it keeps this call.

    Seeing an amax again changes nothing, so the compiler may repeat it like a pure operation. A
    declared write to the table could be neither recomputed nor shared by forward and backward.
    """
    table, param = ticket.tolist()
    _tables[table].observe_first(param, amaxes)
    return scale.clone()


_library = torch.library.Library("zeroshard", "FRAGMENT")
_library.define("observe(Tensor ticket, Tensor amaxes, Tensor scale) -> Tensor")
_library.impl("observe", _observe, "CompositeExplicitAutograd")
torch.library.register_fake("zeroshard::observe", lambda _, __, scale: torch.empty_like(scale))


@dataclass
class Borrowed:
    """What a layer has for the length of a compiled call."""

    is_on: bool
    weight: Tensor  # for a part of the call that isn't compiled
    edge: Tensor  # takes the weight's gradient, and has its values unless `values` has
    values: Tensor | None  # of a sharded weight, as its owners cast them
    scales: Tensor
    ticket: Tensor
    delayed: bool
    dtypes: tuple[torch.dtype, ...]


class TracedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, own: Borrowed, dtype: torch.dtype, trains: bool
    ) -> Tensor:
        scales, formats = own.scales, own.dtypes
        x, x_amax = cast(rows, formats[INPUT], scales[INPUT] if own.delayed else None)
        if own.values is None:
            w, w_amax = cast(weight, formats[WEIGHT], scales[WEIGHT] if own.delayed else None)
        else:
            w, w_amax = Cast(own.values, scales[SHARDED]), scales[SHARDED + 1]
        amaxes = torch.stack([x_amax, w_amax])
        if trains:  # even if no gradient comes this way
            x = Cast(x.values, torch.ops.zeroshard.observe(own.ticket, amaxes, x.scale))
        ctx.save_for_backward(*x, *w, amaxes, scales, own.ticket)
        ctx.delayed, ctx.format = own.delayed, formats[GRAD]
        ctx.dtypes = rows.dtype, weight.dtype
        # PyTorch 2.11 gives zero gradients to an output that two operations have returned, as a
        # cast that changes nothing does. Inductor drops the copy.
        return product(x, w.t(), dtype, forward=True).to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, w, w_scale, amaxes, scales, ticket = ctx.saved_tensors
        g, amax = cast(grad, ctx.format, scales[GRAD] if ctx.delayed else None)
        amaxes = torch.cat([amaxes, amax[None]])
        g = Cast(g.values, torch.ops.zeroshard.observe(ticket, amaxes, g.scale))
        factors = [(g, Cast(w, w_scale)), (g.t(), Cast(x, x_scale))]
        needs = ctx.needs_input_grad[:2]
        grads = [
            product(*pair, dtype, forward=False).to(dtype) if needed else None
            for pair, dtype, needed in zip(factors, ctx.dtypes, needs, strict=True)
        ]
        return *grads, None, None, None
