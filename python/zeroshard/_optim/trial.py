"""Finds out whether a foreign optimizer's result depends on how its parameters are dealt out.

No list of optimizers would be complete, so each is tried on small tensors. Numbers alone would pass
one whose statistics take many steps to show, so its operations and its own records are watched too.
"""

import copy
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from .foreign import attributes, blank_copy, fields, rebind, shared_state, step
from .optimizer import options
from .reductions import Reductions

_STEPS, _SMALL_SHAPES = 12, 3
# Many enough, and a multiple of every block, for optimizers that factor or quantise large tensors.
_ELEMENTS = 160 * 128
# Gives each rank's pieces, each with the number of its tensor.
_Deal = Callable[[list[Tensor]], list[list[tuple[int, Tensor]]]]


def needs_whole(
    optimizer: Optimizer, settings: dict[str, Any], ranks: int, device: torch.device
) -> bool:
    """Whether each of its parameters must be on one rank. Refuses it if that is not enough."""
    found = False
    name = type(optimizer).__name__
    held = [v for value in vars(optimizer).values() for v in tree_leaves(value)]
    if any(isinstance(value, Optimizer) for value in held):
        raise ValueError(
            f"{name} wraps another optimizer, which would never see a gradient; pass that one"
        )
    for trial in _trials(optimizer, device):
        watch, failure = Reductions(), ""
        try:
            together = trial.run(_together, watch=watch)
        except Exception as error:
            if "closure" in str(error):
                raise ValueError(f"{name} needs a closure, which is not supported") from None
            if "dense gradients" in str(error):
                raise ValueError(
                    f"{name} needs sparse gradients, but ours are dense; use another"
                ) from None
            together, failure = None, f" (trying it raised {error!r})"
        if together is not None and not any(change.any() for change in together.changes):
            raise ValueError(
                f"{name} did not move the parameters in its param_groups, so it can't be given "
                "this rank's pieces; use an optimizer that steps its groups"
            )
        if settings["stage"] == 0 or ranks == 1:
            continue
        # A limit on some statistic of all parameters may act only on large gradients.
        if not trial.is_alike(_apart, together) or (
            watch.found and not trial.is_alike(_apart, trial.run(_together, 1e6), 1e6)
        ):
            raise ValueError(
                f"{name} may need all parameters on one rank{failure}, so sharding its state could "
                "change its update; set zero_optimization.stage to 0"
            )
        if settings["layout"] != "whole" and not found:
            found = bool(watch.found) or not trial.is_alike(_cut, together)
    return found


def _together(tensors: list[Tensor]) -> list[list[tuple[int, Tensor]]]:
    return [list(enumerate(tensors))]


def _apart(tensors: list[Tensor]) -> list[list[tuple[int, Tensor]]]:
    return [list(enumerate(tensors))[rank::2] for rank in (0, 1)]


def _cut(tensors: list[Tensor]) -> list[list[tuple[int, Tensor]]]:
    first, second = _apart(tensors)
    return [[(nth, piece) for nth, t in first for piece in t.view(-1).chunk(3)], second]


class _Outcome(NamedTuple):
    changes: list[Tensor]
    # For each rank, what its optimizer has noted beside the state of single elements.
    notes: list[list[float]]


def _trials(optimizer: Optimizer, device: torch.device) -> Iterator["_Trial"]:
    """One for each kind of group, with two tensors for each kind of parameter in it."""

    def flags(values: dict[str, Any]) -> Hashable:
        return tuple((k, v) for k, v in values.items() if v is None or isinstance(v, bool | str))

    seen, state = set[Hashable](), vars(optimizer)["state"]
    for number, group in enumerate(optimizer.param_groups):
        kinds = {
            (p.dim(), flags(attributes(p)), flags(_first_state(state, p))): nth
            for nth, p in enumerate(group["params"])
            if p.is_floating_point()
        }
        kind = (*kinds, repr({k: v for k, v in options(group).items() if "lr" not in k}))
        if kinds and kind not in seen:
            seen.add(kind)
            like = [(nth, _large_shape(group["params"][nth].dim())) for nth in kinds.values()]
            # Some optimizers go by a tensor's size, so the smallest shapes are tried as they are.
            shapes = {
                p.shape: nth for nth, p in enumerate(group["params"]) if p.is_floating_point()
            }
            small = sorted((s for s in shapes if 1 < s.numel() < _ELEMENTS), key=torch.Size.numel)
            like += [(shapes[shape], list(shape)) for shape in small[:_SMALL_SHAPES]]
            yield _Trial(optimizer, number, [each for each in like for _ in "ab"], device)


def _large_shape(dims: int) -> list[int]:
    twos = min(dims - 2, 6)
    return [160, _ELEMENTS // 160 >> twos, *[2] * twos] if dims > 1 else [_ELEMENTS]


def _first_state(state: dict[Tensor, Any], param: Tensor) -> dict[str, Any]:
    """What the constructor has given a parameter, such as a filled accumulator."""
    entry = state.get(param)
    return entry if type(entry) is dict else {}


class _Trial:
    """A few steps of one group on made-up tensors, which are ``like`` some of its parameters."""

    def __init__(
        self,
        optimizer: Optimizer,
        group: int,
        like: list[tuple[int, list[int]]],
        device: torch.device,
    ) -> None:
        self._optimizer, self._group = optimizer, optimizer.param_groups[group]
        self._like, self._device = like, device

    def run(
        self, deal: _Deal, boost: float = 1, watch: AbstractContextManager[Any] | None = None
    ) -> _Outcome:
        """``boost`` is a factor on the gradients of the first rank of ``_apart``."""
        generator = torch.Generator().manual_seed(0)

        def noise(boost: float) -> list[Tensor]:
            tensors = []
            for nth, (_, shape) in enumerate(self._like):
                ramp = torch.linspace(0.1, 3, math.prod(shape), device="cpu")
                values = torch.randn(len(ramp), generator=generator, device="cpu") * ramp
                values *= 2 if nth % 2 else boost
                tensors.append(values.to(self._device, torch.float32).view(shape))
            return tensors

        weights = noise(1)
        start, ranks = [weight.clone() for weight in weights], deal(weights)
        optimizers = [self._optimizer_for(pieces) for pieces in ranks]
        generators = torch.random.fork_rng([self._device] if self._device.type == "cuda" else [])
        with generators, torch.compiler.set_stance("force_eager"):
            for _ in range(_STEPS):
                for pieces, grads in zip(ranks, deal(noise(boost)), strict=True):
                    for (_, piece), (_, grad) in zip(pieces, grads, strict=True):
                        piece.grad = grad
                held = [(piece, piece.data) for pieces in ranks for _, piece in pieces]
                for optimizer in optimizers:
                    with watch or nullcontext():
                        step(optimizer)
                for piece, data in held:
                    rebind(piece, data)
        changes = [weight - before for weight, before in zip(weights, start, strict=True)]
        return _Outcome(changes, [_notes(optimizer) for optimizer in optimizers])

    def _optimizer_for(self, pieces: list[tuple[int, Tensor]]) -> Optimizer:
        original, blank = self._optimizer, blank_copy(self._optimizer)
        # Its lists and tensors must not be the script's own.
        own = tree_map_only(Tensor, lambda t: t if t.requires_grad else t.clone(), fields(blank))
        vars(blank).update(own)
        blank.state.update(copy.deepcopy(shared_state(original)))
        group = copy.deepcopy(options(self._group))
        for key in _lists(original, self._group):
            group[key] = [self._group[key][self._like[nth][0]] for nth, _ in pieces]
        # A rate in warm-up, or a small one, would hide every difference.
        if group.get("lr") is not None:
            rate, is_tensor = max(float(group["lr"]), 0.1), torch.is_tensor(group["lr"])
            group["lr"] = torch.tensor(rate, dtype=torch.float32) if is_tensor else rate
        for (_, piece), param in zip(pieces, group["params"], strict=True):
            vars(piece).update(attributes(param))
            for key, value in _first_state(vars(original)["state"], param).items():
                is_cut = torch.is_tensor(value) and value.dim() > 0 and value.shape == param.shape
                blank.state[piece][key] = torch.ones_like(piece) if is_cut else copy.deepcopy(value)
        blank.param_groups = [group | {"params": [piece for _, piece in pieces]}]
        if hasattr(blank, "train"):
            blank.train()
        return blank

    def is_alike(self, deal: _Deal, together: _Outcome | None, boost: float = 1) -> bool:
        try:
            dealt = self.run(deal, boost)
        except Exception:
            return False
        if together is None or any(repr(n) != repr(together.notes[0]) for n in dealt.notes):
            return False
        pairs = zip(dealt.changes, together.changes, strict=True)
        return all((got - want).norm() <= 1e-4 * want.norm() for got, want in pairs)


def _lists(optimizer: Optimizer, group: dict[str, Any]) -> list[str]:
    """The keys of a group that have an item for each parameter."""
    found = [key for key, value in group.items() if isinstance(value, list)]
    count = len(group["params"])
    return [key for key in found if key not in optimizer.defaults and len(group[key]) == count]


def _notes(optimizer: Optimizer) -> list[float]:
    """The numbers that it keeps for all its parameters together."""
    [group] = optimizer.param_groups
    cut = _lists(optimizer, group)
    kept = {key: value for key, value in group.items() if key not in cut}
    leaves = tree_leaves([kept, fields(optimizer), shared_state(optimizer)])
    numbers = [leaf for leaf in leaves if isinstance(leaf, float)]
    return numbers + [float(t) for t in leaves if type(t) is Tensor and t.numel() == 1]
