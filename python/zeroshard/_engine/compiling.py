"""The engine's ``compile``."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .._passes.blocks import blocks, original


class Compiling:
    module: nn.Module

    def compile(
        self, backend: Any = None, compile_kwargs: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        """Compiles each block of the model in place, or the whole model if it has no blocks.

        The arguments are ``torch.compile``'s. As in DeepSpeed, ``compile_kwargs`` may hold them.
        """
        options = {**(compile_kwargs or {}), **options}
        if backend is not None:
            options["backend"] = backend
        for block in blocks(self.module) or [self.module]:
            if original(block) is block:
                block.compile(**options)
