"""The run that the checkpoints in `fixtures/deepspeed` are from. Real DeepSpeed 0.20.3 made them:

DS_ACCELERATOR=cpu zeroshard launch --ranks 2 -- python tests/deepspeed_run.py FOLDER

Each has `facts.safetensors`: DeepSpeed's own account of its state, and its masters two steps on.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn

FP16 = {"enabled": True, "initial_scale_power": 18, "hysteresis": 1, "loss_scale_window": 100}
RUNS = {
    "1-fp32": (1, {}),
    "1-bf16": (1, {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
    "2-fp32": (2, {}),
    "2-fp16": (2, {"fp16": FP16}),
    "3-fp32": (3, {}),
    "3-bf16": (3, {"bf16": {"enabled": True}}),
}
STEPS = 6
CLIENT_STATE = {
    "epoch": 3,
    "args": argparse.Namespace(name="a"),
    "seen": torch.arange(6).view(2, 3).T,
}


class Net(nn.Module):
    """Sizes that divide by nothing, a tied weight, a frozen layer and a buffer."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.frozen = nn.Embedding(11, 5), nn.Linear(5, 7).requires_grad_(False)
        self.mix, self.head = nn.Linear(7, 5), nn.Linear(5, 11)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.randn(5).bfloat16().float())

    def forward(self, batch):
        ids = torch.randint(11, (6,), generator=torch.Generator().manual_seed(batch))
        x = self.embed(ids := ids.to(self.shift.device))
        logits = self.head(self.mix(self.frozen(x).tanh()) + self.shift.to(x.dtype))
        return nn.functional.cross_entropy(logits.float(), ids.roll(1))


def start(library, run, seed, stage=None, **keys):
    model = Net(seed)
    groups = [
        {"params": [model.embed.weight, model.mix.weight]},
        {"params": [model.mix.bias, model.head.bias], "weight_decay": 0.0},
    ]
    zero = {"stage": RUNS[run][0] if stage is None else stage, "sub_group_size": 20}
    warmup = {"warmup_min_lr": 0.01, "warmup_max_lr": 0.05, "warmup_num_steps": 20}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": zero | {"stage3_param_persistence_threshold": 0},
        "scheduler": {"type": "WarmupLR", "params": warmup},
    }
    optimizer = torch.optim.AdamW(groups, eps=0.01, weight_decay=0.1)
    return library.initialize(
        model=model, optimizer=optimizer, config=config | RUNS[run][1] | keys
    )[0]


def train(engine, steps):
    """Each step has the same two batches at any number of ranks."""
    for at in steps:
        own = [2 * at, 2 * at + 1][engine.global_rank % 2 :: engine.world_size]
        engine.backward(sum(map(engine, own)) / len(own))
        engine.step()


def main(folder):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
    from safetensors.torch import save_file

    for run in RUNS:
        engine = start(deepspeed, run, 0)
        train(engine, range(STEPS))
        engine.save_checkpoint(folder / run, client_state=CLIENT_STATE)
        trained = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
        numbers = [engine.skipped_steps, engine.optimizer.loss_scale if "fp16" in run else 1]
        facts = {"numbers": torch.tensor(numbers + engine.get_lr(), dtype=torch.float64)}
        if RUNS[run][0] < 3:  # or it finds only the first group's moments
            engine.optimizer._hp_optimizer_states_linked = False
            engine.optimizer._lazy_init_hp_params_optimizer_state()
        for name, param in trained.items():
            facts[name] = safe_get_full_fp32_param(param).clone()
            for key in ("exp_avg", "exp_avg_sq"):
                facts[f"{key}:{name}"] = safe_get_full_optimizer_state(param, key).clone()
        train(engine, range(STEPS, STEPS + 2))
        facts |= {
            f"later:{name}": safe_get_full_fp32_param(p).clone() for name, p in trained.items()
        }
        if engine.global_rank == 0:
            save_file(facts, folder / run / "facts.safetensors")
            for script in (folder / run).glob("*.py"):
                script.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
