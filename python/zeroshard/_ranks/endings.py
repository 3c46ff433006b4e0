"""What a process does when an exception or SIGTERM ends it: tell the other ranks, and rescue."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FrameType, TracebackType
from typing import Protocol
from weakref import WeakSet

import torch.distributed as dist

from .. import _core


class Ending(Protocol):
    """A world."""

    def is_busy(self) -> bool: ...
    def abort(self, what: str) -> None: ...
    def rescuers(self) -> object: ...
    def rescue(self) -> list[str]: ...


_worlds = WeakSet[Ending]()
_holds = 0
is_terminating = False
"""Whether SIGTERM has come, and waits for a call or a step to end."""


def watch(world: Ending) -> None:
    _worlds.add(world)
    _hook_exceptions()


@cache
def _hook_exceptions() -> None:
    """Makes a job that dies show one traceback: that of the rank that raised."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, _core.RanksError):
            _say(f"error on rank {_rank()}: {error}")
        else:
            previous(kind, error, trace)
        if not hasattr(sys, "ps1"):
            _end(None if kind is _core.RanksError else f"raised {kind.__name__} and exited", error)

    sys.excepthook = hook


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def _say(text: str) -> None:
    with suppress(OSError, RuntimeError):  # a signal may come in the middle of another write
        sys.stderr.write(f"zeroshard: {text}\n")
        sys.stderr.flush()


def _end(what: str | None, error: object = "") -> None:
    worlds = [world for world in _worlds if not world.is_busy()]
    with in_one_piece():
        for world in worlds if what else ():
            world.abort(f"{what}")
        for outcome in (outcome for world in worlds for outcome in world.rescue()):
            if outcome not in str(error):
                _say(outcome)


def watch_sigterm() -> None:
    """If the script has a handler, that decides whether the process ends."""
    if threading.current_thread() is threading.main_thread():
        _hook_sigterm()


@cache
def _hook_sigterm() -> None:
    previous = signal.getsignal(signal.SIGTERM)

    def handle(number: int, frame: FrameType | None) -> None:
        global is_terminating
        if callable(previous):
            # The engines must last until then, wherever the script keeps them.
            atexit.register(lambda _: _end(None), [world.rescuers() for world in _worlds])
            previous(number, frame)
        else:
            is_terminating = True
            terminate_if_free()

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, previous)

    if previous is not signal.SIG_IGN:
        signal.signal(signal.SIGTERM, handle)
        os.register_at_fork(after_in_child=restore)


@contextmanager
def in_one_piece() -> Iterator[None]:
    """SIGTERM waits for the end of the block."""
    global _holds
    _holds += 1
    try:
        yield
    finally:
        _holds -= 1
        if is_terminating:
            terminate_if_free()


def terminate_if_free() -> None:
    global _holds
    if _holds or any(world.is_busy() for world in _worlds):
        return
    _holds += 1
    try:
        _end("got SIGTERM")
        sys.stdout.flush()
    finally:
        os._exit(128 + signal.SIGTERM)
