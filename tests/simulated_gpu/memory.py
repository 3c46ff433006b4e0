"""Device memory: who last used which bytes, and what the caching allocator could hand out again.

A freed block goes back to the stream that allocated it, and any later allocation there may get it,
whatever its size. So a new block must not be touched until every use of the freed ones has ended,
except on the streams that ``record_stream`` named.
"""

import bisect
from collections import defaultdict
from typing import NamedTuple

from .order import Violation, host

_ROUNDING = 512


class Span(NamedTuple):
    start: int
    end: int
    written: bool
    dense: bool = True

    def meets(self, other):
        return self.start < other.end and other.start < self.end


class Block:
    def __init__(self, start, size):
        self.start, self.end = start, start + size
        # By stream: the last entry that used the block, and the last for each span.
        self.last, self._uses = {}, defaultdict(dict)

    def use(self, entry, span):
        for stream, last in self.last.items():
            if last is entry or last.precedes(entry):
                continue
            for other, earlier in self._uses[stream].items():
                clashes = (span.written or other.written) and span.meets(other)
                if clashes and not earlier.precedes(entry):
                    raise Violation(
                        "use before a wait",
                        f"{entry} {'writes' if span.written else 'reads'} what {earlier} may "
                        f"still be {'writing' if other.written else 'reading'}",
                    )
        self.last[entry.stream] = self._uses[entry.stream][span] = entry


class Blocks:
    """Blocks by any address in them."""

    def __init__(self):
        self._starts, self._blocks = [], {}

    def add(self, block):
        bisect.insort(self._starts, block.start)
        self._blocks[block.start] = block

    def pop(self, start):
        if start in self._blocks:
            del self._starts[bisect.bisect_left(self._starts, start)]
        return self._blocks.pop(start, None)

    def at(self, address):
        index = bisect.bisect_right(self._starts, address)
        block = self._blocks[self._starts[index - 1]] if index else None
        return block if block and address < block.end else None

    def __iter__(self):
        return iter(self._blocks.values())


class DeviceBlock(Block):
    def __init__(self, start, size, owner, inherited):
        super().__init__(start, size)
        self.owner, self.inherited, self.recorded = owner, inherited, set()
        self.size = -(-size // _ROUNDING) * _ROUNDING


class DeviceMemory:
    def __init__(self):
        self.allocated = self.peak = 0
        self.on_growth = []
        self._blocks = Blocks()
        # By owning stream, and then by using stream: the last use of any freed block.
        self._freed = defaultdict(dict)

    def allocate(self, start, size, stream):
        block = DeviceBlock(start, size, stream.name, self._freed[stream.name])
        self._blocks.add(block)
        self.allocated += block.size
        self.peak = max(self.peak, self.allocated)
        for notify in self.on_growth:
            notify(self.allocated)

    def free(self, start):
        """Returns whether the block was on the device."""
        if (block := self._blocks.pop(start)) is None:
            return False
        self.allocated -= block.size
        freed = {s: e for s, e in self._freed[block.owner].items() if not e.is_in(host.clock)}
        self._freed[block.owner] = freed | {
            stream: last
            for stream, last in block.last.items()
            if (stream == block.owner or stream not in block.recorded)
            and (stream not in freed or freed[stream].tick < last.tick)
        }
        return True

    def block_at(self, address):
        return self._blocks.at(address)

    def record_stream(self, address, stream):
        if block := self._blocks.at(address):
            block.recorded.add(stream.name)

    def use(self, entry, spans):
        for span in spans:
            if (block := self._blocks.at(span.start)) is None:
                raise Violation("illegal memory access", f"{entry} uses memory that was freed")
            if entry.stream not in block.last:
                self._check_reuse(block, entry)
            block.use(entry, span)

    def _check_reuse(self, block, entry):
        for earlier in block.inherited.values():
            if not earlier.precedes(entry):
                raise Violation(
                    "memory reused across streams",
                    f"{entry} got memory from the pool of {block.owner}, which holds a freed "
                    f"tensor that {earlier} may still be using",
                )


device = DeviceMemory()
