"""A ZeRO training engine with DeepSpeed's API: ``import zeroshard`` where a script had
``import deepspeed``."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from torch import distributed as comm

    from . import fp8, ops, zero
    from . import transformers as transformers
    from ._distributed import init_distributed
    from ._engine import Engine
    from ._initialize import add_config_arguments, initialize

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
_HOMES = {
    "Engine": "_engine",
    "add_config_arguments": "_initialize",
    "init_distributed": "_distributed",
    "initialize": "_initialize",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(_import_module(f".{_HOMES[name]}", __name__), name)
        if name == "comm":  # scripts use the calls that DeepSpeed's shares with it
            return _import_module("torch.distributed")
        if name in __all__ or name == "transformers":  # not in `__all__`, since it is optional
            return _import_module(f".{name}", __name__)
        if name == "__version__":
            return _import_module("importlib.metadata").version(__name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
