"""Times the whole bf16 update of 100M parameters on one thread: norm, clip, AdamW and cast.

Every contender starts from a summed fp32 gradient, and ends with new bf16 weights.
"""

import logging
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from jobs import spread
from torch import nn

import zeroshard

TENSORS, SIZE, STEPS = 25, 4_000_000, 9
ADAMW: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.01}

# Takes a gradient for every tensor, updates, and returns the update's seconds and some weights.
Update = Callable[[torch.Tensor], tuple[float, torch.Tensor]]


def weights() -> nn.ParameterList:
    return nn.ParameterList(torch.linspace(-1, 1, SIZE) for _ in range(TENSORS))


def ours(moments: str) -> Update:
    config = {
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": ADAMW},
        "zero_optimization": {"stage": 3},
        "zeroshard": {"optimizer_state": moments},
    }
    engine = zeroshard.initialize(model=weights(), config=config)[0]

    def update(gradient: torch.Tensor) -> tuple[float, torch.Tensor]:
        engine.backward(sum((param * gradient).sum() for param in engine.module))
        begin = time.perf_counter()
        engine.step()
        return time.perf_counter() - begin, engine.module[0][:1000].detach().clone()

    return update


def around(make: Callable[[list[nn.Parameter]], torch.optim.Optimizer]) -> Update:
    masters = list(weights())
    narrow, optimizer = [master.detach().bfloat16() for master in masters], make(masters)

    @torch.no_grad()
    def update(gradient: torch.Tensor) -> tuple[float, torch.Tensor]:
        for master in masters:
            master.grad = gradient.float() if master.grad is None else master.grad.copy_(gradient)
        begin = time.perf_counter()
        nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
        optimizer.step()
        torch._foreach_copy_(narrow, masters)
        return time.perf_counter() - begin, narrow[0][:1000]

    return update


def main() -> None:
    os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    torch.set_num_threads(1)
    logging.getLogger("zeroshard").setLevel(logging.WARNING)
    updates = {
        "zeroshard": ours("fp32"),
        **{f"zeroshard, {moments} moments": ours(moments) for moments in ("bf16", "8bit")},
        "torch's fused AdamW": around(lambda p: torch.optim.AdamW(p, fused=True, **ADAMW)),
        "DeepSpeed's CPUAdam": around(lambda p: DeepSpeedCPUAdam(p, **ADAMW)),
    }
    gradient, times = torch.randn(SIZE).bfloat16(), {name: [] for name in updates}
    for _ in range(1 + STEPS):
        results = {name: update(gradient) for name, update in updates.items()}
        for name, (seconds, new) in results.items():
            torch.testing.assert_close(new, results["zeroshard"][1], atol=0, rtol=2**-7)
            times[name].append(seconds)
    for name, seconds in times.items():
        ratios = [own / ours for own, ours in zip(seconds, times["zeroshard"], strict=True)][1:]
        nanoseconds = 1e9 * statistics.median(seconds[1:]) / (TENSORS * SIZE)
        print(f"{name}: {nanoseconds:.2f} ns a parameter, {spread(ratios)} x ours")


if __name__ == "__main__":
    main()
