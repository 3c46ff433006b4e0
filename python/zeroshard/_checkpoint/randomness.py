"""The random generators of one rank: PyTorch's, Python's, and NumPy's if it is imported."""

import json
import random
import sys

import torch

from .._bridge.tensors import from_bytes, to_bytes
from .codec import Packed, decode, encode, pack, unpack

_INDEX = "python_random_state"


def capture(device: torch.device) -> dict[str, Packed]:
    state = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    if (numpy := sys.modules.get("numpy")) is not None:
        state["numpy"] = numpy.random.get_state()
    tensors: dict[str, Packed] = {}
    index = json.dumps(encode(state, "the random state", tensors)).encode()
    return tensors | {_INDEX: pack(from_bytes(index), _INDEX)}


def restore(tensors: dict[str, Packed], device: torch.device) -> None:
    if _INDEX not in tensors:
        return
    state = decode(json.loads(to_bytes(unpack(tensors[_INDEX]))), tensors)
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "numpy" in state and (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.set_state(state["numpy"])
