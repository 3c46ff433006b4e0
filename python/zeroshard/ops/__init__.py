"""The optimizer classes that scripts import from ``deepspeed.ops``."""

from . import adam

__all__ = ["adam"]
