"""Who is still there, and waits for ranks that have no connection yet."""

import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .. import _core

T = TypeVar("T")
_PROBE_TAG = 0x5A45

# For each default group: the processes of its ranks on this machine, as far as they are known.
_pids = WeakKeyDictionary[dist.ProcessGroup, dict[int, int]]()


def machine() -> str:
    """Equal on ranks that can reach one Unix socket. Containers on one host may not."""
    marks = [socket.gethostname()]
    if sys.platform == "linux":
        with open("/proc/sys/kernel/random/boot_id") as boot:
            marks += [boot.read(), os.readlink("/proc/self/ns/net")]
    return " ".join(marks)


class Presence:
    """Of the ranks of one group, which are ``ranks`` in the job."""

    def __init__(self, ranks: list[int], rank: int) -> None:
        self._ranks, self._rank = ranks, rank
        self._pids = {} if dist.group.WORLD is None else _pids.setdefault(dist.group.WORLD, {})

    def remember(self) -> None:
        """Keeps what a meeting has told for the default group, which has started since."""
        assert dist.group.WORLD is not None
        _pids[dist.group.WORLD] = self._pids

    def processes(self) -> list[tuple[int, int | None]]:
        return [(rank, self._pids.get(rank)) for rank in self._ranks]

    def gone(self, group: dist.ProcessGroup | None = None) -> list[int]:
        """Those that have ended on this machine, or have closed their connection in ``group``."""
        ended = set(_core.which_ended(self.processes()))
        if group is not None and _is_on_gloo(group):
            ended |= {r for r in range(group.size()) if r != self._rank and _is_closed(group, r)}
        return sorted(ended)

    def meet(self, store: Store, seconds: float, group: dist.ProcessGroup | None = None) -> None:
        """Waits for all ranks at ``store``, and learns their processes."""
        size, namespace = len(self._ranks), "/proc/self/ns/pid"
        home = machine() + (os.readlink(namespace) if os.path.exists(namespace) else "")
        keys, patience = [f"process/{rank}" for rank in range(size)], _core.Patience()
        try:
            store.set(keys[self._rank], f"{home}\0{os.getpid()}")
            count = store.add("arrivals", 1)
            while count < size:
                waited = patience.waited()
                time.sleep(min(waited / 8 + 0.001, 0.25))
                self._check(group if waited > 1 else None)
                if waited > seconds:
                    late = [rank for rank in range(size) if not store.check([keys[rank]])]
                    raise self._error(late, f"did not arrive within {seconds:g} s")
                count = store.add("arrivals", 0)
            said = [value.decode().partition("\0") for value in store.multi_get(keys)]
        except dist.DistError as error:
            raise self._error(self.gone(group) or [0], "exited") from error
        pairs = zip(self._ranks, said, strict=True)
        self._pids.update({rank: int(pid) for rank, (where, _, pid) in pairs if where == home})

    def watch(self, connect: Callable[[], T], seconds: float) -> T:
        """Calls ``connect``, which would block through Ctrl-C and the end of a rank."""
        outcome, patience = in_thread(connect), _core.Patience()
        while not wait([outcome], 0.1).done:
            if (gone := self.gone()) and not wait([outcome], 0.5).done:
                raise self._error(gone, "exited")
            if patience.waited() > seconds:
                raise _core.RanksError(
                    f"rank {self._rank} could not connect to the others within {seconds:g} s; "
                    "check MASTER_ADDR and GLOO_SOCKET_IFNAME, and that rank 0 has started"
                )
        if isinstance(outcome.exception(), RuntimeError):
            self._check(None)
        return outcome.result()

    def _check(self, group: dist.ProcessGroup | None) -> None:
        if gone := self.gone(group):
            raise self._error(gone, "exited")

    def _error(self, ranks: list[int], what: str) -> _core.RanksError:
        names = " and ".join(f"rank {rank}" for rank in ranks[:4]) or "a rank"
        return _core.RanksError(
            f"{names} {what} while rank {self._rank} was waiting for all to start; see its log, "
            "and let every rank come to initialize"
        )


def in_thread(function: Callable[[], T]) -> Future[T]:
    """The thread doesn't hold up the exit if ``function`` never returns."""
    outcome = Future[T]()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def _is_on_gloo(group: dist.ProcessGroup) -> bool:
    cpu = torch.device("cpu")
    return cpu in group._device_types and type(group._get_backend(cpu)) is dist.ProcessGroupGloo


def _is_closed(group: dist.ProcessGroup, rank: int) -> bool:
    """Gloo connects every pair of ranks, and refuses at once to use a closed connection."""
    try:
        group.send([torch.zeros(1, device="cpu")], rank, _PROBE_TAG)
    except RuntimeError:
        return True
    return False
