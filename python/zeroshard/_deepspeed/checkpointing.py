"""``deepspeed.checkpointing``, which is PyTorch's activation checkpointing here."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils import checkpoint as _torch

T = TypeVar("T")
_is_configured = False


def checkpoint(function: Callable[..., T], *args: Any) -> T:
    return _torch.checkpoint(function, *args, use_reentrant=False)


def configure(mpu_: Any, *args: Any, **options: Any) -> None:
    """The options say where activations are kept, which changes no result, and have no effect."""
    global _is_configured
    if mpu_ is not None:
        raise ValueError("mpu_ asks for model parallelism, which is not supported; pass None")
    _is_configured = True


def is_configured() -> bool:
    return _is_configured


def reset() -> None:
    """There are no buffers to reset."""
