"""Times gloo's gather and reduce as the `collectives` example times the host transports.

zeroshard launch --ranks 2 -- python benchmarks/gloo_collectives.py
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import zeroshard

SAMPLES = 9


def speed(size: int, operation: Callable[[], object]) -> float:
    """The median speed of the slowest rank, in GB/s of the whole bucket."""
    repeats, samples = min(100, -(-(16 << 20) // size)), []
    for _ in range(1 + SAMPLES):
        dist.barrier()
        begin = time.perf_counter()
        for _ in range(repeats):
            operation()
        seconds = torch.tensor(time.perf_counter() - begin)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        samples.append(seconds.item())
    return size * repeats / statistics.median(samples[1:]) / 1e9


def main() -> None:
    zeroshard.init_distributed("gloo")
    lines = ["over      KiB  gather GB/s  reduce GB/s"]
    for size in (1 << power for power in range(12, 27, 2)):
        whole = torch.ones(size // 4)
        shard = whole.chunk(dist.get_world_size())[0].clone()
        gather = speed(size, partial(dist.all_gather_single, whole, shard))
        reduce = speed(size, partial(dist.reduce_scatter_single, shard, whole))
        lines.append(f"gloo {size >> 10:8} {gather:12.2f} {reduce:12.2f}")
    if dist.get_rank() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
