"""A ZeRO training engine with DeepSpeed's API: ``import zeroshard`` where a script had
``import deepspeed``."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._deepspeed.activation import as_deepspeed
from ._deepspeed.modules import attribute as _attribute

if _TYPE_CHECKING:
    from torch import distributed as comm

    from . import fp8, ops, zero
    from . import transformers as transformers
    from ._engine.engine import Engine
    from ._engine.initialize import add_config_arguments, initialize
    from ._ranks.distributed import init_distributed

__all__ = [
    "Engine",
    "add_config_arguments",
    "as_deepspeed",
    "comm",
    "fp8",
    "init_distributed",
    "initialize",
    "ops",
    "zero",
]

if not _TYPE_CHECKING:
    # Names load on first use, so that the command line starts without importing PyTorch.

    def __getattr__(name: str) -> object:
        if name in ("fp8", "transformers"):  # the second is not in `__all__`, since it is optional
            return _import_module(f".{name}", __name__)
        if name == "__version__":
            return _import_module("importlib.metadata").version(__name__)
        return _attribute(__name__, "DeepSpeedEngine" if name == "Engine" else name)

    def __dir__() -> list[str]:
        return __all__
