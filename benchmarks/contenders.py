"""The engines under comparison, each set up as its manual advises.

A contender takes a model, and returns the function that trains it on one batch.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

RATE, DECAY, CLIP = 1e-5, 0.01, 1.0

Step = Callable[[Tensor], Tensor]


def loss_of(model: Any, window: Tensor) -> Tensor:
    inputs, targets = window[:, :-1], window[:, 1:]
    return model(inputs, labels=inputs, shift_labels=targets, use_cache=False).loss


def adamw(params: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=RATE, weight_decay=DECAY, fused=True)


def torch_loop(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> Step:
    def step(window: Tensor) -> Tensor:
        loss = loss_of(model, window)
        loss.backward()
        if optimizer is not None:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
            optimizer.step()
        model.zero_grad()
        return loss

    return step


def alone(model: nn.Module, bf16: bool) -> Step:
    return torch_loop(model.bfloat16() if bf16 else model, None)


def ddp(model: nn.Module, bf16: bool, sharded_optimizer: bool = False) -> Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    if bf16:
        raise ValueError("DDP has no bf16 weights with fp32 masters; leave it out")
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if not sharded_optimizer:
        return torch_loop(wrapped, adamw(model.parameters()))
    options = {"lr": RATE, "weight_decay": DECAY, "fused": True}
    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)
    return torch_loop(wrapped, sharded)


def fsdp2(model: Any, bf16: bool) -> Step:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32)
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    for module in [*blocks, model]:
        fully_shard(module, mp_policy=policy)
    return torch_loop(model, adamw(model.parameters()))


def engine_loop(
    library: str, stage: int, model: nn.Module, bf16: bool, clips_itself: bool = False, **keys: Any
) -> Step:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0 if clips_itself else CLIP,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage},
    }
    optimizer = adamw(model.parameters())
    engine = __import__(library).initialize(model=model, optimizer=optimizer, config=config | keys)[
        0
    ]

    def step(window: Tensor) -> Tensor:
        loss = loss_of(engine, window)
        engine.backward(loss)
        if clips_itself:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        engine.step()
        return loss

    return step


def with_rescue(model: nn.Module, bf16: bool) -> Step:
    folder = f"{tempfile.gettempdir()}/zeroshard-benchmark"
    return engine_loop("zeroshard", 3, model, bf16, zeroshard={"rescue": folder})


CONTENDERS: dict[str, Callable[[nn.Module, bool], Step]] = {
    **{f"zeroshard-{stage}": partial(engine_loop, "zeroshard", stage) for stage in (3, 2, 1, 0)},
    "zeroshard-3-gloo": partial(engine_loop, "zeroshard", 3, zeroshard={"transport": "torch"}),
    "zeroshard-3-clip": partial(engine_loop, "zeroshard", 3, clips_itself=True),
    "zeroshard-3-rescue": with_rescue,
    "alone": alone,
    "ddp": ddp,
    "ddp-zero": partial(ddp, sharded_optimizer=True),
    "fsdp2": fsdp2,
    "deepspeed-2": partial(engine_loop, "deepspeed", 2),
    "deepspeed-3": partial(engine_loop, "deepspeed", 3),
}
