"""Stage 3: all-gathers a unit's weights when they are needed, prefetches the next units, and frees them afterwards.

Note [Aliases]
A tensor of the user's may share a unit's gathered memory, as `param.data` and the values of a `state_dict` do. Such a
unit is not freed. It is updated after each step, as a parameter's own memory would be, until the last alias has gone.

Note [Lone edits]
Outside a forward pass, each use of a parameter is a request. Ranks that do the same make the same requests, so an
edit is on all of them. But one rank's extra read puts its later requests out of step with the others', and each rank
then seems to edit alone. So an edit is refused only if some rank has not also used that parameter alone.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto

import torch
from torch import Tensor

from lightning_shard._compat import guard_private, torch_private
from lightning_shard.engine.comm.collectives import Transfer, all_gather_together
from lightning_shard.engine.comm.control import Channel, Request
from lightning_shard.engine.params.bucket import Bucket, BucketContext, ShardedParam
from lightning_shard.engine.params.op_kinds import OpKind, kind_by_name
from lightning_shard.engine.params.resharded import reshard_all, unshard_all
from lightning_shard.engine.plan.lookahead import Lookahead
from lightning_shard.kernels.language import HALVES

_IDLE_UNITS = 2  # enough for a loop that pairs two models' parameters


class UnitState(Enum):
    """Where a unit's weights are. In every state but the first they are gathered, or on their way.

    ```
    SHARDED <-> IDLE <-> IN_FORWARD -> KEPT -> IDLE
                IDLE <-> ALIASED
    ```
    """

    SHARDED = auto()
    IDLE = auto()  # freed as soon as another unit is needed, unless it is expected next
    IN_FORWARD = auto()  # the only state in which its parameters are unsharded
    KEPT = auto()  # until its backward, with `reshard_after_forward=False`
    ALIASED = auto()  # see Note [Aliases]


class Unit:
    def __init__(self, index: int) -> None:
        self.index, self.state = index, UnitState.SHARDED
        self.buckets: list[Bucket] = []
        self.sharded_params: list[ShardedParam] = []
        self.transfers: list[Transfer] = []
        self.forwards = 0  # under way: a module may call itself, and several may share a tied weight
        self.versions: list[int] = []  # of its parameters, as the forward began
        self.has_dtensors = False
        self.purpose = ""  # of a request for it, in messages
        self.touched_alone: dict[ShardedParam, Tensor] = {}  # by this rank only, with a fingerprint of the values then

    def wait(self) -> None:
        while self.transfers:
            self.transfers.pop(0).wait()


class Gatherer:
    """At stages 1 and 2 it has no units, and so does nothing."""

    def __init__(self, count: int, context: BucketContext, channel: Channel) -> None:
        self.units = [Unit(index) for index in range(count)]
        self._settings, self._mesh, self._control = context.settings, context.mesh, context.mesh.control
        self._channel, self._streams = channel, context.mesh.streams  # see Note [Model streams]
        channel.handlers[Request.GATHER_FOR_FORWARD] = channel.handlers[Request.GATHER_FOR_BACKWARD] = self._all_gather
        channel.handlers[Request.TOUCH] = self._all_gather_if_any_lacks
        channel.handlers[Request.CHECK_EDITS] = self._check_edits
        self._used_alone: set[str] = set()  # since the last step: see Note [Lone edits]
        self._edited_alone: set[str] = set()
        self.gathered: dict[int, Bucket] = {}  # by the storage of their weights
        self._evictable: dict[Unit, None] = {}  # the IDLE and ALIASED units, least recently used first
        self._wanted: tuple[Unit, ...] = ()  # the unit in use, and those that are prefetched
        self._lookahead = Lookahead()
        self.any_rank_holds_units = True  # False only while all ranks know that none does

    def track(self, buckets: list[Bucket]) -> None:
        for unit in self.units:
            unit.buckets, unit.sharded_params = [], []
        for bucket in buckets:
            if bucket.key.unit is not None:
                self.units[bucket.key.unit].buckets.append(bucket)
                self.units[bucket.key.unit].sharded_params += bucket.sharded_params
        for unit in self.units:
            unit.has_dtensors = any(sharded.is_dtensor for sharded in unit.sharded_params)
            unit.purpose = f"the weights of {unit.sharded_params[0].name}" if unit.sharded_params else ""
        self._lookahead.track(
            {unit.index: sum(each.size * each.key.dtype.itemsize for each in unit.buckets) for unit in self.units}
        )

    def begin_forward(self, unit: Unit, caller: int) -> None:
        if not unit.forwards:
            if self._used_alone and not torch_private.in_backward():
                self.check_lone_edits()
            for bucket in unit.buckets:
                if bucket.has_unshared_edits and unit in self._evictable:  # gathering it anew gives exact weights
                    self._wanted = ()
                    self._evict(keep=0)
            self._need(unit, caller)
            assert unit.state not in (UnitState.SHARDED, UnitState.IN_FORWARD)
            unit.versions = unshard_all(unit.sharded_params)
            self._evictable.pop(unit, None)
            unit.state = UnitState.IN_FORWARD
        unit.forwards += 1

    def end_forward(self, unit: Unit) -> None:
        assert unit.state is UnitState.IN_FORWARD
        unit.forwards -= 1
        if not unit.forwards:
            edited = reshard_all(unit.sharded_params) != unit.versions
            for bucket in unit.buckets:
                # The guard notes each use that could edit a parameter without raising its version.
                bucket.may_be_edited |= edited or bucket.key.dtype not in HALVES or unit.has_dtensors
            if self._settings.reshard_after_forward or torch_private.in_backward():
                self._make_idle(unit)
            else:
                unit.state = UnitState.KEPT

    def for_backward(self, sharded: ShardedParam) -> Tensor:
        """The gathered weights of the parameter's bucket."""
        assert sharded.unit is not None
        unit = self.units[sharded.unit]
        is_here = self._lookahead.position == unit.index and not unit.transfers and unit.state is not UnitState.SHARDED
        # With several streams, it may have been another that waited for the unit.
        if not is_here or self._streams.current_id() != self._streams.only_id:
            with guard_private.outside_transforms():
                self._need(unit, None)
        assert sharded.bucket.weights is not None
        return sharded.bucket.weights

    def touch(self, sharded: ShardedParam, op: str) -> Tensor:
        """The parameter's memory, for a use outside its unit's forward."""
        assert sharded.unit is not None
        unit = self.units[sharded.unit]
        if torch_private.in_backward():
            self._need(unit, None)
        elif self._is_in_training_forward() and _is_read_for_autograd(sharded, op):
            self._need(unit, id(sharded))  # part of a forward pass, as a tied head is
            sharded.bucket.may_be_edited = True
        else:
            self._streams.order()
            self._note_lone_edits(unit)
            self._wanted = (unit,)
            # Even if the unit is here: ranks that edit it must do so in step, or one would gather another's edit.
            purpose, detail = f"its use of {sharded.name}", f"{sharded.name} {op}"
            unanimous = self._channel.request(Request.TOUCH, unit.index, purpose, detail).unanimous
            unit.wait()
            self._streams.order()
            sharded.bucket.may_be_edited = True
            if not unanimous:
                unit.touched_alone[sharded] = _fingerprint(sharded)
                self._used_alone.add(sharded.name)
        assert sharded.bucket.weights is not None
        if sharded.assigned is not None:
            return sharded.assigned
        return (sharded.view_with_own_storage if op in ("data", "detach") else sharded.view)(sharded.bucket.weights)

    def check_lone_edits(self) -> None:
        """See Note [Lone edits]. If this rank has made any, it returns once the others have come to a rendezvous."""
        if self._used_alone:
            for unit in self.units:
                self._note_lone_edits(unit)
            if self._edited_alone:
                self._channel.request(Request.CHECK_EDITS, 0, f"its edit of {min(self._edited_alone)}")
                # What was gathered between one rank's edit and another's is not to be computed with.
                self.end_pass()

    def end_pass(self) -> None:
        """Frees all that it can."""
        self._wanted = ()
        self._lookahead.move_to(None, None)
        for unit in self.units:
            if unit.state is UnitState.KEPT:
                self._make_idle(unit)
        self._evict(keep=0)

    def flush(self) -> None:
        """Frees all that it can. Afterwards the shards hold every edit."""
        self.end_pass()
        for unit in self.units:
            if unit.state is not UnitState.SHARDED:
                self._keep_edits(unit)

    @property
    def holds_units(self) -> bool:
        return bool(self.gathered)

    def refresh(self) -> None:
        """After an update, gives the new weights to the units that any rank could not free. Collective."""
        self._used_alone = set()
        if not (self.units and self.any_rank_holds_units):
            return
        own = sum([1 << unit.index for unit in self.units if unit.state is not UnitState.SHARDED])
        (held,) = self._control.union([own], [len(self.units)])
        for unit in self.units:
            if held >> unit.index & 1:
                if unit.state is UnitState.SHARDED:
                    self._all_gather_for_others(unit)
                else:
                    unit.transfers += all_gather_together(self._mesh, dict(map(Bucket.prepare_to_gather, unit.buckets)))
                    unit.wait()

    def drop(self, unit: Unit) -> None:
        """Forgets the unit's memory without waiting for it. Aliases keep what they have."""
        unit.transfers, unit.touched_alone = [], {}
        self._free(unit, Bucket.forget_workspace)

    def _need(self, unit: Unit, caller: int | None) -> None:
        """Returns when the unit's weights are here, and prefetches those that came after it in the last step.

        In forward, a position is told by the calling module and by whether gradients are on. Backward has one for each
        unit.
        """
        self._streams.order()
        backward = torch_private.backward_id() != -1
        position = unit.index if backward else (unit.index, caller, torch.is_grad_enabled())
        if position != self._lookahead.position or unit.state is UnitState.SHARDED:
            ahead = self._lookahead.move_to(position, unit.index)
            self._wanted = (unit, *map(self.units.__getitem__, ahead if self._settings.overlap else ()))
            if backward and unit.state is UnitState.KEPT:
                self._make_idle(unit)
            self._evict(keep=0)
            request = Request.GATHER_FOR_BACKWARD if backward else Request.GATHER_FOR_FORWARD
            detail = "" if backward or torch.is_grad_enabled() else "evaluation"  # which has plans of its own
            for wanted in self._wanted:
                if wanted.state is UnitState.SHARDED:
                    self._channel.request(request, wanted.index, wanted.purpose, detail)
        if unit.transfers:
            unit.wait()
        self._streams.order()

    def _is_in_training_forward(self) -> bool:
        position = self._lookahead.position
        return isinstance(position, tuple) and position[-1] and torch.is_grad_enabled()

    def _all_gather(self, index: int) -> None:
        """Collective."""
        unit, self.any_rank_holds_units = self.units[index], True
        if unit.state is not UnitState.SHARDED:
            self._keep_edits(unit)
            self._all_gather_for_others(unit)
            return
        if unit not in self._wanted or len(self._evictable) >= _IDLE_UNITS:
            self._evict(keep=_IDLE_UNITS - 1)
        unit.transfers += all_gather_together(self._mesh, dict(map(Bucket.prepare_to_gather, unit.buckets)))
        for bucket in unit.buckets:
            self.gathered[torch_private.storage_id(bucket.weights)] = bucket  # type: ignore[arg-type]
        self._make_idle(unit)

    def _all_gather_if_any_lacks(self, index: int) -> None:
        if self._control.union([self.units[index].state is UnitState.SHARDED], [1])[0]:
            self._all_gather(index)

    def _all_gather_for_others(self, unit: Unit) -> None:
        """Into scratch buffers. The buckets are grouped as on the other ranks, since NCCL pairs collectives whole."""
        scratch = {}
        for bucket in unit.buckets:
            shard = bucket.exact if bucket.weight_shard is None else bucket.weight_shard
            scratch[bucket.name] = bucket.buffer_around(shard, bucket.key.dtype).as_bytes()
        for transfer in all_gather_together(self._mesh, scratch):
            transfer.wait()

    def _make_idle(self, unit: Unit) -> None:
        unit.state, self._evictable[unit] = UnitState.IDLE, None

    def _evict(self, keep: int) -> None:
        """Frees the units that are not wanted, but for the `keep` most recently used."""
        # Between passes (`keep` > 0) aliased units are not looked at again, or `state_dict` would take quadratic time.
        spare = [u for u in self._evictable if u not in self._wanted and not (keep and u.state is UnitState.ALIASED)]
        for unit in spare[: max(len(spare) - keep, 0)]:
            assert unit.state in (UnitState.IDLE, UnitState.ALIASED)
            if unit.transfers:
                unit.wait()
            for bucket in unit.buckets:
                if bucket.workspace is not None and bucket.workspace.has_aliases:
                    unit.state = UnitState.ALIASED
                    break
            else:
                self._keep_edits(unit)
                self._free(unit, Bucket.reshard)

    def _keep_edits(self, unit: Unit) -> None:
        unit.wait()
        if unit.touched_alone:
            self._note_lone_edits(unit)
        for bucket in unit.buckets:
            if bucket.may_be_edited:
                bucket.keep_unsharded_edits()

    def _free(self, unit: Unit, free_bucket: Callable[[Bucket], None]) -> None:
        self._evictable.pop(unit, None)
        unit.state = UnitState.SHARDED
        for bucket in unit.buckets:
            if bucket.weights is not None:
                del self.gathered[torch_private.storage_id(bucket.weights)]
                free_bucket(bucket)

    def _note_lone_edits(self, unit: Unit) -> None:
        touched, unit.touched_alone = unit.touched_alone, {}
        for sharded, fingerprint in touched.items():
            if not torch.equal(fingerprint, _fingerprint(sharded)):
                self._edited_alone.add(sharded.name)

    def _check_edits(self, _: int) -> None:
        """Collective."""
        for unit in self.units:
            self._note_lone_edits(unit)
        everyone = self._control.all_gather_object((self._used_alone, self._edited_alone))
        self._edited_alone = set()
        lone = set.union(*(edited for _, edited in everyone)) - set.intersection(*(used for used, _ in everyone))
        if lone:
            error = RuntimeError(
                f"{min(lone)} was edited on some ranks only, but at stage 3 each rank keeps a part of it. Edit it on "
                "all ranks alike, or enter `with lightning_shard.gathered(model):` on all and edit on rank 0."
            )
            self._control.network.fail_with(error)
            raise error


def _is_read_for_autograd(sharded: ShardedParam, op: str) -> bool:
    kind = kind_by_name(op)
    return kind in (OpKind.OTHER, OpKind.SELECT) or (
        kind in (OpKind.VIEW, OpKind.CAST, OpKind.POINTWISE) and sharded.param.requires_grad
    )


def _fingerprint(sharded: ShardedParam) -> Tensor:
    assert sharded.bucket.weights is not None
    raw = sharded.bucket.weights[sharded.slot.offset :][: sharded.numel].view(torch.uint8)
    chunks = raw.split(2**20)  # summing widens its input
    return torch.stack([chunk[start::step].sum() for chunk in chunks for start, step in ((0, 1), (1, 3))])
