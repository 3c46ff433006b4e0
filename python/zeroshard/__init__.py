"""A ZeRO training engine with DeepSpeed's API: ``import zeroshard`` where a script had
``import deepspeed``."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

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
    "comm",
    "fp8",
    "init_distributed",
    "initialize",
    "ops",
    "zero",
]

# Names load on first use, so that the command line starts without importing PyTorch.
_MODULES = {
    "Engine": "_engine.engine",
    "add_config_arguments": "_engine.initialize",
    "init_distributed": "_ranks.distributed",
    "initialize": "_engine.initialize",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return getattr(_import_module(f".{_MODULES[name]}", __name__), name)
        if name == "comm":  # scripts use the calls that DeepSpeed's shares with it
            return _import_module("torch.distributed")
        if name in __all__ or name == "transformers":  # not in `__all__`, since it is optional
            return _import_module(f".{name}", __name__)
        if name == "__version__":
            return _import_module("importlib.metadata").version(__name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
