"""Trains a bf16 Llama at stage 3 and under FSDP2, eager and compiled, with and without FP8.

zeroshard launch --ranks GPUS -- python benchmarks/gpu.py

FSDP2's FP8 is torchao's, and is left out where that isn't installed. Without a GPU, give it a small
model; the figures then say nothing of GPUs.
"""

import argparse
import gc
import importlib.util
import logging
import time
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.distributed as dist
import transformers
from contenders import CLIP, Step, adamw, loss_of, torch_loop
from jobs import check_losses
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import zeroshard

WARM_STEPS = 3


def ours(model: Any, compiled: bool, fp8: bool) -> Step:
    config = {
        "bf16": {"enabled": True},
        "communication_data_type": "bf16",
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": 3},
        "zeroshard": {"transport": "torch", "fp8": {"enabled": fp8}},
    }
    if fp8:
        zeroshard.fp8.convert(model, lambda name, _: name != "lm_head")
    engine = zeroshard.initialize(model=model, optimizer=adamw, config=config)[0]
    if compiled:
        engine.compile(fullgraph=True)

    def step(window: torch.Tensor) -> torch.Tensor:
        engine.backward(loss := loss_of(engine, window))
        engine.step()
        return loss

    return step


def fsdp2(model: Any, compiled: bool, fp8: bool) -> Step:
    if fp8:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True)
        convert_to_float8_training(model.model, config=config)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    for block in model.model.layers:
        if compiled:
            block.compile(fullgraph=True)
        fully_shard(block, mp_policy=policy)
    fully_shard(model, mp_policy=policy)
    return torch_loop(model, adamw(model.parameters()))


def measure(start: Callable[[Any], Step], args: argparse.Namespace) -> tuple[float, float, float]:
    """Tokens a second on all ranks, this rank's peak MiB, and its last loss."""
    on_gpu = torch.cuda.is_available()
    torch.compiler.reset()
    gc.collect()
    before = torch.cuda.memory_allocated() if on_gpu else 0
    torch.manual_seed(0)
    settings = transformers.LlamaConfig(
        vocab_size=16 * args.width,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_attention_heads=max(1, args.width // 128),
        num_hidden_layers=args.blocks,
    )
    with torch.device("cuda" if on_gpu else "cpu") as device:
        step = start(transformers.LlamaForCausalLM(settings))
    torch.manual_seed(dist.get_rank())
    window = torch.randint(settings.vocab_size, (args.batch, args.tokens + 1)).to(device)
    for _ in range(WARM_STEPS):
        step(window).item()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    begin = time.perf_counter()
    loss = [step(window).detach() for _ in range(args.steps)][-1].item()
    seconds = (time.perf_counter() - begin) / args.steps
    peak = torch.cuda.max_memory_allocated() - before if on_gpu else float("nan")
    return dist.get_world_size() * args.batch * args.tokens / seconds, peak / 2**20, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"width": 2048, "blocks": 8, "batch": 4, "tokens": 2048, "steps": 10}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    logging.getLogger("zeroshard").setLevel(logging.WARNING)
    zeroshard.init_distributed()
    has_fp8_peer = torch.cuda.is_available() and importlib.util.find_spec("torchao") is not None
    losses = []
    for fp8, compiled, engine in product((False, True), (False, True), (ours, fsdp2)):
        if fp8 and engine is fsdp2 and not has_fp8_peer:
            continue
        rate, peak, loss = measure(lambda model: engine(model, compiled, fp8), args)  # noqa: B023
        name = (
            f"{engine.__name__}, {'FP8' if fp8 else 'bf16'}, {'compiled' if compiled else 'eager'}"
        )
        if dist.get_rank() == 0:
            print(f"{name:24} {rate:9.0f} tokens/s {peak:8.0f} MiB  loss {loss:.4f}", flush=True)
        losses.append(loss)
        check_losses(name, [loss], losses[:1], 0.1 if fp8 else 0.02)


if __name__ == "__main__":
    main()
