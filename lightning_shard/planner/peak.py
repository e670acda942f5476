"""What the engine holds beside the activations at each event of a step, and so the step's peak.

This follows engine/params/gatherer.py, engine/grads/backward.py and engine/grads/reducer.py without any tensor, so
that one recorded step serves every stage and any number of ranks. tests/planner/test_peak.py holds it to real ranks.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lightning_shard.engine.plan.footprint import storage_plan_of, wire_dtype_of
from lightning_shard.engine.plan.layout import BucketLayout
from lightning_shard.engine.plan.lookahead import enough_ahead, units_ahead
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.planner.timeline import Event, Timeline

Events = Sequence[tuple[Event, int]]
_OPEN_BUCKETS = 3  # of the largest size, as in backward.py
_IN_TRANSIT = 2  # offloaded sums, as in host_shard.py


@dataclass(frozen=True)
class Held:
    """Bytes for each event, as in a `Timeline`."""

    before: np.ndarray | int
    at: np.ndarray | int
    in_update: int = 0

    @property
    def highest(self) -> int:
        return round(max(np.max(self.before), np.max(self.at), self.in_update))

    def peak_with(self, timeline: Timeline) -> int:
        return round(max((timeline.before + self.before).max(), (timeline.at + self.at).max(), self.in_update))


def held_by_engine(
    events: Events, buckets: Sequence[BucketLayout], settings: Settings, state: int, accumulates: bool, on_cpu: bool
) -> Held:
    """`state` includes the gradients. They are there from the start only if the step `accumulates` onto them."""
    gradients = _Gradients(buckets, settings, accumulates, on_cpu)
    gathered = _gathered(events, buckets)
    before, at = np.zeros(len(events)), np.zeros(len(events))
    for index, (event, number) in enumerate(events):
        before[index] = gradients.held
        at[index] = gradients.highest_during(event, number)
    base = state - gradients.sums
    return Held(base + before + gathered[:-1], base + at + gathered[1:])


def _gathered(events: Events, buckets: Sequence[BucketLayout]) -> np.ndarray:
    """Before each event, and after the last: the units in forward, the one used last, and those fetched ahead."""
    sizes: Counter[int] = Counter()
    for bucket in buckets:
        if bucket.key.unit is not None:
            sizes[bucket.key.unit] += bucket.size * bucket.key.dtype.itemsize
    uses = deque(number for event, number in events if event in (Event.ENTER, Event.READ))
    enough = enough_ahead(sizes.values())
    in_forward: Counter[int] = Counter()
    wanted: set[int] = set()
    levels = [0]
    for event, number in events:
        if event in (Event.ENTER, Event.READ):
            wanted = {uses.popleft(), *units_ahead(uses, sizes, enough)}
        if event in (Event.ENTER, Event.LEAVE):
            in_forward += Counter({number: 1 if event is Event.ENTER else -1})
        levels.append(sum(sizes[unit] for unit in {*wanted, *in_forward}))
    return np.array(levels, dtype=np.float64)


class _Gradients:
    """The bytes of gradients: autograd's until their bucket is complete, staging buffers, and the sums."""

    def __init__(
        self, buckets: Sequence[BucketLayout], settings: Settings, accumulates: bool, point_to_point: bool
    ) -> None:
        self._point_to_point = point_to_point
        self._buckets = [_Bucket(layout, settings) for layout in buckets if layout.key.trainable]
        self._bucket_of = {number: bucket for bucket in self._buckets for number in bucket.gradient_bytes}
        self._open_limit = _OPEN_BUCKETS * max((bucket.size for bucket in self._buckets), default=0)
        self._waiting: dict[_Bucket, set[int]] = {}
        self._complete: _Bucket | None = None
        self._in_flight: deque[_Bucket] = deque()
        self._on_their_way_down: deque[int] = deque()
        self.sums = sum(bucket.sum_bytes for bucket in self._buckets)
        self.held = self._highest = self.sums * accumulates
        for bucket in self._buckets:
            bucket.has_sum = accumulates

    def highest_during(self, event: Event, number: int) -> int:
        self._highest = self.held
        if event is Event.END:
            for bucket in list(self._waiting):
                self._flush(bucket)
        elif event is Event.SUMMED:
            self._allocate(self._bucket_of[number].take_sum())
        elif event in (Event.FUSED, Event.GRADIENT, Event.NO_GRADIENT):
            if self._complete is not None:
                self._flush(self._complete)
            bucket = self._bucket_of[number]
            if bucket not in self._waiting:
                self._open(bucket)
            if event is Event.FUSED:
                self._open_staging(bucket)
            else:
                self._waiting[bucket].discard(number)
                self._complete = None if self._waiting[bucket] else bucket
            if event is Event.GRADIENT:  # at this event the timeline still counts it
                bucket.unstaged += bucket.gradient_bytes[number]
                self.held += bucket.gradient_bytes[number]
        return self._highest

    def _open(self, bucket: _Bucket) -> None:
        while self._waiting and bucket.size + sum(other.size for other in self._waiting) > self._open_limit:
            self._flush(next(iter(self._waiting)))
        self._waiting[bucket] = set(bucket.gradient_bytes)

    def _open_staging(self, bucket: _Bucket) -> None:
        if bucket.is_staging:
            return
        if not bucket.sums_in_place:
            self._await_all_but_one()
        if bucket in self._in_flight:
            self._finish(bucket)
        self._allocate(bucket.take_sum() if bucket.sums_in_place else bucket.staging_bytes)
        bucket.is_staging = True

    def _flush(self, bucket: _Bucket) -> None:
        del self._waiting[bucket]
        self._complete = None
        if bucket.unstaged:
            self._open_staging(bucket)
            self.held, bucket.unstaged = self.held - bucket.unstaged, 0
        if bucket.is_staging:
            self._await_all_but_one()
            sent = bucket.wire_bytes * bucket.is_rounded
            received = bucket.wire_bytes * (bucket.is_rounded or self._point_to_point)
            # Rounded terms are copies, so the staging buffer can go, unless the sum so far has yet to come up.
            released = bucket.staging_bytes * (bucket.is_rounded and not (bucket.offloaded_bytes and bucket.has_sum))
            self._allocate(bucket.take_sum() + bucket.offloaded_bytes + sent)
            self._allocate(received - released)
            bucket.in_flight = bucket.staging_bytes - released + sent + received
            self._in_flight.append(bucket)
            bucket.is_staging = False

    def _allocate(self, size: int) -> None:
        self.held += size
        self._highest = max(self._highest, self.held)

    def _await_all_but_one(self) -> None:
        while len(self._in_flight) > 1:
            self._finish(self._in_flight[0])

    def _finish(self, bucket: _Bucket) -> None:
        self._in_flight.remove(bucket)
        self.held -= bucket.in_flight
        self._on_their_way_down.append(bucket.offloaded_bytes)
        if len(self._on_their_way_down) > _IN_TRANSIT:
            self.held -= self._on_their_way_down.popleft()


class _Bucket:
    def __init__(self, layout: BucketLayout, settings: Settings) -> None:
        key, storage = layout.key, storage_plan_of(layout.key, settings)
        assert key.grad_dtype is not None
        whole, shard = (count * key.grad_dtype.itemsize for count in (layout.size, layout.shard_size(0)))
        wire = wire_dtype_of(key, settings)
        self.size = layout.size
        self.wire_bytes = (layout.size - layout.shard_size(0)) * wire.itemsize  # sent, and about as many received
        self.is_rounded = wire != key.grad_dtype and self.wire_bytes > 0
        self.sums_in_place = storage.full_grad
        self.gradient_bytes = {slot.index: slot.numel * key.dtype.itemsize for slot in layout.slots}
        self.staging_bytes = 0 if storage.full_grad else whole
        self.sum_bytes = 0 if storage.on_host else whole if storage.full_grad else shard
        self.offloaded_bytes = shard * storage.on_host  # it is summed on the device, and then sent to the host
        self.unstaged = self.in_flight = 0
        self.has_sum = self.is_staging = False

    def take_sum(self) -> int:
        """The bytes that its sum needs and does not have yet."""
        had, self.has_sum = self.has_sum, True
        return 0 if had else self.sum_bytes
