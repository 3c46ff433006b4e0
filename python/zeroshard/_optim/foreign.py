"""Runs an optimizer that we have no kernel for on this rank's pieces of the masters."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from .._executors.base import Executor
from .optimizer import options, original_class

# Large enough for optimizers that factor or quantise only large matrices.
_PROBE_SHAPE = (130, 132)


class Foreign:
    def __init__(self, optimizer: Optimizer, index_of: dict[int, int], executor: Executor) -> None:
        self._outer, self._places, self._executor = optimizer, executor.layout.params, executor
        self.inner = _blank_copy(optimizer)
        self.pieces: dict[int, Tensor] = {}
        # Each parameter's group, any state that the constructor gave it, and itself.
        self._origins = {
            index_of[id(param)]: (number, optimizer.state.get(param, {}), param)
            for number, group in enumerate(optimizer.param_groups)
            for param in group["params"]
            if id(param) in index_of
        }

    def piece(self, index: int) -> Tensor:
        """The inner optimizer's parameter: a view of the master, in its own shape if whole."""
        if index not in self.pieces:
            place = self._places[index]
            shape = place.shape if place.stop - place.start == place.numel else [-1]
            piece = self._executor.master_and_grad(index)[0].view(shape).requires_grad_()
            group, state, _ = self._origins[index]
            self.inner.param_groups[group]["params"].append(piece)
            if state:
                self.inner.state[piece] = _state_for(piece, state)
            self.pieces[index] = piece
        return self.pieces[index]

    def reset(self, index: int) -> None:
        if index in self.pieces:
            self.inner.state.pop(self.pieces[index], None)

    def forget(self) -> None:
        """Drops all state, before a checkpoint brings its own."""
        self.inner, self.pieces = _blank_copy(self._outer), {}

    def step(self, params: list[int], grad_scale: float, rates: list[float | None]) -> None:
        # A rank that is out of batches no longer runs the script that sets the rates.
        for group, rate in zip(self._outer.param_groups, rates, strict=True):
            if rate is not None and rate != float(group["lr"]):
                group["lr"] = rate
        for inner, outer in zip(self.inner.param_groups, self._outer.param_groups, strict=True):
            inner.update(options(outer))
        owned = [i for i in params if self._places[i].stop > self._places[i].start]
        for index in owned:
            piece = self.piece(index)
            vars(piece).update(_attributes(self._origins[index][2]))
            piece.grad = self._executor.master_and_grad(index)[1].mul_(grad_scale).view_as(piece)
        if owned:
            _step(self.inner)
        for index in owned:
            self.pieces[index].grad = None
        # Some optimizers count steps or adapt rates in their groups.
        for inner, outer in zip(self.inner.param_groups, self._outer.param_groups, strict=True):
            outer.update(options(inner))


def _step(optimizer: Optimizer) -> None:
    """Without the step hooks, which are for the script's own optimizer."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def _attributes(param: Tensor) -> dict[str, Any]:
    """What a script has noted on a parameter for its optimizer, such as a factor for the rate."""
    return {key: value for key, value in vars(param).items() if key != "_zeroshard"}


def _blank_copy(optimizer: Optimizer) -> Optimizer:
    """The same optimizer with no parameters. Its constructor's arguments are unknown."""
    blank = object.__new__(original_class(optimizer))
    vars(blank).update({k: v for k, v in vars(optimizer).items() if k not in ("step", "_engine")})
    blank.param_groups = [options(group) | {"params": []} for group in optimizer.param_groups]
    blank.state = defaultdict(dict)
    return blank


def _state_for(piece: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """State that a constructor made, such as a filled accumulator, in the shape of ``piece``."""

    def fit(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dim() > 0 and value.numel() > 0:
            return torch.full_like(piece, value.reshape(-1)[0].item())
        return copy.deepcopy(value)

    return {key: fit(value) for key, value in state.items()}


def check_layout(
    optimizer: Optimizer, settings: dict[str, Any], ranks: int, device: torch.device
) -> None:
    """Refuses an optimizer whose result would depend on how the parameters are dealt out.

    No list of optimizers would be complete, so this tries it on two small matrices.
    """
    name = type(optimizer).__name__
    held = [v for value in vars(optimizer).values() for v in tree_leaves(value)]
    if any(isinstance(value, Optimizer) for value in held):
        raise ValueError(
            f"{name} wraps another optimizer, which would never see a gradient; pass that one"
        )
    for number, group in enumerate(optimizer.param_groups):
        trial = _Trial(optimizer, number, device)
        try:
            together = trial.run(lambda a, b: [[a, b]])
        except Exception as error:
            if "closure" in str(error):
                raise ValueError(f"{name} needs a closure, which is not supported") from None
            together = None
        if together is not None and not together.any():
            raise ValueError(
                f"{name} did not move the parameters in its param_groups, so it can't be given "
                "this rank's pieces; use an optimizer that steps its groups"
            )
        if settings["stage"] == 0 or ranks == 1 or not group["params"]:
            continue
        if not trial.gives(together, lambda a, b: [[a], [b]]):
            raise ValueError(
                f"{name} may need all parameters on one rank, so sharding its state could change "
                "its update; set zero_optimization.stage to 0"
            )
        if settings["layout"] != "whole" and not trial.gives(together, _in_pieces):
            raise ValueError(
                f'{name} needs whole matrices, but the "{settings["layout"]}" layout cuts them; '
                'set zeroshard.layout to "whole"'
            )


def _in_pieces(a: Tensor, b: Tensor) -> list[list[Tensor]]:
    return [[*a.view(-1).split(5003)], [b]]


class _Trial:
    """A few steps of one group on made-up matrices, dealt to optimizers in some way."""

    def __init__(self, optimizer: Optimizer, group: int, device: torch.device) -> None:
        self._optimizer, self._group, self._device = optimizer, group, device

    def run(self, deal: Callable[[Tensor, Tensor], list[list[Tensor]]]) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        ramp = torch.linspace(0.1, 3, 2 * _PROBE_SHAPE[0], device="cpu").view(2, -1, 1)

        def noise() -> Tensor:
            values = torch.randn(2, *_PROBE_SHAPE, generator=generator, device="cpu") * ramp
            return values.to(self._device, torch.float32)

        weights = noise()
        start, ranks = weights.clone(), deal(*weights)
        optimizers = [self._optimizer_for(pieces) for pieces in ranks]
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            for _ in range(4):
                for pieces, grads in zip(ranks, deal(*noise()), strict=True):
                    for piece, grad in zip(pieces, grads, strict=True):
                        piece.grad = grad
                for optimizer in optimizers:
                    _step(optimizer)
        return weights - start

    def _optimizer_for(self, pieces: list[Tensor]) -> Optimizer:
        blank = _blank_copy(self._optimizer)
        group: dict[str, Any] = copy.deepcopy(blank.param_groups[self._group]) | {"params": pieces}
        # A rate in warm-up, or a small one, would hide every difference.
        if group.get("lr") is not None:
            rate, is_tensor = max(float(group["lr"]), 0.1), torch.is_tensor(group["lr"])
            group["lr"] = torch.tensor(rate, dtype=torch.float32) if is_tensor else rate
        blank.param_groups = [group]
        for param in self._optimizer.param_groups[self._group]["params"][:1]:
            for piece in pieces:
                vars(piece).update(_attributes(param))
        if state := next(iter(self._optimizer.state.values()), None):
            blank.state.update({piece: _state_for(piece, state) for piece in pieces})
        return blank

    def gives(
        self, change: Tensor | None, deal: Callable[[Tensor, Tensor], list[list[Tensor]]]
    ) -> bool:
        try:
            return change is not None and bool(
                (self.run(deal) - change).norm() <= 1e-4 * change.norm()
            )
        except Exception:
            return False
