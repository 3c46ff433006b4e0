"""Checks that a stage-3 step grows in proportion to the model, and bears more ranks than cores."""

import statistics
from dataclasses import replace

from jobs import Job, Workload, spread


def gpt2(layers: int, width: int) -> Workload:
    """With so few tokens, most of a step is the engine's own work."""
    return Workload({"n_layer": layers, "n_embd": width, "n_head": 4, "vocab_size": 256}, tokens=8)


BASE = gpt2(8, 384)
LARGER = {
    "10 times the tensors": gpt2(80, 384),
    "tensors 10 times as large": gpt2(8, 1216),
    "8 ranks, so 4 times the work": replace(BASE, ranks=8),
}


def main() -> None:
    with Job("zeroshard-3", BASE) as base:
        seconds = statistics.median(base.step() for _ in range(9))
        print(f"8 blocks of width 384 on 2 ranks: {seconds:.3f} s, {base.mebibytes:.0f} MiB")
        for label, workload in LARGER.items():
            with Job("zeroshard-3", workload) as job:
                ratios = [job.step() / base.step() for _ in range(9)]
            memory = job.mebibytes / base.mebibytes
            print(f"{label}: time x {spread(ratios)}, memory x {memory:.2f}", flush=True)


if __name__ == "__main__":
    main()
