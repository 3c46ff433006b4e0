"""Fine-tunes GPT-2 124M with zeroshard and its peers, and compares their steps, memory and losses.

Each contender takes its steps in turn with zeroshard's stage 3, and each pair gives one ratio.
"""

import argparse
import statistics
from dataclasses import dataclass
from typing import Any

from jobs import Job, Workload, check_losses, spread

REFERENCE = "zeroshard-3"
LABELS = {
    REFERENCE: "zeroshard, stage 3",
    "zeroshard-2": "zeroshard, stage 2",
    "zeroshard-1": "zeroshard, stage 1",
    "zeroshard-0": "zeroshard, stage 0",
    "zeroshard-3-gloo": "zeroshard, stage 3 over gloo",
    "zeroshard-3-clip": "stage 3 with clip_grad_norm_",
    "zeroshard-3-rescue": "stage 3 with a rescue",
    "alone": "forward and backward alone",
    "ddp": "DDP, fused AdamW",
    "ddp-zero": "DDP, ZeroRedundancyOptimizer",
    "fsdp2": "FSDP2",
    "deepspeed-2": "DeepSpeed, stage 2",
    "deepspeed-3": "DeepSpeed, stage 3",
}


@dataclass
class Result:
    mebibytes: float
    seconds: list[float]
    # Each step over the reference's step just before it.
    ratios: list[float]
    loss_gap: float = 0.0


def measure(names: list[str], workload: Workload, steps: int) -> dict[str, Result]:
    with Job(REFERENCE, workload) as reference:
        results = {REFERENCE: Result(reference.mebibytes, [], [1.0])}
        for name in names:
            with Job(name, workload) as job:
                pairs = [(reference.step(), job.step()) for _ in range(steps)]
            results[REFERENCE].seconds += [ours for ours, _ in pairs]
            losses = job.losses[:1] if name == "alone" else job.losses
            gap = check_losses(name, losses, reference.losses, 2e-2 if workload.bf16 else 1e-4)
            seconds, ratios = [own for _, own in pairs], [own / ours for ours, own in pairs]
            results[name] = Result(job.mebibytes, seconds, ratios, gap)
            print(row(name, results[name]), flush=True)
    print(row(REFERENCE, results[REFERENCE]), flush=True)
    return results


def row(name: str, result: Result) -> str:
    seconds, ratio = statistics.median(result.seconds), spread(result.ratios)
    numbers = f"{seconds:7.2f}  {ratio:22} {result.mebibytes:6.0f}  {result.loss_gap:.0e}"
    return f"{LABELS[name]:30} {numbers}"


def draw(tables: dict[str, dict[str, Result]], path: str) -> None:
    from matplotlib import pyplot

    axes: Any
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 4.2), sharey=True, layout="constrained")
    first = next(iter(tables.values()))
    colours = ["#d9622b" if name.startswith("zeroshard") else "#5b7083" for name in first]
    height = 0.8 / len(tables)
    for nth, (allocator, results) in enumerate(tables.items()):
        places = [at - 0.4 + (nth + 0.5) * height for at in range(len(results))]
        seconds = [statistics.median(result.seconds) for result in results.values()]
        label = f"{allocator} allocator"
        axes[0].barh(places, seconds, height, color=colours, alpha=1 - nth / 2, label=label)
    axes[0].legend()
    axes[1].barh(range(len(first)), [result.mebibytes for result in first.values()], color=colours)
    axes[0].set_yticks(range(len(first)), [LABELS[name] for name in first])
    axes[0].invert_yaxis()
    axes[0].set_xlabel("Step, s")
    axes[1].set_xlabel(f"Peak MiB, {next(iter(tables))} allocator")
    figure.savefig(path, dpi=90)


def main() -> None:
    peers = [name for name in LABELS if name != REFERENCE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=peers, default=peers)
    allocators = ["default", "tuned"]
    parser.add_argument("--allocator", nargs="+", choices=allocators, default=allocators)
    parser.add_argument("--tokens", type=int, default=128, help="on each rank")
    parser.add_argument("--steps", type=int, default=5, help="timed, after the warm-up")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--chart", metavar="PNG")
    args = parser.parse_args()
    tables = {}
    for allocator in args.allocator:
        print(f"{allocator + ' allocator':30} step, s  {'x stage 3':22}    MiB  loss off by")
        workload = Workload(tokens=args.tokens, bf16=args.bf16, tuned=allocator == "tuned")
        tables[allocator] = measure(args.only, workload, args.steps)
    if args.chart:
        draw(tables, args.chart)


if __name__ == "__main__":
    main()
