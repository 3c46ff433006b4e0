"""One fine-tune through TRL, on real DeepSpeed and under `zeroshard as-deepspeed`, step by step."""

import argparse
import statistics
import sys
from pathlib import Path

from jobs import Job, Workload, check_losses, spread

SCRIPT = Path(__file__).with_name("sft_job.py")
AS_DEEPSPEED = [sys.executable, "-m", "zeroshard", "as-deepspeed", "--"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128, help="on each rank")
    parser.add_argument("--steps", type=int, default=8, help="timed, after the warm-up")
    args = parser.parse_args()
    workload = Workload(tokens=args.tokens)
    with Job("", workload, SCRIPT, AS_DEEPSPEED) as ours, Job("", workload, SCRIPT) as theirs:
        pairs = [(ours.step(), theirs.step()) for _ in range(args.steps)]
    gap = check_losses("zeroshard", ours.losses, theirs.losses, 1e-4)
    for name, job, seconds in zip(
        ("zeroshard", "DeepSpeed"), (ours, theirs), zip(*pairs, strict=True), strict=True
    ):
        losses = f"losses {job.losses[0]:.4f} to {job.losses[-1]:.4f}"
        print(f"{name}: {statistics.median(seconds):.2f} s, {job.mebibytes:.0f} MiB, {losses}")
    print(f"DeepSpeed over zeroshard: {spread([b / a for a, b in pairs])}; losses off by {gap:.0e}")


if __name__ == "__main__":
    main()
