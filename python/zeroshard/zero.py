"""Working with sharded parameters, under the names that ``deepspeed.zero`` has."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ._weights import Weights

__all__ = ["GatheredParameters", "register_external_parameter"]


class GatheredParameters(ExitStack):
    """Keeps ``params`` whole for a ``with`` block. Every rank must enter it.

    Reading a parameter needs no such block. With ``modifier_rank``, what that rank wrote to the
    parameters replaces every rank's values at the end. ``fwd_module`` has no effect.
    """

    def __init__(
        self,
        params: Tensor | Iterable[Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        super().__init__()
        listed = [params] if params is None or isinstance(params, Tensor) else list(params)
        self._params = listed if enabled else []
        self._modifier_rank = modifier_rank

    def __enter__(self) -> Any:
        by_owner: dict[Weights, dict[int, None]] = defaultdict(dict)
        for param in self._params:
            if (owner := Weights.owners.get(id(param))) is not None:
                by_owner[owner][owner.index_of[id(param)]] = None
        for owner, indices in by_owner.items():
            self.enter_context(owner.gathered(list(indices), self._modifier_rank))
        return self


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Does nothing, because a parameter is gathered wherever it is used."""
