"""Hugging Face's Trainer on zeroshard. Install it with ``pip install zeroshard[transformers]``."""

try:
    from ._trainer import Trainer
except ModuleNotFoundError as error:
    if error.name not in ("transformers", "accelerate"):
        raise
    raise ModuleNotFoundError(
        f"zeroshard.transformers needs {error.name}; install zeroshard[transformers]",
        name=error.name,
    ) from None

__all__ = ["Trainer"]
