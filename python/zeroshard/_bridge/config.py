"""Hands a config, in any form that a script may have, to the reader in Rust."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

from .. import _core

ConfigLike = Mapping[str, Any] | str | os.PathLike[str]


def read_config(config: ConfigLike | _core.Config) -> _core.Config:
    if isinstance(config, _core.Config):
        return config
    if isinstance(config, Mapping):
        if config.get("steps_per_print") == math.inf:  # Accelerate's "never", which JSON lacks
            config = {**config, "steps_per_print": 0}
        return _core.Config.from_text(json.dumps(config, default=_plain))
    if isinstance(config, str) and config.lstrip().startswith("{"):
        return _core.Config.from_text(config)
    if isinstance(config, str | os.PathLike):
        return _core.Config.from_file(config)
    raise TypeError(f"the config must be a dict or a path, not {type(config).__name__}")


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ValueError(f"the config holds {value!r}, which JSON can't; use plain numbers and strings")
