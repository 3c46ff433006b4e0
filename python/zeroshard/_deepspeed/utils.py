"""Small helpers of DeepSpeed's that libraries and scripts import."""

import copy
import logging
import os
import resource
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._bridge.log import logger as _parent

T = TypeVar("T")

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"
# Libraries turn it down, which must not hide the summary that says who is standing in.
logger = _parent.getChild("deepspeed")


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on ``ranks``, where -1 is all of them."""
    rank = dist.get_rank() if dist.is_initialized() else -1
    if rank == -1 or {rank, -1} & set(ranks or ()):
        logger.log(level, f"[Rank {rank}] {message}")


def see_memory_usage(message: str, force: bool = False) -> None:
    if force:
        peaks = f"host {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB"
        if torch.cuda.is_initialized():
            peaks += f", GPU {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"
        log_dist(f"{message}; peak memory: {peaks}", [0])


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: list[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Only returns those modules, since ranks may run different layers anyway."""
    if not all(isinstance(kind, type | str) for kind in leaf_module_classes):
        raise TypeError(f"{leaf_module_classes} must be classes, or their names")

    def matches(module: nn.Module) -> bool:
        bases = type(module).__mro__
        spellings = {s for k in bases for s in (k, k.__name__, f"{k.__module__}.{k.__qualname__}")}
        return not spellings.isdisjoint(leaf_module_classes)

    if not (found := list(filter(matches, model.modules()))) and raise_if_not_found:
        raise ValueError(f"the model has no module of {leaf_module_classes}; correct the names")
    return found


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copies that share memory only where they are tied, so that saving one saves no more."""
    # Each original is held, so that no other can take its address.
    copies: dict[object, tuple[Tensor, Tensor]] = {}

    def clone(value: Any) -> Any:
        if isinstance(value, Tensor):
            key: object = id(value)
            if value.layout == torch.strided:
                key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
            if key not in copies:
                copies[key] = value, value.detach().to(device, copy=True)
            return copies[key][1]
        if isinstance(value, dict):
            cloned = copy.copy(value)
            cloned.update({name: clone(each) for name, each in value.items()})
            return cloned
        return type(value)(map(clone, value)) if type(value) in (list, tuple) else value

    return clone(item)


def is_zero_param(parameter: object) -> bool:
    return isinstance(parameter, Tensor) and hasattr(parameter, "ds_id")


def is_moe_param(param: Tensor) -> bool:
    """There is no expert parallelism, so no parameter belongs to it."""
    return False


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: dict[str, Any] | Iterable[dict[str, Any]], max_group_size: float | None = None
) -> list[dict[str, Any]]:
    return [param_groups] if isinstance(param_groups, dict) else list(param_groups)


def zero_wrapper_for_fp_tensor_constructor(
    constructor: Callable[..., T], *_: Any, **__: Any
) -> Callable[..., T]:
    """transformers replaces it for a while. Our ``Init`` wraps no constructor."""
    return constructor
