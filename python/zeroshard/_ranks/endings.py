"""What a process does when an exception or SIGTERM ends it: tell the other ranks, and rescue."""

import _thread
import atexit
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FrameType, TracebackType
from typing import Protocol
from weakref import WeakSet

import torch.distributed as dist

from .. import _core

# SIGTERM lets a call of the engine go on for this many seconds, and an update to its end.
_PATIENCE = 10.0
# A process whose main thread doesn't return to Python for so long ends with no rescue.
_DEAFNESS = 20.0


class Ending(Protocol):
    """A world."""

    def is_busy(self) -> bool: ...
    def abort(self, what: str) -> None: ...
    def rescuers(self) -> object: ...
    def rescue(self, if_cut_short: bool = False) -> list[str]: ...


class _Overdue(BaseException):
    """Ends a call that SIGTERM has waited for."""


_worlds = WeakSet[Ending]()
_holds = 0
_has_ended = False
is_updating = False
pending: Callable[[], object] | None = None
"""What SIGTERM does, once it has come and until a call or a step has ended."""


def watch(world: Ending) -> None:
    _worlds.add(world)
    _hook_exceptions()


@cache
def _hook_exceptions() -> None:
    """Makes a job that dies show one traceback: that of the rank that raised."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, _core.RanksError):
            rank = dist.get_rank() if dist.is_initialized() else os.environ.get("RANK", 0)
            say(f"error on rank {rank}: {error}")
        else:
            previous(kind, error, trace)
        if not hasattr(sys, "ps1"):
            _end(None if kind is _core.RanksError else f"raised {kind.__name__} and exited", error)

    sys.excepthook = hook


def say(text: str) -> None:
    with suppress(OSError, RuntimeError):  # a signal may come in the middle of another write
        sys.stderr.write(f"zeroshard: {text}\n")
        sys.stderr.flush()


def _end(what: str | None, error: object = "", if_cut_short: bool = False) -> None:
    global _has_ended
    worlds, _has_ended = [world for world in _worlds if not world.is_busy()], True
    with in_one_piece():
        for world in worlds if what else ():
            world.abort(f"{what}")
        for outcome in (outcome for world in worlds for outcome in world.rescue(if_cut_short)):
            if outcome not in str(error):
                say(outcome)


def _end_once(*_alive: object, if_cut_short: bool = False) -> None:
    if not _has_ended:
        _end(None, if_cut_short=if_cut_short)


@cache
def rescue_at_the_end() -> None:
    """For SIGTERM, and for exceptions that a script or another hook has taken."""
    atexit.register(lambda: _end_once(if_cut_short=not hasattr(sys, "last_value")))
    previous = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous is signal.SIG_IGN:
        return

    def handle(number: int, frame: FrameType | None) -> None:
        global pending
        _core.sigterm_is_heard()
        # A loader's workers get the signal too, and PyTorch would raise for that, wherever we are.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if pending is not None and not is_updating and any(w.is_busy() for w in _worlds):
            raise _Overdue
        if pending is None:
            pending = partial(_pass_on, previous, number, frame) if callable(previous) else _exit
        run_pending()
        if pending is _exit:
            threading.Thread(target=_remind, daemon=True).start()

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, previous)

    signal.signal(signal.SIGTERM, handle)
    os.register_at_fork(after_in_child=restore)
    if not callable(previous):
        _core.exit_on_unheard_sigterm(_DEAFNESS)


def _remind() -> None:
    time.sleep(_PATIENCE)
    _thread.interrupt_main(signal.SIGTERM)


def _pass_on(handler: Callable[..., object], *arguments: object) -> None:
    """The script's own handler decides whether the process ends."""
    # The engines must last until then, wherever the script keeps them.
    atexit.register(_end_once, [world.rescuers() for world in _worlds])
    handler(*arguments)


def _exit() -> None:
    global _holds
    _holds += 1
    try:
        _end("got SIGTERM")
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(128 + signal.SIGTERM)


@contextmanager
def in_one_piece() -> Iterator[None]:
    """SIGTERM waits for the end of the block."""
    global _holds, is_updating
    _holds += 1
    try:
        yield
    finally:
        _holds -= 1
        is_updating &= _holds > 0
        run_pending()


def run_pending() -> None:
    global pending
    if pending is not None and not _holds and not any(world.is_busy() for world in _worlds):
        action, pending = pending, None
        action()
