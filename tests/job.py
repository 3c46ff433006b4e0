"""A training script that meets the mishap named in its arguments, for tests of whole jobs."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch

import zeroshard

transport, mishap, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
config = {
    "optimizer": {"type": "AdamW"},
    "zero_optimization": {"stage": 3, "param_persistence_threshold": 0},
    "zeroshard": {"transport": transport, "timeout_s": 3 if mishap in ("stall", "cut") else 120},
}
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
engine = zeroshard.initialize(model=model, config=config)[0]
rank = engine.global_rank
(folder / f"pid{rank}").write_text(str(os.getpid()))

restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
if mishap == "restart":
    engine.load_checkpoint(folder / "saves")

for step in range(engine.global_steps, 10_000 if mishap == "cut" else 4):
    loss = engine(torch.ones(2, 64, device=engine.device)).square().mean()
    if step == 2 and rank == 1:
        (folder / "under-way").touch()
        if mishap == "raise":
            raise ZeroDivisionError("the mishap")
        if mishap == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep({"stall": 100, "slow": 2}.get(mishap, 0))
    engine.backward(loss)
    if mishap == "restart" and (step, rank, restarts) in [(1, 1, 0), (3, 0, 1)]:
        os.kill(os.getpid(), signal.SIGKILL)
    engine.step()
    if mishap in ("restart", "saving"):
        engine.save_checkpoint(folder / "saves")
    time.sleep(0.01 if mishap == "cut" else 0)

if mishap == "full-disk":
    engine.save_checkpoint(folder, "good")
    if rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    engine.save_checkpoint(folder, "bad", async_save=True)
print(f"rank {rank} of {engine.world_size} ended with loss {loss.item():.6f}")
