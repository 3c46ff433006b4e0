"""Keeps the engine in step with one of the script's optimizers: its settings and its state."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from .. import _core
from .._bridge.libraries import standing_in
from .._bridge.tensors import view
from .._executors.base import Executor
from .._params.live import LiveTensor
from .._params.weights import Weights
from .._ranks.world import World
from .foreign import Foreign, copy_to, is_elementwise, shared_state
from .foreign_state import ForeignState
from .optimizer import original_class, updaters
from .state import KernelState, State

_LOAD_HOOKS = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")


class All(Protocol):
    """The engine's optimizers."""

    groups: list[int | None]

    def has(self, optimizer: Optimizer) -> Callable[[int], bool]: ...
    def span(self, optimizer: Optimizer) -> tuple[int, int]: ...
    def sync_groups(self) -> None: ...
    def announce(self) -> None: ...


def _moments_of(
    core: _core.Engine, together: All, optimizer: Optimizer
) -> list[tuple[int, list[str]]]:
    has = together.has(optimizer)
    return [own if has(param) else (0, []) for param, own in enumerate(core.moments())]


class Updating:
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        executor: Executor,
        weights: Weights,
        optimizer: Optimizer,
        together: All,
    ) -> None:
        self._world, self._core, self._executor, self._weights = world, core, executor, weights
        self.optimizer, self._together = optimizer, together
        self._moments = partial(_moments_of, core, together, optimizer)
        self.state: State = KernelState(world, core, weights, optimizer, self._moments)
        self.foreign: Foreign | None = None
        if _is_foreign(updaters(optimizer)):
            self._take_first_state(self._go_foreign())
        shared = shared_state(optimizer)
        optimizer.state.clear()
        optimizer.state.update(shared)

    def _take_first_state(self, foreign: Foreign) -> None:
        """What the constructor made, which may be a copy of the weights, and so is rank 0's."""
        for index, param in enumerate(self._weights.params):
            entry = self.optimizer.state.get(param, {})
            for name, value in entry.items():
                if is_elementwise(name, value, list(param.shape)):
                    self._world.broadcast(value, 0)
            if entry:
                foreign.start(index, entry)

    def _go_foreign(self) -> Foreign:
        self.foreign = foreign = Foreign(self.optimizer, self._core, self._weights, self._executor)
        was_open = self.state.is_open
        self.state.close()
        self.state = ForeignState(
            self._world, self._core, self._weights, self.optimizer, self._moments, foreign
        )
        if was_open:
            self.state.open()
        return foreign

    def updaters(self) -> list[dict[str, Any]]:
        return updaters(self.optimizer, None if self.foreign is None else self.foreign.changes())

    def hand_over_if_needed(self) -> None:
        """If a setting that our kernels lack was turned on, the optimizer's own code takes over."""
        if self.foreign is not None or not _is_foreign(self.updaters()):
            return
        self.state.take_changes()
        moments, first = self._moments(), self._together.span(self.optimizer)[0]
        states = {
            i: self._world.run(self._core.local_state(i)) for i, own in enumerate(moments) if own[0]
        }
        self._together.announce()
        foreign = self._go_foreign()
        for index, (count, names) in enumerate(moments):
            if count and names and foreign.owns(index):
                shape, group = foreign.shape(index), (self._together.groups[index] or 0) - first
                own, device = states.pop(index), self._executor.state_device
                flat = {
                    name: view(own[name], torch.float32, count=math.prod(shape)) for name in names
                }
                entry = {name: values.view(shape).to(device) for name, values in flat.items()}
                if names != ["momentum_buffer"]:
                    settings = self.optimizer.param_groups[group]
                    is_beside = settings.get("fused") or settings.get("capturable")
                    device = device if is_beside else torch.device("cpu")
                    entry["step"] = torch.tensor(float(count), dtype=torch.float32, device=device)
                foreign.states[index] = entry

    def step(self, params: list[int], grad_scale: float, agreed: list[dict[str, Any]]) -> None:
        """The part of an update that the engine leaves to the optimizer's own code."""
        if self.foreign is None and _is_foreign(agreed):
            raise RuntimeError(
                "another rank has turned on amsgrad, maximize or differentiable, but this one is "
                "out of batches; change those outside join"
            )
        if self.foreign is not None:
            self.foreign.step(params, grad_scale, agreed)

    def switch_mode(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """``train`` or ``eval`` of an optimizer that keeps other weights for evaluation."""
        call, weights = f"optimizer.{method}", self._weights
        if self.foreign is None:
            return getattr(original_class(self.optimizer), method)(self.optimizer, *args, **kwargs)
        self.state.take_changes()
        weights.sync_writes()
        weights.sharded.release_all()
        self._world.run(self._core.open_masters(call))
        result, written = self.foreign.call(method, *args, **kwargs)
        weights.publish_masters(call, written)
        self.state.refresh()
        return result

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's own, with whole copies of the state.

        For a DeepSpeed job it has the live state, since Lightning takes one only to drop it.
        """
        packed = original_class(self.optimizer).state_dict(self.optimizer)
        packed["state"] = {
            number: {k: v if standing_in() else _own_copy(v) for k, v in entry.items()}
            if hasattr(entry, "items")
            else entry
            for number, entry in packed["state"].items()
            if not hasattr(entry, "items") or entry
        }
        return packed

    def load_state_dict(self, packed: dict[str, Any]) -> None:
        """PyTorch's own would round the moments to the dtype of the weights."""
        optimizer = self.optimizer
        self.state.open()
        before, after = (getattr(optimizer, name) for name in _LOAD_HOOKS)
        packed = packed.copy()
        for hook in before.values():
            packed = hook(optimizer, packed) or packed
        try:
            vars(optimizer).update({name: {} for name in _LOAD_HOOKS})
            original_class(optimizer).load_state_dict(optimizer, packed | {"state": {}})
        finally:
            vars(optimizer).update(zip(_LOAD_HOOKS, (before, after), strict=True))
        self._together.sync_groups()
        groups = zip(packed["param_groups"], optimizer.param_groups, strict=True)
        params = {n: p for a, b in groups for n, p in zip(a["params"], b["params"], strict=True)}
        entries = {
            params.get(n, n): dict(e) if n in params else e for n, e in packed["state"].items()
        }
        vars(optimizer)["state"] = defaultdict(dict, entries)
        self.state.take_changes()
        for hook in after.values():
            hook(optimizer)

    def has_state(self) -> bool:
        return any(count and (names or self.foreign) for count, names in self._moments())


def _own_copy(value: Any) -> Any:
    if isinstance(value, LiveTensor):
        return value.clone()
    return copy_to(value.device, value) if torch.is_tensor(value) else value


def _is_foreign(found: list[dict[str, Any]]) -> bool:
    return any("Foreign" in updater for updater in found)
