"""The state of an optimizer that we have no kernel for, to and from a checkpoint."""

from typing import Any

import torch
from torch import Tensor

from .._bridge.tensors import from_bytes, to_bytes
from .._optim.foreign import Foreign
from .codec import Packed, decode, encode, pack, unpack

# For one parameter: fp32 pieces that are cut like the weight, whole tensors, and scalars.
State = tuple[dict[str, bytes], dict[str, Packed], dict[str, Any]]


def capture(foreign: Foreign) -> dict[int, State]:
    states = {}
    for index, piece in foreign.pieces.items():
        pieces, scalars = {}, {}
        whole: dict[str, Packed] = {}
        for key, value in foreign.inner.state.get(piece, {}).items():
            name = f"the optimizer's {key}"
            if not isinstance(value, Tensor):
                nested: dict[str, Packed] = {}
                scalars[key] = encode(value, name, nested)
                whole |= {f"{key}/{number}": tensor for number, tensor in nested.items()}
            elif value.shape == piece.shape and value.dtype == torch.float32 and key != "step":
                pieces[key] = to_bytes(value)
            else:
                whole[key] = pack(value, name)
        states[index] = (pieces, whole, scalars)
    return states


def restore(foreign: Foreign, states: dict[int, State]) -> None:
    foreign.forget()
    for index, (pieces, whole, scalars) in states.items():
        piece = foreign.piece(index)
        state = foreign.inner.state[piece] = {}
        for key, data in pieces.items():
            values = from_bytes(data).view(torch.float32) if data else piece.new_empty(0)
            state[key] = values.view(piece.shape).to(piece.device)
        for key, packed in whole.items():
            if "/" not in key:
                # PyTorch keeps counts on the CPU, wherever the parameter is.
                value = unpack(packed)
                state[key] = value.to(piece.device) if value.dim() else value
        for key, plain in scalars.items():
            nested = {k.removeprefix(f"{key}/"): v for k, v in whole.items() if "/" in k}
            state[key] = decode(plain, nested)
