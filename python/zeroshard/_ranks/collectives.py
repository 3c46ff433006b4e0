"""Sees the script's own collectives coming, where PyTorch has hooks for that.

A rank that waits in one serves nobody, so a rank that reads by itself would wait for it in vain.
"""

import atexit
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_HOOK_ID = 0x5A45524F
# What scripts call themselves. The kinds that other libraries issue for every layer are left alone.
_KINDS = ("BARRIER", "ALLREDUCE", "REDUCE", "BROADCAST", "ALLGATHER", "GATHER", "SCATTER")
_SMALL = 1024  # elements, as in a gather of metrics or of objects' sizes


def before_collectives(group: dist.ProcessGroup, serve: Callable[[float], None]) -> None:
    """Calls ``serve``, with the group's timeout, before each that blocks the calling thread."""
    hookable: Any = group
    if group.size() == 1 or not hasattr(group, "register_pre_hook"):
        return
    thread = threading.get_ident()

    @torch.compiler.disable
    def hook(call: Any) -> None:
        blocks = not call.async_op and threading.get_ident() == thread
        kind = call.name.name
        is_small = kind == "ALLGATHER_BASE" and call.input_tensors[0].numel() <= _SMALL
        if blocks and (kind in _KINDS or is_small):
            serve(max(_seconds(hookable, device) for device in hookable._device_types))

    hookable.register_pre_hook(_HOOK_ID, hook)
    # Or the group could free the hook after Python has ended.
    atexit.register(hookable.unregister_pre_hook, _HOOK_ID)


def _seconds(group: Any, device: torch.device) -> float:
    options = getattr(group._get_backend(device), "options", None)
    return float(getattr(options, "_timeout", dist.default_pg_timeout).total_seconds())
