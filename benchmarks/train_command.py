"""Fine-tunes SmolLM2-135M with `zeroshard train` and with FSDP2 in turn, on 128 tokens a rank.

The text is one window long, so that both see the same batches and must reach the same losses.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from contenders import CLIP, DECAY, RATE
from jobs import WARM_STEPS, Job, Workload, check_losses, manual, spread
from transformers import AutoTokenizer

MODEL, TOKENS, STEPS = "HuggingFaceTB/SmolLM2-135M", 128, 6
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": CLIP,
    "optimizer": {"type": "AdamW", "params": {"lr": RATE, "weight_decay": DECAY}},
}


def one_window() -> str:
    tokenizer, text = AutoTokenizer.from_pretrained(MODEL), manual()
    prefixes = (text[:end] for end in range(TOKENS, len(text)))
    return next(prefix for prefix in prefixes if len(tokenizer(prefix).input_ids) == TOKENS + 1)


def train(program: str, text: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)
        Path(folder, "config").write_text(json.dumps(CONFIG))
        flags = f"--model {MODEL} --config config --steps {STEPS} --save-every {STEPS} --out out"
        command = [Path(program).resolve(), "train", "text", *flags.split()]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        lines = Path(folder, "out/metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the zeroshard command that cargo built")
    parser.add_argument("--rounds", type=int, default=3)
    args, text = parser.parse_args(), one_window()
    ours, theirs = [], []
    with Job("fsdp2", Workload(MODEL, TOKENS, text=text)) as job:
        for _ in range(args.rounds):
            metrics = train(args.program, text)
            ours.append(statistics.median(step["tokens_per_s"] for step in metrics[WARM_STEPS:]))
            theirs.append(2 * TOKENS / statistics.median(job.step() for _ in metrics[WARM_STEPS:]))
            gap = check_losses("FSDP2", job.losses, [step["loss"] for step in metrics], 1e-3)
    print(f"zeroshard train: {spread(ours)} tokens/s; FSDP2: {spread(theirs)} tokens/s")
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(f"ratio {spread(ratios)}; the losses differ by {gap:.0e} at most")


if __name__ == "__main__":
    main()
