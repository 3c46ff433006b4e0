"""Connects a model's FP8 layers to its engine."""

from typing import Any

import torch
from torch import nn

from .. import _core
from .linear import Linear, Link, convertible, links
from .table import Table


def find_layers(model: nn.Module, settings: dict[str, Any]) -> list[nn.Linear]:
    """The model's FP8 layers or, if it has none and the config asks for them, those to convert."""
    layers: list[nn.Linear] = [module for module in model.modules() if isinstance(module, Linear)]
    if not layers and settings["enabled"]:
        layers = list(convertible(model).values())
    if any(not isinstance(layer.weight, nn.Parameter) for layer in layers):
        raise ValueError("an FP8 layer's weight is computed from others; use a plain Linear there")
    return layers


def attach(
    layers: list[nn.Linear],
    core: _core.Engine,
    index_of: dict[int, int],
    settings: dict[str, Any],
    device: torch.device,
) -> Table | None:
    if not layers:
        return None
    params = [index_of[id(layer.weight)] for layer in layers]
    table = Table(_core.Fp8Scales.of(core), sorted(set(params)), settings, device)
    for layer, param in zip(layers, params, strict=True):
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
        assert isinstance(layer, Linear)
        links[layer] = Link(table, param, has_engine=True)
    return table


def detach(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Linear):
            links.pop(module, None)
