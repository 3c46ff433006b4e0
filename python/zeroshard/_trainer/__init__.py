"""The parts of ``zeroshard.transformers``."""

import accelerate  # noqa: F401  (transformers would miss it only later, with advice of its own)

from .trainer import Trainer

__all__ = ["Trainer"]
