"""All of a model's weights: their layout in buckets, their update, and the way back to ordinary parameters."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto
from operator import attrgetter
from typing import Protocol

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm.collectives import Transfer
from lightning_shard.engine.comm.control import Channel
from lightning_shard.engine.comm.profiling import named_range
from lightning_shard.engine.params import exact
from lightning_shard.engine.params.arrivals import Arrivals
from lightning_shard.engine.params.bucket import Bucket, BucketContext, ParamState, ShardedParam
from lightning_shard.engine.params.gatherer import Gatherer
from lightning_shard.engine.params.guard import choose_classes
from lightning_shard.engine.params.resharded import reshard
from lightning_shard.engine.plan.inspection import Inspection
from lightning_shard.engine.plan.layout import ParameterSpec, lay_out

Publish = Callable[[Bucket], None]
_EDITS_IN_A_ROW = 3  # steps with an edit: a load or a fresh initialisation is no average


class WeightsState(Enum):
    """INTACT -> UPDATING -> INTACT. An exception during an update leaves the weights UPDATING for good."""

    INTACT = auto()
    UPDATING = auto()


class Follower(Protocol):
    """Something that keeps data in the buckets' layout, as an average does."""

    def leave(self, buckets: Collection[Bucket]) -> None: ...


class Weights:
    """It is the `WeightSource` of its parameters. Its methods are collective unless they say otherwise."""

    def __init__(self, found: Inspection, context: BucketContext, channel: Channel) -> None:
        self.context, self.mesh = context, context.mesh
        self.sharded_params = [ShardedParam(info, self) for info in found.params]
        self.params = [info.param for info in found.params]
        self.buckets: list[Bucket] = []
        self._replicated: list[Bucket] = []  # those that are whole on every rank at all times
        self.state = WeightsState.INTACT
        self.gatherer = Gatherer(found.units.count, context, channel)
        self.arrivals = Arrivals(self.mesh, channel)
        self.touch, self.for_backward = self.gatherer.touch, self.gatherer.for_backward
        self.open_summons = 0  # `gathered` contexts
        self.updates = 0
        self.followers: list[weakref.ref[Follower]] = []
        self.displaced: dict[ShardedParam, tuple[Tensor, Tensor]] = {}  # see `exact.overwrite`
        self.exported: dict[ShardedParam, None] = {}  # see `exact.export`
        self._frozen_dtensors: dict[ShardedParam, tuple[int, int]] = {}  # each one's version, and edits in a row
        self._given_storages = [
            (info.name, weakref.ref(info.param.untyped_storage()))
            for info in found.params
            if not (info.is_dtensor or info.param.is_meta) and info.param.requires_grad and info.numel
        ]
        self._shapes = [info.global_shape for info in found.params]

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
                sharded.state, sharded.assigned, sharded.placeholder = ParamState.UNMANAGED, None, None
                sharded.attach()
                choose_classes(sharded)
                self._frozen_dtensors.pop(sharded, None)
                if sharded.is_dtensor and not layout.key.trainable and layout.key.dtype != sharded.given_dtype:
                    self._frozen_dtensors[sharded] = 0, 0
                if layout.key.unit is None:
                    sharded.unshard()
                else:
                    reshard(sharded)
                if layout.key.dtype != sharded.given_dtype or (
                    layout.key.trainable
                    and (layout.key.dtype.itemsize < 4 or layout.key.grad_dtype != layout.key.dtype)
                ):
                    sharded.param.grad_dtype = None  # type: ignore[attr-defined]
        for index, bucket in enumerate(self.buckets):
            unit = "" if bucket.key.unit is None else f" of unit {bucket.key.unit}"
            bucket.name = f"bucket {index}{unit} ({bucket.sharded_params[0].name})"
        self.gatherer.track(self.buckets)
        self.mesh.control.schedule.forget("parameters have been laid out anew")
        self._replicated = [bucket for bucket in self.buckets if bucket.key.unit is None]
        self.arrivals.track(self._replicated)

    def dissolve(self, buckets: Collection[Bucket]) -> dict[ShardedParam, Tensor]:
        """Frees these buckets. Returns their parameters' exact values on the host of the first rank."""
        self.arrivals.wait_for_all()
        self.gatherer.flush()
        self.displaced.clear()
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
        self.gatherer.flush()
        self.drop_units()
        self.arrivals.disable()
        self.arrivals.track([])
        self.mesh.control.schedule.forget("a model is no longer sharded")
        self._tell_followers(self.buckets)
        for bucket in self.buckets:
            with bucket.all_gathered(bucket.current_shard()) as flat, torch.inference_mode(False):
                for sharded in bucket.sharded_params:
                    target = self.mesh.device if sharded.is_dtensor else device
                    sharded.detach(sharded.view(flat).to(target, sharded.given_dtype, copy=True))
            bucket.free()

    def drop_units(self) -> None:
        """Local."""
        for unit in self.gatherer.units:
            self.gatherer.drop(unit)

    @contextlib.contextmanager
    def updating(self) -> Iterator[Publish]:
        """Yields what to call for each updated bucket. Its weights are then all-gathered: see Note [Arrivals]."""
        transfers: dict[Bucket, Transfer] = {}

        def publish(bucket: Bucket) -> None:
            if bucket.key.unit is None:
                if bucket in transfers:
                    transfers[bucket].wait()
                transfers[bucket] = bucket.all_gather()
                if not self.context.settings.overlap:
                    transfers[bucket].wait()

        assert self.state is WeightsState.INTACT
        self.arrivals.wait_for_all()
        self.gatherer.flush()
        self._absorb_assigned_memory()
        self._refuse_averages_in_half_dtensors()
        if not self.updates:
            self._warn_of_earlier_aliases()
        self.displaced.clear()
        self.updates += 1
        self.state = WeightsState.UPDATING
        try:
            with named_range("update"):
                yield publish
            self.arrivals.take_over(transfers)
        except BaseException as error:
            self.mesh.network.fail_with(error)
            raise
        self.gatherer.refresh()
        self.state = WeightsState.INTACT

    def require_intact(self) -> None:
        """Local."""
        if self.state is not WeightsState.INTACT:
            raise RuntimeError(
                "An exception cut an optimizer step short, so some weights are updated and some are not. "
                "Build the model anew, and resume from the last checkpoint."
            )

    def require_own_shapes(self) -> None:
        """Local."""
        if torch_private.read_all(torch_private.SHAPE, self.params) != self._shapes:
            for sharded in self.sharded_params:
                sharded.checked(torch_private.local_tensor(sharded.param))

    def synchronize(self, label: str) -> None:
        """Afterwards all ranks are here, and the shards hold every edit."""
        self.require_intact()
        self.settle_local_edits()
        self.arrivals.wait_for_all()
        self.mesh.control.rendezvous(label)
        self.gatherer.flush()

    def await_transfers(self, sharded: ShardedParam) -> None:
        """Local."""
        if sharded.unit is not None:
            self.gatherer.units[sharded.unit].wait()
        else:
            self.arrivals.wait_for([sharded.bucket])

    @property
    def has_unshared_edits(self) -> bool:
        """Local."""
        return any(map(attrgetter("has_unshared_edits"), self._replicated))

    def share_edits(self) -> None:
        """Gives all ranks the rounded masters of each bucket that any of them has edited. See exact.py."""
        self.arrivals.wait_for_all()
        own = sum(bucket.has_unshared_edits << index for index, bucket in enumerate(self._replicated))
        (edited,) = self.mesh.control.union([own], [len(self._replicated)])
        for transfer in [bucket.all_gather() for index, bucket in enumerate(self._replicated) if edited >> index & 1]:
            transfer.wait()

    def settle_local_edits(self) -> None:
        """Comes before a rendezvous at which edits must be in the shards. Not collective."""
        for sharded in list(self.exported):
            exact.absorb_export(sharded, drop=True)
        self.gatherer.check_lone_edits()

    def _tell_followers(self, leaving: Collection[Bucket]) -> None:
        # One that the user has dropped may have been collected on some ranks only.
        followers = [reference() for reference in self.followers]
        own = sum((follower is None) << index for index, follower in enumerate(followers))
        (dropped,) = self.mesh.control.union([own], [len(followers)])
        for index, follower in enumerate(followers):
            if follower is not None and not dropped >> index & 1:
                follower.leave(leaving)

    def _warn_of_earlier_aliases(self) -> None:
        names = [name for name, storage in self._given_storages if storage() is not None]
        self._given_storages = []
        if names:
            warnings.warn(
                f"A tensor that shared the memory of {names[0]} before the model was sharded, as `.data` or a value of "
                "`state_dict()` does, is still held. It no longer follows the weight, and editing it changes nothing. "
                "Take it again after sharding, or keep a `.clone()` if it is meant as a copy.",
                stacklevel=1,
            )

    def _refuse_averages_in_half_dtensors(self) -> None:
        """They have no guard, so a moving average would stand still in them."""
        for sharded, (version, edits) in self._frozen_dtensors.items():
            now = torch_private.version_of(sharded.param)
            self._frozen_dtensors[sharded] = now, edits + 1 if now != version else 0
            if now != version and edits >= _EDITS_IN_A_ROW:
                raise RuntimeError(
                    f"{sharded.name} is frozen and tensor-parallel, but it is edited step after step. In a half dtype "
                    "small changes, such as a moving average's, are lost. Name its module in keep_fp32."
                )

    def _absorb_assigned_memory(self) -> None:
        addresses = torch_private.read_all(torch_private.DATA_PTR, self.params)
        for sharded, address in zip(self.sharded_params, addresses, strict=True):
            if sharded.assigned is not None or (sharded.state is ParamState.UNSHARDED and address != sharded.address):
                sharded.absorb_assigned_memory()
