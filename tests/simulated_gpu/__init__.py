"""A simulated GPU: real PyTorch tensors on ``cuda``, with the host's memory and the CPU's kernels.

It raises wherever the result on a GPU would depend on timing, and on mixed devices. It takes a CUDA
build of PyTorch and a C++ compiler, and lasts for the process.
"""

import functools
import os

from . import cuda, driver, nccl, operators, order
from .recorder import Recorder

__all__ = ["Recorder", "install", "settle"]


@functools.cache
def install():
    """Gives this machine a GPU for each rank. Call it before any backward or process group."""
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    driver.start(devices)
    cuda.patch(devices)
    nccl.register()
    return operators.replace()


def settle():
    """Lets all work end, and raises what the host has done wrong since its last use of the GPU."""
    with driver.entered():
        order.host.learn(order.everything())
