"""An engine's optimizers. To Rust, their groups are one list."""

import weakref
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._executors.base import Executor
from .._params.model import groups_of
from .._params.weights import Weights
from .._ranks.world import World
from .foreign import Foreign
from .foreign_state import ForeignState
from .optimizer import Group
from .updating import Updating


def all_groups(optimizers: list[Optimizer]) -> list[Group]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def check_disjoint(optimizers: list[Optimizer], names: dict[int, str]) -> None:
    """``names`` go by a parameter's id."""
    owners: dict[int, int] = {}
    for nth, optimizer in enumerate(optimizers):
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if (first := owners.setdefault(id(param), nth)) != nth:
                raise ValueError(
                    f"{names.get(id(param), 'a parameter')} is in optimizer {first} and in "
                    f"optimizer {nth}; give each parameter to one of them"
                )


class Optimizers:
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        executor: Executor,
        weights: Weights,
        optimizers: list[Optimizer],
        check_foreign: Callable[[Optimizer], None],
    ) -> None:
        self._core, self._weights, self._check_foreign = core, weights, check_foreign
        self._optimizers, self._members = optimizers, self._listed(optimizers)
        self.groups = groups_of(all_groups(optimizers), weights.params)
        # The parameters outside the optimizers whose gradient of this window was dropped.
        self.dropped: set[int] = set()
        own = weakref.proxy(self)
        self.each = [Updating(world, core, executor, weights, one, own) for one in optimizers]
        self._announced = [each.updaters() for each in self]
        executor.read_foreign = weakref.WeakMethod(self._answer)

    def __iter__(self) -> Iterator[Updating]:
        return iter(self.each)

    @property
    def foreign(self) -> list[Foreign]:
        """Those that run their own code."""
        return [each.foreign for each in self if each.foreign is not None]

    def span(self, optimizer: Optimizer) -> tuple[int, int]:
        """The numbers of its groups."""
        ends = [0, *accumulate(len(each.param_groups) for each in self._optimizers)]
        nth = next(nth for nth, each in enumerate(self._optimizers) if each is optimizer)
        return ends[nth], ends[nth + 1]

    def has(self, optimizer: Optimizer) -> Callable[[int], bool]:
        """Whether it is the one for a parameter. The first also is for those that have none."""
        (start, end), groups = self.span(optimizer), self.groups
        return lambda param: start <= (groups[param] or 0) < end

    def _answer(self, param: int, name: str | None) -> Tensor | None:
        state = next(each.state for each in self if self.has(each.optimizer)(param))
        return state.answer(param, name) if isinstance(state, ForeignState) else None

    @staticmethod
    def _listed(optimizers: list[Optimizer]) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in all_groups(optimizers)]

    def untrained(self) -> set[int]:
        """The parameters outside the optimizers, once the engine knows of any change to that."""
        if (members := self._listed(self._optimizers)) != self._members:
            params, names = self._weights.params, self._weights.names
            check_disjoint(self._optimizers, dict(zip(map(id, params), names, strict=True)))
            groups = groups_of(all_groups(self._optimizers), params)
            if late := [index for index in self.dropped if groups[index] is not None]:
                raise RuntimeError(
                    f"{names[late[0]]} was given to the optimizer after a backward, "
                    "whose gradient for it was not kept; add it before that backward"
                )
            for each in (each for each in self if each.foreign is not None):
                self._check_foreign(each.optimizer)
            self._core.set_groups(groups)
            self._members, self.groups = members, groups
            # The state is still that of the old updaters, whose groups have new numbers.
            counts = [len(optimizer.param_groups) for optimizer in self._optimizers]
            pairs = zip(self._announced, counts, strict=True)
            self._core.set_updaters([u for own, n in pairs for u in (own + own[-1:] * n)[:n]])
        return {index for index, group in enumerate(self.groups) if group is None}

    def sync(self) -> None:
        """Takes over what the script has changed."""
        self.sync_groups()
        for each in self:
            each.state.take_changes()

    def sync_groups(self) -> None:
        self.untrained()
        for each in self:
            each.hand_over_if_needed()
        self.announce()

    def announce(self) -> None:
        self._announced = [each.updaters() for each in self]
        self._core.set_updaters([updater for own in self._announced for updater in own])

    def step(
        self, stepped: list[Updating], params: list[int], scale: float, agreed: list[Any]
    ) -> None:
        """The part of an update that the engine leaves to the optimizers' own code."""
        for each in stepped:
            own = list(filter(self.has(each.optimizer), params))
            each.step(own, scale, agreed[slice(*self.span(each.optimizer))])

    def refresh(self) -> None:
        """The engine has changed their state."""
        for each in self:
            each.state.refresh()
