"""Puts the stand-in for ``deepspeed`` first on the paths."""

import importlib
import os
import sys
from pathlib import Path

from .._bridge.libraries import standing_in

_FOLDER = Path(__file__).parent.parent / "_stand_in"
# Each looks for DeepSpeed once, when it is imported.
_LOOKERS = (
    "deepspeed",
    "accelerate",
    "transformers.integrations.deepspeed",
    "lightning",
    "lightning_fabric",
)


def as_deepspeed() -> None:
    """Makes ``import deepspeed`` give zeroshard, in this process and those that it starts.

    Call it before importing DeepSpeed or a library that uses it.
    """
    is_active = standing_in() or os.fspath(_FOLDER) in sys.path
    if not is_active and (early := next((name for name in _LOOKERS if name in sys.modules), None)):
        raise RuntimeError(
            f"{early} is already imported, and won't see zeroshard as DeepSpeed; call "
            "zeroshard.as_deepspeed() first, or start the program with `zeroshard as-deepspeed --`"
        )
    if not is_active:
        sys.path.insert(0, os.fspath(_FOLDER))
        importlib.invalidate_caches()
    os.environ["ZEROSHARD_PYTHON"] = sys.executable
    for variable, folder, default in [
        ("PYTHONPATH", _FOLDER, ""),
        ("PATH", _FOLDER / "bin", os.defpath),
    ]:
        rest = os.environ.get(variable, default)
        if rest.split(os.pathsep)[0] != os.fspath(folder):
            os.environ[variable] = os.pathsep.join(filter(None, [os.fspath(folder), rest]))
