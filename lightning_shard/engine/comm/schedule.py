"""Learns which requests follow each other, so that a steady step needs no round for them. It sends nothing itself.

Note [Replay]
All ranks handle the same requests in the same order (Note [Rounds]), so all learn the same plans without a message.

A *segment* begins with a *head*, on which the ranks agree in a round: the rendezvous that starts a pass, or a gather
or reduction outside any segment. It ends at a rendezvous, or at a request that cannot be replayed. Once a head has been
followed by the same requests twice in a row, those are its *plan*, and become *due* whenever the head comes again:

- A rank that makes a request which is due handles all up to that one. So it serves what it skips.
- A rank that makes any other request, or comes to a rendezvous, handles all that is due, and then enters a round.

Either way each rank handles the whole plan, in order, before the next round, so no two ranks pair different
collectives. A rank that leaves the plan waits until the others have finished it. So that they can, a rank handles all
that is due before it enters a collective of the user's. That wastes the rest of the plan, so whatever has once been
followed by such a collective is a *tail* from then on, and ends its segment.

A plan is dropped if the ranks often need more than it has, or less.
"""

from __future__ import annotations

import logging
import zlib
from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from lightning_shard.engine.comm.profiling import meter

log = logging.getLogger("lightning_shard.schedule")

WANTED_BITS = 2048  # in a longer plan requests share a bit, and an idle one may go unnoticed
_MOST_HEADS = 256
_MOST_REPEATS_OF_HEAD = 16  # a record with more, as of a whole evaluation, is too costly to leave
_LONGEST_RECORD = 2**16
# A departure adds to a plan's faults, and a run without one takes one off.
_FAULTS_OF_A_DEPARTURE, _FAULTS_TO_DROP = 4, 10
_MOST_RUNS_TO_LEARN = 64


@dataclass
class _History:
    """What has followed one head."""

    place: str  # for people
    requests: tuple[int, ...] = ()
    runs: int = 0  # in a row, with just those requests
    runs_to_learn: int = 2
    faults: int = 0

    @property
    def is_plan(self) -> bool:
        return self.runs >= self.runs_to_learn


class Schedule:
    """Requests are the integers of control.py. But for `take`, all ranks must make the same calls."""

    def __init__(self) -> None:
        self.due: deque[int] = deque()
        self.wanted = 0  # a bit for each request of the plan that this rank has made itself
        self.tails: set[int] = set()
        self.last: int | None = None  # the head or request that came last in the segment under way
        self._histories: dict[Hashable, _History] = {}
        self._context: Hashable = None
        self._place = "the start"
        self._segment: _History | None = None
        self._head = self._rendezvous = 0
        self._record: list[int] = []  # what the segment has needed rounds for
        self._is_replay = self._has_idle_requests = False

    @property
    def is_past_plan(self) -> bool:
        """Whether the segment under way has needed a round for a request that its plan lacks."""
        return self._is_replay and bool(self._record)

    @property
    def _ends_with_a_tail(self) -> bool:
        """Unlike `last`, which a rank clears by itself, this is the same on all ranks."""
        assert self._segment is not None
        handled = self._record or (self._segment.requests if self._is_replay else ())
        return (handled[-1] if handled else self._head or self._rendezvous) in self.tails

    def take(self, is_own: bool) -> int:
        """The next request that is due. `is_own` says that this rank has made it."""
        self.last = request = self.due.popleft()
        if is_own:
            self.wanted |= 1 << len(self.due) % WANTED_BITS
        return request

    def note_round(self, wanted_by_any: int) -> None:
        if self._is_replay and self._segment is not None:
            self._has_idle_requests = wanted_by_any.bit_count() < min(len(self._segment.requests), WANTED_BITS)

    def note_request(self, request: int, replayable: bool) -> None:
        """A round has chosen this request."""
        if not replayable:
            self._end_segment()
        elif self._segment is None or self._ends_with_a_tail:
            self._end_segment()
            self._begin_segment(request)
            return
        elif len(self._record) < _LONGEST_RECORD:
            self._record.append(request)
            self.last = request
        meter.negotiated = True

    def note_pause(self) -> None:
        """A round that chose no transfer, and that every step has. The step may still count as replayed."""
        self._end_segment()

    def note_rendezvous(self, place: str, passes: Hashable, is_head: bool) -> None:
        """`passes` tells which models are in backward from here on. A plan holds only for the same."""
        self._end_segment()
        if is_head:
            self._context = (self._place, place, passes)
            self._place = place
            self._begin_segment(0)
            self.last = self._rendezvous = zlib.crc32(place.encode())  # which is below every request
        else:
            self._context = (place, passes)
            self._place = place

    def add_tails(self, requests: Collection[int]) -> None:
        self.tails.update(requests)
        self._forget_segment()
        self._histories = {}
        log.debug("After %s, a collective of the user's has followed a transfer. Segments now end there.", self._place)

    def forget(self, reason: str) -> None:
        if any(history.is_plan for history in self._histories.values()):
            log.debug("At step %d all plans are dropped: %s.", meter.steps, reason)
        self._forget_segment()
        self._histories.clear()

    def _begin_segment(self, head: int) -> None:
        key = self._context, head
        history = self._histories.pop(key, None) or _History(self._place)
        if len(self._histories) == _MOST_HEADS:
            del self._histories[next(iter(self._histories))]  # the one that has been idle for longest
        self._histories[key] = self._segment = history
        self._head = self.last = head
        self._is_replay = history.is_plan
        if self._is_replay:
            self.due.extend(history.requests)
        elif head:
            meter.negotiated = True

    def _end_segment(self) -> None:
        assert not self.due
        history, record = self._segment, tuple(self._record)
        if history is None:
            return
        if self._is_replay:
            self._judge(history, len(record))
        elif len(record) == _LONGEST_RECORD or record.count(self._head) > _MOST_REPEATS_OF_HEAD:
            history.runs = 0
        else:
            history.requests, history.runs = record, history.runs + 1 if record == history.requests else 1
            if history.is_plan and record:
                log.debug("From step %d, %d transfers after %s are replayed.", meter.steps, len(record), history.place)
        self._forget_segment()

    def _judge(self, plan: _History, extra_requests: int) -> None:
        if not (extra_requests or self._has_idle_requests):
            plan.faults = max(plan.faults - 1, 0)
            return
        meter.plan_departures += 1
        why = f"{extra_requests} more transfers were needed" if extra_requests else "no rank needed some transfers"
        log.debug("At step %d the ranks left their plan after %s: %s.", meter.steps, plan.place, why)
        plan.faults += _FAULTS_OF_A_DEPARTURE
        if plan.faults >= _FAULTS_TO_DROP:
            plan.runs, plan.faults, plan.runs_to_learn = 0, 0, min(2 * plan.runs_to_learn, _MOST_RUNS_TO_LEARN)
            log.debug("That plan is dropped, until %d steps in a row are alike.", plan.runs_to_learn)

    def _forget_segment(self) -> None:
        self.due.clear()
        self.last = None
        self._segment = None
        self._record = []
        self.wanted = 0
        self._is_replay = self._has_idle_requests = False
