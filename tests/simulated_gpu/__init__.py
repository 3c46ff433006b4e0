"""A simulated GPU: real PyTorch tensors on ``cuda``, with the host's memory and the CPU's kernels.

It raises wherever the result on a GPU would depend on timing, and on mixed devices. It says nothing
of speed or of CUDA's rounding, and has no sparse tensors, CUDA graphs or Triton kernels. It lasts
for the process.

A tensor subclass would not do: a sharded parameter changes its class, and the engine works on
storages with dispatch to Python turned off.
"""

import functools
import os
import shutil
import sys

import torch

from . import driver, native, order
from .recorder import Recorder

__all__ = ["Recorder", "install", "obstacle", "settle"]


def obstacle():
    """Why the simulation can't run here, if it can't."""
    if sys.platform != "linux" or not torch.version.cuda or torch.__version__ < (2, 16):
        return "the simulated GPU needs Linux and a CUDA build of PyTorch 2.16 or later"
    return None if shutil.which(native.COMPILER) else "the simulated GPU needs a C++ compiler"


@functools.cache
def install():
    """Gives this machine a GPU for each rank. Call it before any backward or process group."""
    from . import cuda, nccl, operators  # older versions of PyTorch can't import them

    devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    driver.start(devices)
    cuda.patch(devices)
    nccl.register()
    return operators.replace()


def settle():
    """Lets all work end, and raises what the host has done wrong since its last use of the GPU."""
    with driver.entered():
        order.host.learn(order.everything())
