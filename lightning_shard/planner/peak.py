"""What the engine holds beside the activations at each event of a step, and so the step's peak.

It needs no tensor, so one recorded step serves every stage and any number of ranks. tests/planner/test_peak.py holds
it to real ranks.
"""

from __future__ import annotations

import heapq
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lightning_shard.engine.plan.footprint import storage_plan_of, wire_dtype_of
from lightning_shard.engine.plan.layout import BucketLayout
from lightning_shard.engine.plan.lookahead import enough_ahead, units_ahead
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.planner.timeline import Event, Timeline

Events = Sequence[tuple[Event, int]]
_BUFFERS_AT_ONCE = 3  # one in use, one on its way, and one that waits for a tied weight or is fetched ahead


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
    trained = [_Gradients.of(bucket, settings, on_cpu) for bucket in buckets if bucket.key.trainable]
    before, at = _gradient_levels(events, trained, accumulates)
    gathered = _gathered(events, buckets)
    base = state - sum(bucket.sum_bytes for bucket in trained)
    return Held(base + before + gathered[:-1], base + at + gathered[1:])


def working_bytes(buckets: Sequence[BucketLayout], settings: Settings) -> int:
    """Where no step was recorded: the largest few buffers of gradients, and the largest few units."""
    trained = [_Gradients.of(bucket, settings, on_cpu=False) for bucket in buckets if bucket.key.trainable]
    buffers = [max(bucket.staging_bytes, bucket.bytes_in_flight) for bucket in trained]
    return _largest_few(buffers) + _largest_few(_unit_sizes(buckets).values())


def _largest_few(sizes: Iterable[int]) -> int:
    return sum(heapq.nlargest(_BUFFERS_AT_ONCE, sizes))


def _unit_sizes(buckets: Sequence[BucketLayout]) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for bucket in buckets:
        if bucket.key.unit is not None:
            sizes[bucket.key.unit] += bucket.size * bucket.key.dtype.itemsize
    return sizes


def _gathered(events: Events, buckets: Sequence[BucketLayout]) -> np.ndarray:
    """Before each event, and after the last: the units in forward, the one used last, and those fetched ahead."""
    sizes = _unit_sizes(buckets)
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


@dataclass(frozen=True, eq=False)
class _Gradients:
    """The bytes of one bucket's gradients, at each point of their way."""

    of_parameters: dict[int, int]  # as autograd makes them, by the parameter's number
    staging_bytes: int  # where they are joined
    rounded_bytes: int  # the copy of that for the wire
    bytes_in_flight: int
    sum_bytes: int  # until the step is over

    @classmethod
    def of(cls, bucket: BucketLayout, settings: Settings, on_cpu: bool) -> _Gradients:
        key = bucket.key
        assert key.grad_dtype is not None
        storage, wire = storage_plan_of(key, settings), wire_dtype_of(key, settings)
        whole = bucket.size * key.grad_dtype.itemsize
        shard = bucket.shard_size(0) * key.grad_dtype.itemsize
        sent = (bucket.size - bucket.shard_size(0)) * wire.itemsize
        staging = 0 if storage.full_grad else whole
        rounded = sent if wire != key.grad_dtype else 0
        # Rounded terms and as many received ones take the staging buffer's place. CPU ranks always receive terms.
        in_flight = 2 * rounded or staging + sent * on_cpu
        made = {slot.index: slot.numel * key.dtype.itemsize for slot in bucket.slots}
        if storage.on_host:  # the shard is summed on the device, and then sent to the host
            return cls(made, staging, rounded, in_flight + shard, 0)
        return cls(made, staging, rounded, in_flight, whole if storage.full_grad else shard)


def _gradient_levels(events: Events, buckets: list[_Gradients], accumulates: bool) -> tuple[np.ndarray, np.ndarray]:
    """Gradients wait until their bucket is complete. It is staged then, and sent as the next gradient comes."""
    bucket_of = {number: bucket for bucket in buckets for number in bucket.of_parameters}
    missing = {bucket: len(bucket.of_parameters) for bucket in buckets}
    most_waiting = _largest_few(bucket.staging_bytes or bucket.sum_bytes for bucket in buckets)
    sums = sum(bucket.sum_bytes for bucket in buckets) * accumulates
    waiting = 0
    in_flight: deque[int] = deque(maxlen=2)
    staged: _Gradients | None = None

    def level() -> int:
        return sums + min(waiting, most_waiting) + sum(in_flight) + (staged.staging_bytes if staged else 0)

    before, at = np.zeros((2, len(events)))
    for index, (event, number) in enumerate(events):
        before[index] = at[index] = level()
        if staged and event in (Event.GRADIENT, Event.SUMMED, Event.END):
            sums += staged.sum_bytes * (not accumulates)
            at[index] = level() + staged.rounded_bytes
            in_flight.append(staged.bytes_in_flight)
            staged = None
        if event not in (Event.GRADIENT, Event.SUMMED):
            continue
        bucket = bucket_of[number]
        waiting += bucket.of_parameters[number]
        missing[bucket] -= 1
        if missing[bucket]:
            continue
        if event is Event.SUMMED:
            sums += bucket.sum_bytes * (not accumulates)
        else:
            if len(in_flight) == in_flight.maxlen:
                in_flight.popleft()
            staged = bucket
            at[index] = max(at[index], level())
        waiting -= sum(bucket.of_parameters.values())
    return before, at
