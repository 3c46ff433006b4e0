"""A checkpoint's model as a plain state dict, for one process that has no engine."""

import argparse
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _core
from .._checkpoint import deepspeed, deepspeed_files
from .._checkpoint.codec import decode, unpack
from .._checkpoint.plain import write_state_dict

Folder = str | os.PathLike[str]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Folder,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Tensor]:
    """The weights in fp32 and the buffers. Tied weights are one tensor, and none is lazy."""
    if (path := deepspeed_files.find(Path(checkpoint_dir), tag)) is not None:
        return deepspeed.Checkpoint(path).state_dict(exclude_frozen_parameters)
    saved = _core.Saved(checkpoint_dir, tag)
    manifest = saved.manifest()
    tensors = {name: unpack(packed) for name, packed in saved.buffers().items()}
    for index, param in enumerate(manifest["params"]):
        is_excluded = exclude_frozen_parameters and not param.get("updates")
        if param.get("dtype") is not None and not is_excluded:
            weight = unpack(saved.weight(index))
            tensors[param["name"]] = weight if param.get("raw") else weight.float()
    keys = {key["name"]: key["target"] for key in manifest["keys"]} or {k: k for k in tensors}
    return {name: tensors[target] for name, target in keys.items() if target in tensors}


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: Folder,
    output_dir: Folder,
    max_shard_size: str | None = None,
    safe_serialization: bool = False,
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """Writes one ``pytorch_model.bin`` or ``model.safetensors``, whatever ``max_shard_size`` is."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    name = "model.safetensors" if safe_serialization else "pytorch_model.bin"
    write_state_dict(state, Path(output_dir, name))


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: Folder, tag: str | None = None
) -> nn.Module:
    """Moves ``model`` to the CPU. It keeps only the frozen weights that the save left out."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    if unknown := state.keys() - model.state_dict(keep_vars=True).keys():
        raise ValueError(
            f"{checkpoint_dir} has {min(unknown)}, which the model lacks; build the model that "
            "was saved"
        )
    model.cpu().load_state_dict(state, strict=False)
    return model


# Lightning's converter unpickles the files that these two name, so they are made for it.


def get_optim_files(checkpoint_dir: Folder) -> list[str]:
    stage = _core.Saved(checkpoint_dir, None).manifest()["stage"]
    return [_pickled({"optimizer_state_dict": {"zero_stage": stage}})]


def get_model_state_file(checkpoint_dir: Folder, zero_stage: int) -> str:
    values, tensors = _core.Saved(checkpoint_dir, None).values()
    return _pickled(decode(values.get("client_state", {}), tensors))


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="zeroshard-")


def _pickled(value: Any) -> str:
    with tempfile.NamedTemporaryFile(dir=_scratch().name, suffix=".pt", delete=False) as file:
        torch.save(value, file)
    return file.name


def main() -> None:
    """The ``zero_to_fp32.py`` that lies beside checkpoints."""
    parser = argparse.ArgumentParser(description="Writes a checkpoint's model as one fp32 file.")
    for name in ("checkpoint_dir", "output_dir", "--max_shard_size"):
        parser.add_argument(name)
    parser.add_argument("-t", "--tag")
    for name in ("--safe_serialization", "--exclude_frozen_parameters"):
        parser.add_argument(name, action="store_true")
    convert_zero_checkpoint_to_fp32_state_dict(**vars(parser.parse_args()))
