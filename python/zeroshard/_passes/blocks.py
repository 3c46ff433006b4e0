"""Finds the repeated blocks of a model, which are compiled one by one."""

from collections.abc import Iterator

from torch import nn

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost list entries that have parameters. Lone layers count if there is no more."""
    entries = [
        m for m in dict.fromkeys(_entries(model, set())) if any(True for _ in m.parameters())
    ]
    return [entry for entry in entries if original(entry)._modules] or entries


def original(module: nn.Module) -> nn.Module:
    """The module inside what ``torch.compile`` returns."""
    return module.get_submodule("_orig_mod") if "_orig_mod" in module._modules else module


def _entries(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    seen.add(module)
    for child in module.children():
        if isinstance(module, _LISTS) and not _is_stack(child):
            yield child
        elif child not in seen:
            yield from _entries(child, seen)


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a list of blocks. A ``Sequential`` may also be one block."""
    if not isinstance(module, nn.Sequential):
        return isinstance(module, _LISTS)
    parts = [original(part) for part in module]
    return len(parts) > 1 and all(type(p) is type(parts[0]) and p._modules for p in parts)
