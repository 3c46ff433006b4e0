"""What a checkpoint holds of the optimizer's groups, the scheduler and the loader."""

from typing import Any

from .._bridge.log import logger
from .._checkpoint import deepspeed, foreign
from .._optim import optimizer as _optimizer
from .._optim.foreign import shared_state
from .._optim.optimizers import all_groups
from .._optim.schedule import Schedule
from .getters import Getters, as_list
from .loader import Loader, StreamLoader

# Those of a group that mean the same to DeepSpeed's optimizers and ours.
_SETTINGS = ("lr", "initial_lr", "weight_decay", "betas", "eps", "momentum")


class TrainingValues(Getters):
    lr_scheduler: Any
    training_dataloader: Loader | StreamLoader | None

    def _training_values(self) -> dict[str, Any]:
        return self._optimizer_values() | self._loader_values()

    def _loader_values(self) -> dict[str, Any]:
        """With the names in each group."""
        values: dict[str, Any] = {"members": self._members()} if self.optimizer else {}
        if self.training_dataloader is not None:
            values["loader"] = self.training_dataloader.state_dict()
        return values

    def _optimizer_values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if self.optimizer is not None:
            values["groups"] = [_optimizer.options(g) for g in all_groups(self._optimizers)]
        for nth, optimizer in enumerate(self._optimizers):
            if shared := shared_state(optimizer):
                values[_key("shared_state", nth)] = shared
        for nth, scheduler in enumerate(as_list(self.lr_scheduler)):
            if hasattr(scheduler, "state_dict"):
                state = _kept(scheduler.state_dict())
                values[_key("scheduler", nth)] = [type(scheduler).__name__, state]
        return values

    def _values_of(self, other: deepspeed.Checkpoint) -> dict[str, Any]:
        """What ``_training_values`` would have saved in its place."""
        values: dict[str, Any] = {
            "client_state": other.client_state(),
            "extra_state": other.extra_state,
        }
        groups = []
        for names in self._members():
            saved = (other.params[name].group for name in names if name in other.params)
            group = next(filter(None, saved), {})
            groups.append({key: group[key] for key in _SETTINGS if key in group})
        state, own = other.scheduler(), self.lr_scheduler
        position = "last_batch_iteration" if isinstance(own, Schedule) else "last_epoch"
        if state and position in state and hasattr(own, "load_state_dict"):
            values["scheduler"] = [type(own).__name__, _kept(state)]
        steps = other.steps * self.gradient_accumulation_steps()
        return values | {"groups": groups, "members": other.members(), "micro_steps": steps}

    def _members(self) -> list[list[str]]:
        """The names of each group's parameters."""
        if (updating := self._parts.updating) is None or self.optimizer is None:
            return []
        named = list(zip(self._parts.weights.names, updating.groups, strict=True))
        numbers = range(len(all_groups(self._optimizers)))
        return [[name for name, group in named if group == number] for number in numbers]

    def _check_order(self, saved: list[list[str]]) -> None:
        """Settings and schedules go by a group's position."""
        group_of = {name: number for number, names in enumerate(saved) for name in names}
        for number, names in enumerate(members := self._members()):
            were = {group_of[name] for name in names if name in group_of}
            if were and number not in were and len(saved) == len(members):
                raise ValueError(
                    f"parameter group {number}, with {names[0]}, is group {min(were)} in the "
                    "checkpoint; build the groups in the saved order, and load again"
                )

    def _restore_groups(self, saved: list[dict[str, Any]] | None, keep_rates: bool) -> None:
        if self.optimizer is None or saved is None:
            return
        if len(saved) != len(all_groups(self._optimizers)):
            logger.warning(
                "the checkpoint has other parameter groups, so these keep their settings"
            )
            return
        for scheduler in as_list(self.lr_scheduler):
            if isinstance(scheduler, Schedule):
                scheduler.note_groups()
        own = [
            (g, each) for each in self._parts.updating or () for g in each.optimizer.param_groups
        ]
        for (group, updating), options in zip(own, saved, strict=True):
            # Two classes with the same kernel, such as two kinds of AdamW, differ in their keys.
            keys = options.keys() if updating.foreign else options.keys() & group.keys()
            kept = {"lr", "initial_lr"} if keep_rates else set()
            group.update({key: options[key] for key in keys - kept})

    def _restore_foreign(self, states: dict[int, Any], values: dict[str, Any]) -> None:
        parts = self._parts
        for nth, each in enumerate(parts.updating or ()):
            if each.foreign is not None and parts.updating is not None:
                has = parts.updating.has(each.optimizer)
                own = {index: state for index, state in states.items() if has(index)}
                foreign.restore(each.foreign, own, parts.weights.names)
                vars(each.optimizer)["state"].update(values.get(_key("shared_state", nth), {}))

    def _restore_schedulers(self, values: dict[str, Any], steps: int) -> None:
        for nth, scheduler in enumerate(as_list(self.lr_scheduler)):
            saved = values.get(_key("scheduler", nth))
            if saved is not None and saved[0] == type(scheduler).__name__:
                scheduler.load_state_dict(saved[1])
            elif isinstance(scheduler, Schedule):
                scheduler.step(steps - 1)
            elif scheduler is not None:
                logger.warning(f"the checkpoint has no state for {type(scheduler).__name__}")


def _key(name: str, nth: int) -> str:
    """Of a value that each optimizer has."""
    return f"{name}.{nth}" if nth else name


def _kept(state: dict[str, Any]) -> dict[str, Any]:
    """Of a scheduler's. A function is part of the script, not of the state."""
    return {key: value for key, value in state.items() if not callable(value)}
