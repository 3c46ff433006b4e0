"""``get_accelerator``: this rank's kind of device, under DeepSpeed's names."""

import os
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._ranks.distributed import default_device

# What torch.cuda has under the same name, with what it comes to on the CPU.
_ON_CPU = {
    **dict.fromkeys(
        ("empty_cache", "reset_peak_memory_stats", "reset_max_memory_allocated", "set_device")
    ),
    **dict.fromkeys(
        ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0
    ),
    "is_bf16_supported": True,
}


class Accelerator:
    def __init__(self) -> None:
        self._name = default_device().type
        self._module = torch.get_device_module(self._name)

    def __getattr__(self, name: str) -> Any:
        if self._name == "cpu" and name in _ON_CPU:
            return lambda *_, **__: _ON_CPU[name]
        if not hasattr(self._module, name):
            raise AttributeError(
                f"zeroshard is standing in for DeepSpeed, and doesn't offer "
                f"get_accelerator().{name} on {self._name}; call PyTorch's own"
            )
        return getattr(self._module, name)

    def device_name(self, device_index: int | str | None = None) -> str:
        is_plain = device_index is None or self._name == "cpu"
        return self._name if is_plain else f"{self._name}:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(self._module.current_device())

    def device_count(self) -> int:
        on_cpu = self._name == "cpu"
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1) if on_cpu else self._module.device_count())

    def communication_backend_name(self) -> str:
        return "gloo" if self._name == "cpu" else "nccl"

    def is_fp16_supported(self) -> bool:
        return True

    def manual_seed(self, seed: int) -> None:
        (torch if self._name == "cpu" else self._module).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        (torch.manual_seed if self._name == "cpu" else self._module.manual_seed_all)(seed)

    def total_memory(self, device_index: int | None = None) -> int:
        if self._name == "cpu":
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return int(self._module.get_device_properties(device_index).total_memory)

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._name

    def pin_memory(self, tensor: Tensor, align_bytes: int = 1) -> Tensor:
        return tensor if self._name == "cpu" else tensor.pin_memory()


@cache
def get_accelerator() -> Accelerator:
    return Accelerator()
