"""Turns a chain of small operations into a few kernels, on the devices where that pays."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._bridge.log import logger
from .._bridge.tensors import traceable

# A CPU has the kernels in Rust, and should need no compiler.
COMPILED_ON = {"cuda"}


def fused(function: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """``function`` must change no argument, and give the same bits compiled or not."""
    return _compiled(function) if device.type in COMPILED_ON else function


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    chosen: Callable[..., Tensor] | None = None

    def call(*arguments: Any) -> Tensor:
        nonlocal chosen
        if chosen is function:
            return function(*arguments)
        try:
            chosen = chosen or torch.compile(function, dynamic=True)
            with traceable():
                return chosen(*arguments)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError) as error:
            logger.warning(
                "optimizer_state: can't compile %s (%s), so the update is slower, with the same "
                "result; install Triton and a C compiler",
                function.__name__,
                str(error).partition("\n")[0],
            )
            chosen = function
            return function(*arguments)

    return call
