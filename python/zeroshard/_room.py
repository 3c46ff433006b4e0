"""Tells the engine what only PyTorch knows of the memory around a model."""

import sys
from collections.abc import Iterable

import torch
from torch import nn

from ._construction import slot_of


def room(params: Iterable[nn.Parameter], device: torch.device) -> tuple[int | None, int]:
    """A ``Room`` of Rust's: the free bytes of an accelerator, and the model's on the host."""
    on_host = on_device = 0
    for param in params:
        if (slot := slot_of(param)) is not None:
            on_host += slot.host_bytes()
        elif param.is_cpu:
            on_host += param.nbytes
        elif not param.is_meta:
            on_device += param.nbytes
    if device.type != "cuda":
        return None if device.type == "cpu" else sys.maxsize, on_host
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached + on_device, on_host
