"""All of a model's weights: their layout in buckets, their update, and the way back to ordinary parameters."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from operator import attrgetter
from typing import Protocol

import torch
from torch import Tensor

from lightning_shard.engine.comm.collectives import Transfer
from lightning_shard.engine.comm.control import Channel, Masks
from lightning_shard.engine.comm.profiling import named_range
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.params import parameter
from lightning_shard.engine.params.bucket import Bucket, BucketContext, ShardedParam
from lightning_shard.engine.params.gatherer import Gatherer
from lightning_shard.engine.params.local_writes import LocalWrites, checksum, return_to_shards
from lightning_shard.engine.params.patches import patch_torch
from lightning_shard.engine.params.pending import PendingGathers
from lightning_shard.engine.params.reading import Reader
from lightning_shard.engine.plan.inspection import Inspection
from lightning_shard.engine.plan.layout import ParameterSpec, lay_out
from lightning_shard.values import StoredValue

Publish = Callable[[Bucket], None]


class WeightsState(Enum):
    """INTACT -> UPDATING -> INTACT. An exception during an update leaves the weights UPDATING for good."""

    INTACT = auto()
    UPDATING = auto()


class Follower(Protocol):
    """Something that keeps data in the buckets' layout, as an average does."""

    def leave(self, buckets: Collection[Bucket]) -> None: ...


class Weights:
    """Its methods are collective unless they say otherwise."""

    def __init__(self, found: Inspection, context: BucketContext, channel: Channel) -> None:
        self.context = context
        self.mesh = context.mesh
        self.channel = channel
        self.sharded_params = [ShardedParam(info, index, self) for index, info in enumerate(found.params)]
        self.params = [info.param for info in found.params]
        self.buckets: list[Bucket] = []
        self.state = WeightsState.INTACT
        self.reader = Reader(self.mesh, channel)
        self.gatherer = Gatherer(found.units.count, context, channel, self.reader.fetch_copy)
        self.pending = PendingGathers(self.mesh, channel)
        self.local_writes = LocalWrites(self.mesh, self.sharded_params)
        self.open_summons = 0  # `gathered` contexts
        self.open_rollouts = 0  # `unsharded` contexts
        self.open_scopes = 0  # forward passes in which autograd saves notes: see saved_weights.py
        self.updates = 0
        self.followers: list[weakref.ref[Follower]] = []
        patch_torch()

    def lay_out(
        self, chosen: list[ShardedParam], specs: list[ParameterSpec], value_of: Callable[[ShardedParam], Tensor]
    ) -> None:
        """Puts the chosen parameters into new buckets."""
        elements = sum(sharded.slot_size for sharded in self.sharded_params)
        for layout in lay_out(specs, self.mesh.shards, self.context.settings.bucket_limit(self.mesh.shards, elements)):
            bucket = Bucket(layout, [chosen[slot.index] for slot in layout.slots], self.context)
            bucket.fill(value_of)
            self.buckets.append(bucket)
            # The parameters let go of their old memory now, so that a rank never holds the model twice.
            for sharded in bucket.sharded_params:
                if sharded.first_ranks_values is not None and not sharded.is_wrapped:  # each rank keeps its own
                    sharded.place.data.copy_(sharded.param.detach())
                parameter.manage(sharded)
        for index, bucket in enumerate(self.buckets):
            unit = "" if bucket.key.unit is None else f" of unit {bucket.key.unit}"
            bucket.index = index
            bucket.name = f"bucket {index}{unit} ({bucket.sharded_params[0].name})"
        self.gatherer.track(self.buckets)
        self.reader.buckets = self.buckets
        self.pending.buckets = [bucket for bucket in self.buckets if bucket.key.unit is None]
        self.pending.take_over({})
        self.reader.note_change()
        self.local_writes.reset()
        self.mesh.control.schedule.forget("parameters have been laid out anew")
        self.mesh.control.rendezvous("the end of the layout")  # so that no rank fetches from one that is still at it

    def dissolve(self, buckets: Collection[Bucket]) -> dict[ShardedParam, Tensor]:
        """Frees these buckets. Returns their parameters' exact values on the host of the first rank."""
        self.synchronize("a change of the layout", absorb=True)
        self._tell_followers(buckets)
        values = {}
        for bucket in buckets:
            with bucket.all_gathered(bucket.current_shard()) as flat:
                if self.mesh.is_first(bucket.holder_axes):
                    values.update({each: each.view(flat).to("cpu", copy=True) for each in bucket.sharded_params})
            if bucket.key.unit is not None:
                self.gatherer.drop(self.gatherer.units[bucket.key.unit])
            bucket.free()
        self.buckets = [bucket for bucket in self.buckets if bucket not in buckets]
        return values

    def unwrap(self, device: torch.device) -> None:
        """Makes the parameters ordinary ones again, in the dtypes that they came in, with the exact values."""
        self.drop_units()
        self.channel.offers.clear()
        self.mesh.control.schedule.forget("a model is no longer sharded")
        self._tell_followers(self.buckets)
        for bucket in self.buckets:
            with bucket.all_gathered(bucket.current_shard()) as flat, torch.inference_mode(False):
                for sharded in bucket.sharded_params:
                    target = self.mesh.device if sharded.is_dtensor else device
                    values = sharded.view(flat)
                    if sharded.first_ranks_values is not None:  # each rank keeps its own
                        values.copy_(sharded.place if (own := sharded.memory_elsewhere()) is None else own)
                    parameter.release(sharded, values.to(target, sharded.given_dtype, copy=True))
            bucket.free()
        self.pending.buckets = []

    def drop_units(self) -> None:
        """Local."""
        self.forget_reads()
        for unit in filter(attrgetter("is_gathered"), self.gatherer.units):
            self.gatherer.drop(unit)

    def end_pass(self) -> None:
        """Frees what was gathered for a forward and backward pass. Local."""
        self.forget_reads()
        self.gatherer.end_pass()

    def forget_reads(self) -> None:
        """Local."""
        self.reader.kept.clear()
        for bucket in self.buckets:
            bucket.links.clear()
            bucket.is_in_a_graph = False

    def await_copy(self, sharded: ShardedParam) -> Tensor:
        """The copy of the parameter's whole bucket, once the current stream may read it. Local."""
        bucket = sharded.bucket
        if bucket.ready_on != self.mesh.streams.current_id():
            if sharded.unit is None:
                self.pending.wait_for(bucket)
            else:
                self.gatherer.await_unit(sharded)
        assert bucket.weights is not None
        return bucket.weights

    def read(self, sharded: ShardedParam) -> Tensor:
        """A wrapped parameter's exact, flat values in the shards. Local."""
        return self.reader.masters(sharded) if sharded.bucket.key.is_rounded else sharded.run(self.await_copy(sharded))

    @torch.no_grad()
    def write(self, new_values: Sequence[tuple[ShardedParam, Tensor]], spare_graphs: bool = False) -> bool:
        """Stores them if all ranks are writing these very values, and says whether they are. See Note [Local writes].

        Of a `StoredValue`, which has the global shape, no more is read than this rank holds. With `spare_graphs`,
        a half copy that backward still has to read is left alone, since under autocast a graph has a cast of its own.
        """
        first = new_values[0][0]
        self._require_writable(f"{first.name} cannot be edited")
        must_wait = spare_graphs and first.bucket.key.is_rounded and first.bucket.is_in_a_graph
        write = repr([must_wait, *((sharded.name, checksum(sharded, values)) for sharded, values in new_values)])
        answer = self.channel.try_request(Request.WRITE, first.index, f"its edit of {first.name}", write)
        if must_wait or answer is None or not answer.unanimous:
            return False
        with self.changing(sharded.bucket for sharded, _ in new_values):
            for sharded, values in new_values:
                self.store(sharded, values)
        return True

    def store(self, sharded: ShardedParam, values: Tensor) -> None:
        """Local."""
        bucket = sharded.bucket
        if bucket.weights is not None:
            self.await_copy(sharded) if sharded.unit is None else self.gatherer.units[sharded.unit].wait()
        if isinstance(values, StoredValue):
            if bucket.weights is None:
                self.reader.kept.pop(bucket, None)
                return bucket.load_piece(sharded, values)
            values = sharded.local_part(values)
        bucket.write_local(sharded, values)
        if bucket in self.reader.kept:
            sharded.view(self.reader.kept[bucket]).copy_(values)

    @contextlib.contextmanager
    def changing(self, buckets: Iterable[Bucket]) -> Iterator[None]:
        """Around a change of these shards, which all ranks are making. See Note [Fetching]."""
        changed = set(buckets)
        for bucket in changed:
            bucket.version += 1
        try:
            yield
        finally:
            self.reader.note_change()
            for bucket in changed:
                bucket.version += 1

    @contextlib.contextmanager
    def updating(self, frozen_too: bool = False) -> Iterator[Publish]:
        """Yields what to call for each updated bucket. Its weights are then all-gathered: see pending.py."""
        transfers: dict[Bucket, Transfer] = {}

        def publish(bucket: Bucket) -> None:
            if bucket.key.unit is None:
                if bucket in transfers:
                    transfers[bucket].wait()
                transfers[bucket] = bucket.all_gather()
                if not self.context.settings.overlap:
                    transfers[bucket].wait()

        assert self.state is WeightsState.INTACT
        self._require_writable("No update can be made")
        self.pending.wait_for_all()
        self.gatherer.end_pass()
        self.drop_units()
        self.updates += 1
        self.state = WeightsState.UPDATING
        try:
            changed = [bucket for bucket in self.buckets if frozen_too or bucket.key.grad_dtype is not None]
            with named_range("update"), self.changing(changed):
                yield publish
            self.pending.take_over(transfers)
        except BaseException as error:
            self.mesh.network.fail_with(error)
            raise
        self.drop_units()  # an optimizer may have read another rank's tensor
        self.local_writes.reset()
        self.state = WeightsState.INTACT

    def note_step(self, params: list[Tensor]) -> None:
        """So that autograd refuses a graph from before the step. Local."""
        torch.autograd.graph.increment_version(params)
        self.local_writes.reset()

    def require_intact(self) -> None:
        """Local."""
        if self.state is not WeightsState.INTACT:
            raise RuntimeError(
                "An exception cut an optimizer step short, so some weights are updated and some are not. "
                "Build the model anew, and resume from the last checkpoint."
            )

    def _require_writable(self, what: str) -> None:
        if self.open_rollouts:
            raise RuntimeError(f"{what} inside `unsharded`, where the weights are read-only. Do that before or after.")

    def synchronize(self, label: str, absorb: bool = False) -> None:
        """Afterwards all ranks are here, and agree on every write. With `absorb`, the shards hold them all."""
        self.require_intact()
        self.pending.wait_for_all()
        (any_writes,) = self.mesh.control.meet(label, masks=Masks(lambda: [self.local_writes.exist], [1]))[1]
        self.end_pass()
        if any_writes:
            self.settle_writes(absorb)

    def settle_writes(self, absorb: bool) -> None:
        """See Note [Local writes]."""
        absorbed = self.local_writes.settle(absorb)
        if absorb:
            with self.changing(self.buckets):
                for sharded, memory in absorbed:
                    self.local_writes.before_return(sharded)
                    self.store(sharded, memory)
                    return_to_shards(sharded)
            self.local_writes.reset()

    def _tell_followers(self, leaving: Collection[Bucket]) -> None:
        # One that the user has dropped may have been collected on some ranks only.
        followers = [reference() for reference in self.followers]
        own = sum((follower is None) << index for index, follower in enumerate(followers))
        (dropped,) = self.mesh.control.union([own], [len(followers)])
        for index, follower in enumerate(followers):
            if follower is not None and not dropped >> index & 1:
                follower.leave(leaving)
