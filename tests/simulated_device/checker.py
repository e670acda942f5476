"""Decides what would race on a real GPU, from the events that `native/` reports.

Each stream counts its launches in ticks. A clock maps streams to the last of their ticks that is known to be over. Each
stream has a clock, and so has the host. Waiting for an event or a stream merges its clock into the waiter's. Two
accesses race if they overlap, one of them writes, and the later one's clock does not cover the earlier one's tick.
"""

import bisect
import collections
import functools
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

PINNED = -1  # stands in for the stream of a block of pinned host memory
# If this is set, each new fault is appended to the file that it names at once: a rank may never exit in good order.
FAULT_LOG = "SIMULATED_DEVICE_FAULT_LOG"
_OWN_FOLDER = str(Path(__file__).parent)


class Access(NamedTuple):
    start: int
    end: int
    writes: bool


class Use(NamedTuple):
    """The latest launch of a stream that made some access."""

    tick: int
    name: str
    place: str
    is_freed: bool = False

    def __str__(self):
        return f"{self.name} [{self.place}]" + (", on memory that was since freed" if self.is_freed else "")


class Block:
    """An allocation."""

    def __init__(self, start, size, stream):
        self.start = start
        self.end = start + size
        self.stream = stream
        self.uses = collections.defaultdict(dict)  # for each stream, from Access to Use
        self.recorded_streams = set()


@functools.cache
def _shown_name(path):
    return None if "/torch/" in path or path.startswith(_OWN_FOLDER) else Path(path).name


def _place():
    """The innermost three lines outside torch and the simulation."""
    frame = sys._getframe(2)
    lines = []
    while frame is not None and len(lines) < 3:
        if name := _shown_name(frame.f_code.co_filename):
            lines.append(f"{name}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(lines) or "autograd"


def _merge(clock, other):
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


def _accesses(triples):
    return [Access(start, start + size, writes) for start, size, writes in zip(*[iter(triples)] * 3, strict=True)]


def _without_own_parts(accesses):
    """An all-gather in place only reads the part of its output that is its input."""
    inputs = [access for access in accesses if not access.writes]
    outputs = []
    for output in (access for access in accesses if access.writes):
        own = next((each for each in inputs if output.start <= each.start < output.end), None)
        outputs += [output] if own is None else [output._replace(end=own.start), output._replace(start=own.end)]
    return inputs + [output for output in outputs if output.start < output.end]


class Checker:
    """`native/` calls the methods below `reset` by their names, each with a text and some numbers."""

    def __init__(self):
        self.faults = collections.Counter()
        self.host_waits = collections.Counter()  # by cause and place
        self.collectives = collections.Counter()  # by kind, dtypes and sizes
        self.transfers = collections.Counter()  # by kind, name of the group, and sizes: see `transfer`
        self.allocated = 0
        self.peak = 0
        self.warns_of_host_waits = False
        self._host_clock = {}
        self._clocks = collections.defaultdict(dict)
        self._events = {}  # each one's clock
        self._blocks = {}
        self._starts = []  # of the blocks, in order
        # For each stream, the latest use by each other stream of any block that it has freed.
        self._uses_of_freed = collections.defaultdict(dict)

    def take_faults(self):
        """Returns the faults so far, and forgets them. For a test that expects some."""
        faults = list(self.faults)
        self.faults.clear()
        return faults

    def block_at(self, address):
        index = bisect.bisect_right(self._starts, address) - 1
        block = self._blocks[self._starts[index]] if index >= 0 else None
        return block if block is not None and address < block.end else None

    def reset(self):
        """Forgets the past, as if all streams had finished."""
        for record in (self.faults, self.host_waits, self.collectives, self.transfers):
            record.clear()
        for order in (self._host_clock, self._clocks, self._events, self._uses_of_freed):
            order.clear()
        for block in self._blocks.values():
            block.uses.clear()

    def fault(self, message):
        if message not in self.faults and FAULT_LOG in os.environ:
            with open(os.environ[FAULT_LOG], "a") as log:
                log.write(f"rank {os.environ.get('RANK') or os.environ.get('LOCAL_RANK', 0)}: {message}\n")
        self.faults[message] += 1

    def allocate(self, _, start, size, stream):
        """The caching allocator may answer with any block that this stream has freed, unfinished uses and all."""
        bisect.insort(self._starts, start)
        block = self._blocks[start] = Block(start, size, stream)
        if stream == PINNED:
            return
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        uses = self._uses_of_freed[stream]
        for other, use in list(uses.items()):
            if use.tick <= self._clock(stream).get(other, 0):
                del uses[other]
            else:
                block.uses[other][Access(block.start, block.end, True)] = use

    def free(self, _, *starts):
        """Freeing a block that another stream still uses is no fault yet: FSDP2 does it, and waits before it allocates.

        torch itself keeps a pinned block until its copies are over.
        """
        for start in starts:
            block = self._blocks.pop(start)
            del self._starts[bisect.bisect_left(self._starts, start)]
            if block.stream == PINNED:
                continue
            self.allocated -= block.end - block.start
            uses = self._uses_of_freed[block.stream]
            for other in block.uses.keys() - block.recorded_streams - {block.stream}:
                latest = max(block.uses[other].values(), key=lambda use: use.tick)
                if other not in uses or latest.tick > uses[other].tick:
                    uses[other] = latest._replace(is_freed=True)

    def record_stream(self, _, start, stream):
        self._blocks[start].recorded_streams.add(stream)

    def launch(self, name, stream, *triples):
        self._launch(name, stream, _accesses(triples))

    def collective(self, description, stream, *triples):
        self.collectives[description] += 1
        name = description.split()[0]
        accesses = _accesses(triples)
        self._launch(name, stream, _without_own_parts(accesses) if "allgather" in name else accesses)

    def transfer(self, description, *sizes):
        """`sizes` are the bytes that an all-to-all sends to each rank, or those of another collective's buffer."""
        self.transfers[(*description.split(), sizes)] += 1

    def host_access(self, name, *triples):
        use = Use(0, f"the host's {name}", _place())
        for access in _accesses(triples):
            if (block := self.block_at(access.start)) is not None:
                self._find_races(block, access, use, self._host_clock)

    def record(self, _, event, stream):
        self._events[event] = dict(self._clock(stream))

    def wait(self, _, event, stream):
        _merge(self._clocks[stream], self._events.get(event, {}))

    def query(self, _, event):
        return self._is_over(self._events.get(event, {}))

    def query_stream(self, _, stream):
        return self._is_over(self._clocks[stream])

    def synchronize_event(self, cause, event):
        self._block_host(cause, [self._events.get(event, {})])

    def synchronize_stream(self, cause, stream):
        self._block_host(cause, [self._clocks[stream]])
        if self.warns_of_host_waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=3)

    def synchronize_device(self, cause):
        self._block_host(cause, self._clocks.values())

    def _clock(self, stream):
        """Whatever the host has seen end is over before the work that it queues next."""
        _merge(self._clocks[stream], self._host_clock)
        return self._clocks[stream]

    def _is_over(self, clock):
        """The device is as slow as it may be: nothing is over until the host has waited for it."""
        return all(tick <= self._host_clock.get(stream, 0) for stream, tick in clock.items())

    def _block_host(self, cause, clocks):
        self.host_waits[f"{cause} [{_place()}]"] += 1
        for clock in clocks:
            _merge(self._host_clock, clock)

    def _launch(self, name, stream, accesses):
        clock = self._clock(stream)
        clock[stream] = clock.get(stream, 0) + 1
        use = Use(clock[stream], name, _place())
        for access in accesses:
            if (block := self.block_at(access.start)) is not None:
                block.uses[stream][access] = use
                if len(block.uses) > 1:
                    self._find_races(block, access, use, clock, stream)

    def _find_races(self, block, access, use, clock, own_stream=None):
        for stream, uses in block.uses.items():
            if stream == own_stream:
                continue
            known_over = clock.get(stream, 0)
            for other, earlier in uses.items():
                overlaps = other.start < access.end and access.start < other.end
                if earlier.tick > known_over and overlaps and (access.writes or other.writes):
                    self.fault(f"{use} races with {earlier}")


checker = Checker()
