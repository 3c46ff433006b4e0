"""Has Ctrl-C wait for the end of a step or of a call into Rust, so that the engine stays whole.

A long wait for other ranks lets it through, and so does a second Ctrl-C. The handler is swapped
with ``_signal``, as ``signal`` takes ten times as long to try to make an enum of it.
"""

import threading
from _signal import getsignal, signal  # type: ignore[import-not-found]
from collections.abc import Callable
from signal import SIGINT
from types import FrameType
from typing import ParamSpec, TypeVar

from .. import _core

P = ParamSpec("P")
T = TypeVar("T")

_handler: Callable[[int, FrameType | None], object]
_is_holding = False
_held: list[FrameType | None] = []


def held_during(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    global _handler, _is_holding
    if _is_holding or not _is_main_thread() or not callable(handler := getsignal(SIGINT)):
        return work(*args, **kwargs)
    # A debugger may have put ours back.
    _handler = _handler if handler is _hold else handler
    try:
        _is_holding = True
        signal(SIGINT, _hold)
        return work(*args, **kwargs)
    finally:
        _is_holding = False
        if getsignal(SIGINT) is _hold:
            signal(SIGINT, _handler)
        let_through()


def _hold(number: int, frame: FrameType | None) -> None:
    if _is_holding and not _held:
        _held.append(frame)
    else:
        _held.clear()
        _handler(number, frame)


def let_through() -> None:
    if _held and _is_main_thread():
        _handler(SIGINT, _held.pop())


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


_core.in_long_waits(let_through)
