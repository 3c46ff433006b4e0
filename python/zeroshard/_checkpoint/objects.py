"""Objects in a DeepSpeed job's client state, such as Lightning's hyperparameters.

They are pickled, but a load runs no code unless the user has told PyTorch that it may.
"""

import io
import pickle
from functools import partial
from typing import Any, NoReturn

import torch

from .._bridge.log import logger


def dump(value: object, path: str) -> bytes:
    try:
        torch.save(value, file := io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(f"{path} can't be stored: {error}; leave it out") from None
    return file.getvalue()


def load(path: str, data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu")
    except pickle.UnpicklingError:
        logger.warning((unloaded := Unloaded(path, data)).problem)
        return unloaded


class Unloaded:
    """It raises when it is used, and a pickle of it is one of the object."""

    def __init__(self, path: str, data: bytes) -> None:
        self._data = data
        self.problem = (
            f"{path} is an object that could run code as it loads, so it was not loaded; allow its "
            "class with torch.serialization.add_safe_globals, or set "
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 if you trust the checkpoint"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self.problem)

    def __bool__(self) -> NoReturn:
        raise RuntimeError(self.problem)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(torch.load, weights_only=False), (io.BytesIO(self._data), "cpu")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Unloaded":
        return self
