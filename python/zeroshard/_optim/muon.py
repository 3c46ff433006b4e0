"""The config's Muon: as in DeepSpeed, Adam trains vectors, embeddings and the head."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from .. import _core
from .built_in import BuiltIn, Group, settings_of


class Muon(BuiltIn):
    """Each group that it is given becomes one for each half that has parameters.

    A group's own ``use_muon`` decides for all of it.
    """

    def __init__(
        self, params: Iterable[Any], model: nn.Module, muon: dict[str, Any], adam: dict[str, Any]
    ) -> None:
        self._halves = {True: muon, False: adam}
        self._names = {id(param): name for name, param in model.named_parameters()}
        rule = {"Muon": {"momentum": muon["rule"]["Muon"]["momentum"]}}
        super().__init__(params, muon | {"rule": rule})

    def add_param_group(self, group: Group) -> None:
        given = group["params"]
        params = [given] if isinstance(given, nn.Parameter) else list(given)
        params = [param[1] if isinstance(param, tuple) else param for param in params]
        takes = [_core.is_for_muon(self._names.get(id(p), ""), p.dim()) for p in params]
        takes = [bool(group.get("use_muon", own)) for own in takes]
        for use_muon, hyper in self._halves.items():
            half = [p for p, own in zip(params, takes, strict=True) if own == use_muon]
            # Adam's `eps` is not Muon's.
            own = {key: value for key, value in group.items() if not use_muon or key != "eps"}
            if half:
                ours = {"params": half, "use_muon": use_muon}
                super().add_param_group(settings_of(hyper) | own | ours)

    def rule_of(self, group: Group) -> dict[str, Any]:
        [(name, fields)] = self._halves[group["use_muon"]]["rule"].items()
        return {name: {field: group[field] for field in fields}}
