"""Pinned host memory, and the copies that may still be using it.

Rust and NumPy touch it unseen. So until the host has waited for a copy, its target holds garbage,
and at that wait both its source and its target must be as the copy left them.
"""

import ctypes
from dataclasses import dataclass

from .memory import Block, Blocks, Span
from .native import library
from .order import Entry, Violation, host

_GARBAGE = 0xFF
_KIND = "host use before a wait"


@dataclass(eq=False)
class _Flight:
    entry: Entry
    span: Span
    values: bytes = b""
    left: bytes = b""

    def contents(self):
        return ctypes.string_at(self.span.start, self.span.end - self.span.start)


class PinnedMemory:
    def __init__(self):
        self.blocks, self._flights = Blocks(), []
        # What the host did wrong at a time when nothing could raise.
        self.violations = []
        host.on_progress.append(self._land)

    def add(self, start, size):
        self.blocks.add(Block(start, size))

    def remove(self, start):
        """PyTorch's allocator and ``cudaHostUnregister`` both let the copies end first."""
        if block := self.blocks.pop(start):
            self._end([flight for flight in self._flights if flight.span.meets(block)])
        return block is not None

    def begin(self, span):
        """Gives a copy the real contents of ``span``."""
        self._reveal(self._meeting([span]))

    def end(self, entry, span, in_flight):
        flights = self._meeting([span])
        if in_flight:
            flights.append(_Flight(entry, span))
            self._flights.append(flights[-1])
            library().watch_host(True)
        self._hide(flights)
        self.blocks.at(span.start).use(entry, span)

    def touch(self, name, span):
        for flight in self._meeting([span]):
            if span.written or flight.span.written:
                details = f"{name} uses pinned memory that {flight.entry} may still be using"
                self.violations.append(Violation(_KIND, details))

    def _meeting(self, spans):
        return [flight for flight in self._flights if any(map(flight.span.meets, spans))]

    def _land(self):
        self._end([flight for flight in self._flights if flight.entry.is_in(host.clock)])

    def _end(self, ended):
        if not ended:
            return
        self._flights = [flight for flight in self._flights if flight not in ended]
        others = self._meeting([flight.span for flight in ended])
        self._reveal(ended + others)
        self._hide(others)
        library().watch_host(bool(self._flights))

    def _reveal(self, flights):
        for flight in flights:
            if flight.contents() != flight.left:
                details = f"the host wrote to pinned memory that {flight.entry} was using"
                self.violations.append(Violation(_KIND, details))
        for flight in flights:
            if flight.span.written:
                ctypes.memmove(flight.span.start, flight.values, len(flight.values))

    def _hide(self, flights):
        targets = [flight for flight in flights if flight.span.written]
        for flight in targets:
            flight.values = flight.contents()
        for flight in targets:
            ctypes.memset(flight.span.start, _GARBAGE, len(flight.values))
        for flight in flights:
            flight.left = flight.contents()


pinned = PinnedMemory()
