"""A Trainer's script that leaves DeepSpeed to `accelerate launch`: MODEL OUT."""

import os
import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments


def main(model, out):
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    args = TrainingArguments(
        out,
        max_steps=3,
        per_device_train_batch_size=4 // ranks,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        adam_epsilon=0.01,
        save_strategy="no",
        report_to=[],
        ddp_backend="gloo" if ranks > 1 else None,
    )
    ids = torch.randint(3, 32, (24, 8), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(model), args, train_dataset=rows)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main(*sys.argv[1:])
