"""Turns Python values into JSON and tensors, and back."""

import argparse
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from .._bridge.libraries import standing_in
from .._bridge.tensors import (
    STORED_DTYPES,
    STORED_NAMES,
    empty_bytes,
    export_bytes,
    from_bytes,
    to_bytes,
    view,
)
from . import objects

# A dtype by its name in safetensors, a shape, and the bytes: a capsule for Rust, or its buffer.
Packed = tuple[str, list[int], Any]

_DTYPES_BY_NAME = {name: v for name, v in vars(torch).items() if isinstance(v, torch.dtype)}

# A value that JSON lacks is stored as {"$": its kind, "value": plain data}.
_KIND = "$"
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_MAX_DEPTH = 24


def pack(tensor: Tensor, name: str, with_bytes: bool = True) -> Packed:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        tensor = tensor.clone()  # which makes a plain one of a live gradient
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise ValueError(f"{name} is a {type(tensor).__name__}, which can't be stored")
    if tensor.dtype not in STORED_NAMES or tensor.layout != torch.strided:
        raise ValueError(f"{name} is {tensor.dtype} {tensor.layout}, which can't be stored")
    data = export_bytes(tensor if with_bytes else empty_bytes(0))
    return STORED_NAMES[tensor.dtype], list(tensor.shape), data


def unpack(packed: Packed) -> Tensor:
    dtype, shape, data = packed
    return view(data, STORED_DTYPES[dtype]).view(shape).clone()


def encode(value: Any, path: str, tensors: dict[str, Packed], depth: int = 0) -> Any:
    """Adds the tensors in ``value`` to ``tensors``. ``path`` names it in errors."""

    def inner(item: Any, key: Any) -> Any:
        return encode(item, f"{path}[{key!r}]", tensors, depth + 1)

    def tagged(kind: str, plain: Any) -> dict[str, Any]:
        return {_KIND: kind, "value": plain}

    numpy, kind = sys.modules.get("numpy"), type(value).__name__
    if depth > _MAX_DEPTH:
        raise ValueError(f"{path[:60]} is nested over {_MAX_DEPTH} deep; flatten it")
    if numpy is not None and isinstance(value, numpy.generic):
        return encode(value.item(), path, tensors, depth)
    if numpy is not None and isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf":
        return tagged("ndarray", inner(torch.from_numpy(value.copy()), "values"))
    if isinstance(value, float) and not math.isfinite(value):
        return tagged("float", repr(value))
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return tagged("int", str(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        names, context = value.__tensor_flatten__()
        parts = {name: getattr(value, name) for name in names}
        fields = [_path_of(type(value)), parts, context, value.shape, value.stride()]
        return tagged("subclass", inner(fields, "parts"))
    if isinstance(value, torch.dtype):
        return tagged("dtype", str(value).removeprefix("torch."))
    if isinstance(value, Tensor):
        tensors[name := f"{len(tensors)}"] = pack(value, path)
        return tagged("tensor", name)
    if isinstance(value, bytes):
        return tagged("bytes", inner(from_bytes(value), "bytes"))
    if isinstance(value, PurePath):
        return tagged("Path", str(value))
    if isinstance(value, argparse.Namespace):
        return tagged("Namespace", encode(vars(value), path, tensors, depth + 1))
    if isinstance(value, dict):
        pairs = [[inner(key, "a key"), inner(item, key)] for key, item in value.items()]
        return tagged(kind if kind in _MAPPINGS else "dict", pairs)
    if isinstance(value, list | tuple | set | frozenset):
        # Python's random state is a long tuple of them, and a rescue takes it at every step.
        is_flat = all(type(item) is int and 0 <= item < 2**63 for item in value)
        items = list(value) if is_flat else [inner(item, index) for index, item in enumerate(value)]
        return (
            items
            if isinstance(value, list)
            else tagged(kind if kind in _SEQUENCES else "tuple", items)
        )
    if standing_in():
        return tagged("object", inner([path, objects.dump(value, path)], "pickled"))
    raise ValueError(
        f"{path} is a {kind}, which can't be stored without pickle; use numbers, strings, tensors, "
        "lists and dicts"
    )


def decode(plain: Any, tensors: dict[str, Packed]) -> Any:
    if isinstance(plain, list):
        return [decode(item, tensors) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if _KIND not in plain:  # written by another front end
        return {key: decode(item, tensors) for key, item in plain.items()}
    kind, value = plain[_KIND], decode(plain["value"], tensors)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(value))
    builders: dict[str, Callable[[Any], Any]] = {
        **_SEQUENCES,
        "float": float,
        "int": int,
        "Path": Path,
        "bytes": to_bytes,
        "ndarray": Tensor.numpy,
        "tensor": lambda name: unpack(tensors[name]),
        "subclass": lambda fields: _subclass(fields[0]).__tensor_unflatten__(*fields[1:]),
        "object": lambda fields: objects.load(*fields),
        "dtype": _DTYPES_BY_NAME.__getitem__,
        "Namespace": lambda fields: argparse.Namespace(**fields),
    }
    return builders[kind](value)


def _path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclass(path: str) -> Any:
    """Only among the classes that the script has imported: a checkpoint must not run code."""
    kinds = Tensor.__subclasses__()
    for kind in kinds:
        if _path_of(kind) == path and hasattr(kind, "__tensor_unflatten__"):
            return kind
        kinds += kind.__subclasses__()
    raise ValueError(
        f"the checkpoint has a tensor of the class {path}; import that before the load"
    )
