"""Stage 3: all-gathers a unit's weights when they are needed, prefetches the next units, and frees them afterwards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm.collectives import Transfer, all_gather_together
from lightning_shard.engine.comm.control import Channel
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.params.bucket import Bucket, BucketContext, ShardedParam
from lightning_shard.engine.plan.lookahead import Lookahead
from lightning_shard.engine.tensor.compiling import set_origin

_IDLE_UNITS = 2  # enough for a loop that pairs two models' parameters


class Unit:
    """A gathered unit is *idle* unless it is in forward, or kept for its backward by `reshard_after_forward=False`.

    An idle unit is freed as soon as another is needed, unless it is expected next.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.buckets: list[Bucket] = []
        self.sharded_params: list[ShardedParam] = []
        self.is_gathered = False  # or on its way
        self.transfers: list[Transfer] = []
        self.forwards = 0  # under way: a module may call itself, and several may share a tied weight
        self.purpose = ""  # of a request for it, in messages

    def wait(self) -> None:
        while self.transfers:
            self.transfers.pop(0).wait()


class Gatherer:
    """At stages 1 and 2 it has no units, and so does nothing."""

    def __init__(self, count: int, context: BucketContext, channel: Channel, fetch: Callable[[Bucket], Tensor]) -> None:
        """`fetch` gets a bucket's weights without the other ranks' help: see Note [Fetching]."""
        self.units = [Unit(index) for index in range(count)]
        self._settings = context.settings
        self._mesh = context.mesh
        self._streams = context.mesh.streams  # see Note [Model streams]
        self._channel = channel
        self._fetch = fetch
        for kind in (Request.GATHER_FOR_FORWARD, Request.GATHER_FOR_BACKWARD, Request.GATHER_FOR_A_READ):
            channel.handlers[kind] = self._all_gather
        self._idle: dict[Unit, None] = {}  # least recently used first
        self._wanted: tuple[Unit, ...] = ()  # the unit in use, and those that are prefetched
        self._lookahead = Lookahead()
        self.serves_compiled_code = False  # see saved_weights.py

    def track(self, buckets: list[Bucket]) -> None:
        for unit in self.units:
            unit.buckets = []
            unit.sharded_params = []
        for bucket in buckets:
            if bucket.key.unit is not None:
                self.units[bucket.key.unit].buckets.append(bucket)
                self.units[bucket.key.unit].sharded_params += bucket.sharded_params
        for unit in self.units:
            unit.purpose = f"the weights of {unit.sharded_params[0].name}" if unit.sharded_params else ""
        self._lookahead.track(
            {unit.index: sum(each.size * each.key.dtype.itemsize for each in unit.buckets) for unit in self.units}
        )

    def begin_forward(self, unit: Unit, caller: int) -> None:
        if not unit.forwards:
            self._need(unit, caller)
            self._idle.pop(unit, None)
            stream = self._streams.current_id()
            for bucket in unit.buckets:
                bucket.ready_on = stream
        unit.forwards += 1

    def end_forward(self, unit: Unit) -> None:
        unit.forwards -= 1
        if not unit.forwards:
            for bucket in unit.buckets:
                bucket.ready_on = None
            if unit.is_gathered and (self._settings.reshard_after_forward or torch_private.in_backward()):
                self._idle[unit] = None

    @contextlib.contextmanager
    def holding(self, indices: Sequence[int]) -> Iterator[None]:
        """Gathers these units, and keeps them as if they were in forward. All ranks must be here."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.end_pass)
            for unit in map(self.units.__getitem__, indices):
                unit.forwards += 1
                stack.callback(self.end_forward, unit)
                self._idle.pop(unit, None)
                self._all_gather(unit.index)
                unit.wait()
                for bucket in unit.buckets:
                    bucket.ready_on = self._streams.current_id()
            yield

    def await_unit(self, sharded: ShardedParam) -> None:
        """For any use of a parameter but that by its own unit's forward, on the stream on which that began."""
        assert sharded.unit is not None
        unit = self.units[sharded.unit]
        if unit.forwards and unit.is_gathered:
            self._streams.order()
        elif torch_private.backward_id() != -1:
            self._need(unit, None)
        elif self._is_in_training_forward():
            self._need(unit, id(sharded))  # part of a forward pass, as a tied head is
        else:
            if not unit.is_gathered:
                self._wanted = (unit,)
                self._gather(unit, Request.GATHER_FOR_A_READ, "")
            unit.wait()
            self._streams.order()

    def end_pass(self) -> None:
        """Frees all that is not in forward."""
        self._wanted = ()
        self._lookahead.move_to(None, None)
        for unit in self.units:
            if unit.is_gathered and not unit.forwards:
                self._idle[unit] = None
        self._evict(keep=0)

    def drop(self, unit: Unit) -> None:
        """Forgets the unit's memory without waiting for it."""
        self._idle.pop(unit, None)
        unit.transfers = []
        unit.is_gathered = False
        for bucket in unit.buckets:
            bucket.drop_weights()

    def _need(self, unit: Unit, caller: int | None) -> None:
        """Returns when the unit's weights are here, and prefetches those that came after it in the last step.

        In forward, a position is told by the calling module and by whether gradients are on. Backward has one for each
        unit.
        """
        backward = torch_private.backward_id() != -1
        position = unit.index if backward else (unit.index, caller, torch.is_grad_enabled())
        if position != self._lookahead.position or not unit.is_gathered:
            self._streams.order()
            ahead = self._lookahead.move_to(position, unit.index)
            self._wanted = (unit, *map(self.units.__getitem__, ahead if self._settings.overlap else ()))
            if backward and unit.is_gathered and not unit.forwards:
                self._idle[unit] = None
            self._evict(keep=0)
            kind = Request.GATHER_FOR_BACKWARD if backward else Request.GATHER_FOR_FORWARD
            detail = "" if backward or torch.is_grad_enabled() else "evaluation"  # which has plans of its own
            if not unit.is_gathered:
                self._gather(unit, kind, detail)
            for coming in self._wanted[1:]:
                if not coming.is_gathered:
                    self._channel.try_request(kind, coming.index, coming.purpose, detail)
        if unit.transfers:
            unit.wait()
        self._streams.order()

    def _is_in_training_forward(self) -> bool:
        position = self._lookahead.position
        return isinstance(position, tuple) and position[-1] and torch.is_grad_enabled()

    def _gather(self, unit: Unit, kind: Request, detail: str) -> None:
        self._channel.try_request(kind, unit.index, unit.purpose, detail)
        if not unit.is_gathered:
            self._evict(keep=_IDLE_UNITS - 1)
            for bucket in unit.buckets:
                bucket.weights = self._fetch(bucket)
                set_origin(bucket.weights, bucket, 0)
            self._note_gathered(unit)

    def _all_gather(self, index: int) -> None:
        """Collective. A rank that holds the unit issues the same collectives as the others, on spare buffers."""
        unit = self.units[index]
        if not unit.is_gathered and (unit not in self._wanted or len(self._idle) >= _IDLE_UNITS):
            self._evict(keep=_IDLE_UNITS - 1)
        buffers = dict(map(Bucket.prepare_to_gather, unit.buckets))
        unit.transfers += all_gather_together(self._mesh, buffers)
        if unit.is_gathered:
            unit.wait()
        else:
            self._note_gathered(unit)

    def _note_gathered(self, unit: Unit) -> None:
        unit.is_gathered = True
        if not unit.forwards:
            self._idle[unit] = None

    def _evict(self, keep: int) -> None:
        """Frees the idle units that are not wanted, but for the `keep` most recently used."""
        spare = [unit for unit in self._idle if unit not in self._wanted]
        for unit in spare[: max(len(spare) - keep, 0)]:
            if unit.transfers:
                unit.wait()
            self.drop(unit)
