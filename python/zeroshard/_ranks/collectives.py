"""Sees the script's own collectives coming, where PyTorch has hooks for that.

A rank that waits in one serves nobody, so a rank that reads by itself would wait for it in vain.
"""

import atexit
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_HOOK_ID = 0x5A45524F
# What scripts call themselves. The kinds that other libraries issue for every layer are left alone.
_KINDS = ("BARRIER", "ALLREDUCE", "REDUCE", "BROADCAST", "ALLGATHER", "GATHER", "SCATTER")
_SMALL = 1024  # elements, as in a gather of metrics or of objects' sizes
_hooked = weakref.WeakSet[Any]()


def before_collectives(
    group: dist.ProcessGroup, serve: Callable[[dist.ProcessGroup, float], None]
) -> None:
    """Calls ``serve``, with the group's timeout, before each that blocks the calling thread."""
    if group.size() == 1 or not hasattr(group, "register_pre_hook") or group in _hooked:
        return
    # The garbage collector can't see into the hook.
    thread, weak = threading.get_ident(), weakref.ref(group)

    @torch.compiler.disable
    def hook(call: Any) -> None:
        blocks = not call.async_op and threading.get_ident() == thread
        kind = call.name.name
        is_small = kind == "ALLGATHER_BASE" and call.input_tensors[0].numel() <= _SMALL
        if blocks and (kind in _KINDS or is_small) and (own := weak()) is not None:
            serve(own, max(_seconds(own, device) for device in own._device_types))

    group.register_pre_hook(_HOOK_ID, hook)
    _hooked.add(group)


@atexit.register
def _unhook() -> None:
    """Or a group could free its hook after Python has ended."""
    for group in _hooked:
        group.unregister_pre_hook(_HOOK_ID)


def _seconds(group: Any, device: torch.device) -> float:
    options = getattr(group._get_backend(device), "options", None)
    return float(getattr(options, "_timeout", dist.default_pg_timeout).total_seconds())
