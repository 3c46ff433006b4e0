"""``optimizer.state``: filled when a script first looks, and compared before each update."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._bridge.tensors import PlainTensors, export, view
from .._params.copies import Copies
from .._params.live import Live, LiveTensor
from .._params.parameter import no_override
from .._params.weights import Weights
from .._ranks.world import World

# Gives each parameter's count of updates and the names of its moments, if it is this optimizer's.
Moments = Callable[[], list[tuple[int, list[str]]]]


def _new_step() -> Tensor:
    with PlainTensors():
        return torch.zeros((), dtype=torch.float64, device="cpu")


@dataclass
class Shown:
    """What a parameter's entry held when the engine last filled it."""

    count: int = 0
    step: Tensor = field(default_factory=_new_step)
    moments: dict[str, LiveTensor] = field(default_factory=dict)

    def expire(self, names: list[str]) -> None:
        for name in names:
            if (moment := self.moments.pop(name, None)) is not None:
                moment.live.expire(f"this {name} was cleared or replaced; clone it before that")


class State(Copies[tuple[int, str]]):
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        weights: Weights,
        optimizer: Optimizer,
        moments: Moments,
    ) -> None:
        super().__init__()
        self._moments = moments
        self._world, self._core, self._weights, self._optimizer = world, core, weights, optimizer
        self._shown: dict[int, Shown] = {}
        self.is_open = False

    @property
    def _entries(self) -> dict[Tensor, Any]:
        return vars(self._optimizer)["state"]  # type: ignore[no-any-return]

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self.refresh()

    def close(self) -> None:
        for index in list(self._shown):
            self._hide(index)

    def _hide(self, index: int) -> None:
        if (gone := self._shown.pop(index, None)) is not None:
            gone.expire(list(gone.moments))
            self._entries.pop(self._weights.params[index], None)

    def _moment(self, index: int, name: str, dtype: torch.dtype) -> LiveTensor:
        moments, param = self._shown[index].moments, self._weights.params[index]
        if name not in moments:
            with no_override(), PlainTensors():
                like = torch.empty((), dtype=dtype, device=param.device).expand(param.shape)
                moments[name] = LiveTensor(Live(self, (index, name)), like)
                moments[name].is_moment = True
        return moments[name]

    @abstractmethod
    def refresh(self) -> None:
        """The engine has changed the state."""

    @abstractmethod
    def take_changes(self) -> None:
        """Takes over what the script has cleared, replaced or written."""


class KernelState(State):
    def refresh(self) -> None:
        if not self.is_open:
            return
        self.outdate_copies()
        for index, (count, names) in enumerate(self._moments()):
            if not (count and names):
                self._hide(index)
                continue
            shown = self._shown.setdefault(index, Shown())
            with PlainTensors():
                shown.count, step = count, shown.step.fill_(count)
            # As in PyTorch, SGD counts no steps.
            counted = {} if names == ["momentum_buffer"] else {"step": step}
            moments = {name: self._moment(index, name, torch.float32) for name in names}
            self._entries.setdefault(self._weights.params[index], {}).update(counted | moments)

    def take_changes(self) -> None:
        if not self.is_open:
            return
        self.take_writes()
        counts: list[tuple[int, int | None]] = []
        values: dict[tuple[int, str], Tensor] = {}
        for index, (_, names) in enumerate(self._moments()):
            entry, shown = self._entries.get(self._weights.params[index]), self._shown.get(index)
            if names and (count := self._count(index, entry, names)) != (shown and shown.count):
                counts.append((index, count))
            for name in names if names and count is not None else ():
                value = entry[name]  # type: ignore[index]
                if count == 0 and name == "sum":  # the kernel adds it on the first update
                    value = value - self._initial_sum(index)
                if not (shown and value is shown.moments.get(name)):
                    values[index, name] = value.detach().clone()
        if counts:
            self._world.run(self._core.set_counts(counts))
        for (index, name), value in values.items():
            self._write((index, name), value)
            self._shown.get(index, Shown()).expire([name])
        if counts or values:
            self.refresh()

    def _count(self, index: int, entry: Any, names: list[str]) -> int | None:
        """The updates that an entry says its parameter has had, or ``None`` if it has no state."""
        lacking = [name for name in names if not entry or entry.get(name) is None]
        if lacking == names:
            return None
        if lacking:
            raise RuntimeError(
                f"the optimizer's state of {self._weights.names[index]} lacks {lacking[0]}; "
                "give it zeros, or clear all of that parameter's state"
            )
        return int(entry.get("step", max(self._shown.get(index, Shown()).count, 1)))

    def _initial_sum(self, index: int) -> float:
        param, groups = self._weights.params[index], self._optimizer.param_groups
        group = next(group for group in groups if any(p is param for p in group["params"]))
        return float(group.get("initial_accumulator_value", group.get("initial_accumulator", 0)))

    def read(self, key: tuple[int, str]) -> Tensor:
        param = self._weights.params[key[0]]
        flat = view(self._world.run(self._core.read_moment(*key)), torch.float32)
        return flat.view(param.shape).to(param.device, copy=True)

    def _write(self, key: tuple[int, str], value: Tensor) -> None:
        self._world.run(self._core.write_moment(*key, export(value)))
