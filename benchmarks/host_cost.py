"""Times a step of a Llama that is so narrow that only the engines' own work counts, beside FSDP2.

Both run at stage 3 over gloo in the same processes, and take their steps in turn.

zeroshard launch --ranks 2 -- python benchmarks/host_cost.py
"""

import argparse
import logging
import statistics
import time

import torch
import torch.distributed as dist
import transformers
from contenders import Step, engine_loop, fsdp2
from jobs import check_losses, spread

import zeroshard

WARM_STEPS = 3


def llama(layers: int) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 128}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def timed(step: Step, window: torch.Tensor) -> tuple[float, float]:
    dist.barrier()
    begin = time.perf_counter()
    loss = step(window).item()
    dist.barrier()
    return time.perf_counter() - begin, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--steps", type=int, default=40, help="timed, after the warm-up")
    args = parser.parse_args()
    logging.getLogger("zeroshard").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    zeroshard.init_distributed()
    # By default, parameters this small would stay whole.
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    keys = {"zero_optimization": zero, "zeroshard": {"transport": "torch"}}
    steps = [
        engine_loop("zeroshard", 3, llama(args.layers), False, **keys),
        fsdp2(llama(args.layers), False),
    ]
    torch.manual_seed(dist.get_rank())
    windows = torch.randint(128, (WARM_STEPS + args.steps, 1, 17))
    ours, theirs = zip(*([timed(step, w) for step in steps] for w in windows), strict=True)
    check_losses("zeroshard", [loss for _, loss in ours], [loss for _, loss in theirs], 1e-4)
    seconds = [[own for own, _ in results[WARM_STEPS:]] for results in (ours, theirs)]
    if dist.get_rank() == 0:
        for name, own in zip(["zeroshard", "FSDP2"], seconds, strict=True):
            print(f"{name}: {1e3 * statistics.median(own):.0f} ms a step")
        print(f"zeroshard over FSDP2: {spread([a / b for a, b in zip(*seconds, strict=True)])}")


if __name__ == "__main__":
    main()
