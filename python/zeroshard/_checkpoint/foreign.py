"""The state of an optimizer that we have no kernel for, to and from a checkpoint.

The format cuts only fp32 tensors like their weight. One of another dtype goes as planes, named
``key:dtype:number``, each with two bytes of every element as an exact integer.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._bridge.tensors import export_bytes, view
from .._optim.foreign import Entry, Foreign, copy_to, is_elementwise
from .codec import Packed, decode, encode, pack, unpack

# For one parameter: fp32 pieces that are cut like the weight, whole tensors, and scalars.
State = tuple[dict[str, Any], dict[str, Packed], dict[str, Any]]


def capture(optimizers: list[Foreign]) -> dict[int, State]:
    states = {}
    for foreign, index, entry in ((f, *item) for f in optimizers for item in f.states.items()):
        pieces, scalars = dict[str, Any](), {}
        whole: dict[str, Packed] = {}
        for key, value in entry.items():
            name = f"the optimizer's {key}"
            if is_elementwise(key, value, foreign.shape(index)):
                pieces |= {name: export_bytes(plane) for name, plane in _planes(key, value).items()}
            elif isinstance(value, Tensor) and not hasattr(value, "__tensor_flatten__"):
                whole[key] = pack(value, name)
            else:
                nested: dict[str, Packed] = {}
                scalars[key] = encode(value, name, nested)
                whole |= {f"{key}/{number}": tensor for number, tensor in nested.items()}
        states[index] = (pieces, whole, scalars)
    return states


def _planes(key: str, value: Tensor) -> dict[str, Tensor]:
    if value.dtype == torch.float32:
        return {key: value}
    word = torch.int16 if value.itemsize > 1 else torch.int8
    words = value.detach().contiguous().view(-1, 1).view(word).unbind(1)
    return {f"{key}:{value.dtype}:{nth}": plane.float() for nth, plane in enumerate(words)}


def _join(planes: dict[str, Tensor]) -> Entry:
    entry = {name: plane for name, plane in planes.items() if ":torch." not in name}
    for name in (name for name in planes if ":torch." in name and name.endswith(":0")):
        key, _, kind = name.removesuffix(":0").rpartition(":torch.")
        dtype = getattr(torch, kind)
        words = [planes[f"{key}:{dtype}:{nth}"] for nth in range(math.ceil(dtype.itemsize / 2))]
        word = torch.int16 if dtype.itemsize > 1 else torch.int8
        entry[key] = torch.stack(words, 1).to(word).view(dtype)
    return entry


def restore(foreign: Foreign, states: dict[int, State], names: list[str]) -> None:
    foreign.states.clear()
    for index, (pieces, whole, scalars) in states.items():
        if not foreign.owns(index):
            continue
        piece, place = foreign.piece(index), foreign.places[index]
        planes = {key: view(data, torch.float32) for key, data in pieces.items()}
        state = {key: v.view(piece.shape).to(piece.device) for key, v in _join(planes).items()}
        for key, packed in whole.items():
            if "/" in key:
                continue
            value = unpack(packed)
            if is_elementwise(key, value, place.shape) and piece.numel() < place.numel:
                value = foreign.cut(index, key, value, value.dtype)
            elif (
                value.dim() == 1 and 1 < value.numel() < place.numel and piece.numel() < place.numel
            ):
                raise ValueError(
                    f"the checkpoint has only {value.numel()} of the {place.numel} elements of the "
                    f"optimizer's {key} for {names[index]}; load with load_optimizer_states=False"
                )
            # PyTorch keeps counts on the CPU, wherever the parameter is.
            state[key] = value.to(piece.device) if value.dim() else value
        for key, plain in scalars.items():
            nested = {k.removeprefix(f"{key}/"): v for k, v in whole.items() if "/" in k}
            state[key] = copy_to(piece.device, decode(plain, nested))
        foreign.states[index] = state
