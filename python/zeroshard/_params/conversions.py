"""What transformers and peft make of the names and tensors in a model's files."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_PEFT_PARTS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


class Source(NamedTuple):
    """A tensor that the files supply. ``like`` is on the meta device."""

    like: Tensor
    read: Callable[[], Tensor]


def pretrained_part(model: nn.Module) -> tuple[str, Any]:
    """The prefix of the outermost model of transformers, and that model or ``None``."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    found = ((path, module) for path, module in model.named_modules() if isinstance(module, kind))
    path, module = next(found, ("", None))
    return path and f"{path}.", module


def base_name(name: str, prefix: str) -> str:
    """The name that a tensor had before its model was wrapped, or got adapters."""
    return _PEFT_PARTS.sub("", name.removeprefix(prefix))


def convert(model: Any, names: Collection[str], sources: dict[str, Source]) -> dict[str, Source]:
    """Renames, merges and splits ``sources`` by ``model``'s own rules, to give its ``names``."""
    try:
        loading = import_module("transformers.core_model_loading")
    except ModuleNotFoundError:  # before version 5
        return sources
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known, converted = dict.fromkeys(names, True), {}
    merged = defaultdict[str, list[tuple[str, str]]](list)
    for key in sorted(sources, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, known
        )
        if name in known and pattern is not None:
            merged[name].append((key, pattern))
        else:
            converted[name if name in known else key] = sources[key]

    def run(name: str, get: Callable[[Source], Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(converter_of[merged[name][0][1]])
        for key, pattern in merged[name]:
            converter.add_tensor(name, key, pattern, partial(get, sources[key]))
        results = converter.convert(name, model=model, config=model.config)
        return {key: t[0] if isinstance(t, list) else t for key, t in results.items()}

    def read(name: str, target: str) -> Tensor:
        return run(name, lambda source: source.read())[target].contiguous()

    for name in merged:
        try:
            likes = run(name, lambda source: source.like)
        except (RuntimeError, ValueError, KeyError) as error:
            raise ValueError(
                f"{merged[name][0][0]} and its like don't make {name} ({error}); download the "
                "weights again, or build the model that they belong to"
            ) from error
        converted |= {key: Source(like, partial(read, name, key)) for key, like in likes.items()}
    return converted


def adapters(model: nn.Module) -> dict[int, Tensor | None]:
    """By id, the parameters that peft has added, with first values for LoRA's that have none."""
    found: dict[int, Tensor | None] = {}
    configs: Any = next((m.peft_config for m in model.modules() if "peft_config" in vars(m)), {})
    for layer in model.modules():
        parts = [getattr(layer, name) for name in _adapter_names(layer)]
        tables = [module._parameters for part in parts for module in part.modules()]
        own = [(table, key, p) for table in tables for key, p in table.items() if p is not None]
        found |= dict.fromkeys(id(param) for *_, param in own)
        if any(param.is_meta for *_, param in own) and hasattr(layer, "reset_lora_parameters"):
            found |= _first_values(layer, own, configs)
    return found


def _adapter_names(layer: nn.Module) -> list[str]:
    names = getattr(type(layer), "adapter_layer_names", ())
    return [name for name in names if isinstance(getattr(layer, name, None), nn.Module)]


def _first_values(
    layer: Any, own: list[tuple[Any, str, Tensor]], configs: Any
) -> dict[int, Tensor]:
    """Those that the layer's initialisation sets with no need of its base weight."""
    try:
        for table, key, param in own:
            table[key] = nn.Parameter(torch.full(param.shape, torch.nan, device="cpu"))
        for name, config in configs.items():
            if getattr(config, "init_lora_weights", None) in (True, "gaussian"):
                layer.reset_lora_parameters(name, config.init_lora_weights)
        values = {id(param): table[key].detach() for table, key, param in own if param.is_meta}
        return {key: value for key, value in values.items() if not value.isnan().any()}
    finally:
        for table, key, param in own:
            table[key] = param
