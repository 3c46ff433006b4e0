"""The optimizer classes that scripts import from ``deepspeed.ops``.

May import: ``_optim``.
"""

from . import adam

__all__ = ["adam"]
