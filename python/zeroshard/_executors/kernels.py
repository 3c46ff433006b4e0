"""The built-in optimizers on a torch device, with one fused or foreach call per operation.

Each takes lists of fp32 pieces that share their scalars, and mirrors a kernel in Rust.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._bridge.layout import Bucket
from .device_state import DeviceState


class Batch:
    """The pieces and scalars of a ``Batch`` of Rust's."""

    def __init__(
        self,
        state: DeviceState,
        fields: dict[str, Any],
        params: list[int],
        moments: list[list[Tensor]],
    ) -> None:
        hyper, self.moments = fields["hyper"], moments
        self.weights, self.grads = state.pieces(params, "master"), state.pieces(params, "grad")
        self.lr, self.weight_decay = hyper["lr"], hyper["weight_decay"]
        self.count, self.step_size = fields["count"], fields["step_size"]
        [(self.rule, self.options)] = hyper["rule"].items()

    def add_decay(self, to: list[Tensor], factor: float = 1) -> None:
        if self.weight_decay:
            torch._foreach_add_(to, self.weights, alpha=factor * self.weight_decay)


def norms(tensors: list[Tensor], order: float = 2) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=torch.float32)) if tensors else []


def amaxes(pieces: list[Tensor], dtypes: list[torch.dtype]) -> Tensor:
    """On the host, and rounded as the pieces would be in ``dtypes``."""
    found = norms([piece for piece in pieces if piece.numel()], math.inf)
    values = iter(torch.stack(found).cpu() if found else ())
    zero = torch.zeros((), dtype=torch.float32, device="cpu")
    pairs = zip(pieces, dtypes, strict=True)
    return torch.stack(
        [next(values).to(dtype).float() if p.numel() else zero for p, dtype in pairs]
    )


def to_fp8(bucket: Bucket, shard: Tensor, scales: list[float]) -> Tensor:
    """The bytes of a shard in E4M3, with a scale for each parameter, as Rust gives them."""
    wide, top = shard.to(torch.float32, copy=True), torch.finfo(torch.float8_e4m3fn).max
    torch._foreach_mul_([place.in_shard(wide) for place in bucket.params], scales)
    values = torch.where(shard.isfinite(), wide.clamp_(-top, top), torch.nan)
    return values.to(torch.float8_e4m3fn).view(torch.uint8)


def _runs(state: DeviceState, fields: dict[str, Any]) -> Iterator[Batch]:
    """All of a batch, or with narrow moments a bucket at a time."""
    for params in state.runs(fields["params"], fields["moments"]):
        with state.opened(params, fields["moments"], fields["count"]) as moments:
            yield Batch(state, fields, params, moments)


def update(state: DeviceState, fields: dict[str, Any]) -> None:
    """Applies the step. It scales the gradients in place, and Lamb overwrites them."""
    if "Lamb" in fields["hyper"]["rule"]:
        b = Batch(state, fields, fields["params"], [])
        torch._foreach_mul_(b.grads, fields["trusts"])
        torch._foreach_add_(b.weights, b.grads, alpha=-b.step_size)
        return
    for b in _runs(state, fields):
        if b.rule == "Adam":
            _adam(b, fields["grad_scale"], **b.options)
        else:
            torch._foreach_mul_(b.grads, fields["grad_scale"])
            _RULES[b.rule](b, **b.options)


def lamb_moments(state: DeviceState, fields: dict[str, Any]) -> Tensor:
    """Leaves the updates in place of the gradients. Returns the norms of each weight and update."""
    for b in _runs(state, fields):
        torch._foreach_mul_(b.grads, fields["grad_scale"])
        _lamb(b, **b.options)
    b = Batch(state, fields, fields["params"], [])
    return torch.stack([torch.stack(norms(b.weights)), torch.stack(norms(b.grads))], dim=1)


def _adam(
    b: Batch, scale: float, betas: list[float], eps: float, decoupled: bool, bias_correction: bool
) -> None:
    # After very many steps the corrections are 1. The kernel divides by its scale as it reads.
    numbers = (b.count if bias_correction else 1e9, 1 / scale if scale else math.inf)
    count, divisor = (b.weights[0].new_full((), number) for number in numbers)
    (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
        *(b.weights, b.grads, b.moments[0], b.moments[1], [], [count] * len(b.weights)),
        lr=b.lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=b.weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )


def _sgd(b: Batch, momentum: float, dampening: float, nesterov: bool) -> None:
    if momentum:
        share = 1 if b.count == 1 else 1 - dampening
        torch._foreach_mul_(b.moments[0], momentum)
        torch._foreach_add_(b.moments[0], b.grads, alpha=share)
        b.add_decay(b.moments[0], share)
    if nesterov or not momentum:
        b.add_decay(b.weights, -b.step_size)
        torch._foreach_add_(b.weights, b.grads, alpha=-b.step_size)
    if momentum:
        factor = momentum if nesterov else 1
        torch._foreach_add_(b.weights, b.moments[0], alpha=-b.step_size * factor)


def _adagrad(b: Batch, eps: float, lr_decay: float, initial_accumulator: float) -> None:
    if b.weight_decay:
        b.grads = list(torch._foreach_add(b.grads, b.weights, alpha=b.weight_decay))
    sums = b.moments[0]
    if b.count == 1:
        torch._foreach_add_(sums, initial_accumulator)
    torch._foreach_addcmul_(sums, b.grads, b.grads)
    roots = torch._foreach_sqrt(sums)
    torch._foreach_add_(roots, eps)
    torch._foreach_addcdiv_(b.weights, b.grads, roots, -b.step_size)


def _lion(b: Batch, betas: list[float]) -> None:
    averages = b.moments[0]
    signs = torch._foreach_lerp(averages, b.grads, 1 - betas[0])
    torch._foreach_sign_(signs)
    torch._foreach_mul_(b.weights, 1 - b.lr * b.weight_decay)
    torch._foreach_add_(b.weights, signs, alpha=-b.step_size)
    torch._foreach_lerp_(averages, b.grads, 1 - betas[1])


def _lamb(b: Batch, betas: list[float], eps: float, eps_inside_sqrt: bool, **_: Any) -> None:
    averages, squares, updates = b.moments[0], b.moments[1], b.grads
    torch._foreach_lerp_(averages, b.grads, 1 - betas[0])
    torch._foreach_mul_(squares, betas[1])
    torch._foreach_addcmul_(squares, b.grads, b.grads, 1 - betas[1])
    roots = torch._foreach_add(squares, eps if eps_inside_sqrt else 0.0)
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, 0.0 if eps_inside_sqrt else eps)
    torch._foreach_copy_(updates, averages)
    torch._foreach_div_(updates, roots)
    b.add_decay(updates)


def _muon(b: Batch, momentum: float, **_: Any) -> None:
    torch._foreach_lerp_(b.moments[0], b.grads, 1 - momentum)


_RULES: dict[str, Callable[..., None]] = {
    "Sgd": _sgd,
    "Adagrad": _adagrad,
    "Lion": _lion,
    "Muon": _muon,
}
