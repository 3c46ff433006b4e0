"""Optimizers that only the engine can step."""

from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

Group = dict[str, Any]


def settings_of(hyper: dict[str, Any]) -> Group:
    """The keys of a group, from a ``Hyper`` of Rust's."""
    [fields] = hyper["rule"].values()
    settings = {"lr": hyper["lr"], "weight_decay": hyper["weight_decay"], **fields}
    return settings | ({"betas": tuple(fields["betas"])} if "betas" in fields else {})


class BuiltIn(Optimizer):
    """Holds the groups. Each has the fields of ``hyper``'s rule as keys."""

    def __init__(self, params: Iterable[Any], hyper: dict[str, Any]) -> None:
        [(self.rule, fields)] = hyper["rule"].items()
        self.fields = list(fields)
        super().__init__(params, settings_of(hyper))

    def rule_of(self, group: Group) -> dict[str, Any]:
        return {self.rule: {field: group[field] for field in self.fields}}

    def step(self, closure: Any = None) -> Any:
        raise RuntimeError("pass this optimizer to zeroshard.initialize before you step it")
