"""Trains the model of ``fp8_loss.py`` with moments in fp32, in bf16 and in 8 bits."""

import logging

import torch
from fp8_loss import LAST, train
from jobs import manual


def main() -> None:
    logging.getLogger("zeroshard").setLevel(logging.WARNING)
    text = torch.tensor(list(manual().encode()))
    kinds = ("fp32", "bf16", "8bit")
    finals = {kind: train(text, {"optimizer_state": kind})[-LAST:].mean() for kind in kinds}
    for kind, final in finals.items() if torch.distributed.get_rank() == 0 else ():
        print(f"{kind}: {final:.4f} over the last {LAST} steps, {final / finals['fp32'] - 1:+.2%}")


if __name__ == "__main__":
    main()
