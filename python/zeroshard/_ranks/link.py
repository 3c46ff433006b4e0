"""Rounds of agreement over gloo, and finding out which rank is at fault when one fails.

A gloo error names an address at best. So a rank that has waited for a while says so in the job's
store, which tells a timeout who is missing, and the first rank to give up leaves its reason there.
"""

import atexit
import ctypes
import time
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from datetime import timedelta
from functools import partial
from typing import ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from .._bridge.tensors import empty_bytes
from .._core import Cause, Patience
from . import ctrl_c
from .distributed import FOREVER, private_group, private_store, set_timeout
from .presence import Presence, in_thread

T = TypeVar("T")

_LOOK_EVERY = timedelta(seconds=0.4)
_STORE_PATIENCE = 2.0
_INTERRUPTIBLE_AFTER = 1.0
# A rank may have ended because it was done, while its last bytes are still on their way.
_LAST_BYTES = 1.0
# A device's group gives up this long after our own deadline, which can say who is missing.
_GRACE = 10.0
_CPU = torch.device("cpu")


class Failure(Exception):
    """A request failed because of other ranks."""

    def __init__(self, cause: Cause) -> None:
        self.rank_cause = cause


class Link:
    _last_wait: ClassVar[float] = 0.0

    def __init__(self, group: dist.ProcessGroup, number: int, seconds: float) -> None:
        """``number`` counts the links that ``group`` has had before."""
        self._users_group, self.number, self.seconds = weakref.ref(group), number, seconds
        self._rank, self._size = group.rank(), group.size()
        self._store, self._clock = private_store(group, f"{number}/failures"), Patience()
        self.presence = Presence(dist.get_process_group_ranks(group), self._rank)
        self.presence.meet(private_store(group, f"{number}/start"), seconds, group)
        # Agreement has its own group, so that it never queues behind tensors.
        self.group = self._new_group("agreement", _CPU)
        # By type of device, size and stride, each with the seconds that it allows.
        self._tensor_groups = {("cpu", self._size, 1): (self._new_group("cpu", _CPU), 0.0)}

    def _new_group(
        self, name: str, device: torch.device, parts: list[list[int]] | None = None
    ) -> dist.ProcessGroup:
        like = self._users_group()
        assert like is not None, "an engine keeps its group"
        timeout = FOREVER if device.type == "cpu" else timedelta(seconds=self.seconds)
        make = partial(private_group, like, f"{self.number}/{name}", timeout, device, parts)
        return self.presence.watch(make, self.seconds) if device.type == "cpu" else make()

    def tensor_group(
        self, device: torch.device, size: int | None = None, stride: int = 1
    ) -> dist.ProcessGroup:
        """The group that moves tensors between all ranks, or ``size`` that are ``stride`` apart.
        Every rank must make the first call for each.

        Ranks that follow a script issue collectives without knowing where the others are. On the
        user's group, one of those could be paired with one of the user's own.
        """
        key = (device.type, size := size or self._size, stride)
        if key not in self._tensor_groups:
            firsts = [rank for rank in range(self._size) if rank % (size * stride) < stride]
            parts = [list(range(first, first + size * stride, stride)) for first in firsts]
            self._tensor_groups[key] = self._new_group(str(key), device, parts), 0
        group, seconds = self._tensor_groups[key]
        if device.type != "cpu" and seconds < self.seconds + _GRACE:
            set_timeout(group, device, self.seconds + _GRACE)
            self._tensor_groups[key] = group, self.seconds + _GRACE
        return group

    def all_gather(self, part: Tensor, seconds: float) -> Tensor:
        """One blocking round: every rank's bytes, joined in rank order."""
        joined, options = empty_bytes(self._size * len(part)), AllgatherOptions()
        self.seconds, options.timeout = seconds, FOREVER
        self.wait(self.group.allgather([list(joined.split(len(part)))], [part], options))
        return joined

    def wait(self, work: dist.Work) -> None:
        """Waits for a gloo collective, or raises a ``Failure`` that names the cause."""
        try:
            self._wait(work)
        except BaseException:
            self._leak()
            raise

    def _leak(self) -> None:
        """Freeing a group waits for its collectives, which after a failure may never end."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _wait(self, work: dist.Work) -> None:
        start, ended_at, checked_in = self._clock.waited(), None, False
        while True:
            try:
                work.wait(_LOOK_EVERY)
                break
            except RuntimeError as error:
                if "Operation timed out" not in str(error):
                    raise self._broken(error) from None
            self._check_in()
            checked_in, now = True, self._clock.waited()
            if now > start + _INTERRUPTIBLE_AFTER:
                ctrl_c.let_through()
            if ended := self.presence.gone():
                if now > (ended_at := ended_at or now) + _LAST_BYTES:
                    raise Failure(Cause.Exited(ended))
            elif now > start + self.seconds:
                raise self._timeout()
        Link._last_wait = time.monotonic()
        if checked_in:
            self._ask_store(lambda: self._store.set(f"waits{self._rank}", "no"))

    def abort(self, message: str) -> None:
        self._leak()
        self._ask_store(lambda: self._store.compare_set("reason", "", message))

    def has_failed(self) -> bool:
        """Whether some rank has given up."""
        return bool(self._ask_store(lambda: self._store.check(["reason"])))

    def gone(self) -> list[int]:
        return self.presence.gone(self.group)

    def _check_in(self) -> None:
        """Records that this rank is waiting, and fails if another has given up."""

        def visit() -> bytes:
            self._store.set(f"waits{self._rank}", "yes")
            return self._store.get("reason") if self._store.check(["reason"]) else b""

        if reason := self._ask_store(visit):
            raise Failure(Cause.Aborted(reason.decode()))

    def _timeout(self) -> Failure:
        def waits(rank: int) -> bool:
            key = f"waits{rank}"
            return self._store.check([key]) and self._store.get(key) == b"yes"

        missing = self._ask_store(lambda: [r for r in range(self._size) if not waits(r)])
        if missing is None and self._rank != 0:
            missing = [0]  # its machine has the store, which is out of reach too
        if missing:
            return Failure(Cause.Late(missing, self.seconds))
        reason = f"the network moved no data between the ranks for {self.seconds:g} s"
        return Failure(Cause.Failed(reason))

    def _broken(self, error: RuntimeError) -> Failure:
        self._check_in()
        if gone := self.gone():
            return Failure(Cause.Exited(gone))
        return self._timeout() if "imed out" in str(error) else Failure(Cause.Failed(str(error)))

    def _ask_store(self, question: Callable[[], T]) -> T | None:
        """``None`` if the store is gone. Across a cut link it would block, hence the thread."""
        answer, deadline = in_thread(question), self._clock.waited() + _STORE_PATIENCE
        while not wait([answer], 0.1).done:
            if self._clock.waited() > deadline:
                return None
        return None if answer.exception() else answer.result()


@atexit.register
def _let_gloo_finish() -> None:
    """Gloo's threads free a collective's tensors after it has ended, which takes the GIL. Asking
    for that while Python shuts down aborts the process."""
    time.sleep(max(0, Link._last_wait + 0.2 - time.monotonic()))
