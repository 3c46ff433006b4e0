"""The agreement channel over gloo, and finding out which rank is at fault when it fails.

A gloo error names an address at best. So a rank that has waited for a while says so in the job's
store, which tells a timeout who is missing, and the first rank to give up leaves its reason there.
"""

import ctypes
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions

from ._distributed import private_gloo, private_store
from ._tensors import empty_bytes, from_bytes, to_bytes

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_HEAD = 248  # bytes of a message that travel with its length, in the first round
_LOOK_EVERY = timedelta(seconds=0.5)
_STORE_PATIENCE = 2.0
_PROBE_TAG = 1


class Failure(Exception):
    """A command failed because of other ranks. The arguments are those of ``Task.fail``."""


class Link:
    def __init__(self, group: dist.ProcessGroup, seconds: float) -> None:
        self.users_group = group
        # Agreement has its own group, so that it never queues behind tensors.
        self.group = private_gloo(group, "agreement", seconds)
        self.cpu_group = private_gloo(group, "tensors", seconds)
        self.seconds = seconds
        self._rank, self._size = group.rank(), group.size()
        self._store = private_store(group, "failures")
        self._round = 0

    def exchange(self, message: bytes, seconds: float) -> list[bytes]:
        """Gives every rank's message to every rank."""
        if self._size == 1:
            return [message]
        self.seconds = seconds
        first = self._all_gather(_LENGTH.pack(len(message)) + message[:_HEAD], 8 + _HEAD)
        lengths = [_LENGTH.unpack_from(part)[0] for part in first]
        messages = [part[8 : 8 + length] for part, length in zip(first, lengths, strict=True)]
        if max(lengths) > _HEAD:
            rest = self._all_gather(message[_HEAD:], max(lengths) - _HEAD)
            for rank, length in enumerate(lengths):
                messages[rank] += rest[rank][: max(0, length - _HEAD)]
        return messages

    def _all_gather(self, part: bytes, length: int) -> list[bytes]:
        parts = [empty_bytes(length) for _ in range(self._size)]
        options = AllgatherOptions()
        # Just after our own deadline, which can say who is missing.
        options.timeout = timedelta(seconds=self.seconds + 2)
        self._round += 1
        self.wait(self.group.allgather([parts], [from_bytes(part.ljust(length, b"\0"))], options))
        return [to_bytes(part) for part in parts]

    def wait(self, work: dist.Work) -> None:
        """Waits for a gloo collective, or raises a ``Failure`` that names the cause."""
        try:
            self._wait(work)
        except BaseException:
            # Freeing a group waits for its collectives, and would hold up the exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            raise

    def _wait(self, work: dist.Work) -> None:
        deadline = time.monotonic() + self.seconds
        while True:
            try:
                work.wait(_LOOK_EVERY)
                return
            except RuntimeError as error:
                if "Operation timed out" not in str(error):
                    raise self._broken(error) from None
            self._check_in()
            if time.monotonic() > deadline:
                raise self._timeout()

    def abort(self, message: str) -> None:
        self._ask_store(lambda: self._store.compare_set("reason", "", message))

    def _check_in(self) -> None:
        """Records that this rank is waiting, and fails if another has given up."""

        def visit() -> bytes:
            self._store.set(f"round{self._rank}", str(self._round))
            return self._store.get("reason") if self._store.check(["reason"]) else b""

        if reason := self._ask_store(visit):
            raise Failure("aborted", [], reason.decode(), 0.0)

    def _timeout(self) -> Failure:
        def waits(rank: int) -> bool:
            key = f"round{rank}"
            return self._store.check([key]) and int(self._store.get(key)) >= self._round

        missing = self._ask_store(lambda: [r for r in range(self._size) if not waits(r)])
        if missing is None and self._rank != 0:
            missing = [0]  # its machine has the store, which is out of reach too
        if missing:
            return Failure("late", missing, "", self.seconds)
        reason = f"the network moved no data between the ranks for {self.seconds:g} s"
        return Failure("failed", [], reason, 0.0)

    def _broken(self, error: RuntimeError) -> Failure:
        self._check_in()
        if gone := [rank for rank in range(self._size) if self._is_gone(rank)]:
            return Failure("exited", gone, "", 0.0)
        return self._timeout() if "imed out" in str(error) else Failure("failed", [], str(error), 0)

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
