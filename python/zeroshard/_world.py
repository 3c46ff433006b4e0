"""Connects the ranks, and runs the engine's tasks on the calling thread."""

import json
import os
import socket
import sys
from types import TracebackType
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from . import _core, _log
from ._link import Failure, Link
from ._tensors import plain_tensors


class World:
    """One rank's connection to the others. It serves all engines with the same transport."""

    # For each process group, its worlds by whether they share memory.
    _known: ClassVar[dict[dist.ProcessGroup, dict[bool, "World"]]] = {}

    @classmethod
    def join(
        cls, group: dist.ProcessGroup, transport: str, seconds: float, facts: dict[str, str]
    ) -> "World":
        """The world for a new engine, once the ranks have found their ``facts`` to be the same.

        ``transport`` is ``shm``, ``torch``, or ``auto`` for ``shm`` wherever it works.
        """
        worlds = cls._known.setdefault(group, {})
        note = json.dumps([_machine(), facts | {"transport": transport}])
        if first := next(iter(worlds.values()), None):
            link, notes = first.link, first.share("initialize", note)
        else:
            # Ranks may take long to start, whatever they then allow each other for a step.
            link = Link(group, max(seconds, 600))
            notes = [note.decode() for note in link.exchange(note.encode(), link.seconds)]
        machines, all_facts = zip(*map(json.loads, notes), strict=True)
        for key in all_facts[0]:
            if other := next(
                (r for r, f in enumerate(all_facts) if f.get(key) != all_facts[0][key]), 0
            ):
                raise _core.RanksError(
                    f"the ranks have different {key}: rank 0 has {all_facts[0][key]}, but rank "
                    f"{other} has {all_facts[other].get(key)}; pass one model and config on all "
                    "ranks"
                )
        shared = transport != "torch" and len(set(machines)) == 1
        if transport == "shm" and not shared:
            raise ValueError(
                'zeroshard.transport is "shm", but the ranks are on several machines; '
                'set it to "auto"'
            )
        if shared not in worlds:
            worlds[shared] = cls(link, shared)
        return worlds[shared]

    def __init__(self, link: Link, shared: bool) -> None:
        self.link, self.shared = link, shared
        self.rank, self.size = link.group.rank(), link.group.size()
        self.executors: WeakValueDictionary[int, object] = WeakValueDictionary()
        # The GPU to wait for at the end of each phase, while `wall_clock_breakdown` is on.
        self.timed_gpu: torch.device | None = None
        _core.set_threads(torch.get_num_threads())
        if shared:
            key = link.exchange(_core.World.new_key().encode(), link.seconds)[0].decode()
            self.core = _core.World.shared(key, self.rank, self.size, link.seconds)
        else:
            self.core = _core.World.relayed(self.rank, self.size, link.seconds)
        if self.size > 1:
            self._report_crashes()

    def share(self, call: str, text: str) -> list[str]:
        """Gives every rank's text to every rank, once all have made ``call``."""
        texts: list[str] = self.run(self.core.share_text(call, text))
        return texts

    def group(self, device: torch.device) -> dist.ProcessGroup:
        """The group that moves tensors. A second NCCL communicator would only cost memory."""
        return self.link.cpu_group if device.type == "cpu" else self.link.users_group

    def wait(self, work: Any, device: torch.device) -> None:
        """On a GPU this makes the current stream wait, and returns at once."""
        if device.type == "cpu":
            interrupted = self.core.switch("wait")
            self.link.wait(work)
            self.core.switch(interrupted)
        else:
            work.wait()

    def switch(self, activity: str) -> None:
        """Starts an activity on the clock behind ``wall_clock_breakdown``."""
        if self.timed_gpu is not None:
            torch.cuda.synchronize(self.timed_gpu)
        self.core.switch(activity)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Overwrites a contiguous tensor with rank ``source``'s. The ranks must have met."""
        if self.size > 1 and tensor.numel() > 0:
            group, raw = self.group(tensor.device), tensor.view(-1).view(torch.uint8)
            self.wait(group.broadcast(raw, source), tensor.device)

    def run(self, task: _core.Task) -> Any:
        """Carries out the task's commands until it has a result."""
        own_error: BaseException | None = None
        # Held, so that the garbage collector takes none while another rank counts on it.
        executors = dict(self.executors.items())
        try:
            while True:
                engine, method, value = task.poll()
                if method is None:
                    return value
                try:
                    with plain_tensors():
                        target = self if engine is None else executors[engine]
                        task.answer(getattr(target, method)(*value))
                except Failure as failure:
                    task.fail(*failure.args)
                except BaseException as error:
                    own_error = own_error or error
                    task.fail("failed", [], f"{type(error).__name__} was raised", 0.0)
        except _core.RanksError:
            if own_error is not None:
                raise own_error from None
            raise
        finally:
            _log.flush()

    def exchange(self, message: bytes, seconds: float) -> list[bytes]:
        return self.link.exchange(message, seconds)

    def abort(self, message: str) -> None:
        self.link.abort(message)

    def _report_crashes(self) -> None:
        """Makes a job that dies show one traceback: that of the rank that raised."""
        previous = sys.excepthook

        def hook(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            if isinstance(error, _core.RanksError):
                print(f"zeroshard: error on rank {self.rank}: {error}", file=sys.stderr, flush=True)
                return
            previous(kind, error, trace)
            if not hasattr(sys, "ps1"):
                self.run(self.core.abort(f"rank {self.rank} raised {kind.__name__} and exited"))

        sys.excepthook = hook


def _machine() -> str:
    """Equal on ranks that can reach one Unix socket. Containers on one host may not."""
    marks = [socket.gethostname()]
    if sys.platform == "linux":
        with open("/proc/sys/kernel/random/boot_id") as boot:
            marks += [boot.read(), os.readlink("/proc/self/ns/net")]
    return " ".join(marks)
