"""Describes a PyTorch model to the engine."""

import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from .._bridge.tensors import DTYPE_NAMES, DTYPES, STORED_NAMES
from . import quantized
from .construction import new_handle


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that the engine holds. The others are treated like buffers."""
    found = {name: param for name, param in model.named_parameters() if _is_held(param)}
    for name, param in found.items():
        if isinstance(param, nn.UninitializedParameter):
            problem = "is not initialised yet; run the model once before initialize"
        elif type(param).__torch_dispatch__ is not nn.Parameter.__torch_dispatch__:
            problem = f"is a {type(param).__name__}, which can't be sharded; use a plain tensor"
        elif quantized.is_4_bit(param) and not vars(param)["bnb_quantized"]:
            problem = "is not quantized yet; call model.to(device) before initialize"
        elif quantized.is_4_bit(param) and param.requires_grad:
            problem = "is quantized, and can't train; freeze it, and train adapters"
        elif param.layout != torch.strided:
            problem = "is sparse, which can't be sharded; make it dense"
        else:
            continue
        raise ValueError(f"the parameter {name} {problem}")
    return found


def _is_held(param: nn.Parameter) -> bool:
    return isinstance(param, nn.UninitializedParameter) or quantized.is_held(param)


def check_disjoint(params: dict[str, nn.Parameter]) -> None:
    """Each parameter gets memory of its own, which would untie two that share some."""
    spans = [
        (p.data_ptr(), p.nbytes if p.is_contiguous() else 1, name)
        for name, p in params.items()
        if new_handle(p) is None and not p.is_meta and p.numel()
    ]
    for (start, size, first), (other, _, second) in pairwise(sorted(spans)):
        if other < start + size and (params[first].requires_grad or params[second].requires_grad):
            raise ValueError(
                f"the parameters {first} and {second} share memory; tie them by assigning the "
                "parameter itself, as in a.weight = b.weight, or clone one"
            )


def check_has_values(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise ValueError(
                f"{name} is on the meta device and has no values; pass weights= with a "
                "safetensors folder, or build the model under zeroshard.zero.Init"
            )


def groups_of(groups: list[dict[str, Any]], params: list[nn.Parameter]) -> list[int | None]:
    """The number of each parameter's group."""
    listed = [(p, n) for n, group in enumerate(groups) for p in group["params"]]
    group_of = {id(p): number for p, number in listed if _is_held(p)}
    if strangers := len(group_of.keys() - set(map(id, params))):
        raise ValueError(
            f"the optimizer has {strangers} parameter(s) that are not in the model; "
            "put them and the model into one nn.Module before initialize"
        )
    if any(group_of.get(id(param), number) != number for param, number in listed):
        raise ValueError("a parameter is in two of the optimizer's groups; remove it from one")
    return [None if quantized.is_raw(p, "any") else group_of.get(id(p)) for p in params]


def describe(
    model: nn.Module,
    params: dict[str, nn.Parameter],
    groups: list[dict[str, Any]],
    precision: str,
    fp8_layers: list[nn.Linear],
    uncut: set[int],
) -> list[dict[str, Any]]:
    """Each as a ``Param`` of Rust's. Those with the ids ``uncut`` must be on one rank."""
    in_fp32, whole, biases = set(), set(), quantized.bias_dtypes(model)
    for module in model.modules():
        # Statistics stay fp32, and PyTorch needs the scale and shift to match them.
        if isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats:
            in_fp32 |= {id(p) for p in module.parameters()}
        in_fp32 |= _marked_fp32(module, precision)
        # Scripted code reads its weights without passing through Python.
        if isinstance(module, torch.jit.ScriptModule):
            whole |= {id(p) for p in module.parameters()}

    specs, in_fp8 = [], {id(layer.weight) for layer in fp8_layers}
    numbers = groups_of(groups, list(params.values()))
    for (name, param), group in zip(params.items(), numbers, strict=True):
        if quantized.is_raw(param, precision):
            stored = STORED_NAMES.get(param.dtype)
            raw = {
                "dtype": stored or "U8",
                "shape": list(param.shape) if stored else [param.nbytes],
            }
            form = {"shape": [param.nbytes], "dtype": "bytes", "frozen": True, "raw": raw}
            specs.append({"name": name, "persistent": id(param) in whole} | form)
            continue
        dtype = param.dtype
        if precision != "fp32" and not param.is_complex():
            dtype = torch.float32 if id(param) in in_fp32 else DTYPES[precision]
        if (dtype := biases.get(id(param), dtype)) not in DTYPE_NAMES:
            raise ValueError(f"the parameter {name} is {dtype}; only fp32, bf16 and fp16 can train")
        form = {"shape": list(param.shape), "dtype": DTYPE_NAMES[dtype], "group": group}
        flags = {"persistent": whole, "fp8": in_fp8, "whole": uncut}
        frozen = group is None or not param.requires_grad
        specs.append(
            {"name": name, "frozen": frozen} | form | {k: id(param) in v for k, v in flags.items()}
        )
    return specs


def _marked_fp32(module: nn.Module, precision: str) -> set[int]:
    """The parameters that a model of transformers lists as needing fp32."""
    lists = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * (precision == "fp16")
    marks = [f"*.{mark}.*" for name in lists for mark in getattr(module, name, None) or ()]
    named = module.named_parameters() if marks else ()
    return {id(p) for name, p in named if any(fnmatchcase(f".{name}.", mark) for mark in marks)}


def headroom(params: Iterable[nn.Parameter], device: torch.device) -> tuple[int | None, int]:
    """A ``Headroom`` of Rust's: the free bytes of an accelerator, and the model's on the host."""
    on_host = on_device = 0
    for param in params:
        if (handle := new_handle(param)) is not None:
            on_host += handle.host_bytes()
        elif param.is_cpu:
            on_host += param.nbytes
        elif not param.is_meta:
            on_device += param.nbytes
    if device.type != "cuda":
        return None if device.type == "cpu" else sys.maxsize, on_host
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached + on_device, on_host


def buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's tensors that the engine does not hold."""
    integers = {n: p for n, p in model.named_parameters() if not _is_held(p)}
    return dict(model.named_buffers()) | {name: p.data for name, p in integers.items()}


def move_buffers(model: nn.Module, device: torch.device) -> None:
    moved = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            module._buffers[name] = moved[id(buffer)]
    for param in model.parameters():
        if not _is_held(param):
            param.data = param.data.to(device)
