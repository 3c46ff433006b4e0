"""Fine-tunes SmolLM2-135M with `zeroshard train`, at stages 3 and 1, and with FSDP2 in turn.

The text is one window long, so that all see the same batches and must reach the same losses.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from contenders import CLIP, DECAY, RATE
from jobs import WARM_STEPS, Job, Workload, check_losses, manual, memory, spread
from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": CLIP,
    "optimizer": {"type": "AdamW", "params": {"lr": RATE, "weight_decay": DECAY}},
}


def one_window(tokens: int) -> str:
    tokenizer, text = AutoTokenizer.from_pretrained(MODEL), manual()
    prefixes = (text[:end] for end in range(tokens, len(text)))
    return next(prefix for prefix in prefixes if len(tokenizer(prefix).input_ids) == tokens + 1)


def train(program: str, text: str, flags: str, steps: int) -> tuple[list[dict[str, float]], float]:
    """The steps' metrics, and the ranks' peak MiB during the warm-up."""
    peak = 0
    with started(program, text, flags) as (process, metrics):
        while len(lines := metrics.read_text().splitlines() if metrics.exists() else []) < steps:
            if process.poll() is not None:
                raise SystemExit("zeroshard train has failed")
            if len(lines) < WARM_STEPS:
                peak = max(peak, memory(children(process.pid)))
            time.sleep(0.01 if len(lines) < WARM_STEPS else 0.2)
    return [json.loads(line) for line in lines[:steps]], peak / 1024


@contextmanager
def started(program: str, text: str, flags: str) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)
        Path(folder, "config").write_text(json.dumps(CONFIG))
        flags += f" --model {MODEL} --config config --steps 999 --save-every 999 --out out"
        command = [Path(program).resolve(), "train", "text", *flags.split()]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
            try:
                yield process, Path(folder, "out/metrics.jsonl")
            finally:
                process.kill()


def children(parent: int) -> list[int]:
    pids = subprocess.run(["pgrep", "-P", str(parent)], capture_output=True, text=True).stdout
    return list(map(int, pids.split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the zeroshard command that cargo built")
    parser.add_argument("--tokens", type=int, default=128, help="on each rank")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed, in each round")
    parser.add_argument("--tuned", action="store_true", help="give FSDP2 the tuned allocator")
    args = parser.parse_args()
    text, steps = one_window(args.tokens), WARM_STEPS + args.steps
    rates: dict[str, list[float]] = {"stage 3": [], "stage 1": [], "FSDP2": []}
    with Job("fsdp2", Workload(MODEL, args.tokens, tuned=args.tuned, text=text)) as job:
        peaks = {"FSDP2": job.mebibytes}
        for _ in range(args.rounds):
            losses = []
            for stage in 1, 3:
                flags, name = f"--stage {stage} --seq-len {args.tokens}", f"stage {stage}"
                metrics, peaks[name] = train(args.program, text, flags, steps)
                rates[name].append(
                    statistics.median(m["tokens_per_s"] for m in metrics[WARM_STEPS:])
                )
                losses.append([step["loss"] for step in metrics])
            seconds = statistics.median(job.step() for _ in range(args.steps))
            rates["FSDP2"].append(2 * args.tokens / seconds)
            check_losses("stage 1", *losses, 0)
            gap = check_losses("FSDP2", job.losses, losses[1], 1e-3)
    for name, own in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(rates["stage 3"], own, strict=True)]
        print(f"{name}: {spread(own)} tokens/s, {peaks[name]:.0f} MiB; stage 3 x {spread(ratios)}")
    print(f"The losses differ by {gap:.0e} at most.")


if __name__ == "__main__":
    main()
