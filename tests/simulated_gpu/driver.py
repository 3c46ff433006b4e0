"""Hears from the native side what PyTorch does, and passes it to the models of order and memory."""

import ctypes
import threading
import time
from contextlib import contextmanager

import torch

from . import order
from .memory import Span, device
from .native import library
from .order import host, stream
from .pinned import pinned

_DTYPES = {"Float": torch.float32, "BFloat16": torch.bfloat16, "Half": torch.float16}
_DTYPES |= {"Double": torch.float64, "Long": torch.int64, "Int": torch.int32, "Byte": torch.uint8}
# Autograd runs backward on threads of its own.
lock = threading.RLock()
# By event: its clock, and when it was recorded.
_events = {}


def untraced(function):
    """Hides from ``torch.compile`` a function that C++ calls, and all that it calls in turn."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def collect():
    """Takes note of the tensors and events that have been dropped."""
    with lock:
        while dropped := library().next_dropped():
            if dropped < 0:
                _events.pop(-dropped, None)
            elif device.free(dropped) or pinned.remove(dropped):
                library().release(dropped)


def raise_late():
    if pinned.violations:
        first, pinned.violations = pinned.violations[0], []
        raise first


@contextmanager
def entered():
    with lock:
        collect()
        yield
        raise_late()


def _spans(numbers):
    return [Span(*numbers[at : at + 4]) for at in range(0, len(numbers), 4)]


class _Calls:
    """What ``tell`` in device.h can call. The first argument is a name, where one is needed."""

    def allocate(_, start, size, number):
        device.allocate(start, size, stream(number))

    def allocate_pinned(_, start, size):
        pinned.add(start, size)

    def is_pinned(_, address):
        return pinned.blocks.at(address) is not None

    def record_stream(_, address, number):
        device.record_stream(address, stream(number))

    def launch(name, number, *spans):
        device.use(stream(number).enqueue("kernel", name), _spans(spans))

    def download_number(_, number, *span):
        span = Span(*span)
        size = span.end - span.start
        device.use(stream(number).enqueue("copy", "item", direction="down", bytes=size), [span])

    def begin_transfer(_, number, up, non_blocking, direct, *spans):
        pinned.begin(_spans(spans)[up])

    def end_transfer(dtype, number, up, non_blocking, direct, *spans):
        on_host, on_device = _spans(spans)[up], _spans(spans)[not up]
        block, queue = pinned.blocks.at(on_host.start), stream(number)
        is_pinned = bool(block and direct and on_host.end <= block.end)
        facts = {"direction": "up" if up else "down", "pinned": is_pinned}
        size = min(span.end - span.start for span in (on_host, on_device))
        entry = queue.enqueue("copy", "copy_", dtype=_DTYPES.get(dtype), bytes=size, **facts)
        if block:
            pinned.end(entry, on_host, is_pinned and non_blocking)
        device.use(entry, [on_device])
        # An upload from pageable memory returns once it is staged, and a download when it ends.
        if not non_blocking or not (up or is_pinned):
            host.synchronize(queue.clock(), f"copy {entry.direction}")

    def touch_on_host(name, *spans):
        for span in _spans(spans):
            pinned.touch(name, span)

    def record_event(_, event, number):
        _events[event] = stream(number).clock(), time.perf_counter()

    def wait_event(_, event, number):
        stream(number).wait(_events[event][0], "wait_event")

    def wait_stream(_, waiter, source):
        stream(waiter).wait(stream(source).clock(), "wait_stream")

    def query_event(_, event):
        return host.query(_events[event][0])

    def query_stream(_, number):
        return host.query(stream(number).clock())

    def microseconds_between(_, start, end):
        return max(0, int(1e6 * (_events[end][1] - _events[start][1])))

    def synchronize_event(_, event):
        host.synchronize(_events[event][0], "Event.synchronize")

    def synchronize_stream(name, number):
        host.synchronize(stream(number).clock(), name)

    def synchronize_device(_):
        host.synchronize(order.everything(), "synchronize")


_INT, _TEXT = ctypes.c_int64, ctypes.c_char_p
# PyTorch doesn't expect these to fail.
_NEVER_RAISING = {b"allocate", b"allocate_pinned", b"is_pinned", b"touch_on_host"}


def _hear(function, text, numbers, count):
    try:
        with lock:
            collect()
            answer = getattr(_Calls, function.decode())(text.decode(), *numbers[:count])
            if function not in _NEVER_RAISING:
                raise_late()
        return int(answer or 0)
    except BaseException as error:
        message = str(error) if isinstance(error, order.Violation) else repr(error)
        library().set_error(message.encode())
        return -1


_callback = ctypes.CFUNCTYPE(_INT, _TEXT, _TEXT, ctypes.POINTER(_INT), _INT)(_hear)


def start(devices):
    untraced(_hear)
    library().install(_callback, _INT(devices))
