"""Frozen parameters that the engine holds as bytes, and what bitsandbytes keeps beside them."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._bridge.tensors import DTYPE_NAMES, from_bytes, to_bytes
from .._ranks.world import World
from .handle import EngineHandle

# An integer parameter with fewer elements is more likely a counter than a weight.
_FEW = 256
# Ends the key of a 4-bit weight's settings in a state dict. They are JSON, of any length.
SETTINGS = ".quant_state.bitsandbytes__"


def is_4_bit(param: Tensor) -> bool:
    """Its dtype is only a label."""
    return "bnb_quantized" in vars(param)


def is_held(param: nn.Parameter) -> bool:
    """Whether the engine has it, and doesn't treat it as a buffer."""
    if param.is_floating_point() or param.is_complex() or is_4_bit(param):
        return True
    # An 8-bit layer of bitsandbytes keeps its own references to the data.
    return param.numel() >= _FEW and "SCB" not in vars(param)


def is_raw(param: nn.Parameter, precision: str) -> bool:
    """Whether the engine has only its bytes."""
    is_cast = param.dtype == torch.float64 and precision != "fp32"
    return is_4_bit(param) or not (param.dtype in DTYPE_NAMES or is_cast or param.requires_grad)


def bias_dtypes(model: nn.Module) -> dict[int, torch.dtype]:
    """By id: a 4-bit layer would cast its bias in place."""
    layers = (layer for layer in _layers(model) if getattr(layer, "bias", None) is not None)
    return {id(each.bias): each.compute_dtype for each in layers if each.compute_type_is_set}


def _layers(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if (weight := module._parameters.get("weight")) is not None and is_4_bit(weight):
            yield module


def _set_scales(weight: Any, packed: dict[str, Tensor]) -> None:
    """In place, since the layer has the same object."""
    state = weight.quant_state
    vars(state).update(vars(type(state).from_dict(packed, weight.device)))


def take_over(model: nn.Module, world: World, device: torch.device) -> None:
    """Gives every rank the scales of rank 0's codes."""
    for layer in _layers(model):
        # Or an evaluation on some CPUs would replace the weight by a repacked one.
        layer.support_avx512bf16_for_cpu = False
        packed = {k: v.to(device) for k, v in layer.weight.quant_state.as_dict(packed=True).items()}
        for key, value in sorted(packed.items()):
            if SETTINGS in f".{key}":
                first = world.share("initialize", json.dumps(to_bytes(value).decode()))[0]
                packed[key] = from_bytes(json.loads(first).encode())
            else:
                world.broadcast(value, 0)
        _set_scales(layer.weight, packed)


def load_scales(model: nn.Module, state: Mapping[str, Any]) -> None:
    """A 4-bit layer puts them into a state dict, but doesn't take them from one."""
    for key in (key for key in state if SETTINGS in key):
        name = key.partition(SETTINGS)[0]
        own = {k.removeprefix(f"{name}."): v for k, v in state.items() if k.startswith(f"{name}.")}
        _set_scales(model.get_parameter(name), {k: v.clone() for k, v in own.items()})


class _Regathered:
    """Stands for a node's ``tensors``, the second of which is a view of a sharded weight."""

    def __init__(self, handle: EngineHandle, view: Tensor) -> None:
        self._handle, self._geometry = handle, (view.size(), view.stride())

    def __iter__(self) -> Iterator[Tensor | None]:
        self._handle.owner.use([self._handle])
        assert self._handle.gathered is not None
        return iter((None, self._handle.gathered.as_strided(*self._geometry)))


def _let_go(handle: EngineHandle, layer: nn.Module, inputs: object, output: Any) -> None:
    """The product keeps its weight on the node, where hooks on saved tensors don't see it."""
    node = getattr(output, "grad_fn", None)
    if node is not None and node.name().startswith("ToCopy"):
        node = node.next_functions[0][0]
    match getattr(node, "tensors", None):
        case (None, Tensor() as view) if handle.gathered is not None:
            if view.data_ptr() == handle.gathered.data_ptr():
                node.tensors = _Regathered(handle, view)  # type: ignore[union-attr]


def hook(model: nn.Module, handles: list[EngineHandle]) -> list[RemovableHandle]:
    """So that a graph keeps no 4-bit weight gathered."""
    sharded = {id(handle.param): handle for handle in handles}
    own = [(layer, sharded.get(id(layer.weight))) for layer in _layers(model)]
    return [
        layer.register_forward_hook(partial(_let_go, handle), prepend=True)
        for layer, handle in own
        if handle is not None
    ]
