"""A parameter's whole master, gradient and moments in fp32, under DeepSpeed's names.

Each gives ``None`` where there is none. Every rank must read a master, and write alike.
"""

import torch
from torch import Tensor, nn

from .._engine.engine import Engine
from .._params.live import LiveTensor
from .._params.weights import Weights


def _engine(param: nn.Parameter) -> Engine | None:
    weights = Weights.owners.get(id(param))
    return None if weights is None else weights.engine


def _owner(param: nn.Parameter, value: Tensor) -> Engine:
    if (engine := _engine(param)) is None:
        raise ValueError("this parameter belongs to no engine; write to it directly")
    if value.shape != param.shape:
        raise ValueError(f"the value is {list(value.shape)}, but must be {list(param.shape)}")
    return engine


def safe_get_full_fp32_param(param: nn.Parameter) -> Tensor | None:
    if (weights := Weights.owners.get(id(param))) is None:
        return None
    index, call = weights.index_of[id(param)], "safe_get_full_fp32_param"
    weights.sync_for(call)
    return weights.read(call, {index: torch.float32})[index].to(param.device, copy=True)


def safe_set_full_fp32_param(param: nn.Parameter, value: Tensor) -> None:
    weights = _owner(param, value)._parts.weights
    weights.load("safe_set_full_fp32_param", {weights.index_of[id(param)]: value}, None)


def safe_get_full_grad(param: nn.Parameter) -> Tensor | None:
    if param.grad is None:
        return None
    if not isinstance(param.grad, LiveTensor) or (engine := _engine(param)) is None:
        return param.grad.to(torch.float32, copy=True)
    gradients, live = engine._parts.backward.gradients, param.grad.live
    if live.source is not gradients:
        return param.grad.to(torch.float32, copy=True)
    gradients.take_writes()
    return gradients.read(live.key, torch.float32)


def safe_set_full_grad(param: nn.Parameter, value: Tensor) -> None:
    _owner(param, value)
    if param.grad is None:
        raise RuntimeError("this parameter has no gradient; set it between backward and step")
    param.grad.copy_(value)


def _state(engine: Engine | None, param: nn.Parameter) -> dict[str, Tensor]:
    states = (each.state.get(param) for each in (engine._optimizers if engine else ()))
    return next(filter(None, states), {})


def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> Tensor | None:
    if not (state := _state(_engine(param), param)):
        return None
    if optim_state_key not in state:
        raise ValueError(f"the optimizer has no {optim_state_key}; ask for one of {list(state)}")
    value: Tensor = state[optim_state_key].clone()
    return value


def safe_set_full_optimizer_state(param: nn.Parameter, value: Tensor, optim_state_key: str) -> None:
    state = _state(_owner(param, value), param)
    if optim_state_key not in state:
        raise ValueError(f"this parameter has no {optim_state_key}; set it after the first step")
    state[optim_state_key].copy_(value)
