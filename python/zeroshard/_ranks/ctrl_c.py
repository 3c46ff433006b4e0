"""Has Ctrl-C wait for the end of a step or of a call into Rust, so that the engine stays whole.

A long wait for other ranks lets it through, and so does a second Ctrl-C. The handler is swapped
with ``_signal``, as ``signal`` takes ten times as long to try to make an enum of it.
"""

import os
import threading
from _signal import getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Callable
from functools import wraps
from signal import SIGINT
from types import FrameType
from typing import ParamSpec, TypeVar

from .. import _core

P = ParamSpec("P")
T = TypeVar("T")


class _Hold:
    """Stands in for a handler. A debugger or a later handler may keep it, and it then passes on."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler, self.presses = handler, list[FrameType | None]()

    def __call__(self, _: int, frame: FrameType | None) -> None:
        self.presses.append(frame)
        if self is not _hold or len(self.presses) > 1:
            self.deliver()

    def deliver(self) -> None:
        presses, self.presses = self.presses, []
        for frame in presses:
            self.handler(SIGINT, frame)


_hold: _Hold | None = None


def held_during(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    global _hold
    if _hold or not _is_main_thread() or not callable(handler := getsignal(SIGINT)):
        return work(*args, **kwargs)
    hold = _Hold(handler)
    try:
        _hold = hold
        _core.keeping_native_sigint(signal, (SIGINT, hold))
        return work(*args, **kwargs)
    finally:
        _hold = None
        if getsignal(SIGINT) is hold:
            _core.keeping_native_sigint(signal, (SIGINT, handler))
        hold.deliver()


def held(method: Callable[P, T]) -> Callable[P, T]:
    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return held_during(method, *args, **kwargs)

    return call


def let_through() -> None:
    if _hold and _is_main_thread():
        _hold.deliver()


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _forget() -> None:
    global _hold
    _hold = None


_core.in_long_waits(let_through)
os.register_at_fork(after_in_child=_forget)
