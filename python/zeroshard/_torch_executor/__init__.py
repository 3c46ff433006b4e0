"""The torch executor: buffers on any torch device, collectives from torch.distributed.

It is the GPU path, and the path across machines. On CPU tensors the same code runs over gloo.
"""

from .executor import TorchExecutor

__all__ = ["TorchExecutor"]
