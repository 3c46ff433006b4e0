"""One rank of a job whose memory Linux counts. It prints the figures as JSON.

Arguments: how the model is built (``init`` or ``meta``), its weights, a config, and the steps.
"""

import ctypes
import json
import sys

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn

import zeroshard

LAYERS, WIDTH = 16, 1120  # 20M parameters


def model(width=WIDTH):
    return nn.Sequential(*[nn.Linear(width, width) for _ in range(LAYERS)])


def counted(file, *names):
    with open(f"/proc/self/{file}") as lines:
        return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(names))


def resident():
    """Shared pages are split between the ranks, and what the heap has freed is left out."""
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    size = counted("smaps_rollup", "Pss_Anon", "Pss_Shmem")
    dist.barrier()
    return size


def build(how, weights, config):
    if how == "meta":
        with torch.device("meta"):
            net = model()
        return zeroshard.initialize(model=net, config=config, weights=weights)[0]
    with zeroshard.zero.Init(config_dict_or_path=config):
        net = model()
    for name, param in net.named_parameters():
        with safe_open(weights, "pt") as file:
            param.data.copy_(file.get_tensor(name))
    return zeroshard.initialize(model=net, config=config)[0]


def train(engine, steps):
    for _ in range(steps):
        engine.backward(engine(torch.ones(2, engine.module[0].in_features)).square().mean())
        engine.step()


def main(how, weights, config, steps):
    # A small job first, so that PyTorch's own code and threads are there before the count starts.
    small = zeroshard.initialize(model=model(8), config=config)[0]
    train(small, min(1, int(steps)))
    before, start = resident(), counted("status", "VmRSS")
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    engine = build(how, weights, config)
    figures = {"peak_at_start": counted("status", "VmHWM") - start}
    for name in ("early", "late"):
        train(engine, int(steps))
        figures[name] = resident() - before
    sys.stdout.write(json.dumps(figures) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
