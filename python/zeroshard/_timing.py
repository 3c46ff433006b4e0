"""Names our phases in ``torch.profiler``'s traces."""

from contextlib import AbstractContextManager, nullcontext

import torch


def labelled(phase: str) -> AbstractContextManager[object]:
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return torch.profiler.record_function(f"zeroshard::{phase}")
    return nullcontext()
