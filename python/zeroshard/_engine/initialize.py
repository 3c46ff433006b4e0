"""``initialize``, with DeepSpeed's arguments and results."""

import argparse
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset

from .._bridge import libraries
from .._bridge.config import ConfigLike, read_config
from .._bridge.log import logger
from .._optim import optimizer as _optimizer
from .._optim import schedule as _schedule
from .._optim.optimizers import all_groups
from .._ranks.distributed import default_device, init_distributed
from .engine import Engine, engines_of
from .getters import as_list
from .loader import Loader, StreamLoader
from .parts import assemble


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | Callable[[Any], Any] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    config: ConfigLike | None = None,
    mesh_param: Any = None,
    config_params: ConfigLike | None = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[Engine, Any, Any, Any]:
    """Shards ``model`` in place, starting from rank 0's weights. Every rank must call it.

    Args:
        args: A namespace whose ``deepspeed_config`` is the config, if ``config`` is not given.
        optimizer: A torch optimizer, a list of them over different parameters, or a function from
            parameters to either. It wins over the config's. With neither, the model is frozen.
        model_parameters: The parameters or groups to train. The default is all of them.
        training_data: A data set to make a distributed loader from.
        lr_scheduler: A scheduler, or a function from the optimizer to one. It wins over the
            config's, and the engine steps it. Several optimizers take a list, or a function.
        config: A DeepSpeed config, as a dict or a path. ``config_params`` is an older name.
        process_group: The ranks to shard over. The default is all of them.
        weights: A safetensors folder or file to start from, one tensor at a time. The model may
            then be on the meta device.

    Returns:
        The engine, the optimizer, the loader and the scheduler. Those that don't apply are None.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"initialize needs model=, an nn.Module, but got {type(model).__name__}")
    if mpu is not None or mesh_param is not None:
        raise ValueError(
            "mpu and mesh_param ask for model parallelism, which is not supported; leave them "
            "out, and use stage 3 for a model that doesn't fit"
        )
    checked = read_config(_find_config(args, config if config is not None else config_params))
    settings = checked.settings()
    init_distributed(distributed_port=distributed_port)
    group = process_group or dist.group.WORLD
    assert group is not None
    if standing_in := libraries.standing_in():
        libraries.check_versions()
        libraries.check_accelerate(dist.get_world_size())

    params = model.parameters() if model_parameters is None else model_parameters
    chosen, own_optimizer = _optimizers(optimizer, params, settings, model)
    optimizers = as_list(chosen)
    for each in optimizers:
        _optimizer.check_fresh(each)
        # As DeepSpeed does, whose schedulers' states have no entry for them. One may already have.
        groups = each.param_groups
        if standing_in and not any("initial_lr" in group for group in groups):
            groups[:] = [group for group in groups if group["params"]] or groups
    if own_optimizer:
        own_optimizer += f"; rates {[group.get('lr') for group in all_groups(optimizers)][:4]}"
    scheduler, own_schedule = _schedulers(lr_scheduler, checked, chosen)

    loader: Loader | StreamLoader | None = None
    if training_data is not None:
        micro, drop_last = checked.batch(group.size())[0], settings["dataloader_drop_last"]
        if micro is None:
            raise ValueError("training_data needs train_micro_batch_size_per_gpu in the config")
        if isinstance(training_data, IterableDataset):
            loader = StreamLoader(training_data, micro, collate_fn, drop_last)
        else:
            loader = Loader(training_data, micro, collate_fn, drop_last, group.rank(), group.size())

    # Libraries give a model a new engine to test it after training, and the other way round.
    for earlier in engines_of(model) if standing_in else ():
        earlier.destroy()
    parts = assemble(model, optimizers, checked, group, weights, default_device(group))
    if group.rank() == 0:
        note = "\n  zeroshard is standing in for DeepSpeed" if standing_in else ""
        logger.info(parts.core.summary(own_optimizer, own_schedule) + note)
    return Engine(model, chosen, scheduler, loader, group, parts), chosen, loader, scheduler


def _find_config(args: Any, config: ConfigLike | None) -> ConfigLike:
    in_args: ConfigLike | None = getattr(args, "deepspeed_config", None)
    if config is not None and in_args is not None and in_args != config:
        raise ValueError("config= and args.deepspeed_config differ; give only one of them")
    if config is None and in_args is None:
        raise ValueError("initialize needs a config: pass config=, or --deepspeed_config in args")
    return config if config is not None else in_args  # type: ignore[return-value]


def _source(given: object, in_config: object) -> str:
    names = " and ".join(type(each).__name__ for each in as_list(given))
    return f"{names}, from the script" + (" (not the config's)" if in_config else "")


def _optimizers(
    given: Any, params: Iterable[Any], settings: dict[str, Any], model: nn.Module
) -> tuple[Any, str | None]:
    """The optimizer or the list of them, and a description unless Rust has one."""
    if given is None and settings["optimizer"] is None:
        return None, None
    if given is None:
        made = _optimizer.from_config(settings, params, model)
        return made, None if "BuiltIn" in settings["optimizer"] else type(made).__name__
    chosen = given(params) if callable(given) else given
    if not as_list(chosen) or not all(isinstance(each, Optimizer) for each in as_list(chosen)):
        raise ValueError("optimizer must be a torch optimizer, or a list of at least one")
    return chosen, _source(chosen, settings["optimizer"])


def _schedulers(given: Any, config: Any, chosen: Any) -> tuple[Any, str | None]:
    """For a list of optimizers, a list that has each one's scheduler or None."""
    if not isinstance(chosen, list | tuple):
        return _scheduler(given, config, chosen)
    if hasattr(given, "step"):
        given = [given if each is getattr(given, "optimizer", None) else None for each in chosen]
        if not any(given):
            raise ValueError("lr_scheduler belongs to none of the optimizers; pass a list")
    each = given if isinstance(given, list | tuple) else [given] * len(chosen)
    if len(each) != len(chosen):
        raise ValueError(
            f"there are {len(chosen)} optimizers, but {len(each)} schedulers; give each optimizer "
            "one, or None"
        )
    made = [_scheduler(own, config, optimizer) for own, optimizer in zip(each, chosen, strict=True)]
    schedulers, texts = [own for own, _ in made], [text for _, text in made if text]
    return schedulers if any(schedulers) else None, "; ".join(texts) or None


def _scheduler(given: Any, config: Any, optimizer: Optimizer | None) -> tuple[Any, str | None]:
    """The scheduler, and its description unless Rust has one."""
    choice = config.settings()["scheduler"]
    if optimizer is None:
        if given is not None:
            raise ValueError("lr_scheduler needs an optimizer; pass one, or name one in the config")
        return None, "none"
    if given is not None:
        scheduler = given if hasattr(given, "step") else given(optimizer)
        if getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise ValueError("lr_scheduler belongs to another optimizer; pass that as optimizer=")
        return scheduler, _source(scheduler, choice)
    if choice is None:
        return None, None
    scheduler = _schedule.from_config(config, choice, optimizer)
    return (
        scheduler,
        None if "BuiltIn" in choice else f"{type(scheduler).__name__}, from the config",
    )


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds DeepSpeed's ``--deepspeed`` and ``--deepspeed_config`` to ``parser``."""
    group = parser.add_argument_group("zeroshard")
    group.add_argument("--deepspeed", action="store_true", help="accepted for DeepSpeed scripts")
    group.add_argument("--deepspeed_config", help="the JSON config file")
    return parser
