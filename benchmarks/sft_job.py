"""TRL's stock SFTTrainer on SmolLM2-135M-Instruct at stage 3, as a user writes it for CPUs.

It knows nothing of zeroshard. `sft.py` starts it, and has it take each step in turn with another.
"""

import os
import sys
import time
from multiprocessing.connection import Client
from typing import Any

from accelerate import PartialState
from datasets import Dataset
from transformers import AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"]
AUTO = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
CONFIG = dict.fromkeys([*AUTO, "gradient_clipping"], "auto") | {
    "zero_optimization": {"stage": 3, **dict.fromkeys(SIZES, "auto")}
}


def main() -> None:
    driver = Client(sys.argv[1])
    _, workload = driver.recv()
    import deepspeed  # noqa: F401  (what importing takes is no part of an engine's memory)

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    ids, tokens = (
        AutoTokenizer.from_pretrained(MODEL)(workload["text"]).input_ids,
        workload["tokens"],
    )
    rows = [ids[start : start + tokens] for start in range(0, len(ids) - tokens, tokens)]
    driver.send(os.getpid())

    class InTurn(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            driver.send(None)

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            driver.recv()
            self.begin = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            driver.send((time.perf_counter() - self.begin, logs["loss"]))

    driver.recv()
    args = SFTConfig(
        os.path.dirname(sys.argv[1]),
        max_steps=1000,
        per_device_train_batch_size=1,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        bf16=False,
        deepspeed=CONFIG,
        accelerator_config={"use_configured_state": True},
    )
    data = Dataset.from_dict({"input_ids": rows})
    SFTTrainer(MODEL, args, train_dataset=data, callbacks=[InTurn()]).train()


if __name__ == "__main__":
    main()
