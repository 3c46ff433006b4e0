"""FP8 linear layers, with scales that agree across ranks."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from ._fp8.linear import Linear, autocast, convertible
from ._params.weights import Weights

__all__ = ["Linear", "autocast", "convert"]

_Model = TypeVar("_Model", bound=nn.Module)


def convert(model: _Model, filter: Callable[[str, nn.Linear], bool] | None = None) -> _Model:
    """Turns ``model``'s ``nn.Linear`` layers into FP8 ones in place, before ``initialize``.

    It takes the layers whose sizes are both multiples of 16 and that pass ``filter(name, layer)``.
    """
    Weights.check_unowned(dict(model.named_parameters()))
    for name, layer in convertible(model).items():
        if filter is None or filter(name, layer):
            layer.__class__ = Linear
    return model
