"""Muon on torch tensors. ``Matrix`` and ``Route`` in Rust say who does what."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._cpu.matmul import has_native_matmul
from .device_state import DeviceState

Fields = dict[str, Any]
# From some values, and the lengths that go to and come from each rank, gives those that came.
AllToAll = Callable[[Tensor, list[int], list[int]], Tensor]

# On a CPU, a matrix with a shorter side is cheap enough to do in fp32.
_SMALL = 256
# The Gram matrix is made anew at this step, before its rounding errors grow.
_RESTART = 2


def orthogonalize(values: Tensor, matrix: Fields) -> Tensor:
    """The Newton-Schulz iteration, from flat values to flat values."""
    rule, (rows, columns) = matrix["rule"]["Muon"], matrix["shape"]
    x = values.view(rows, columns)
    x = x.T if rows > columns else x
    steps, method, (a, b, c) = int(rule["ns_steps"]), rule["ns_method"], rule["ns_coefficients"]
    dtype = torch.float16 if method == "gram" else torch.bfloat16
    if x.is_cpu:
        is_fast = has_native_matmul(torch.bfloat16)
        is_narrow = is_fast if len(x) >= _SMALL else method == "torch"
        dtype = torch.bfloat16 if is_narrow else torch.float32
    with torch.autocast(x.device.type, enabled=False):
        if method == "torch":
            x = x.bfloat16()
            x = (x / x.norm().clamp(min=rule["eps"])).to(dtype)
        else:
            x = (x / (x.norm() + rule["eps"])).to(dtype)
        # bf16 has too few bits for the Gram form, and a square matrix gains nothing by it.
        is_gram = dtype != torch.bfloat16 and rows != columns
        for count in (min(steps, _RESTART), steps - _RESTART) if is_gram else [1] * steps:
            x = _iterate(x, count, a, b, c) if count > 0 else x
    return (x.T if rows > columns else x).reshape(-1)


def _iterate(x: Tensor, steps: int, a: float, b: float, c: float) -> Tensor:
    """Each step multiplies ``x`` by a polynomial in its Gram matrix, which is all that it needs."""
    gram = x @ x.T
    part = torch.addmm(gram, gram, gram, beta=b, alpha=c)
    if steps == 1:
        return torch.addmm(x, part, x, beta=a)
    product = part.clone()
    product.diagonal().add_(a)
    for _ in range(steps - 1):
        half = torch.addmm(gram, part, gram, beta=a)
        gram = torch.addmm(half, half, part, beta=a)
        part = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        product = torch.addmm(product, part, product, beta=a)
    return product @ x


def run_batch(state: DeviceState, route: Fields, all_to_all: AllToAll) -> None:
    """The gradients are already scaled, and the momentum has advanced."""
    matrices = route["matrices"]

    def parts(name: str, where: str) -> Iterator[tuple[int, slice]]:
        for part in (part for own in route[name] for part in own):
            yield part["matrix"], slice(part[where]["start"], part[where]["end"])

    def lens(name: str) -> list[int]:
        spans = ([part["in_piece"] for part in own] for own in route[name])
        return [sum(span["end"] - span["start"] for span in own) for own in spans]

    def trade(tensors: list[Tensor], sent: str, due: str) -> list[Tensor]:
        flat = torch.cat([torch.empty(0, dtype=wire, device=state.device), *tensors]).to(wire)
        arrived = all_to_all(flat, lens(sent), lens(due))
        return list(arrived.split([span.stop - span.start for _, span in parts(due, "in_piece")]))

    def direction(matrix: Fields, span: slice) -> Tensor:
        rule, param = matrix["rule"]["Muon"], matrix["param"]
        momentum = state.read(param, "momentum_buffer")[span]
        grad = state.piece(param, "grad")[span]
        return grad.lerp(momentum, rule["momentum"]) if rule["nesterov"] else momentum

    # PyTorch's iteration starts by rounding to bf16, and ends in it.
    is_torch = all(matrix["rule"]["Muon"]["ns_method"] == "torch" for matrix in matrices)
    wire = torch.bfloat16 if is_torch and state.device.type != "cpu" else torch.float32
    own = [direction(matrices[nth], span) for nth, span in parts("give", "in_piece")]
    pieces: dict[int, list[Tensor]] = {}
    for (nth, _), piece in zip(
        parts("collect", "in_matrix"), trade(own, "give", "collect"), strict=True
    ):
        pieces.setdefault(nth, []).append(piece)
    done = {nth: orthogonalize(torch.cat(some), matrices[nth]) for nth, some in pieces.items()}
    del own, pieces
    results = [done[nth][span].to(wire) for nth, span in parts("hand_back", "in_matrix")]
    updates, taken = trade(results, "hand_back", "take"), list(parts("take", "in_piece"))
    masters = [state.piece(matrices[nth]["param"], "master")[span] for nth, span in taken]
    if masters:
        torch._foreach_mul_(masters, [matrices[nth]["shrink"] for nth, _ in taken])
        steps = torch._foreach_mul(
            [u.float() for u in updates], [matrices[n]["rate"] for n, _ in taken]
        )
        torch._foreach_sub_(masters, steps)
