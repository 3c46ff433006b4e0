"""The parts of ``zeroshard.transformers``.

May import: ``_bridge``, ``_checkpoint``, ``_engine``, ``_optim``, ``_params``, ``_ranks``.
"""

import accelerate  # noqa: F401  (transformers would miss it only later, with advice of its own)

from .trainer import Trainer

__all__ = ["Trainer"]
