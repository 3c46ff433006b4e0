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


def torch_loop(model: nn.Module, *optimizers: torch.optim.Optimizer) -> Step:
    def step(window: Tensor) -> Tensor:
        loss = loss_of(model, window)
        loss.backward()
        if optimizers:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        return loss

    return step


def alone(model: nn.Module, bf16: bool) -> Step:
    return torch_loop(model.bfloat16() if bf16 else model)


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
    library: str,
    stage: int,
    model: nn.Module,
    bf16: bool,
    clips_itself: bool = False,
    make: Callable[[nn.Module], Any] = lambda model: adamw(model.parameters()),
    **keys: Any,
) -> Step:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0 if clips_itself else CLIP,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage},
    }
    if library == "deepspeed":
        # What Hugging Face fills in for "auto". DeepSpeed's Muon refuses a reduce-scatter.
        hidden = model.config.hidden_size
        config["zero_optimization"] |= {
            "reduce_bucket_size": hidden**2,
            "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
            "stage3_param_persistence_threshold": 10 * hidden,
            "reduce_scatter": "optimizer" not in keys,
        }
    given = {"optimizer": make(model), "model_parameters": model.parameters()}
    engine = __import__(library).initialize(model=model, config=config | keys, **given)[0]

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


def configs_muon(library: str, model: Any, bf16: bool) -> Step:
    # Its rules know an embedding by its name.
    for short, long in ("wte", "embed_tokens"), ("wpe", "embed_positions"):
        body = model.transformer
        setattr(body, long, module := body._modules.pop(short))
        vars(body)[short] = module
    muon = {"type": "Muon", "params": {"muon_lr": 10 * RATE, "adam_lr": RATE, "torch_adam": True}}
    return engine_loop(library, 3, model, bf16, make=lambda _: None, optimizer=muon)


def torchs_muon(model: Any) -> list[torch.optim.Optimizer]:
    matrices = {p: None for p in model.transformer.h.parameters() if p.dim() == 2}
    others = [p for p in model.parameters() if p not in matrices]
    return [torch.optim.Muon(list(matrices), 10 * RATE), adamw(others)]


def ddp_muon(model: nn.Module, bf16: bool) -> Step:
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return torch_loop(wrapped, *torchs_muon(model))


CONTENDERS: dict[str, Callable[[nn.Module, bool], Step]] = {
    **{f"zeroshard-{stage}": partial(engine_loop, "zeroshard", stage) for stage in (3, 2, 1, 0)},
    "zeroshard-3-gloo": partial(engine_loop, "zeroshard", 3, zeroshard={"transport": "torch"}),
    "zeroshard-3-clip": partial(engine_loop, "zeroshard", 3, clips_itself=True),
    "zeroshard-3-rescue": with_rescue,
    "zeroshard-3-muon": partial(configs_muon, "zeroshard"),
    "deepspeed-3-muon": partial(configs_muon, "deepspeed"),
    "torch-muon": partial(engine_loop, "zeroshard", 3, make=torchs_muon),
    "ddp-muon": ddp_muon,
    "alone": alone,
    "ddp": ddp,
    "ddp-zero": partial(ddp, sharded_optimizer=True),
    "fsdp2": fsdp2,
    "deepspeed-2": partial(engine_loop, "deepspeed", 2),
    "deepspeed-3": partial(engine_loop, "deepspeed", 3),
}
