"""Settles the writes that the ranks have not made together.

Note [Local writes]
A write to a sharded tensor is a request. If all ranks make it together, with equal values, it goes into the shards at
once. Otherwise the rank keeps the new values whole, as it does memory that was assigned to `.data`, or exported. A
plain parameter is simply written. So no write waits for good, and a rank may swap other weights in and back on its own.

Before a step or a save the ranks compare notes. A parameter that all of them have written alike takes each rank's
piece. One that only some have touched must still equal the shards, or it is an error.

If all have written it, but differently, as a queue or a codebook is, each rank keeps its own values, and the first
rank's are saved, as under DDP. A trained parameter has only one set of masters, so a step starts from the first rank's.
"""

from __future__ import annotations

import warnings
import weakref
from contextlib import AbstractContextManager
from itertools import compress
from operator import attrgetter, ne

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard._compat.torch_private import DATA_PTR, VERSION, read_all
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.mesh import Mesh
from lightning_shard.engine.params.bucket import Bucket, ShardedParam
from lightning_shard.engine.params.early_views import plain_tensors_on
from lightning_shard.engine.params.parameter import WeightValues, point_at_shards
from lightning_shard.engine.tensor.sharded_tensor import VALUES
from lightning_shard.engine.tensor.values import Export
from lightning_shard.errors import RanksDiverged
from lightning_shard.values import StoredValue

_MEMORY = attrgetter(f"{VALUES}.memory")
_CHECKSUM_BITS, _CHECKSUM_COLUMNS = 61, 1021
_WATCHED_ALIASES = 8  # one statement may take several, as `p.data.copy_(p.data * 2)` does


class LocalWrites:
    def __init__(self, mesh: Mesh, sharded_params: list[ShardedParam]) -> None:
        self._mesh = mesh
        self._all = sharded_params
        self._plain = [each for each in sharded_params if not each.is_wrapped]
        self._plain_params = [each.param for each in self._plain]
        self._wrapped_params = [each.param for each in sharded_params if each.is_wrapped and not each.is_dtensor]
        self._dtensors = [each for each in sharded_params if each.is_dtensor]
        self._versions: list[int] = []
        self._addresses: list[int] = []
        self._aliases: dict[ShardedParam, list[Tensor]] = {}  # the last that a plain parameter's `.data` has given
        self._diverged: list[ShardedParam] = []  # those with `first_ranks_values`
        self.exports: dict[ShardedParam, Export] = {}

    def reset(self) -> None:
        """Whatever has been written to the plain parameters so far is the same on all ranks. Local."""
        self._versions = read_all(VERSION, self._plain_params)
        self._addresses = [0 if each.is_dtensor else each.address for each in self._plain]
        self._aliases.clear()

    def watch(self, sharded: ShardedParam, alias: Tensor) -> None:
        aliases = self._aliases.setdefault(sharded, [])
        if not any(map(VERSION, aliases)):
            aliases[:] = *aliases[-_WATCHED_ALIASES:], alias

    def _edited_through_data(self) -> set[ShardedParam]:
        return {sharded for sharded, aliases in self._aliases.items() if any(map(VERSION, aliases))}

    @property
    def exist(self) -> bool:
        """Whether this rank may have any. It costs no Python call for each parameter."""
        return (
            read_all(VERSION, self._plain_params) != self._versions
            or read_all(DATA_PTR, self._plain_params) != self._addresses
            or set(map(type, map(_MEMORY, self._wrapped_params))) - {type(None)} != set()
            or any(each.memory_elsewhere() is not None for each in self._dtensors)
            or bool(self._diverged or (self._aliases and self._edited_through_data()))
        )

    @torch.no_grad()
    def settle(self, absorb: bool) -> list[tuple[ShardedParam, Tensor]]:
        """Raises unless the ranks agree. With `absorb`, returns what is to go into the shards now. Collective."""
        found = [(each, each.memory_elsewhere()) for each in self._all if not each.is_summoned]
        elsewhere = {each: memory for each, memory in found if memory is not None}
        if absorb and elsewhere:
            self._refuse_ties(elsewhere)
        edited = set(compress(self._plain, map(ne, read_all(VERSION, self._plain_params), self._versions)))
        edited |= self._edited_through_data() | {each for each in self._diverged if not each.is_wrapped}
        touched = {each for each in edited if not each.is_summoned} | elsewhere.keys()
        written = {each for each in touched if not is_only_exported(each)}
        left_behind = _leave_old_views_behind(elsewhere) if absorb else {}
        own = [self._mask(touched), self._mask(set(self._all) - written), self._mask(set(left_behind))]
        any_touched, any_unwritten, any_left = self._mesh.control.union(own, [len(self._all)] * 3)
        doubtful = self._of_mask(any_touched & any_unwritten)
        differing, written_by_all = set(), any_touched & ~any_unwritten
        for bucket in dict.fromkeys(each.bucket for each in (*doubtful, *self._of_mask(any_left))):
            with _stored_values(bucket) as flat:
                for sharded in bucket.sharded_params:
                    if sharded in left_behind:
                        left_behind[sharded].memory = sharded.run(flat).clone()
                    own_values = elsewhere.get(sharded, None if sharded.is_wrapped else sharded.place)
                    if sharded in doubtful and own_values is not None and _differ(own_values, sharded.view(flat)):
                        differing.add(sharded)
        if doubtful:
            # A plain parameter's shard has this rank's edit already, so there it takes another rank to see a change.
            changed = {each for each in touched if each in differing or not each.is_wrapped}
            own = [self._mask(differing), self._mask(doubtful.keys() - changed)]
            any_differing, any_unchanged = self._mesh.control.union(own, [len(self._all)] * 2)
            for lone in self._of_mask(any_differing & any_unchanged):
                raise RanksDiverged(
                    f"{lone.name} was edited on some ranks only, but each rank keeps a part of it. Edit it on all "
                    "ranks alike, or enter `with lightning_shard.gathered(model):` on all and edit on rank 0."
                )
            written_by_all |= any_differing
        own_values_of = {each: elsewhere.get(each) for each in self._of_mask(written_by_all)}
        self._find_diverged({each: each.place if own is None else own for each, own in own_values_of.items()})
        if absorb:
            self._resolve_diverged(elsewhere)
        self._versions = read_all(VERSION, self._plain_params)
        self._aliases.clear()
        # A plain parameter's new values may lie in another's place, which is about to be overwritten.
        return [(each, new if each.is_wrapped else new.clone()) for each, new in elsewhere.items()] if absorb else []

    def _find_diverged(self, written: dict[ShardedParam, Tensor]) -> None:
        """Sets `first_ranks_values` where all ranks have written a parameter, but not alike. Collective."""
        while self._diverged:
            self._diverged.pop().first_ranks_values = None
        if not written or self._mesh.network.size == 1:
            return
        # Two checksums differ if some bit is set on one rank, and clear on another.
        ones = 2**_CHECKSUM_BITS - 1
        sums = [checksum(sharded, values) for sharded, values in written.items()]
        own = [each << _CHECKSUM_BITS | each ^ ones for each in sums]
        unions = self._mesh.control.union(own, [2 * _CHECKSUM_BITS] * len(own))
        for (sharded, values), union in zip(written.items(), unions, strict=True):
            if union >> _CHECKSUM_BITS & union:
                flat = sharded.flatten(values).to(self._mesh.device, sharded.given_dtype, copy=True)
                collectives.broadcast(self._mesh, flat, sharded.bucket.holder_axes)
                sharded.first_ranks_values = sharded.shaped(flat)
                self._diverged.append(sharded)

    def _resolve_diverged(self, elsewhere: dict[ShardedParam, Tensor]) -> None:
        """Leaves in `elsewhere` what is to go into the shards. What no step updates stays with its own values."""
        for sharded in self._diverged:
            param, key = sharded.param, sharded.bucket.key
            if key.optimizer is None or not (param.requires_grad or param.grad is not None):
                if elsewhere.pop(sharded, None) is None and key.trainable:  # its place is about to be all-gathered
                    torch_private.point_at(param, sharded.place.clone())
                continue
            first, sharded.first_ranks_values = sharded.first_ranks_values, None
            assert first is not None
            if sharded in elsewhere:
                elsewhere[sharded] = first
            else:
                sharded.place.data.copy_(first)
        self._diverged = [each for each in self._diverged if each.first_ranks_values is not None]

    def before_return(self, sharded: ShardedParam) -> None:
        """Before the parameter's `memory_elsewhere` is stored. If the user still holds that, it stays an alias."""
        memory, export = sharded.memory_elsewhere(), self.exports.pop(sharded, None)
        assert memory is not None
        layout = sharded.strides, sharded.given_dtype, self._mesh.device
        if (memory.stride(), memory.dtype, memory.device) == layout:
            self.exports[sharded] = Export(sharded.flatten(memory))
        held = None if export is None else export.if_held()
        if not sharded.is_wrapped and (held is None or held.data_ptr() != memory.data_ptr()):
            _move_old_views_away(sharded)

    @torch.no_grad()
    def renew_exports(self) -> None:
        """After set-up or a step. An export that is still held, as by NumPy, gets the new values and counts again."""
        for sharded, export in list(self.exports.items()):
            if (memory := export.if_held()) is None:
                del self.exports[sharded]
            elif sharded.memory_elsewhere() is not None:
                continue
            elif sharded.is_wrapped:
                sharded.stored.memory = memory.copy_(sharded.stored.read())
            else:
                torch_private.point_at(sharded.param, sharded.shaped(memory).copy_(sharded.place))

    def _refuse_ties(self, elsewhere: dict[ShardedParam, Tensor]) -> None:
        """Under DDP, `b.data = a.data` makes two parameters share their memory. Their shards cannot."""
        owners: dict[object, ShardedParam] = {}
        for sharded in self._all:
            memory = elsewhere.get(sharded, None if sharded.is_wrapped else sharded.place)
            values = getattr(torch_private.local_tensor(sharded.param), VALUES, None)
            if memory is None:
                key = values
            else:
                key = getattr(values, "alias_of", None) or (memory.data_ptr() if sharded.numel else None)
            other = sharded if key is None else owners.setdefault(key, sharded)
            if other is not sharded and (other.param.requires_grad or sharded.param.requires_grad):
                raise RuntimeError(
                    f"{other.name} and {sharded.name} were made to share their memory through `.data =`, but are "
                    "sharded apart. To copy the values, assign `.data.clone()`. To tie the weights, give both layers "
                    "the same Parameter before training starts, in `__init__` or `configure_model`."
                )

    def _mask(self, chosen: set[ShardedParam]) -> int:
        return sum(1 << each.index for each in chosen)

    def _of_mask(self, mask: int) -> dict[ShardedParam, None]:
        return {each: None for each in self._all if mask >> each.index & 1}


def checksum(sharded: ShardedParam, values: Tensor) -> int:
    """Of the values' bits. It is made from the sums of rows and of columns, so that it changes with their order too."""
    if sharded.tensor_parallel or isinstance(values, StoredValue) or values.is_meta:
        return 0
    raw = sharded.flatten(values).view(torch.int32 if values.itemsize >= 4 else torch.uint8)
    body, rest = raw.tensor_split([len(raw) - len(raw) % _CHECKSUM_COLUMNS])
    sums = [body.view(-1, _CHECKSUM_COLUMNS).sum(dim, dtype=torch.int32) for dim in (0, 1) if len(body)]
    return hash(tuple(torch.cat([*sums, rest.int()]).tolist())) % 2**_CHECKSUM_BITS


def return_to_shards(sharded: ShardedParam) -> None:
    """Once its `memory_elsewhere` has been stored."""
    if not sharded.is_wrapped and sharded.place.data_ptr() != sharded.address:
        # Sending a tensor to another process moves its storage into shared memory, and so out of the bucket.
        sharded.place = sharded.shaped(sharded.bucket.copy_of(sharded))
        _warn_of_shared_memory()
    elif sharded.is_wrapped and (memory := sharded.stored.memory) is not None and memory.is_cpu and memory.is_shared():
        _warn_of_shared_memory()
    point_at_shards(sharded)


def _warn_of_shared_memory() -> None:
    warnings.warn(
        "Weights of a sharded model were put into shared memory, as by a multiprocessing queue. The other process "
        "keeps those values, and does not see later steps. Send it the weights again when it needs new ones.",
        stacklevel=1,  # one place, so that it is shown once
    )


def _is_assigned(sharded: ShardedParam) -> bool:
    return getattr(torch_private.local_tensor(sharded.param), VALUES, None) is not sharded.stored


def is_only_exported(sharded: ShardedParam) -> bool:
    return sharded.is_wrapped and not _is_assigned(sharded) and not sharded.stored.is_written  # type: ignore[attr-defined]


def _leave_old_views_behind(elsewhere: dict[ShardedParam, Tensor]) -> dict[ShardedParam, WeightValues]:
    """Views from before `param.data = ...` keep the old values. Returns those that somebody still holds."""
    held = {}
    for sharded in elsewhere:
        if sharded.is_wrapped and _is_assigned(sharded):
            old = weakref.ref(sharded.stored)
            sharded.stored = WeightValues(sharded)
            if isinstance(values := old(), WeightValues) and values.memory is None:
                held[sharded] = values
    return held


def _move_old_views_away(sharded: ShardedParam) -> None:
    """Views from before `param.data = ...` keep the old values, though a plain parameter returns to their memory."""
    if sharded.place.data_ptr() != sharded.address:
        return
    old = weakref.ref(sharded.place.untyped_storage())
    with torch.inference_mode(False):
        sharded.place = sharded.shaped(sharded.bucket.copy_of(sharded))
    if (storage := old()) is not None:
        copy = storage.clone()
        for view in plain_tensors_on({storage}):
            torch_private.SET_DATA(view, view.new_empty(0).set_(copy, view.storage_offset(), view.shape, view.stride()))


def _stored_values(bucket: Bucket) -> AbstractContextManager[Tensor]:
    return bucket.all_gathered(bucket.exact if bucket.key.is_rounded else bucket.copy_shard, bucket.key.given_dtype)


def _differ(own: Tensor, stored: Tensor) -> bool:
    own = own.to(stored)
    return not bool(((own == stored) | ((own != own) & (stored != stored))).all())
