"""Trains the model of ``fp8_loss.py`` with moments in fp32, in bf16 and in 8 bits.

zeroshard launch --ranks 2 -- python benchmarks/moments_loss.py TEXT
"""

import logging
import sys
from pathlib import Path

import torch
from fp8_loss import LAST, train

SEEDS = 4


def main() -> None:
    logging.getLogger("zeroshard").setLevel(logging.WARNING)
    text = torch.tensor(list(Path(sys.argv[1]).read_bytes()))
    kinds = ("fp32", "bf16", "8bit")
    for seed in range(SEEDS):
        finals = [train(text, {"optimizer_state": kind}, seed)[-LAST:].mean() for kind in kinds]
        if torch.distributed.get_rank() == 0:
            pairs = zip(kinds, finals, strict=True)
            print(*(f"{kind}: {own:.4f} ({own / finals[0] - 1:+.2%})" for kind, own in pairs))


if __name__ == "__main__":
    main()
