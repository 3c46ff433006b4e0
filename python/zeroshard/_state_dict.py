"""The plain model's state dict, with whole fp32 masters for its weights."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys

from ._weights import Weights


def entries(model: nn.Module, weights: Weights) -> dict[str, int | Any]:
    """Each key with its parameter's index in the engine, or with its value in a 1-tuple."""
    state = model.state_dict(keep_vars=True)
    return {key: weights.index_of.get(id(value), (value,)) for key, value in state.items()}


def gather(model: nn.Module, weights: Weights, keep: bool) -> OrderedDict[str, Any]:
    weights.settle()
    masters: dict[int, Tensor | None] = {}
    state: OrderedDict[str, Any] = OrderedDict()
    for key, entry in entries(model, weights).items():
        if isinstance(entry, int):
            if entry not in masters:
                master = weights.read("state_dict", entry)
                masters[entry] = master if keep else None
            state[key] = masters[entry]
        else:
            [value] = entry
            state[key] = value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
    return state if keep else OrderedDict()


def load(
    model: nn.Module, weights: Weights, state: Mapping[str, Any], strict: bool
) -> _IncompatibleKeys:
    own = entries(model, weights)
    missing = [key for key in own if key not in state]
    unexpected = [key for key in state if key not in own]
    problems = []
    if strict:
        problems += [f"lacks {_some(missing)}"] if missing else []
        problems += [f"has {_some(unexpected)}, which the model lacks"] if unexpected else []
    for key in (key for key in own if key in state):
        entry = own[key]
        like = weights.params[entry] if isinstance(entry, int) else entry[0]
        if not torch.is_tensor(like):
            continue
        if not torch.is_tensor(state[key]) or state[key].is_meta:
            problems.append(f"has no values for {key}")
        elif state[key].shape != like.shape:
            problems.append(f"has {key} as {list(state[key].shape)}, not {list(like.shape)}")
    problem = f"the state dict {problems[0]}, so nothing was loaded" if problems else None

    given = {key: entry for key, entry in own.items() if key in state}
    values = {entry: state[key] for key, entry in given.items() if isinstance(entry, int)}
    weights.load("load_state_dict", values, problem)
    if rest := {key: state[key] for key, entry in given.items() if not isinstance(entry, int)}:
        model.load_state_dict(rest, strict=False)
    return _IncompatibleKeys(missing, unexpected)


def _some(keys: list[str]) -> str:
    return keys[0] if len(keys) == 1 else f"{keys[0]} and {len(keys) - 1} more"
