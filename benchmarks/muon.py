"""Times a step of GPT-2 124M with Muon at stage 3, in turn with DeepSpeed's Muon and with DDP."""

import statistics

from jobs import Job, Workload, check_losses, spread

STEPS = 4


def main() -> None:
    for ours, theirs in [("zeroshard-3-muon", "deepspeed-3-muon"), ("torch-muon", "ddp-muon")]:
        with Job(ours, Workload()) as first, Job(theirs, Workload()) as second:
            pairs = [(first.step(), second.step()) for _ in range(STEPS)]
        gap = check_losses(theirs, second.losses, first.losses, 1e-2)
        for name, job, nth in (ours, first, 0), (theirs, second, 1):
            seconds = statistics.median(pair[nth] for pair in pairs)
            print(f"{name}: {seconds:.2f} s, {job.mebibytes:.0f} MiB")
        print(f"{spread([b / a for a, b in pairs])} x ours, losses off by {gap:.0e}", flush=True)


if __name__ == "__main__":
    main()
