"""The files that DeepSpeed's users expect beside or in place of ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

_CONVERTER = '''"""Writes the model of a checkpoint here as one fp32 file. It needs zeroshard."""

from zeroshard.utils.zero_to_fp32 import main

if __name__ == "__main__":
    main()
'''


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_state_dict(state: dict[str, Any], path: Path) -> None:
    """As safetensors or with ``torch.save``, as the name says."""
    with _replacing(path) as partial:
        if path.suffix != ".safetensors":
            torch.save(state, partial)
            return
        from safetensors.torch import save_file

        first = {id(tensor): key for key, tensor in reversed(state.items())}
        untied = {k: t if first[id(t)] == k else t.clone() for k, t in state.items()}
        save_file(untied, partial, {"format": "pt"})


def write_converter(folder: Path) -> None:
    if not (path := folder / "zero_to_fp32.py").exists():
        with _replacing(path) as partial:
            partial.write_text(_CONVERTER)
