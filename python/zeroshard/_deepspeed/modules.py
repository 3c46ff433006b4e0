"""Makes the table of spellings importable, under ``zeroshard`` and under the stand-in's name."""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from .._bridge.libraries import standing_in
from .spellings import MODULES


def _names(path: str) -> dict[str, tuple[str, str]]:
    names = {}
    for row in MODULES.get(path, ()):
        module, _, words = row.partition(": ")
        for theirs, _, ours in (word.partition("=") for word in words.split()):
            names[theirs] = module, ours or theirs
    return names


def _lacking(name: str) -> str:
    if name.startswith("zeroshard"):
        return f"there is no {name}; docs/deepspeed.md lists the names of DeepSpeed's that it has"
    return (
        f"zeroshard is standing in for DeepSpeed, and doesn't offer {name}; do without it, or run "
        "the job without `zeroshard as-deepspeed`"
    )


def attribute(module: str, name: str) -> object:
    """A module's ``__getattr__``."""
    path = module.partition(".")[2]
    if (target := _names(path).get(name)) is not None:
        return getattr(import_module(target[0], "zeroshard"), target[1])
    if f"{path}.{name}".lstrip(".") in MODULES:
        return import_module(f"{module}.{name}")
    if path == "comm" and hasattr(distributed := import_module("torch.distributed"), name):
        return getattr(distributed, name)
    if name == "__all__":
        return list(_names(path))
    raise AttributeError(_lacking(f"{module}.{name}"))


class Finder(MetaPathFinder, Loader):
    """It comes last, so it sees only names for which there is no file."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        root, _dot, path = name.partition(".")
        is_ours = root == "zeroshard" or (root == "deepspeed" and standing_in())
        if not (is_ours and path) or path.startswith("_"):
            return None
        if path not in MODULES:
            # With no `name`, or `from x import y` would put its own message in place of this one.
            raise ModuleNotFoundError(_lacking(name))
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(attribute, module.__name__)


sys.meta_path.append(Finder())
