"""Trains a small byte-level Llama for 300 steps in bf16 and in FP8, and plots the losses.

zeroshard launch --ranks 2 -- python benchmarks/fp8_loss.py TEXT PLOT.png    (needs matplotlib)
"""

import logging
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import zeroshard

STEPS, ROWS, LENGTH, LAST = 300, 8, 64, 20


def train(text: torch.Tensor, own: dict[str, Any], seed: int = 0) -> torch.Tensor:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 256}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=3, **sizes))
    config = {
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-3}},
        "scheduler": {
            "type": "WarmupCosineLR",
            "params": {"warmup_num_steps": 20, "total_num_steps": STEPS},
        },
        "gradient_clipping": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 1000},
        "zeroshard": own,
    }
    engine = zeroshard.initialize(model=model, config=config)[0]
    generator, losses = torch.Generator().manual_seed(engine.global_rank), torch.zeros(STEPS)
    for step in range(STEPS):
        starts = torch.randint(len(text) - LENGTH, (ROWS, 1), generator=generator)
        ids = text[starts + torch.arange(LENGTH)].to(engine.device)
        loss = engine(ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        losses[step] = loss.item()
    dist.all_reduce(losses)
    return losses / engine.world_size


def main() -> None:
    logging.getLogger("zeroshard").setLevel(logging.WARNING)
    text = torch.tensor(list(Path(sys.argv[1]).read_bytes()))
    curves = {"bf16": train(text, {})}
    for recipe in ("delayed", "current"):
        curves[f"FP8, {recipe}"] = train(text, {"fp8": {"enabled": True, "recipe": recipe}})
    if dist.get_rank() > 0:
        return
    from matplotlib import pyplot

    pyplot.figure(figsize=(7, 3.5), layout="tight")
    for name, losses in curves.items():
        final, reference = losses[-LAST:].mean(), curves["bf16"][-LAST:].mean()
        print(f"{name}: {final:.4f} over the last {LAST} steps, {final / reference - 1:+.2%}")
        pyplot.plot(range(1, STEPS + 1), losses, label=name, linewidth=0.8)
    pyplot.xlabel("step")
    pyplot.ylabel("training loss")
    pyplot.legend()
    pyplot.savefig(sys.argv[2], dpi=90)


if __name__ == "__main__":
    main()
