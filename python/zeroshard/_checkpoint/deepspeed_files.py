"""Finds and opens the files of a checkpoint of DeepSpeed's. They are mapped, and run no code."""

import argparse
import re
import zipfile
from pathlib import Path, PosixPath
from typing import Any

import torch

_MODEL_FILES = "*_model_states.pt"
_MANIFEST = "zeroshard-checkpoint.json"


class Record:
    """Stands for an object of DeepSpeed's, of which only the fields matter."""

    def __init__(self, *value: object) -> None:
        self.value = value


_ALLOWED: list[Any] = [
    argparse.Namespace,
    PosixPath,
    *(
        (type(name, (Record,), {}), f"deepspeed.{name}")
        for name in (
            "runtime.fp16.loss_scaler.DynamicLossScaler",
            "runtime.fp16.loss_scaler.LossScaler",
            "runtime.zero.config.ZeroStageEnum",
            "utils.tensor_fragment.fragment_address",
        )
    ),
]


def find(folder: Path, tag: str | None) -> Path | None:
    """The checkpoint that a load means, if that is one of DeepSpeed's."""
    path = folder if tag is None else folder / tag
    if tag is None and (latest := folder / "latest").is_file():
        # The first release wrote no `latest`, so that may be from before our saves.
        written = latest.stat().st_mtime
        if all(own.stat().st_mtime < written for own in folder.glob(f"*/{_MANIFEST}")):
            path = folder / latest.read_text("utf-8-sig", "replace").strip()
    return path if not (path / _MANIFEST).exists() and any(path.glob(_MODEL_FILES)) else None


def by_rank(folder: Path, pattern: str) -> list[Path]:
    def numbers(file: Path) -> list[int]:
        return [int(number) for number in re.findall(r"rank_(\d+)", file.name)]

    return sorted(folder.glob(pattern), key=numbers)


def verify(file: Path) -> None:
    """PyTorch writes each tensor's checksum, unless told not to, but doesn't check a mapped one."""
    try:
        with zipfile.ZipFile(file) as archive:
            for member in (member for member in archive.infolist() if member.CRC):
                with archive.open(member) as data:
                    while data.read(1 << 20):
                        pass
    except (zipfile.BadZipFile, EOFError) as error:
        raise damaged(file, error) from None


def load(file: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            if not (others := torch.serialization.get_unsafe_globals_in_checkpoint(file)):
                return torch.load(file, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # a damaged pickle can raise anything
        raise damaged(file, error) from None
    raise ValueError(
        f"{file} would construct {', '.join(sorted(others))}, which could run code, so nothing was "
        "loaded; if you trust the file, allow that with torch.serialization.add_safe_globals"
    )


def damaged(path: Path, cause: object) -> ValueError:
    how = str(cause).partition("\n")[0]
    return ValueError(
        f"{path} is damaged ({how}); restore it from a copy, or use another checkpoint"
    )
