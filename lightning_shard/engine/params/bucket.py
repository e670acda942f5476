"""A bucket's weights, and where each parameter lies in them.

Note [Edits]
A parameter is either a sharded tensor (Note [Sharded tensors]) or, if every rank has its exact values anyway, a plain
view of the bucket's weights. A plain one may be written in any way. If it came in a half dtype it has an fp32 master,
which *absorbs* such edits before it is read or updated: each element whose weight is not its rounded master takes the
weight's value, and all others keep their low bits.

`param.data = other` is not taken in at once, because code that swaps weights in and out still holds the old values, and
will put them back. The parameter keeps the user's memory until the next optimizer step: see local_writes.py.
"""

from __future__ import annotations

import bisect
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm import collectives, streams
from lightning_shard.engine.comm.collectives import Shards, Transfer
from lightning_shard.engine.comm.mesh import Mesh, MeshAxes
from lightning_shard.engine.comm.pool import Pool
from lightning_shard.engine.params.given_values import GivenValues
from lightning_shard.engine.params.transient import Transient
from lightning_shard.engine.plan.footprint import storage_plan_of
from lightning_shard.engine.plan.layout import BucketLayout, Slot
from lightning_shard.engine.plan.param_info import ParamInfo
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.engine.tensor.compiling import set_origin
from lightning_shard.engine.tensor.sharded_tensor import ShardedTensor
from lightning_shard.engine.tensor.values import Values, view_in, with_own_storage
from lightning_shard.kernels.edits import absorb_edits
from lightning_shard.values import Index, fill_box

ATTRIBUTE = "_lightning_shard_param"


@dataclass(frozen=True)
class BucketContext:
    """What all of a model's buckets share."""

    settings: Settings
    mesh: Mesh
    device_pool: Pool
    host_pool: Pool
    in_transit: deque[Callable[[], None]] = field(default_factory=deque)  # with offload: see grads/host_shard.py


def sharded_param_of(tensor: Any) -> ShardedParam | None:
    sharded = getattr(tensor, ATTRIBUTE, None)
    return sharded if sharded is not None and sharded.param is tensor else None


class ShardedParam(ParamInfo, Transient):
    """One parameter of a bucket."""

    bucket: Bucket
    slot: Slot
    piece: range  # the flat elements that this rank owns
    place: Tensor  # its view of the bucket's weights, unless those are gathered only for a while
    address: int  # of that
    stored: Values  # if it is wrapped: its values in the shards

    def __init__(self, info: ParamInfo, index: int, source: Any) -> None:
        """`source` is the model's `Weights`, for code that holds only a parameter."""
        vars(self).update(vars(info))
        self.index = index  # among the model's parameters
        self.source = source
        self.is_summoned = False  # it is on whole, exact memory: in `gathered`, or a whole-cut optimizer's step
        self.first_ranks_values: Tensor | None = None  # while the ranks' values differ: see Note [Local writes]
        self.is_linked = False  # a stock layer computes with its copy: see hooks/links.py
        self.given_grad_dtype = self.param.grad_dtype  # type: ignore[attr-defined]

    def view(self, flat: Tensor) -> Tensor:
        """The tensor in a buffer that is laid out as the bucket is."""
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.slot.offset)

    def run(self, flat: Tensor) -> Tensor:
        """As `view`, but flat."""
        return flat[self.slot.offset : self.slot.offset + self.numel]

    def shaped(self, run: Tensor) -> Tensor:
        return run.as_strided(self.shape, self.strides)

    @property
    def span(self) -> slice:
        """Where the piece lies in this rank's shard."""
        start = self.slot.offset + self.piece.start - self.bucket.own.start if self.piece else 0
        return slice(start, start + len(self.piece))

    @property
    def piece_bounds(self) -> list[int]:
        """Where each rank's piece begins among the parameter's flat elements, and the last one ends."""
        return [min(max(bound - self.slot.offset, 0), self.numel) for bound in self.bucket.layout.bounds]

    def piece_of(self, shard: Tensor) -> Tensor:
        return shard[self.span]

    def piece_of_local(self, local: Tensor) -> Tensor:
        return self.flatten(local)[self.piece.start : self.piece.stop]

    def boxes(self, piece: Tensor) -> list[tuple[Index, Tensor]]:
        return self.boxes_of(self.piece, piece)

    def read_piece(self, value: Tensor, into: Tensor) -> Tensor:
        """Copies this rank's piece out of a value of the global shape. Nothing else of the value is read."""
        for corner, view in self.boxes(into):
            fill_box(value, corner, view)
        return into

    def memory_elsewhere(self) -> Tensor | None:
        """Whole values that count in place of the shards: assigned, exported, summoned, or written by this rank."""
        local = torch_private.local_tensor(self.param)
        with torch_private.without_subclass_overrides():
            if isinstance(local, ShardedTensor):
                memory = local._lightning_shard_values.memory
                return None if memory is None else self.checked(view_in(memory, local))
            is_in_place = not self.is_wrapped and (local.data_ptr() == self.address or not self.numel)
            return None if is_in_place else self.checked(local.detach())

    def checked(self, memory: Tensor) -> Tensor:
        if tuple(memory.shape) != self.shape:
            raise RuntimeError(
                f"{self.name} was given the shape {tuple(memory.shape)}, but is sharded as {self.shape}. "
                "Resize parameters before training starts, in `setup` or `configure_model`."
            )
        return memory


class Bucket:
    """`weights` is the full copy that the model computes with, `weight_shard` is this rank's part of that, and `master`
    holds that part's exact values.

    Any of them may be None (see `StoragePlan`). At stage 3, `weights` is there only while its unit is gathered.
    """

    def __init__(self, layout: BucketLayout, sharded_params: list[ShardedParam], context: BucketContext) -> None:
        self.layout = layout
        self.key = layout.key
        self.sharded_params = sharded_params
        self.context = context
        self.mesh = mesh = context.mesh
        self.name = ""  # for people: see `Weights.lay_out`
        self.size = layout.size
        self.own = layout.shard(mesh.shard)
        self.storage = storage_plan_of(self.key, context.settings)
        self.state_pool = context.host_pool if self.storage.on_host else context.device_pool
        # The ranks that hold the same shard, and those that hold the same bucket. Tensor-parallel ranks are among them
        # unless the parameters are split.
        split = self.key.tensor_parallel
        self.replica_axes = MeshAxes.REPLICAS if split else MeshAxes.REPLICAS_AND_TENSOR_PARALLEL
        self.holder_axes = MeshAxes.DATA_PARALLEL if split else MeshAxes.ALL
        self.is_first_replica = mesh.is_first(self.replica_axes)
        self.weights: Tensor | None = None
        self.weight_shard: Tensor | None = None
        self.master: Tensor | None = None
        self.index = 0  # among the model's buckets
        self.ready_on: int | None = None  # the id of a stream that may read `weights` without waiting
        self.is_in_a_graph = False  # since the last backward pass
        self.links: dict[ShardedParam, Tensor] = {}  # see hooks/links.py
        self.copies: dict[ShardedParam, Tensor] = {}  # what `copy_of` has given to compiled code
        self.version = 0  # of the shard: see Note [Fetching]
        for sharded, slot in zip(sharded_params, layout.slots, strict=True):
            sharded.bucket = self
            sharded.slot = slot
            sharded.piece = layout.piece(replace(slot, numel=sharded.numel), mesh.shard)

    @torch.no_grad()
    def fill(self, value_of: Callable[[ShardedParam], Tensor]) -> None:
        """Allocates. A rank reads its piece of a stored value, and gets any other from the first rank. Collective."""
        device_pool, shard_size = self.context.device_pool, self.layout.shard_size(self.mesh.shard)
        stored = value_of.stored if isinstance(value_of, GivenValues) else {}
        given = [sharded for sharded in self.sharded_params if sharded not in stored]
        exact = device_pool.take(self.size, self.key.master_dtype)
        (exact if given else exact[self.own]).zero_()
        if given:
            for sharded in given if self.mesh.is_first(self.holder_axes) else ():
                sharded.view(exact).copy_(value_of(sharded))
            collectives.broadcast(self.mesh, exact, self.holder_axes)
        if len(given) < len(self.sharded_params):
            for sharded in self.sharded_params if self.is_first_replica else ():
                if sharded in stored:
                    sharded.read_piece(stored[sharded], sharded.piece_of(exact[self.own]))
            collectives.broadcast(self.mesh, exact[self.own], self.replica_axes)
            if self.storage.full_weights:
                with self.all_gathered(exact[self.own]) as flat:
                    exact.copy_(flat)
        if self.storage.full_weights:
            self.weights = device_pool.allocate(self.size, self.key.dtype).copy_(exact)
            with torch.inference_mode(False):
                self.weight_shard = self.weights[self.own]
                self._weight_bytes = Shards.of_bytes(self.weights, self.layout.bounds, self.mesh.shard)
                for sharded in self.sharded_params:
                    sharded.place = sharded.shaped(self.copy_of(sharded))
        elif self.storage.weight_shard:
            self.weight_shard = device_pool.allocate(shard_size, self.key.dtype).copy_(exact[self.own])
        if self.storage.master and (self.key.trainable or self._loses_bits(exact[self.own])):
            self.master = self.state_pool.allocate(shard_size, self.key.master_dtype, may_pin=not self.key.wrapped)
            self.master.copy_(exact[self.own])

    @property
    def exact(self) -> Tensor:
        """The shard that an optimizer updates."""
        exact = self.weight_shard if self.master is None else self.master
        assert exact is not None
        return exact

    @property
    def half_shard_beside_master(self) -> Tensor | None:
        """The half shard, if it lies where the master does. A kernel then rewrites it in passing."""
        return None if self.master is None or self.storage.on_host else self.weight_shard

    @property
    def copy_shard(self) -> Tensor:
        """What this rank's part of `weights` is made from."""
        shard = self.master if self.weight_shard is None else self.weight_shard
        assert shard is not None
        return shard

    def copy_of(self, sharded: ShardedParam) -> Tensor:
        """The parameter's flat part of `weights`, in a storage of its own."""
        assert self.weights is not None
        copy = with_own_storage(sharded.run(self.weights))
        if self.key.wrapped and sharded.numel:
            set_origin(copy, self, sharded.slot.offset)
        return copy

    def param_at(self, offset: int) -> ShardedParam:
        return self.sharded_params[bisect.bisect_right(self.layout.slots, offset, key=attrgetter("offset")) - 1]

    def values_at(self, offset: int) -> Values:
        return self.param_at(offset).stored

    def free(self) -> None:
        self.drop_weights()
        self.weight_shard = self.master = None
        vars(self).pop("_weight_bytes", None)

    def all_gather(self) -> Transfer:
        """Stages 1 and 2: brings `weights` up to date from all ranks' shards. Collective."""
        return collectives.all_gather(self.mesh, self._weight_bytes, self.name)

    def prepare_to_gather(self) -> tuple[str, Shards]:
        """Stage 3: a buffer with this rank's part of the weights. It becomes `weights`, unless those are here.

        Each gather has a buffer of its own, so whatever still holds an earlier one keeps valid memory.
        """
        flat = self.context.device_pool.take(self.size, self.key.dtype)
        memory = flat.data  # so that the version of `flat` stays 0: see saved_weights.py
        memory[self.own].copy_(self.copy_shard)
        shards = Shards.of_bytes(memory, self.layout.bounds, self.mesh.shard)
        if self.weights is None:
            self.weights = flat
            set_origin(flat, self, 0)
        return self.name, shards

    def drop_weights(self) -> None:
        self.weights = self.ready_on = None
        self.links = {}
        self.copies = {}

    @contextlib.contextmanager
    def all_gathered(self, shard: Tensor, dtype: torch.dtype | None = None) -> Iterator[Tensor]:
        """Every rank's `shard`, joined in a buffer that lasts as long as the context. Collective."""
        flat = self.context.device_pool.take(self.size, dtype or shard.dtype)
        flat[self.own].copy_(shard)
        collectives.all_gather(self.mesh, Shards.of_bytes(flat, self.layout.bounds, self.mesh.shard), self.name).wait()
        yield flat

    @property
    def may_hide_edits(self) -> bool:
        """See Note [Edits]."""
        return self.master is not None and not self.key.wrapped

    def absorb_edits(self, download: tuple[Tensor, streams.Copy] | None = None) -> None:
        if self.may_hide_edits:
            assert self.master is not None and self.weight_shard is not None
            if (download := download or self.download_weights()) is not None:
                download[1].synchronize()
            _absorb(self.master, self.weight_shard if download is None else download[0])

    def round_masters(self) -> None:
        if self.master is not None and self.weight_shard is not None:
            if self.storage.on_host:
                self.upload_weights(self.state_pool.take(self.master.numel(), self.key.dtype).copy_(self.master))
            else:
                self.weight_shard.copy_(self.master)

    def download_weights(self) -> tuple[Tensor, streams.Copy] | None:
        """Starts to copy `weight_shard` to where the master is, unless it lies there."""
        if self.master is None or self.weight_shard is None or not self.storage.on_host:
            return None
        is_exact = self.master.dtype == self.key.dtype
        staged = self.master if is_exact else self.state_pool.take(self.weight_shard.numel(), self.key.dtype)
        return staged, streams.Copy("to host", staged, self.weight_shard)

    def upload_weights(self, staged: Tensor) -> None:
        """The host does not wait, so it must not write to `staged` again."""
        assert self.weight_shard is not None
        streams.Copy("to device", self.weight_shard, staged).wait()

    @torch.no_grad()
    def current_shard(self, widen: bool = True) -> Tensor:
        """The exact shard as the user would see it now, with every kind of edit.

        With `widen` it has the master's dtype on every rank, also on one that keeps a half copy alone.
        """
        self.absorb_edits()
        shard = self.exact
        found = [(each, each.memory_elsewhere()) for each in self.sharded_params]
        found += [(each, each.first_ranks_values) for each in self.sharded_params]
        elsewhere = [(each, memory) for each, memory in found if memory is not None]
        if elsewhere or (widen and shard.dtype != self.key.master_dtype):
            shard = shard.to(self.key.master_dtype, copy=True)
        for sharded, memory in elsewhere:
            _absorb(sharded.piece_of(shard), sharded.piece_of_local(memory).to(shard.device))
        return shard

    @torch.no_grad()
    def write_local(self, sharded: ShardedParam, local: Tensor) -> None:
        """Stores a parameter's whole values. If they are half, a master that rounds to its new value is kept."""
        if self.weights is not None:
            sharded.view(self.weights.data).copy_(local)
        self.write_shard(sharded.piece_of_local(local), sharded.span.start)

    def load_piece(self, sharded: ShardedParam, stored: Tensor) -> None:
        """Reads no more of a value in a file than this rank's piece, and if it can, straight into the masters."""
        if self.master is None:
            piece = torch.empty(len(sharded.piece), dtype=stored.dtype, device="cpu")
            self.write_shard(sharded.read_piece(stored, piece), sharded.span.start)
        else:
            piece = sharded.read_piece(stored, sharded.piece_of(self.master))
            if self.weight_shard is not None:
                sharded.piece_of(self.weight_shard.data).copy_(piece)

    def write_shard(self, values: Tensor, start: int = 0) -> None:
        span = slice(start, start + len(values))
        if self.master is None and self.storage.master and self._loses_bits(values):
            self.master = self.state_pool.allocate(self.exact.numel(), self.key.master_dtype).copy_(self.exact)
        if self.weight_shard is not None:
            self.weight_shard.data[span].copy_(values)
        if self.master is not None and values.dtype == self.key.given_dtype:
            _absorb(self.master[span], values.to(self.master.device))
        elif self.master is not None:
            self.master[span].copy_(values)

    def _loses_bits(self, values: Tensor) -> bool:
        return not torch.equal(values.to(self.key.dtype).to(values.dtype), values)


def _absorb(master: Tensor, weight: Tensor) -> None:
    if weight.itemsize < master.itemsize == 4:
        absorb_edits(master, weight)
    else:
        master.copy_(weight)
