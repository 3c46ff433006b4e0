"""Rounds of agreement over gloo, and finding out which rank is at fault when one fails.

A gloo error names an address at best. So a rank that has waited for a while says so in the job's
store, which tells a timeout who is missing, and the first rank to give up leaves its reason there.
"""

import atexit
import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions

from .._bridge.tensors import empty_bytes
from .._core import Cause
from .distributed import private_group, private_store, set_timeout

T = TypeVar("T")

_LOOK_EVERY = timedelta(seconds=0.5)
_STORE_PATIENCE = 2.0
_PROBE_TAG = 1
# A tensor group gives up this long after our own deadline, which can say who is missing.
_GRACE = 10.0
_CPU = torch.device("cpu")


class Failure(Exception):
    """A request failed because of other ranks."""

    def __init__(self, cause: Cause) -> None:
        self.rank_cause = cause


class Link:
    def __init__(self, group: dist.ProcessGroup, seconds: float) -> None:
        self._users_group = group
        # Agreement has its own group, so that it never queues behind tensors.
        self.group = private_group(group, "agreement", seconds, _CPU)
        # By type of device, size and stride, each with the seconds that it allows.
        cpu = private_group(group, "cpu", seconds, _CPU)
        self._tensor_groups = {("cpu", group.size(), 1): (cpu, seconds)}
        self.seconds = seconds
        self._rank, self._size = group.rank(), group.size()
        self._store = private_store(group, "failures")
        self._last_wait = 0.0
        # Gloo's threads free a collective's tensors after it has ended, which takes the GIL. Asking
        # for that while Python shuts down aborts the process.
        atexit.register(lambda: time.sleep(max(0, self._last_wait + 0.2 - time.monotonic())))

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
            group = private_group(self._users_group, str(key), self.seconds, device, parts)
            self._tensor_groups[key] = group, 0
        group, seconds = self._tensor_groups[key]
        if seconds < self.seconds + _GRACE:
            set_timeout(group, device, self.seconds + _GRACE)
            self._tensor_groups[key] = group, self.seconds + _GRACE
        return group

    def all_gather(self, part: Tensor, seconds: float) -> Tensor:
        """One blocking round: every rank's bytes, joined in rank order."""
        self.seconds, joined, options = (
            seconds,
            empty_bytes(self._size * len(part)),
            AllgatherOptions(),
        )
        # Just after our own deadline, which can say who is missing.
        options.timeout = timedelta(seconds=seconds + 2)
        self.wait(self.group.allgather([list(joined.split(len(part)))], [part], options))
        return joined

    def wait(self, work: dist.Work) -> None:
        """Waits for a gloo collective, or raises a ``Failure`` that names the cause."""
        try:
            self._wait(work)
        except BaseException:
            # Freeing a group waits for its collectives, and would hold up the exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            raise

    def _wait(self, work: dist.Work) -> None:
        deadline, checked_in = time.monotonic() + self.seconds, False
        while True:
            try:
                work.wait(_LOOK_EVERY)
                break
            except RuntimeError as error:
                if "Operation timed out" not in str(error):
                    raise self._broken(error) from None
            self._check_in()
            checked_in = True
            if time.monotonic() > deadline:
                raise self._timeout()
        self._last_wait = time.monotonic()
        if checked_in:
            self._ask_store(lambda: self._store.set(f"waits{self._rank}", "no"))

    def abort(self, message: str) -> None:
        self._ask_store(lambda: self._store.compare_set("reason", "", message))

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
        if gone := [rank for rank in range(self._size) if self._is_gone(rank)]:
            return Failure(Cause.Exited(gone))
        return self._timeout() if "imed out" in str(error) else Failure(Cause.Failed(str(error)))

    def _is_gone(self, rank: int) -> bool:
        """Gloo connects every pair of ranks, and refuses at once to use a closed connection."""
        try:
            if rank != self._rank:
                self.group.send([torch.zeros(1, device="cpu")], rank, _PROBE_TAG)
        except RuntimeError:
            return True
        return False

    def _ask_store(self, question: Callable[[], T]) -> T | None:
        """``None`` if the store is gone. Across a cut link it would block, hence the thread."""
        answers: list[T] = []

        def ask() -> None:
            with suppress(RuntimeError):
                answers.append(question())

        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(_STORE_PATIENCE)
        return answers[0] if answers else None
