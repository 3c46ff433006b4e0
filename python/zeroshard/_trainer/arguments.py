"""Checks ``TrainingArguments``, and hands them to the config."""

import os
from typing import Any

import torch.distributed as dist
from torch import nn

from .. import _core

# Arguments that ask for another engine, or that would change the sharded model behind its back.
_REFUSED = {
    "deepspeed": "pass that config as zeroshard_config",
    "fsdp": "set zero_optimization.stage in zeroshard_config",
    "parallelism_config": "use stage 3 for a model that doesn't fit",
    "auto_find_batch_size": "set per_device_train_batch_size",
    "fp16_full_eval": "set fp16, which evaluation follows",
    "bf16_full_eval": "set bf16, which evaluation follows",
    "torch_compile": "call model.compile() yourself",
}


def check(args: Any) -> None:
    for name, remedy in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"zeroshard doesn't support {name}; leave it out, and {remedy}")
    if args.save_only_model and args.load_best_model_at_end:
        raise ValueError("load_best_model_at_end needs whole checkpoints; drop save_only_model")
    if args.n_gpu > 1:
        raise ValueError(
            f"this process sees {args.n_gpu} GPUs, but a rank takes one; start it with "
            f"`zeroshard launch --ranks {args.n_gpu} --`, or set CUDA_VISIBLE_DEVICES"
        )
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))
    if ranks != args.world_size:
        raise ValueError(
            f"the job has {ranks} ranks, but TrainingArguments sees {args.world_size}, so they "
            "would all train on the same batches; on CPUs, give it use_cpu=True"
        )


def fill(config: _core.Config, args: Any, model: nn.Module, steps: int | None) -> _core.Config:
    """The fields are ``TrainerArguments`` in Rust."""
    values = {
        "ranks": args.world_size,
        "micro_batch": args.per_device_train_batch_size,
        "accumulation": args.gradient_accumulation_steps,
        "max_grad_norm": args.max_grad_norm or 0,
        "fp16": args.fp16,
        "bf16": args.bf16,
        "lr": args.learning_rate,
        "betas": [args.adam_beta1, args.adam_beta2],
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
        "hidden_size": _hidden_size(getattr(model, "config", None)),
        "steps": None if steps is None else [args.get_warmup_steps(steps), steps],
    }
    return config.for_trainer(values)


def _hidden_size(config: Any) -> int | None:
    config = getattr(config, "text_config", None) or config
    sizes = getattr(config, "hidden_sizes", None) or [getattr(config, "hidden_size", None)]
    return max((size for size in sizes if isinstance(size, int)), default=None)
