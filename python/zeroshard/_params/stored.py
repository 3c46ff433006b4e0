"""Gives a model, usually on the meta device, its values from safetensors, one tensor at a time."""

import os
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._bridge.log import logger
from .._bridge.tensors import empty_bytes, memory

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Stored:
    """Making one checks every name, shape and dtype, and leaves the model as it is."""

    def __init__(self, model: nn.Module, path: str | os.PathLike[str], warn: bool) -> None:
        self._path = os.fspath(path)
        unused = _core.stored_tensors(self._path)
        # By a tensor's id: where it is stored, or its values if they had to be computed.
        self._entries: dict[int, dict[str, Any]] = {}
        self._computed: dict[int, Tensor] = {}
        # Hugging Face may store a model without its head, under shorter names.
        prefix = f"{getattr(model, 'base_model_prefix', '')}."
        for tensor, names in _named_tensors(model):
            spellings = names + [name.removeprefix(prefix) for name in names]
            spellings += [prefix + name for name in names]
            if found := [name for name in spellings if name in unused]:
                self._entries[id(tensor)] = self._checked(found[0], unused[found[0]], tensor)
                for name in {found[0], *names} & unused.keys():
                    del unused[name]
            elif tensor.is_meta:
                self._computed[id(tensor)] = self._compute(model, names[0])
        if not self._entries:
            raise ValueError(f"{self._path} has none of the model's tensors; use its own weights")
        absent = [name for name, p in model.named_parameters() if id(p) not in self._entries]
        if warn and absent:
            logger.warning(f"{self._path} lacks {_some(absent)}; the model's own values stay")
        if warn and unused:
            logger.warning(f"{self._path} has {_some(list(unused))}, which the model doesn't use")

    def _checked(self, name: str, entry: dict[str, Any], tensor: Tensor) -> dict[str, Any]:
        if entry["shape"] != list(tensor.shape):
            raise ValueError(
                f"{self._path} has {name} in shape {entry['shape']}, but the model in "
                f"{list(tensor.shape)}; build the model that these weights belong to"
            )
        dtype = _DTYPES.get(entry["dtype"])
        if dtype is None or (tensor.is_floating_point() and not dtype.is_floating_point):
            raise ValueError(
                f"{self._path} has {name} as {entry['dtype']}; use weights that aren't quantized"
            )
        return entry

    def _compute(self, model: nn.Module, name: str) -> Tensor:
        """A buffer that is never saved, such as a rotary table, from the model's own code."""
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if leaf not in module._non_persistent_buffers_set:
            raise ValueError(
                f"{self._path} lacks {name}, which is on the meta device; use the model's own "
                "weights, or build that module on the CPU"
            )
        # Only if the code sets every element do different starts give one result.
        first, second = (_initialised(model, path, leaf, start) for start in (0, 1))
        if not torch.equal(first, second):
            raise ValueError(
                f"the buffer {name} is on the meta device and is never saved, so its values are "
                "unknown; set it in its module's reset_parameters, or build that module on the CPU"
            )
        return first

    def fill(self, param: nn.Parameter, read: bool) -> None:
        """Gives ``param`` its values, or without ``read`` only memory for another rank's."""
        if (entry := self._entries.get(id(param))) is None:
            return
        # At least fp32, so that masters start from all the bits that are stored.
        dtype = torch.float32 if param.is_floating_point() else param.dtype
        value = _read(entry) if read else torch.empty(param.shape, dtype=dtype, device="cpu")
        if not param.is_meta:
            param.data = value.to(dtype)
            return
        # Optimizers and tied modules hold this object, and `.data` can't leave the meta device.
        real = nn.Parameter(value.to(dtype), param.requires_grad)
        real.__class__ = type(param)
        vars(real).update(vars(param))
        torch.utils.swap_tensors(param, real)

    def fill_buffers(self, model: nn.Module) -> None:
        """Also fills integer parameters, which the engine treats as buffers."""
        values = dict(self._computed)
        for buffer in model.buffers():
            if (entry := self._entries.get(id(buffer))) is not None:
                values[id(buffer)] = _read(entry).to(buffer.dtype)
        places = [(m, *item) for m in model.modules() for item in m._buffers.items()]
        for module, name, old in places:
            module._buffers[name] = values.get(id(old), old)
        for param in model.parameters():
            if not param.is_floating_point():
                self.fill(param, True)


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def _named_tensors(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Each parameter and buffer, with all of its names."""
    tensors: dict[int, Tensor] = {}
    names = defaultdict(list)
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            tensors[id(tensor)] = tensor
            names[id(tensor)].append(name)
    return [(tensor, names[key]) for key, tensor in tensors.items()]


def _initialised(model: nn.Module, path: str, leaf: str, start: int) -> Tensor:
    """What the model's initialisation makes of a buffer that is filled with ``start``."""
    module, parts = model.get_submodule(path), path.split(".")
    ancestors = [model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1)]
    owner: Any = next((m for m in ancestors if hasattr(m, "_init_weights")), None)
    # The code works on stand-ins, so that it can change nothing else.
    tables: list[tuple[Any, Any]] = [
        (table, dict(table)) for m in module.modules() for table in (m._parameters, m._buffers)
    ]
    try:
        for table, old in tables:
            stand_ins = {
                k: torch.empty_like(t, device="meta") for k, t in old.items() if t is not None
            }
            table.update(stand_ins)
        buffer = module.get_buffer(leaf)
        module._buffers[leaf] = torch.full_like(buffer, start, device="cpu")
        with torch.no_grad(), torch.device("cpu"):
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
            elif owner is not None:
                owner._init_weights(module)
        made = module.get_buffer(leaf)
        return torch.full_like(buffer, start, device="cpu") if made.is_meta else made
    finally:
        for table, old in tables:
            table.update(old)


def _read(entry: dict[str, Any]) -> Tensor:
    """A read, because the pages of a mapped file would count as this rank's memory."""
    start, size = entry["bytes"]["start"], entry["bytes"]["end"] - entry["bytes"]["start"]
    dtype = _DTYPES[entry["dtype"]]
    if size == 0:
        return torch.empty(entry["shape"], dtype=dtype, device="cpu")
    raw = empty_bytes(size)
    with open(entry["path"], "rb") as file:
        file.seek(start)
        if file.readinto(memory(raw)) != size:
            raise OSError(f"{entry['path']} was cut short while it was read; download it again")
    return raw.view(dtype).view(entry["shape"])
