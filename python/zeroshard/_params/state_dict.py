"""The plain model's state dict, with whole fp32 masters for its weights."""

from collections import OrderedDict
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from .. import _core
from .._bridge.tensors import DTYPE_NAMES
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
    """Every rank must call it. Weights are fp32, unless ``dtypes`` has their key."""
    weights.sync_for("state_dict")
    own = {key: entry for key, entry in entries(model, weights).items() if key not in skipped}
    wanted = {e: (dtypes or {}).get(k, torch.float32) for k, e in own.items() if isinstance(e, int)}
    # They travel in the dtype that is asked for, if that is one of ours for all.
    common = set(wanted.values())
    dtype = common.pop() if len(common) == 1 and common <= DTYPE_NAMES.keys() else torch.float32
    masters = weights.read("state_dict", list(wanted), dtype, keep)
    state: OrderedDict[str, Any] = OrderedDict()
    for key, entry in own.items() if keep else ():
        if isinstance(entry, int):
            state[key] = masters[entry] = masters[entry].to(wanted[entry])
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
        model.load_state_dict(rest, strict=False)
    return _IncompatibleKeys(missing, unexpected)


def _outline(state: Mapping[str, Any]) -> list[tuple[str, list[int] | None]]:
    return [
        (str(key), list(value.shape) if torch.is_tensor(value) and not value.is_meta else None)
        for key, value in state.items()
    ]
