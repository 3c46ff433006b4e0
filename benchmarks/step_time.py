"""Times a stage-3 step of a GPT-2 of 124M parameters in each precision, taking them in turn.

zeroshard launch --ranks 2 -- python benchmarks/step_time.py
"""

import argparse
import logging
import statistics
import time
from typing import Any

import torch
import transformers

import zeroshard


def start(keys: dict[str, Any], llama: bool) -> zeroshard.Engine:
    torch.manual_seed(0)
    model: torch.nn.Module
    if llama:  # GPT-2's layers are not nn.Linear, so FP8 would leave them alone
        sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_attention_heads=12, **sizes)
        )
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    config = {
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3},
        "gradient_clipping": 1,
    }
    return zeroshard.initialize(model=model.eval(), config=config | keys)[0]


def time_step(engine: zeroshard.Engine, tokens: int) -> float:
    ids = torch.randint(30000, (1, tokens), device=engine.device)
    begin = time.perf_counter()
    engine.backward(engine(ids, labels=ids, use_cache=False).loss)
    engine.step()
    torch.get_device_module(engine.device).synchronize()
    assert engine.was_step_applied()
    return time.perf_counter() - begin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128, help="on each rank")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--fp8", action="store_true", help="use a Llama, and time FP8 too")
    args = parser.parse_args()
    logging.getLogger("zeroshard").setLevel(logging.WARNING)
    bf16 = {"bf16": {"enabled": True}}
    precisions = {"fp32": {}, "bf16": bf16, "fp16": {"fp16": {"enabled": True, "loss_scale": 32}}}
    if args.fp8:
        precisions["fp8"] = bf16 | {"zeroshard": {"fp8": {"enabled": True}}}
    engines = {name: start(keys, args.fp8) for name, keys in precisions.items()}
    rounds = [
        {name: time_step(engine, args.tokens) for name, engine in engines.items()}
        for _ in range(2 + args.steps)
    ][2:]
    for name in engines if torch.distributed.get_rank() == 0 else ():
        ratios = [times[name] / times["fp32"] for times in rounds]
        seconds = statistics.median(times[name] for times in rounds)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {seconds:.3f} s, {statistics.median(ratios):.2f} x fp32 ({spread})")


if __name__ == "__main__":
    main()
