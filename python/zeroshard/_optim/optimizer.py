"""The optimizer that a script holds: its groups stay live, and its step is the engine's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map

from .built_in import BuiltIn as BuiltIn
from .built_in import Group as Group
from .muon import Muon
from .wrapper_names import Hooks, Inner


def _rule(optimizer: Optimizer, kind: type, group: Group) -> dict[str, Any] | None:
    """The group's ``Rule``, if we have a kernel for exactly what the optimizer would do."""
    if isinstance(optimizer, BuiltIn):
        return optimizer.rule_of(group)
    if any(group.get(key) for key in ("amsgrad", "maximize", "differentiable")):
        return None
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        decoupled = bool(group.get("decoupled_weight_decay", kind is torch.optim.AdamW))
        fields = {"betas": group["betas"], "eps": group["eps"]}
        return {"Adam": fields | {"decoupled": decoupled, "bias_correction": True}}
    if kind is torch.optim.SGD:
        return {"Sgd": {key: group[key] for key in ("momentum", "dampening", "nesterov")}}
    if kind is getattr(torch.optim, "Muon", None) and group["ns_steps"] < 100:
        keys = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "eps")
        scaling = {"adjust_lr_fn": group["adjust_lr_fn"] or "original", "ns_method": "torch"}
        return {"Muon": {key: group[key] for key in keys} | scaling}
    if kind is torch.optim.Adagrad:
        fields = {"eps": group["eps"], "lr_decay": group["lr_decay"]}
        return {"Adagrad": fields | {"initial_accumulator": group["initial_accumulator_value"]}}
    return None


def updaters(optimizer: Optimizer, changes: list[str] | None = None) -> list[dict[str, Any]]:
    """Each group's ``Updater``. If one group needs the optimizer's own code, that runs them all.

    Once it does, it has ``changes``.
    """
    kind, groups = original_class(optimizer), optimizer.param_groups
    rules = [_rule(optimizer, kind, group) for group in groups]
    if changes is not None or None in rules:
        found = [
            {"Foreign": {"name": kind.__name__, "lr": group.get("lr"), "changes": changed}}
            for group, changed in zip(groups, changes or ["{}"] * len(groups), strict=True)
        ]
    else:
        found = [
            {"Kernel": {"lr": group["lr"], "weight_decay": group["weight_decay"], "rule": rule}}
            for group, rule in zip(groups, rules, strict=True)
        ]

    def plain(value: Any) -> Any:
        if value is None or isinstance(value, bool | str):
            return value
        if not math.isfinite(value):
            raise ValueError(f"the optimizer's settings must be finite, but they are {found}")
        return float(value)

    return tree_map(plain, found)  # type: ignore[no-any-return]


def from_config(settings: dict[str, Any], params: Iterable[Any], model: nn.Module) -> Optimizer:
    choice = settings["optimizer"]
    if "side_optimizer" in settings:
        return Muon(params, model, choice["BuiltIn"], settings["side_optimizer"])
    if "BuiltIn" in choice:
        return BuiltIn(params, choice["BuiltIn"])
    optimizer: Optimizer = make_by_name(torch.optim, "optimizer", choice["Torch"], params)
    return optimizer


def make_by_name(module: Any, section: str, choice: dict[str, Any], first: Any) -> Any:
    classes = {k.lower(): v for k, v in vars(module).items() if isinstance(v, type)}
    if (kind := classes.get(choice["name"].lower())) is None:
        raise ValueError(
            f"{section}.type is {choice['name']!r}, which is neither built in nor in "
            f"{module.__name__}; correct it, or pass your own {section} to initialize"
        )
    try:
        return kind(first, **choice["params"])
    except TypeError as error:
        raise ValueError(f"{section}.params don't fit {kind.__name__}: {error}") from None


def options(group: Group) -> Group:
    """A group's hyperparameters."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def original_class(optimizer: Optimizer) -> type[Optimizer]:
    return optimizer.original if isinstance(optimizer, Attached) else type(optimizer)


class EngineCalls(Protocol):
    """What an optimizer passes on to its engine."""

    skip_reason: str | None

    @property
    def loss_scale(self) -> float: ...
    def _step_optimizer(self, updating: Any) -> None: ...
    def backward(self, loss: Tensor, *args: Any, **options: Any) -> Tensor: ...
    def zero_grad(self, set_to_none: bool = True) -> None: ...


class Attached:
    """Mixed into the user's optimizer in place, so that the object they already hold works too."""

    original: type[Optimizer]
    _engine: EngineCalls
    _updating: Any
    _is_one_of_several: bool
    _opt_called: bool
    optimizer = Inner()
    parameter_offload = Hooks()

    def step(self, closure: Callable[[], Any] | None = None, **arguments: Any) -> Any:
        """``engine.step()`` for its own parameters, after which the gradients stay readable."""
        loss, foreign = None, self._updating.foreign
        if foreign is not None:
            foreign.arguments = arguments
        elif arguments:
            raise TypeError(f"{type(self).__name__}.step takes no {', '.join(arguments)}")
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._engine._step_optimizer(self._updating)
        return loss

    # PyTorch's schedulers look for their own wrapper, and warn if it is missing.
    step._wrapped_by_lr_sched = step.hooked = True  # type: ignore[attr-defined]

    def backward(self, loss: Tensor, **options: Any) -> Tensor:
        """The same as ``engine.backward(loss)``."""
        return self._engine.backward(loss, **options)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The same as ``engine.zero_grad()``, for its own parameters."""
        if self._is_one_of_several:
            Optimizer.zero_grad(self, set_to_none)  # type: ignore[arg-type]
        else:
            self._engine.zero_grad(set_to_none)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain optimizer with whole state."""
        return object.__new__, (self.original,), self.__getstate__()

    @property
    def overflow(self) -> bool:
        """Whether the last step was skipped."""
        return self._engine.skip_reason is not None

    step_was_skipped = overflow  # Accelerate's name

    @property
    def loss_scale(self) -> float:
        return self._engine.loss_scale

    cur_scale = loss_scale

    @property
    def state(self) -> dict[Tensor, Any]:
        self._updating.state.open()
        return vars(self)["state"]  # type: ignore[no-any-return]

    @state.setter
    def state(self, state: dict[Tensor, Any]) -> None:
        self._updating.state.open()
        vars(self)["state"] = state

    def state_dict(self) -> dict[str, Any]:
        """Whole copies of the state. The other ranks must call it too, or go on to train."""
        return self._updating.state_dict()  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Every rank must call it with the same values."""
        self._updating.load_state_dict(state_dict)


def run_hooks(optimizer: Any, before: bool) -> None:
    """The hooks that PyTorch runs around a step, in its order."""
    if before:
        hooks = chain(
            _global_optimizer_pre_hooks.values(), optimizer._optimizer_step_pre_hooks.values()
        )
    else:
        hooks = chain(
            optimizer._optimizer_step_post_hooks.values(), _global_optimizer_post_hooks.values()
        )
    for hook in list(hooks):
        hook(optimizer, (optimizer,), {})


@cache
def _attached_class(original: type[Optimizer]) -> type:
    def switch(method: str) -> Callable[..., Any]:
        return lambda self, *a, **kw: self._updating.switch_mode(method, *a, **kw)

    # Schedule-free optimizers write the weights in these.
    modes = {name: switch(name) for name in ("train", "eval") if hasattr(original, name)}
    if original.zero_grad is not Optimizer.zero_grad:  # its own works on live gradients
        modes["zero_grad"] = original.zero_grad
    return type(original.__name__, (Attached, original), {"original": original, **modes})


def check_fresh(optimizer: Optimizer) -> None:
    if isinstance(optimizer, Attached):
        raise ValueError("the optimizer already belongs to an engine; build a new one")
    if getattr(optimizer, "_is_spent", False) or any(
        state and float(state.get("step", 1)) > 0
        for key, state in optimizer.state.items()
        if torch.is_tensor(key)
    ):
        raise ValueError(
            "the optimizer has already taken steps, and that state would be lost; pass a new "
            "optimizer, and resume with engine.load_checkpoint"
        )


def attach(updating: Any, engine: EngineCalls, is_one_of_several: bool) -> None:
    optimizer: Optimizer = updating.optimizer
    vars(optimizer).pop("step", None)  # a scheduler's wrapper around the original method
    optimizer.__class__ = _attached_class(type(optimizer))  # type: ignore[arg-type]
    vars(optimizer).update(_engine=engine, _updating=updating, _opt_called=True)
    vars(optimizer)["_is_one_of_several"] = is_one_of_several
    # Or `GradScaler` would leave the unscaling to a fused optimizer's own step.
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def detach(optimizer: Optimizer, had_state: bool) -> None:
    optimizer.__class__ = original_class(optimizer)
    vars(optimizer).update(state=defaultdict(dict), _is_spent=had_state)
    del vars(optimizer)["_engine"], vars(optimizer)["_updating"]
