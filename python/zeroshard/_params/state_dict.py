"""The plain model's state dict, with whole fp32 masters for its weights."""

from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from .. import _core
from . import quantized
from .weights import Weights


def entries(model: nn.Module, weights: Weights) -> dict[str, int | Any]:
    """Each key with its parameter's index in the engine, or with its value in a 1-tuple."""
    state = model.state_dict(keep_vars=True)
    return {key: weights.index_of.get(id(value), (value,)) for key, value in state.items()}


def gather(
    model: nn.Module,
    weights: Weights,
    keep: bool,
    skipped: Container[str] = (),
    dtypes: Mapping[str, torch.dtype] | None = None,
) -> OrderedDict[str, Any]:
    """Every rank must call it. Weights are fp32, unless ``dtypes`` has their key or they are as the
    model had them."""
    weights.sync_for("state_dict")
    own = {key: entry for key, entry in entries(model, weights).items() if key not in skipped}
    untouched, dtypes = weights.untouched(), dtypes or {}
    wanted = {
        entry: dtypes.get(key) or untouched.get(entry, torch.float32)
        for key, entry in own.items()
        if isinstance(entry, int)
    }
    masters = weights.read("state_dict", wanted, keep)
    state: OrderedDict[str, Any] = OrderedDict()
    for key, entry in own.items() if keep else ():
        if isinstance(entry, int):
            state[key] = masters[entry]
        else:
            [value] = entry
            state[key] = value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
    return state


def load(
    model: nn.Module, weights: Weights, state: Mapping[str, Any], strict: bool
) -> _IncompatibleKeys:
    own = entries(model, weights)
    likes = {key: weights.params[e] if isinstance(e, int) else e[0] for key, e in own.items()}
    missing, unexpected, problem = _core.fit(_outline(likes), _outline(state), strict)
    given = {key: entry for key, entry in own.items() if key in state}
    values = {entry: state[key] for key, entry in given.items() if isinstance(entry, int)}
    weights.load("load_state_dict", values, problem)
    if rest := {key: state[key] for key, entry in given.items() if not isinstance(entry, int)}:
        load_rest(model, rest)
    return _IncompatibleKeys(missing, unexpected)


def load_rest(model: nn.Module, state: dict[str, Any]) -> None:
    """Loads what the engine doesn't hold."""
    model.load_state_dict(state, strict=False)
    quantized.load_scales(model, state)


def _outline(state: Mapping[str, Any]) -> list[tuple[str, list[int] | None]]:
    return [
        (
            str(key),
            []
            if quantized.SETTINGS in str(key)
            else list(value.shape)
            if torch.is_tensor(value) and not value.is_meta
            else None,
        )
        for key, value in state.items()
    ]
