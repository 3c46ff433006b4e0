"""Keeps the engine in step with the script's optimizer: its groups, its settings and its state."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _core
from .._bridge.libraries import standing_in
from .._executors.base import Executor
from .._params.live import LiveTensor
from .._params.model import groups_of
from .._params.weights import Weights
from .._ranks.world import World
from .foreign import Foreign, copy_to, is_elementwise, shared_state
from .foreign_state import ForeignState
from .optimizer import original_class, updaters
from .state import KernelState, State

_LOAD_HOOKS = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")


class Updating:
    def __init__(
        self,
        world: World,
        core: _core.Engine,
        executor: Executor,
        weights: Weights,
        optimizer: Optimizer,
        check_foreign: Callable[[], None],
    ) -> None:
        self._world, self._core, self._executor, self._weights = world, core, executor, weights
        self._optimizer, self._check_foreign = optimizer, check_foreign
        self._members = self._listed()
        self.groups = groups_of(optimizer.param_groups, weights.params)
        self.state: State = KernelState(world, core, weights, optimizer)
        self.foreign: Foreign | None = None
        # The parameters outside the optimizer whose gradient of this window was dropped.
        self.dropped: set[int] = set()
        if _is_foreign(updaters(optimizer)):
            self._take_first_state(self._go_foreign())
        shared = shared_state(optimizer)
        optimizer.state.clear()
        optimizer.state.update(shared)

    def _take_first_state(self, foreign: Foreign) -> None:
        """What the constructor made, which may be a copy of the weights, and so is rank 0's."""
        for index, param in enumerate(self._weights.params):
            entry = self._optimizer.state.get(param, {})
            for name, value in entry.items():
                if is_elementwise(name, value, list(param.shape)):
                    self._world.broadcast(value, 0)
            if entry:
                foreign.start(index, entry)

    def _go_foreign(self) -> Foreign:
        self.foreign = foreign = Foreign(self._optimizer, self._core, self._weights, self._executor)
        was_open = self.state.is_open
        self.state.close()
        self.state = ForeignState(self._world, self._core, self._weights, self._optimizer, foreign)
        self._executor.read_foreign = weakref.WeakMethod(self.state.answer)
        if was_open:
            self.state.open()
        return foreign

    def _listed(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._optimizer.param_groups]

    def untrained(self) -> set[int]:
        """The parameters outside the optimizer, once the engine knows of any change to that."""
        if (members := self._listed()) != self._members:
            groups = groups_of(self._optimizer.param_groups, self._weights.params)
            if late := [index for index in self.dropped if groups[index] is not None]:
                raise RuntimeError(
                    f"{self._weights.names[late[0]]} was given to the optimizer after a backward, "
                    "whose gradient for it was not kept; add it before that backward"
                )
            if self.foreign is not None:
                self._check_foreign()
            self._core.set_groups(groups)
            self._members, self.groups = members, groups
        return {index for index, group in enumerate(self.groups) if group is None}

    def sync(self) -> None:
        """Takes over what the script has changed."""
        self.sync_groups()
        self.state.take_changes()

    def sync_groups(self) -> None:
        self.untrained()
        if self.foreign is None and _is_foreign(wanted := updaters(self._optimizer)):
            self._hand_over(wanted)
        changes = None if self.foreign is None else self.foreign.changes()
        self._core.set_updaters(updaters(self._optimizer, changes))

    def _hand_over(self, wanted: list[dict[str, Any]]) -> None:
        """A setting that our kernels lack was turned on, so the optimizer's own code takes over."""
        self.state.take_changes()
        moments = self._core.moments()
        self._core.set_updaters(wanted)
        foreign = self._go_foreign()
        for index, (count, names) in enumerate(moments):
            if count and names and foreign.owns(index):
                shape, group = foreign.shape(index), self.groups[index] or 0
                entry = {name: self._executor.piece(index, name).view(shape) for name in names}
                if names != ["momentum_buffer"]:
                    settings = self._optimizer.param_groups[group]
                    is_beside = settings.get("fused") or settings.get("capturable")
                    device = self._executor.state_device if is_beside else "cpu"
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
            return getattr(original_class(self._optimizer), method)(
                self._optimizer, *args, **kwargs
            )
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
        packed = original_class(self._optimizer).state_dict(self._optimizer)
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
        optimizer = self._optimizer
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
        self.sync_groups()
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
        return any(count and (names or self.foreign) for count, names in self._core.moments())


def _own_copy(value: Any) -> Any:
    if isinstance(value, LiveTensor):
        return value.clone()
    return copy_to(value.device, value) if torch.is_tensor(value) else value


def _is_foreign(found: list[dict[str, Any]]) -> bool:
    return any("Foreign" in updater for updater in found)
