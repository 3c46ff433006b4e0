"""Gives a model, usually on the meta device, its values from safetensors, one tensor at a time."""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._bridge.log import logger
from .._bridge.tensors import DTYPE_NAMES, STORED_DTYPES, empty_bytes, memory
from . import conversions
from .conversions import Source
from .quantized import is_4_bit, is_held

_UNKNOWN = torch.complex128  # stands for every other dtype


class Stored:
    """Making one checks every name, shape and dtype, and leaves the model as it is."""

    def __init__(self, model: nn.Module, path: str | os.PathLike[str], warn: bool) -> None:
        if any(map(is_4_bit, model.parameters())):
            raise ValueError("weights= can't fill a 4-bit model; load it with from_pretrained")
        self._path, named = os.fspath(path), _named_tensors(model)
        sources = {name: _source(entry) for name, entry in _core.stored_tensors(self._path).items()}
        outer, pretrained = conversions.pretrained_part(model)
        if pretrained is not None:
            names = [conversions.base_name(name, outer) for _, own in named for name in own]
            sources = conversions.convert(pretrained, names, sources)
        # By a tensor's id: how to read it, or its values if they had to be computed.
        self._readers: dict[int, Callable[[], Tensor]] = {}
        self._computed: dict[int, Tensor] = {}
        # Hugging Face may store a model without its head, under shorter names.
        prefix, unused = f"{getattr(pretrained or model, 'base_model_prefix', '')}.", set(sources)
        for tensor, names in named:
            names = names + [conversions.base_name(name, outer) for name in names]
            spellings = names + [name.removeprefix(prefix) for name in names]
            spellings += [prefix + name for name in names]
            if found := next((name for name in spellings if name in sources), None):
                self._readers[id(tensor)] = self._checked(found, sources[found], tensor)
                unused -= {found, *names}
        if not self._readers:
            raise ValueError(f"{self._path} has none of the model's tensors; use its own weights")
        new = self._new_parameters(model, outer, pretrained)
        for tensor, names in named:
            if tensor.is_meta and id(tensor) not in self._readers:
                self._computed[id(tensor)] = self._compute(model, names[0])
        if warn and new:
            logger.warning(f"{self._path} lacks {_some(new)}; the model's own values stay")
        if warn and unused:
            logger.warning(f"{self._path} has {_some(sorted(unused))}, which the model doesn't use")

    def _checked(self, name: str, source: Source, tensor: Tensor) -> Callable[[], Tensor]:
        if source.like.shape != tensor.shape:
            raise ValueError(
                f"{self._path} has {name} in shape {list(source.like.shape)}, but the model in "
                f"{list(tensor.shape)}; build the model that these weights belong to"
            )
        dtype = source.like.dtype
        is_wide = dtype.is_floating_point and dtype.itemsize > 1
        if dtype == _UNKNOWN or (
            tensor.is_floating_point() and not is_wide and dtype != tensor.dtype
        ):
            raise ValueError(f"{self._path} has {name} quantized; use weights that aren't")
        return source.read

    def _new_parameters(self, model: nn.Module, outer: str, pretrained: Any) -> list[str]:
        """Refuses those that the files lack, unless they were evidently added to the stored model.

        Adapters were. So was a module with values in a model on the meta device, and a whole child
        of the model, such as a new head.
        """
        adapters, params = conversions.adapters(model), dict(model.named_parameters())

        def child(name: str) -> str:
            return name.removeprefix(outer).split(".")[0]

        supplied = {name: param for name, param in params.items() if id(param) in self._readers}
        children, are_meta = set(map(child, supplied)), all(p.is_meta for p in supplied.values())
        output = getattr(pretrained and pretrained.get_output_embeddings(), "weight", None)
        self._readers |= {
            key: own.clone
            for key, own in adapters.items()
            if own is not None and key not in self._readers
        }
        absent = {name: param for name, param in params.items() if id(param) not in self._readers}
        lacking = [
            name
            for name, param in absent.items()
            if param.is_meta
            or not (
                id(param) in adapters
                or are_meta
                or (child(name) not in children and param is not output)
            )
        ]
        if lacking:
            raise ValueError(
                f"{self._path} lacks {_some(lacking)}; use the model's own weights. To add a new "
                "module, build the model on the meta device and that module on the CPU"
            )
        return [name for name, param in absent.items() if id(param) not in adapters]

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
        if (reader := self._readers.get(id(param))) is None:
            return
        # At least fp32, so that masters start from all the bits that are stored.
        dtype = torch.float32 if param.dtype in DTYPE_NAMES else param.dtype
        value = reader() if read else torch.empty(param.shape, dtype=dtype, device="cpu")
        dtype = param.dtype if value.dtype == param.dtype else dtype
        if not param.is_meta:
            param.data = value.to(dtype)
            return
        # Optimizers and tied modules hold this object, and `.data` can't leave the meta device.
        real = nn.Parameter(value.to(dtype), param.requires_grad)
        real.__class__ = type(param)
        vars(real).update(vars(param))
        torch.utils.swap_tensors(param, real)

    def fill_buffers(self, model: nn.Module) -> None:
        """Also fills the parameters that the engine treats as buffers."""
        values = dict(self._computed)
        for buffer in model.buffers():
            if (reader := self._readers.get(id(buffer))) is not None:
                values[id(buffer)] = reader().to(buffer.dtype)
        places = [(m, *item) for m in model.modules() for item in m._buffers.items()]
        for module, name, old in places:
            module._buffers[name] = values.get(id(old), old)
        for param in model.parameters():
            if not is_held(param):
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
            if owner is not None:
                owner._init_weights(module)
        made = module.get_buffer(leaf)
        return torch.full_like(buffer, start, device="cpu") if made.is_meta else made
    finally:
        for table, old in tables:
            table.update(old)


def _source(entry: dict[str, Any]) -> Source:
    like = torch.empty(
        entry["shape"], dtype=STORED_DTYPES.get(entry["dtype"], _UNKNOWN), device="meta"
    )
    return Source(like, partial(_read, entry))


def _read(entry: dict[str, Any]) -> Tensor:
    """A read, because the pages of a mapped file would count as this rank's memory."""
    start, size = entry["bytes"]["start"], entry["bytes"]["end"] - entry["bytes"]["start"]
    dtype = STORED_DTYPES[entry["dtype"]]
    if size == 0:
        return torch.empty(entry["shape"], dtype=dtype, device="cpu")
    raw = empty_bytes(size)
    with open(entry["path"], "rb") as file:
        file.seek(start)
        if file.readinto(memory(raw)) != size:
            raise OSError(f"{entry['path']} was cut short while it was read; download it again")
    return raw.view(dtype).view(entry["shape"])
