"""The optimizer classes that scripts import from ``deepspeed.ops``.

May import: ``_deepspeed``, ``_optim``.
"""

from functools import partial
from typing import TYPE_CHECKING

from .._deepspeed.modules import attribute
from . import adam

__all__ = ["adam"]

if not TYPE_CHECKING:
    __getattr__ = partial(attribute, __name__)
