"""The libraries around a job: whether they take us for DeepSpeed, and whether they can work."""

import re
import sys
from importlib import metadata

# The oldest versions that the tests have passed with, by the name that is imported.
OLDEST = {
    "accelerate": "1.10",
    "lightning": "2.6",
    "peft": "0.17",
    "pytorch_lightning": "2.6",
    "transformers": "4.57",
    "trl": "0.24",
}


def standing_in() -> bool:
    """Whether this process has imported us as ``deepspeed``."""
    return hasattr(sys.modules.get("deepspeed"), "__zeroshard__")


def check_versions(oldest: dict[str, str] = OLDEST) -> None:
    """Of those that have been imported."""
    for name in sorted(sys.modules.keys() & oldest.keys()):
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
        if _numbers(version) < _numbers(oldest[name]):
            raise RuntimeError(
                f"{name} {version} is too old for zeroshard; install {name}>={oldest[name]}"
            )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def check_accelerate(ranks: int) -> None:
    """On CPUs it takes every rank for the only one, unless it is told a back end."""
    module = sys.modules.get("accelerate.state")
    state = module.PartialState._shared_state if module is not None else {}
    if state.get("distributed_type") == "DEEPSPEED" and state["num_processes"] != ranks:
        raise RuntimeError(
            f"the job has {ranks} ranks, but Accelerate sees {state['num_processes']}, so they "
            "would all train on the same batches. On CPUs, name its back end: give Accelerator "
            'kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")], or start a Trainer with '
            '`accelerate launch` and give it ddp_backend="gloo" in place of deepspeed='
        )
