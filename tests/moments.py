"""Interrupts the package at a chosen one of the moments at which Python runs signal handlers.

Those are the start of a function and the return from a built-in one, which a profiler sees too.
"""

import os
import signal
import sys
from contextlib import contextmanager

import zeroshard

PACKAGE = os.path.dirname(zeroshard.__file__)


class Mishap(Exception):
    """As a script's handler of some signal raises it."""


def raise_mishap():
    raise Mishap


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def name(frame):
    """The three innermost places in the package, if it is running or has just made a call."""
    places, innermost = [], frame
    while frame is not None and len(places) < 3:
        if frame.f_code.co_filename.startswith(PACKAGE):
            file = frame.f_code.co_filename.removeprefix(PACKAGE)
            places.append(f"{file}:{frame.f_lineno}@{frame.f_lasti}")
        elif not places and frame is not innermost:
            return None
        frame = frame.f_back
    return " < ".join([f"{innermost.f_code.co_name}@{innermost.f_lasti}", *places])


@contextmanager
def watching(see):
    def profile(frame, event, _):
        if event in ("call", "c_return") and " < " in (moment := name(frame) or ""):
            see(moment)

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def moments_of(work):
    seen = {}
    with watching(seen.setdefault):
        work()
    return list(seen)


def struck_at(moment, strike):
    def see(now):
        if now == moment:
            sys.setprofile(None)
            strike()

    return watching(see)
