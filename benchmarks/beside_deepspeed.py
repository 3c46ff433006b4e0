"""Runs one script and config on zeroshard or on DeepSpeed, to compare what they print.

It fine-tunes pretrained GPT-2 124M for ten steps, times a checkpoint, and traces the loss scaler.

DS_ACCELERATOR=cpu zeroshard launch --ranks 2 -- python benchmarks/beside_deepspeed.py ENGINE TEXT
"""

import importlib
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 1.0,
    "optimizer": {
        "type": "AdamW",
        "params": {"lr": 1e-4, "weight_decay": 0.01, "torch_adam": True},
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": 1e-4, "warmup_num_steps": 4, "total_num_steps": 12},
    },
    "zero_optimization": {"stage": 3},
}


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"= {text}", flush=True)


def timed(label: str, action: Callable[[], object]) -> None:
    dist.barrier()
    begin = time.perf_counter()
    action()
    os.sync()
    dist.barrier()
    say(f"{label}: {time.perf_counter() - begin:.2f} s")


def fine_tune(engine: Any, text: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    ids = tokenizer(text[:20_000], return_tensors="pt").input_ids[0, : 20 * 128].view(10, 2, 1, 128)
    for step, batch in enumerate(ids[:, dist.get_rank()], 1):
        rate, loss = engine.get_lr()[0], engine(batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        norm = float(engine.get_global_grad_norm())
        say(f"step {step}: loss {loss.item():.6f}, norm {norm:.4f}, rate {rate:.4e}")


def time_pytorch_checkpoint(folder: str) -> None:
    """The same state through FSDP2 and torch.distributed.checkpoint."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    for part in [*model.transformer.h, model]:
        fully_shard(part)
    state = dict(enumerate(get_state_dict(model, torch.optim.AdamW(model.parameters()))))
    state = {str(key): value for key, value in state.items()}
    for _ in range(3):
        timed("torch.distributed.checkpoint save", lambda: dcp.save(state, checkpoint_id=folder))
        timed("torch.distributed.checkpoint load", lambda: dcp.load(state, checkpoint_id=folder))


def trace_scaler(library: Any) -> None:
    """The scale after each of 60 steps, of which some overflow."""
    if hasattr(library, "get_accelerator"):  # DeepSpeed refuses fp16 where it is slow
        library.get_accelerator().is_fp16_supported = lambda: True
    fp16 = {"enabled": True, "initial_scale_power": 10, "loss_scale_window": 3}
    config = CONFIG | {"fp16": fp16, "zero_optimization": {"stage": 2}}
    engine = library.initialize(model=torch.nn.Linear(4, 4), config=config)[0]
    chance, scales = random.Random(0), []
    for _ in range(60):
        size = 1e9 if chance.random() < 0.2 else 1e-3
        engine.backward(engine(torch.ones(1, 4).half()).float().sum() * size)
        engine.step()
        scales.append(int(engine.optimizer.cur_scale).bit_length() - 1)
    say(f"log2 of the loss scale: {scales}, {engine.skipped_steps} skipped")


def main() -> None:
    library, text = importlib.import_module(sys.argv[1]), Path(sys.argv[2]).read_text()
    library.init_distributed(dist_backend="gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    engine = library.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)[0]
    fine_tune(engine, text)
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        for _ in range(3):
            timed("save", lambda: engine.save_checkpoint(folders[0]))
            timed("load", lambda: engine.load_checkpoint(folders[0]))
        if sys.argv[1] == "zeroshard":
            time_pytorch_checkpoint(f"{folders[0]}/pytorch")
    trace_scaler(library)


if __name__ == "__main__":
    main()
