"""A bucket's weights, and the parameters that are views of them.

Note [Edits]
The model computes with `weights`, which under O2 are a rounded copy of the masters. The guard takes most edits straight
to the masters, but some, such as a collective's, reach only the weights. So before the masters are read or updated,
they *absorb* edits: each element whose weight is not its rounded master takes the weight's value. All other elements
keep their low bits.

`param.data = other` is not taken in at once, because code that swaps weights in and out still holds the old memory, and
will put it back. The parameter keeps the user's memory until the next optimizer step copies it into the bucket.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm import collectives, streams
from lightning_shard.engine.comm.collectives import Shards, Transfer
from lightning_shard.engine.comm.mesh import Mesh, MeshAxes
from lightning_shard.engine.comm.pool import Pool, Workspace
from lightning_shard.engine.params.given_values import GivenValues
from lightning_shard.engine.params.transient import Transient
from lightning_shard.engine.plan.footprint import storage_plan_of
from lightning_shard.engine.plan.layout import BucketLayout, Slot
from lightning_shard.engine.plan.param_info import ParamInfo
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.kernels.edits import absorb_edits
from lightning_shard.values import Index, StoredValue, fill_box

_ATTRIBUTE = "_lightning_shard_param"


@dataclass(frozen=True)
class BucketContext:
    """What all of a model's buckets share."""

    settings: Settings
    mesh: Mesh
    device_pool: Pool
    host_pool: Pool
    in_transit: deque[Callable[[], None]] = field(default_factory=deque)  # with offload: see grads/host_shard.py


class WeightSource(Protocol):
    """What code that holds only a parameter may ask of the model's weights as a whole."""

    open_summons: int
    updates: int
    displaced: dict[ShardedParam, tuple[Tensor, Tensor]]
    exported: dict[ShardedParam, None]

    def touch(self, sharded: ShardedParam, op: str) -> Tensor: ...
    def for_backward(self, sharded: ShardedParam) -> Tensor: ...
    def await_transfers(self, sharded: ShardedParam) -> None: ...
    def synchronize(self, label: str) -> None: ...


class ParamState(Enum):
    """What a parameter's data is.

    ```
    UNMANAGED <-> UNSHARDED <-> RESHARDED        the second only at stage 3, around the unit's forward
                       ^            ^
                       +- SUMMONED -+            inside `gathered`, or the step of a whole-cut optimizer
    ```
    """

    UNMANAGED = auto()  # the user's own memory, before sharding and after it
    UNSHARDED = auto()  # a view of the bucket's weights, or memory that the user has assigned
    RESHARDED = auto()  # a placeholder: see resharded.py
    SUMMONED = auto()  # the exact values, as an ordinary parameter


def sharded_param_of(tensor: Any) -> ShardedParam | None:
    sharded = getattr(tensor, _ATTRIBUTE, None)
    return sharded if sharded is not None and sharded.param is tensor else None


class ShardedParam(ParamInfo, Transient):
    """One parameter of a bucket."""

    bucket: Bucket
    slot: Slot
    piece: range  # the flat elements that this rank owns
    place: Tensor  # its view of the bucket's weights
    address: int  # of that, while it is UNSHARDED

    def __init__(self, info: ParamInfo, source: WeightSource) -> None:
        super().__init__(info.name, info.param, info.fixed_dtype, info.unit)
        self.source, self.state = source, ParamState.UNMANAGED
        # Its classes: see guard.py.
        self.unsharded_class = self.checked_class = self.given_class
        self.placeholder: Tensor | None = None  # see resharded.py
        self.aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.export: tuple[Tensor, Tensor] | None = None  # a widened copy that the user may write to, and its source
        self.given_grad_dtype = self.param.grad_dtype  # type: ignore[attr-defined]
        self.assigned: Tensor | None = None  # see `assigned_memory`; kept here while the parameter points elsewhere

    def attach(self) -> None:
        vars(self.param)[_ATTRIBUTE] = self

    def detach(self, memory: Tensor) -> None:
        """Makes the parameter an ordinary one on `memory`."""
        self.become(self.given_class)
        torch_private.point_at(self.param, memory)
        if self.param.grad_dtype != self.given_grad_dtype:  # type: ignore[attr-defined]
            if self.given_grad_dtype == self.given_dtype:
                torch_private.unset_grad_dtype(self.param)
            else:
                self.param.grad_dtype = self.given_grad_dtype  # type: ignore[attr-defined]
        del vars(self.param)[_ATTRIBUTE]
        self.state, self.assigned, self.placeholder = ParamState.UNMANAGED, None, None

    def view(self, flat: Tensor) -> Tensor:
        """The tensor in a buffer that is laid out as the bucket is."""
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.slot.offset)

    def view_with_own_storage(self, flat: Tensor) -> Tensor:
        """As `view`. Whoever saves it, or looks for shared memory, sees no more of the bucket than this tensor."""
        if flat.is_meta or not self.numel:
            return self.view(flat)
        start = (int(flat.storage_offset()) + self.slot.offset) * flat.itemsize
        storage = flat.untyped_storage()[start : start + self.numel * flat.itemsize]
        with torch.inference_mode(False):
            return flat.new_empty(0).set_(storage, 0, self.shape, self.strides)

    @property
    def span(self) -> slice:
        """Where the piece lies in this rank's shard."""
        start = self.slot.offset + self.piece.start - self.bucket.own.start if self.piece else 0
        return slice(start, start + len(self.piece))

    def piece_of(self, shard: Tensor) -> Tensor:
        return shard[self.span]

    def piece_of_local(self, local: Tensor) -> Tensor:
        return self.flatten(local)[self.piece.start : self.piece.stop]

    def state_piece(self, key: str, value: Tensor) -> Tensor:
        """An optimizer's state as this rank's piece. The user may have put a tensor of the parameter's shape there."""
        if value.shape == (len(self.piece),):
            return value
        if value.shape != self.global_shape:
            raise ValueError(
                f"The optimizer's {key} for {self.name} has the shape {tuple(value.shape)}. Give it the parameter's "
                f"shape, {self.global_shape}, or that of this rank's flat piece, ({len(self.piece)},)."
            )
        return self.piece_of_local(self.local_part(value))

    def boxes(self, piece: Tensor) -> list[tuple[Index, Tensor]]:
        return self.boxes_of(self.piece, piece)

    def read_piece(self, value: Tensor, into: Tensor) -> Tensor:
        """Copies this rank's piece out of a value of the global shape. Nothing else of the value is read."""
        for corner, view in self.boxes(into):
            fill_box(value, corner, view)
        return into

    def become(self, cls: type) -> None:
        if not self.is_dtensor:
            self.param.__class__ = cls

    def unshard(self) -> None:
        """Points the parameter at its place in the bucket's weights, or at the memory that the user has assigned."""
        assert self.state is not ParamState.SUMMONED and self.bucket.weights is not None
        self.become(self.unsharded_class if self.export is None else self.checked_class)
        torch_private.point_at(self.param, self.place if self.assigned is None else self.assigned)
        self.state, self.address, self.assigned = ParamState.UNSHARDED, self.place.data_ptr(), None

    @contextlib.contextmanager
    def summoned(self, memory: Tensor) -> Iterator[None]:
        """For a while, an ordinary parameter on other memory."""
        cls, state, self.assigned = type(self.param), self.state, self.assigned_memory()
        self.become(self.given_class)
        before = torch_private.local_tensor(self.param) if self.is_dtensor else self.param.data
        torch_private.point_at(self.param, memory)
        self.state = ParamState.SUMMONED
        self.source.open_summons += 1
        try:
            yield
        finally:
            self.state = state
            self.source.open_summons -= 1
            torch_private.point_at(self.param, before)
            self.become(cls)
            if state is ParamState.UNSHARDED:
                self.assigned = None

    def assigned_memory(self) -> Tensor | None:
        """What `param.data = ...` has given the parameter since the last step. See Note [Edits]."""
        if self.state is not ParamState.UNSHARDED:
            return self.assigned
        local = torch_private.local_tensor(self.param)
        with torch_private.without_subclass_overrides():
            return None if local.data_ptr() == self.address or not self.numel else self.checked(local.detach())

    def assign(self, memory: Tensor) -> None:
        """`param.data = memory` for a resharded parameter."""
        assert self.state is ParamState.RESHARDED
        weights = self.bucket.weights
        is_own_place = weights is not None and memory.data_ptr() == self.view(weights).data_ptr()
        self.assigned = None if is_own_place else self.checked(memory)

    def absorb_assigned_memory(self) -> None:
        if (memory := self.assigned_memory()) is not None:
            self.bucket.write_local(self, memory, exact=False)
            self.forget_assigned_memory()

    def forget_assigned_memory(self) -> None:
        if self.assigned_memory() is not None:
            self.assigned = None
            if self.state is ParamState.UNSHARDED:
                if self.place.data_ptr() != self.address:
                    self._leave_moved_place()
                self.unshard()

    def _leave_moved_place(self) -> None:
        """Sending a tensor to another process moves its storage into shared memory, and so out of the bucket."""
        assert self.bucket.weights is not None
        self.place = self.view_with_own_storage(self.bucket.weights)
        warnings.warn(
            "Weights of a sharded model were put into shared memory, as by a multiprocessing queue. The other process "
            "keeps those values, and does not see later steps. Send it the weights again when it needs new ones.",
            stacklevel=1,  # one place, so that it is shown once
        )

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
        self.layout, self.key, self.sharded_params, self.context = layout, layout.key, sharded_params, context
        self.mesh = mesh = context.mesh
        self.name = ""  # for people: see `Weights.lay_out`
        self.size, self.own = layout.size, layout.shard(mesh.shard)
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
        self.workspace: Workspace | None = None  # stage 3: the memory of `weights`
        self.may_be_edited = False  # stage 3: the gathered weights
        self.has_unshared_edits = False  # the other ranks' parts of `weights` may be a rounding off: see exact.py
        for sharded, slot in zip(sharded_params, layout.slots, strict=True):
            sharded.bucket, sharded.slot = self, slot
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
            self._cut(self.weights)
            self.weight_shard = self._own_weights
            for sharded in self.sharded_params:
                sharded.place = sharded.view_with_own_storage(self.weights)
        elif self.storage.weight_shard:
            self.weight_shard = device_pool.allocate(shard_size, self.key.dtype).copy_(exact[self.own])
        if self.storage.master and (self.key.trainable or self._loses_bits(exact[self.own])):
            self.master = self.state_pool.allocate(shard_size, self.key.master_dtype).copy_(exact[self.own])

    @property
    def exact(self) -> Tensor:
        """The shard that an optimizer updates."""
        exact = self.weight_shard if self.master is None else self.master
        assert exact is not None
        return exact

    @property
    def half_shard_beside_master(self) -> Tensor | None:
        """The half shard, if it lies where the master does. A kernel then absorbs and rewrites it in passing."""
        return None if self.master is None or self.storage.on_host else self.weight_shard

    def free(self) -> None:
        self.weights = self.weight_shard = self.master = None
        self.forget_workspace()

    def all_gather(self) -> Transfer:
        """Brings `weights` up to date from all ranks' shards. Collective."""
        if self.key.unit is not None:
            self.prepare_to_gather()
        self.has_unshared_edits = False
        return collectives.all_gather(self.mesh, self._weight_bytes, self.name)

    def prepare_to_gather(self) -> tuple[str, Shards]:
        """Stage 3: gives `weights` memory, and this rank's part of it its values. Returns what is to be gathered."""
        if self.workspace is None:
            self._make_workspace()
        elif self.weights is None:
            self.workspace.acquire()
        self.weights, self.has_unshared_edits = self.workspace.flat, False  # type: ignore[union-attr]
        self._own_weights.copy_(self.master if self.weight_shard is None else self.weight_shard)  # type: ignore[arg-type]
        return self.name, self._weight_bytes

    def reshard(self) -> None:
        assert self.workspace is not None
        if not self.workspace.release():
            self.forget_workspace()
        self.weights, self.may_be_edited, self.has_unshared_edits = None, False, False

    def forget_workspace(self) -> None:
        """Leaves the memory of the weights to whatever still uses it."""
        self.weights = self.workspace = None
        self.may_be_edited = self.has_unshared_edits = False
        for owner, name in (
            (self, "_own_weights"),
            (self, "_weight_bytes"),
            *((s, "place") for s in self.sharded_params),
        ):
            vars(owner).pop(name, None)

    def _make_workspace(self) -> None:
        self.workspace = Workspace(self.size, self.key.dtype, self.mesh.device)
        self._cut(self.workspace.flat)
        with torch.inference_mode(False):
            for sharded in self.sharded_params:
                sharded.place = sharded.view(self.workspace.flat)
        self.workspace.count_own_views()

    def _cut(self, weights: Tensor) -> None:
        with torch.inference_mode(False), torch.no_grad():
            shards = Shards(weights, self.layout.bounds, self.mesh.shard)
            self._own_weights, self._weight_bytes = shards.own, shards.as_bytes()

    @contextlib.contextmanager
    def all_gathered(self, shard: Tensor) -> Iterator[Tensor]:
        """Every rank's `shard`, joined in a buffer that lasts as long as the context. Collective."""
        shards = self.buffer_around(shard, shard.dtype)
        collectives.all_gather(self.mesh, shards.as_bytes(), self.name).wait()
        yield shards.flat

    def buffer_around(self, shard: Tensor, dtype: torch.dtype) -> Shards:
        """A buffer to gather into, with `shard` in this rank's place."""
        shards = Shards(self.context.device_pool.take(self.size, dtype), self.layout.bounds, self.mesh.shard)
        shards.own.copy_(shard)
        return shards

    def keep_unsharded_edits(self) -> None:
        """Stage 3: what was written to the gathered weights outlives them."""
        assert self.weights is not None
        if self.weight_shard is None:
            _absorb(self.exact, self._own_weights)
        else:
            self.weight_shard.copy_(self._own_weights)

    def absorb_edits(self, downloaded: Tensor | None = None) -> None:
        if self.master is not None and self.weight_shard is not None:
            if downloaded is None and (download := self.download_weights()) is not None:
                downloaded = download[0]
                download[1].synchronize()
            _absorb(self.master, self.weight_shard if downloaded is None else downloaded)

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
        staged = self.state_pool.take(self.weight_shard.numel(), self.key.dtype)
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
        elsewhere = [(each, memory) for each in self.sharded_params if (memory := _memory_elsewhere(each)) is not None]
        if elsewhere or (widen and shard.dtype != self.key.master_dtype):
            shard = shard.to(self.key.master_dtype, copy=True)
        for sharded, memory in elsewhere:
            piece = sharded.piece_of_local(memory).to(shard.device)
            _absorb(sharded.piece_of(shard), piece, None if sharded.state is ParamState.SUMMONED else self.key.dtype)
        return shard

    @torch.no_grad()
    def write(self, sharded: ShardedParam, value: Tensor) -> None:
        """Gives a parameter exact values of its global shape. It is local, and reads no more than this rank holds."""
        if self.weights is not None or sharded.assigned_memory() is not None or not isinstance(value, StoredValue):
            self.write_local(sharded, sharded.local_part(value), exact=True)
        elif self.master is None:
            piece = torch.empty(len(sharded.piece), dtype=value.dtype, device="cpu")
            self.write_piece(sharded, sharded.read_piece(value, piece), exact=True)
        else:
            piece = sharded.read_piece(value, sharded.piece_of(self.master))
            if self.weight_shard is not None:
                sharded.piece_of(self.weight_shard).copy_(piece)

    @torch.no_grad()
    def write_local(self, sharded: ShardedParam, local: Tensor, exact: bool) -> None:
        """Unless `exact`, it is an edit of the bucket: elements that equal their rounded masters leave those alone."""
        if exact and (memory := sharded.assigned_memory()) is not None:
            memory.copy_(local)
            return
        if self.weights is not None:
            sharded.view(self.weights).copy_(local)
        self.write_piece(sharded, sharded.piece_of_local(local), exact)

    def write_piece(self, sharded: ShardedParam, values: Tensor, exact: bool, start: int = 0) -> None:
        """Sets the parameter's piece, from its element `start` on."""
        self.write_shard(values, exact, sharded.span.start + start)

    def write_shard(self, values: Tensor, exact: bool = True, start: int = 0) -> None:
        span = slice(start, start + len(values))
        if self.master is None and self.storage.master and self._loses_bits(values):
            self.master = self.state_pool.allocate(self.exact.numel(), self.key.master_dtype).copy_(self.exact)
        if self.weight_shard is not None:
            self.weight_shard[span].copy_(values)
        if self.master is not None:
            if exact:
                self.master[span].copy_(values)
            else:
                _absorb(self.master[span], values.to(self.master.device), self.key.dtype)

    def note_exact_edit(self) -> None:
        self.has_unshared_edits = self.mesh.shards > 1

    def _loses_bits(self, values: Tensor) -> bool:
        return not torch.equal(values.to(self.key.dtype).to(values.dtype), values)


def _memory_elsewhere(sharded: ShardedParam) -> Tensor | None:
    if sharded.state is ParamState.SUMMONED and sharded.assigned is None:
        return sharded.local_part(sharded.param)
    return sharded.assigned_memory()


def _absorb(master: Tensor, weight: Tensor, rounded_to: torch.dtype | None = None) -> None:
    """`rounded_to` is the dtype of the model's copy, from which `weight` may have been cast, as by `module.float()`."""
    if rounded_to not in (None, weight.dtype):
        master.copy_(torch.where(weight == master.to(rounded_to), master, weight))
    elif weight.itemsize < master.itemsize == 4:
        absorb_edits(master, weight)
    else:
        master.copy_(weight)
