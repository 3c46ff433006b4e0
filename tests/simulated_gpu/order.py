"""What happens before what: the streams, the host, and the log of all that they do.

Work really runs at once. Each piece gets a tick, and a *clock* says for each stream up to which
tick its work is certain to have ended. Clocks are never changed, so entries can share them.
"""

import itertools
import os
import sys
from dataclasses import dataclass, field

import torch

_INTERNAL = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)
_ticks = itertools.count(1)


class Violation(RuntimeError):
    """Something that could go wrong on a GPU. Through PyTorch it arrives as a ``RuntimeError``."""

    def __init__(self, kind, details):
        super().__init__(f"simulated GPU: {kind}: {details}")


@dataclass(eq=False, slots=True)
class Entry:
    kind: str
    """``kernel``, ``copy`` (to or from the host), ``collective``, ``wait`` or ``sync``."""
    name: str
    stream: str
    """``default``, ``stream 3``, ``nccl 2`` and so on, or ``host`` for a ``sync``."""
    where: str
    """The innermost line outside PyTorch, or ``autograd``."""
    dtype: torch.dtype | None = None
    bytes: int = 0
    """Of a copy, or of a collective's largest buffer."""
    wire_bytes: float = 0
    """What a rank sends in a collective, on a ring."""
    ranks: int = 0
    direction: str | None = None
    """``up`` to the device, or ``down``."""
    pinned: bool = False
    tick: int = field(default=0, repr=False)
    after: tuple = field(default=(), repr=False)

    def precedes(self, other):
        """Whether this is certain to end before ``other`` starts."""
        return self.tick < other.tick and (
            self.stream == other.stream or any(self.is_in(clock) for clock in other.after)
        )

    def is_in(self, clock):
        return clock.get(self.stream, 0) >= self.tick

    def __str__(self):
        return f"{self.name} on {self.stream} ({self.where})"


def _caller():
    frame = sys._getframe(2)
    while frame and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    if frame is None:
        return "autograd"
    return f"{os.sep.join(frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno}"


def _joined(clock, other):
    later = {stream: tick for stream, tick in other.items() if tick > clock.get(stream, 0)}
    return clock | later if later else clock


class Stream:
    def __init__(self, name):
        self.name, self._waited, self._last = name, {}, 0

    def enqueue(self, kind, name, **facts):
        self._last = next(_ticks)
        after = (self._waited, host.clock)
        entry = Entry(kind, name, self.name, _caller(), tick=self._last, after=after, **facts)
        for log in logs:
            log.append(entry)
        return entry

    def clock(self):
        """What has ended once all that is queued here has."""
        return self._waited | {self.name: self._last}

    def wait(self, clock, name=None):
        """A wait with no ``name`` is not logged."""
        self._waited = _joined(self._waited, clock)
        if name:
            self.enqueue("wait", name)


class Host:
    def __init__(self):
        self.clock, self.on_progress, self._asked = {}, [], None

    def learn(self, clock):
        self.clock = _joined(self.clock, clock)
        for notify in self.on_progress:
            notify()

    def synchronize(self, clock, name):
        for log in logs:
            log.append(Entry("sync", name, "host", _caller()))
        self.learn(clock)

    def query(self, clock):
        """Work has ended when it is asked for twice running, so a polling loop takes both paths."""
        if self._asked == clock:
            self.learn(clock)
        self._asked = clock
        return _joined(self.clock, clock) is self.clock


host = Host()
logs = []
_streams = {}


def stream(number):
    """The stream that the native side knows by ``number``."""
    if number not in _streams:
        gpu, own = -1 - number, int(os.environ.get("LOCAL_RANK", "0"))
        default = "default" if gpu == own else f"default of cuda:{gpu}"
        _streams[number] = Stream(default if number < 0 else f"stream {number}")
    return _streams[number]


def current_stream(device):
    current = torch.accelerator.current_stream(device)
    return stream(current.stream_id or -1 - current.device_index)


def collective_stream():
    number = torch.Stream("cuda").stream_id
    _streams[number] = Stream(f"nccl {number}")
    return _streams[number]


def everything():
    return {each.name: each._last for each in _streams.values()}
