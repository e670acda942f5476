"""Sends buckets of gradients, and brings all ranks to one view of which gradients there are."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm.collectives import Transfer
from lightning_shard.engine.comm.control import Channel, Masks
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.grads.loss_scale import LossScale
from lightning_shard.engine.grads.main_grad import GradBucket, Gradient, SumState
from lightning_shard.engine.grads.norms import NormTable, Selection
from lightning_shard.engine.grads.tensor_parallel import GroupComparison
from lightning_shard.engine.params.bucket import Bucket, BucketContext, ShardedParam
from lightning_shard.engine.tensor.values import Export
from lightning_shard.errors import RanksDiverged

# What a rank tells the others about a bucket, beside its masks.
_UNSENT = 1  # it has staged gradients
_OVERRIDDEN = 2  # the user has written to its pieces
_PENDING = 4  # the user has scaled or zeroed single gradients
_UNMEASURED = 8
_COPIED = 16  # the user may have written to whole copies of its gradients
_FLAG_BITS = 5
_BETWEEN_REPLICAS = 3  # buckets


class GradPhase(Enum):
    """Where the model's gradients stand.

    ```
    FINAL -> IN_BACKWARD -> LOCAL -> FINAL     the last as a backward pass ends, or else when gradients are needed
             IN_BACKWARD <- LOCAL              accumulation under `no_sync`
    ```
    """

    FINAL = auto()  # every sum is complete, on all ranks
    IN_BACKWARD = auto()
    LOCAL = auto()  # some ranks may have terms that the others have not seen


class Reducer:
    norms: NormTable

    def __init__(self, context: BucketContext, loss_scale: LossScale, channel: Channel) -> None:
        self.mesh = context.mesh
        self.loss_scale = loss_scale
        self._context = context
        self._channel = channel
        channel.handlers[Request.REDUCE] = self._reduce_scatter
        self.phase = GradPhase.FINAL
        self.joint_changes = 0  # of the shards, by all ranks together: see Note [Fetching]
        self.epoch = 0  # rises with each change of the layout, which outdates whatever was planned for the last
        self.buckets: list[GradBucket] = []
        self.gradients: list[Gradient] = []  # in the model's order
        self.params: list[Tensor] = []
        self.frozen_again: list[Gradient] = []  # they keep their place, but backward gives them nothing
        self.gradient_of: dict[ShardedParam, Gradient] = {}
        # Sees this rank's own whole gradients before any is sent. With one, stage 1 sends only when they are needed.
        self.before_reduce: Callable[[], None] | None = None
        self.sent_since_step = False
        self.passes_ended = 0
        self.own_passes = 0  # backward passes since the sums were last complete
        self._passes = 1  # the most of any rank, as they last agreed: see Note [Half wire]
        self._own_factors: list[Any] = []  # by which this rank has scaled single gradients of this step
        self._scalings = 0  # how often user code has scaled gradients of this step
        self.factors_may_differ = False  # between ranks, since user code has scaled gradients
        self._in_flight: deque[Transfer] = deque()
        self._finishing = False  # the backward pass under way sums over the replicas too
        self._before_replicas: deque[GradBucket] = deque()  # sent within the shard group in that pass, and no further
        self._between_replicas: deque[Transfer] = deque()
        self._constants: dict[float, Tensor] = {}
        self._comparison = GroupComparison(self.mesh) if self.mesh.tensor_parallel_size > 1 else None
        self.note_change: Callable[[], None] = lambda: None  # see Note [Fetching]

    def track(self, buckets: list[Bucket], model_order: list[ShardedParam]) -> None:
        """Follows a new layout. Gradients in buckets that have stayed are kept."""
        known = {each.bucket: each for each in self.buckets}
        self.buckets = [known.get(bucket) or GradBucket(bucket) for bucket in buckets if bucket.key.trainable]
        self.gradient_of = {gradient.sharded: gradient for bucket in self.buckets for gradient in bucket.gradients}
        self.gradients = [self.gradient_of[sharded] for sharded in model_order if sharded in self.gradient_of]
        self.params = [gradient.sharded.param for gradient in self.gradients]
        self.frozen_again = []
        for row, gradient in enumerate(self.gradients):
            gradient.row = row
        for index, bucket in enumerate(self.buckets):
            bucket.index = index
            bucket.state = min(bucket.state, SumState.COMPLETE)
            bucket.has_new_terms = True
        self._dtype = torch.float64 if any(each.dtype == torch.float64 for each in self.buckets) else torch.float32
        self._device = torch.device("cpu") if self._context.settings.offload else self.mesh.device
        self.norms = NormTable(self.mesh, len(self.gradients), self._dtype, self._device)
        self._mask_widths = [3 * len(bucket.gradients) + _FLAG_BITS for bucket in self.buckets]
        self._constants.clear()
        self.epoch += 1

    def constant(self, value: float) -> Tensor:
        """Equal constants are one tensor, so that equal factors can be told without reading the device."""
        if value not in self._constants:
            with torch.inference_mode(False):
                self._constants[value] = torch.full((), value, dtype=self._dtype, device=self._device)
        return self._constants[value]

    def base_factor(self, bucket: GradBucket) -> Tensor:
        """See Note [Scale factors]."""
        value = 1 / (bucket.terms * self.loss_scale.scale)
        return self._constants[value] if value in self._constants else self.constant(value)

    def begin_backward(self, finish: bool, insist: bool = False) -> bool:
        """Whether all ranks have met. Each has then cleared its gradients. For `finish` see `agree`."""
        # With uneven data one rank's last micro-batch may be another's middle one, so the labels differ.
        label = "the start of a backward pass" + ("" if finish else " that accumulates")
        passes = self._channel.begin_backward(label, insist, self.own_passes)
        have_met = passes is not None
        self._passes = passes or self._passes
        self._finishing = have_met and finish and self._context.settings.overlap
        return have_met

    def end_backward(self, finish: bool) -> None:
        """Collective."""
        label = "the end of a backward pass" + ("" if finish else " that accumulates")
        self.agree(finish, masks=self._channel.end_backward(label, Masks(self._own_masks, self._mask_widths)))

    def open_staging(self, bucket: GradBucket) -> None:
        if len(self._in_flight) > 1 and not bucket.bucket.storage.full_grad:
            self.await_all_but(1)  # which frees a staging buffer
        bucket.open_staging(self.base_factor(bucket))

    def request_reduce(self, bucket: GradBucket) -> None:
        """If the other ranks do not come, the bucket stays staged, and is sent as they agree at the end of the pass."""
        in_backward = self.phase is GradPhase.IN_BACKWARD  # it decides the wire, so it is part of the request
        self._channel.try_request(Request.REDUCE, 2 * bucket.index + in_backward, "backward")

    def await_all_but(self, count: int) -> None:
        while len(self._in_flight) > count:
            self._in_flight.popleft().wait()

    def await_all(self) -> None:
        self.await_all_but(0)
        while self._between_replicas:
            self._between_replicas.popleft().wait()

    @property
    def is_settled(self) -> bool:
        """Whether `agree` would find nothing to do, as far as this rank can tell."""
        if self.phase is not GradPhase.FINAL:
            return False
        for bucket in self.buckets:
            unchanged = bucket.state is SumState.MEASURED and bucket.present == bucket.summed
            if bucket.present and (bucket.edits or bucket.changed_on_this_rank or not unchanged):
                return False
        return True

    @torch.no_grad()
    def agree(self, finish: bool, in_step: bool = True, masks: list[int] | None = None) -> None:
        """Sends what any rank has left. To `finish` is to sum over the replicas too, and measure. Collective.

        The ranks are not `in_step` when they have come for one rank's request. Some may then have edited gradients that
        the others have not yet, so factors and whole copies are not folded into the shards. `masks` is the union
        of all ranks' `_own_masks`, which is known already as a backward pass ends.
        """
        assert self.phase is not GradPhase.IN_BACKWARD
        in_backward = masks is not None
        self._finishing = False
        self._before_replicas.clear()
        flags = self._adopt_masks(
            self.mesh.control.union(self._own_masks(), self._mask_widths) if masks is None else masks
        )
        unsent = [bucket for bucket, flag in zip(self.buckets, flags, strict=True) if flag & _UNSENT]
        if unsent and self.before_reduce is not None:
            self.before_reduce()
        for bucket in reversed(unsent):
            self._reduce_scatter(2 * bucket.index + in_backward)
        self.await_all()
        unmeasured = []
        for bucket, flag in zip(self.buckets, flags, strict=True):
            bucket.summed &= bucket.present
            if not (finish and bucket.present):
                continue
            if bucket.edits and in_step:
                self._own_factors += [edit.factor for edit in bucket.edits.values() if edit.is_only_scaled]
            if flag & _OVERRIDDEN and not in_step:
                self._require_equal_scalings(bucket)
            if flag & _OVERRIDDEN or (flag & _COPIED and in_step):
                bucket.reopen(self.base_factor(bucket))  # replicas whose edits differ all get the first one's
            elif flag & _PENDING and in_step:
                bucket.rebase(self.base_factor(bucket))
            if bucket.present != bucket.summed and (in_step or bucket.state is SumState.OPEN):
                bucket.zero_pieces(bucket.present & ~bucket.summed)
                bucket.has_new_terms = True
            bucket.changed_on_this_rank = False
            if bucket.state is SumState.OPEN:
                if bucket.has_replicas:
                    self._all_reduce_replicas(bucket, in_backward)
                bucket.state = SumState.COMPLETE
            if bucket.state is not SumState.MEASURED or flag & _UNMEASURED:
                unmeasured.append(bucket)
        self.await_all()
        while self._context.in_transit:  # with offload, sums on their way to the host still hold device memory
            self._context.in_transit.popleft()()
        if unmeasured:
            self.norms.measure(unmeasured, note_overflows=self.loss_scale.enabled)
        if finish:
            self.phase = GradPhase.FINAL
            self.own_passes = 0
        self.note_change()
        self.joint_changes += 1
        if self._comparison is not None:
            self._comparison.require_equal()

    def multiply(self, selection: Selection, by: Tensor | float) -> None:
        """Scales present gradients, through factors alone. It is local, and all ranks must do it alike."""
        self._multiply(selection, by)
        self._scalings += 1
        self.factors_may_differ = True

    def _multiply(self, selection: Selection, by: Tensor | float) -> None:
        assert self.phase is GradPhase.FINAL and not selection.has_repeats
        scalar = by.detach().to(self._device, self._dtype).reshape(()) if isinstance(by, Tensor) else by
        products: dict[int, tuple[Tensor, Tensor]] = {}  # the old factor is kept, so that its id stays its own
        for bucket, mask in selection.masks.items():
            if bucket.present & ~mask:
                for gradient in bucket.gradients_in(mask):
                    edit = bucket.edit_of(gradient)
                    edit.factor = (self.constant(1.0) if edit.factor is None else edit.factor) * scalar
            else:
                if id(bucket.factor) not in products:
                    products[id(bucket.factor)] = bucket.factor, bucket.factor * scalar
                bucket.factor = products[id(bucket.factor)][1]
            for gradient, edit in bucket.edits.items():
                if gradient.bit & mask:
                    for copy in edit.copies:
                        copy.mul_(scalar)

    def count_non_finite(self, selection: Selection) -> Tensor:
        """Nonzero for inf or NaN in a gradient, or in a factor: this rank may have no piece of what it has scaled."""
        count = self.norms.count_non_finite(selection)
        return count + (~torch.stack(self._own_factors).isfinite()).sum() if self._own_factors else count

    def clip_by_norm(self, selection: Selection, max_norm: float) -> None:
        self._multiply(selection, clip_factor(self.norms.total_norm(selection), max_norm))

    def mean_shards(self, buckets: list[GradBucket]) -> Callable[[GradBucket], Tensor]:
        """For optimizers that take no factor: what gives a bucket's shard of the mean gradient, in the masters' dtype.

        The factor is applied in place, except to half shards, in which the mean might underflow.
        """
        one = self.constant(1.0)
        if scaled := [
            each for each in buckets if each.dtype == each.bucket.key.master_dtype and each.factor is not one
        ]:
            self.norms.absorb_factors(scaled)
            for bucket in scaled:
                bucket.shard.mul_(bucket.factor)
                bucket.factor = one

        def mean_shard(bucket: GradBucket) -> Tensor:
            dtype = bucket.bucket.key.master_dtype
            return bucket.shard if bucket.dtype == dtype else bucket.shard.to(dtype).mul_(bucket.factor)

        return mean_shard

    def end_step(self) -> None:
        """The step began with `agree`, in which all ranks together put the user's edits into the shards."""
        self._forget_user_copies()
        for bucket in self.buckets:
            for edit in bucket.edits.values():
                edit.full = None if edit.export is None else edit.export.if_held()
        self.sent_since_step = False

    def drop_user_copies(self) -> None:
        """Puts the user's edits into this rank's shards, whether or not the other ranks have any."""
        for bucket in self.buckets:
            if bucket.edits and any(edit.overrides_shard for edit in bucket.edits.values()):
                with bucket.lock:
                    bucket.changed_on_this_rank = True
                bucket.rebase(self.base_factor(bucket))
        self._forget_user_copies()

    def _forget_user_copies(self) -> None:
        self._own_factors = []
        self._scalings = 0
        for bucket in self.buckets:
            for edit in bucket.edits.values():
                if edit.full is not None:
                    edit.export = Export(edit.full)
                edit.full = edit.piece = edit.main_grad = None

    def abandon(self) -> None:
        """Forgets the gradients, and waits for nothing."""
        self._in_flight.clear()
        self._between_replicas.clear()
        self._before_replicas.clear()
        self._finishing = False
        for bucket in self.buckets:
            bucket.forget_staging()
            bucket.clear(bucket.all)
        torch_private.set_grads(self.params, [None] * len(self.params))
        self.norms.forget_overflows()
        self.phase = GradPhase.FINAL
        self.sent_since_step = False

    def _reduce_scatter(self, request: int) -> None:
        """See `request_reduce`. Collective."""
        bucket = self.buckets[request // 2]
        wire = bucket.wire if request % 2 else bucket.wire_outside_backward
        self.sent_since_step = True
        if len(self._in_flight) > 1:
            self.await_all_but(1)
        self._in_flight.append(bucket.reduce_scatter(self.base_factor(bucket), wire, self._passes))
        if not self._context.settings.overlap:
            self.await_all_but(0)
        elif self._finishing and bucket.has_replicas:
            self._before_replicas.append(bucket)
            # Ranks finish waiting at different times, so choose by queue position. All have awaited this one.
            if (
                len(self._before_replicas) > 2
                and (earlier := self._before_replicas.popleft()) not in self._before_replicas
            ):
                self._start_sum_over_replicas(earlier)

    def _start_sum_over_replicas(self, bucket: GradBucket) -> None:
        if bucket.transfer is not None:
            bucket.transfer.wait()
        self._all_reduce_replicas(bucket, in_backward=True)
        bucket.state = SumState.COMPLETE
        if bucket.staging is not None and bucket.bucket.storage.full_grad:
            bucket.reopen(self.base_factor(bucket))  # a late gradient is being added to this very memory

    def _all_reduce_replicas(self, bucket: GradBucket, in_backward: bool) -> None:
        """Collective. Rounded terms have buffers of their own, so only a few are under way at once."""
        if self._comparison is not None and in_backward:
            self._comparison.sample(bucket)
        wire = bucket.wire if in_backward else bucket.wire_outside_backward
        self._between_replicas.append(bucket.all_reduce_replicas(wire, self._passes))
        while wire != bucket.dtype and len(self._between_replicas) > _BETWEEN_REPLICAS:
            self._between_replicas.popleft().wait()

    def _require_equal_scalings(self, bucket: GradBucket) -> None:
        """Edited pieces can be measured only in the shard, and putting them there folds the factors in. Collective."""
        counts = torch.tensor([self._scalings, -self._scalings], device="cpu")
        if self.mesh.control.maximum(counts).sum():
            raise RanksDiverged(
                f"One rank reads an edited gradient in the bucket of {bucket.gradients[0].sharded.name}, but another "
                "has already scaled its gradients. Read it on all ranks, or before it is edited."
            )

    def _own_masks(self) -> list[int]:
        masks = []
        for bucket in self.buckets:
            count, absent = len(bucket.gradients), bucket.all & ~bucket.present
            masks.append(((absent << count | bucket.present) << count | bucket.used) << _FLAG_BITS | _flags_of(bucket))
        return masks

    def _adopt_masks(self, masks: list[int]) -> list[int]:
        """Settles which gradients are present. Returns each bucket's flags, from any rank."""
        flags = []
        for bucket, packed in zip(self.buckets, masks, strict=True):
            flags.append(packed % 2**_FLAG_BITS)
            count, packed = len(bucket.gradients), packed >> _FLAG_BITS
            used, present, absent = packed & bucket.all, packed >> count & bucket.all, packed >> 2 * count
            if present & absent:
                name = bucket.gradients_in(present & absent)[0].sharded.name
                raise RanksDiverged(
                    f"The gradient of {name} was cleared or replaced on some ranks only. Each holds a part of it, so "
                    "call zero_grad, and set `.grad`, on all ranks alike."
                )
            bucket.present = present | used
            bucket.used = 0
        return flags


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """As in torch's `clip_grad_norm_`."""
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


def _flags_of(bucket: GradBucket) -> int:
    flags = 0 if bucket.staging is None else _UNSENT
    if bucket.present:
        if bucket.state is not SumState.MEASURED:
            flags |= _UNMEASURED
        if bucket.present & ~bucket.summed:
            flags |= _PENDING
        if bucket.changed_on_this_rank:
            flags |= _OVERRIDDEN
        for edit in bucket.edits.values():
            flags |= (_OVERRIDDEN if edit.main_grad_is_edited else 0) | (0 if edit.full is None else _COPIED)
            flags |= 0 if edit.factor is None else _PENDING
    return flags
