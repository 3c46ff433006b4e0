"""The attributes by which libraries know a parameter of stage 3."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from itertools import count

from torch import Tensor

from .._bridge.libraries import standing_in

_NAMES = ("ds_id", "ds_status", "ds_numel", "ds_shape", "ds_persist", "ds_active_sub_modules")
NAMES = (*_NAMES, "partition_numel")
_ids = count()


class ZeroParamStatus(IntEnum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def mark(param: Tensor, ranks: int, stays_whole: bool) -> None:
    """A whole parameter is pickled with its attributes, so those are ones that PyTorch trusts."""
    status = ZeroParamStatus.NOT_AVAILABLE.value if stays_whole else ZeroParamStatus.NOT_AVAILABLE
    number, numel = vars(param).get("ds_id", next(_ids)), param.numel()
    values = (number, status, numel, param.shape, stays_whole, set[int]())
    vars(param).update(zip(_NAMES, values, strict=True))
    if standing_in():  # for Lightning's summary
        vars(param)["partition_numel"] = partial(int, numel if stays_whole else -(-numel // ranks))


def unmark(param: Tensor) -> None:
    for name in NAMES:
        vars(param).pop(name, None)


@contextmanager
def available(params: Iterable[Tensor]) -> Iterator[None]:
    """The status changes only here, and not with each use, so that it is alike on all ranks."""
    before = [(p, p.ds_status) for p in params if hasattr(p, "ds_status")]
    for param, _ in before:
        vars(param)["ds_status"] = ZeroParamStatus.AVAILABLE
    try:
        yield
    finally:
        for param, status in before:
            vars(param)["ds_status"] = status
