"""`main_grad`: where a bucket's gradients are summed, over micro-batches and then over ranks.

Backward writes a bucket's gradients to its *staging* buffer. A reduce-scatter then adds every rank's values into the
owners' shards.

Note [Scale factors]
A shard holds raw sums. Multiply it by the bucket's `factor` to get the mean gradient. The factor starts at the *base*,
1 / (ranks x loss scale), and clipping by norm multiplies only the factor. The update applies it as it reads the shard,
so unscaling and clipping cost no pass over memory. To *rebase* is to fold the factor, and whatever the user has done to
single gradients, into the shard, so that it holds raw sums again and more can be added.

Note [Gradient memory]
A shard has memory from its first sum until its bucket is cleared, and at stage 1 that goes for the whole gradient. Its
views stay valid meanwhile, but reading one without memory would crash. So `shard` and `pieces` exist only while they
can be used, and whoever keeps views of its own reads `shard` before it uses them, and checks that it is the same.

Note [Masks]
What may differ between a bucket's parameters is kept in integers with one bit for each, so that the usual step, in
which they are all alike, handles a bucket at a time.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.collectives import Shards, Transfer
from lightning_shard.engine.comm.pool import Workspace
from lightning_shard.engine.grads.host_shard import HostShard
from lightning_shard.engine.grads.user_edit import UserEdit
from lightning_shard.engine.params.bucket import Bucket, ShardedParam
from lightning_shard.engine.plan.footprint import wire_dtype_of
from lightning_shard.kernels.accumulate import accumulate, accumulate_many, try_copy_many
from lightning_shard.kernels.host import upload
from lightning_shard.kernels.norms import squared_norms


class SumState(IntEnum):
    """How far a bucket's sum has come. It is the same on all ranks whenever they have agreed.

    ```
    OPEN -> COMPLETE -> MEASURED     at the end of a backward pass that synchronises
    MEASURED -> COMPLETE             when the shard is rebased
    any -> OPEN                      when more is added
    ```
    """

    OPEN = 0  # summed within the shard group, at most
    COMPLETE = 1  # summed over the replicas too
    MEASURED = 2  # and its norms are in the table


class Gradient:
    """Names one parameter's gradient. Its state is in its bucket's masks."""

    def __init__(self, sharded: ShardedParam, bucket: GradBucket, position: int) -> None:
        self.sharded = sharded
        self.bucket = bucket
        self.position = position
        self.bit = 1 << position
        self.row = 0  # in the table of norms
        self.reference = weakref.ref(self)  # for its proxies, since the garbage collector cannot see through `.grad`
        self.proxy: Callable[[], Tensor | None] = type(None)  # a weak reference to what `param.grad` was last set to


class _WhenUsable:
    """Stands behind an attribute of `GradBucket` that is there only while it can be used."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, bucket: GradBucket | None, owner: type) -> Any:
        if bucket is None:
            return self
        bucket.await_host_shard()
        return vars(bucket)[self._name]


class GradBucket:
    """A bucket's gradients. See Note [Gradient memory]."""

    shard: Tensor = _WhenUsable()  # type: ignore[assignment]
    pieces: list[Tensor] = _WhenUsable()  # type: ignore[assignment]
    factor: Tensor  # see Note [Scale factors]

    def __init__(self, bucket: Bucket) -> None:
        assert bucket.key.grad_dtype is not None
        self.bucket = bucket
        self.dtype = bucket.key.grad_dtype
        self.mesh = bucket.mesh
        self.index = 0  # among the model's gradient buckets
        self.has_replicas = self.mesh.size(bucket.replica_axes) > 1
        self.terms = self.mesh.shards * self.mesh.size(bucket.replica_axes)
        self.gradients = [Gradient(sharded, self, position) for position, sharded in enumerate(bucket.sharded_params)]
        self.params = [sharded.param for sharded in bucket.sharded_params]
        self.lock = threading.RLock()  # keeps the server's thread out while this rank alone changes or frees the shard
        self.holds_device_memory = False
        self.state = SumState.OPEN
        self.staging: Tensor | None = None
        self.transfer: Transfer | None = None
        self.edits: dict[Gradient, UserEdit] = {}
        self.has_new_terms = False  # since its norms were last measured
        self.was_brought_back = False  # its shard has been used after `release(keep_on_host=True)`
        self.changed_on_this_rank = False  # since the ranks last agreed

        # See Note [Masks].
        self.all = (1 << len(self.gradients)) - 1
        self.present = 0  # the ranks have agreed that there is a gradient
        self.used = 0  # this rank has added to it since they last agreed
        self.ever_used = 0
        self.staged = 0  # its part of the staging buffer holds values
        self.summed = 0  # its piece holds values. A gradient that is present and not summed is zero.
        self.shown = 0  # its proxy stands for it
        self.has_graph = 0  # it came from `backward(create_graph=True)`

        self.wire = wire_dtype_of(bucket.key, bucket.context.settings)
        # What is sent there may have been assigned to `.grad`, and so is rounded only on request.
        self.wire_outside_backward = self.wire if bucket.context.settings.reduce_dtype else self.dtype
        self._summed_over_replicas_at = -1  # in updates of the weights, which all ranks count alike
        self._has_dtensors = any(sharded.is_dtensor for sharded in bucket.sharded_params)
        self._workspace: Workspace | None = None  # at stage 1 there is none: the whole gradient is its own staging
        self._views: list[Tensor] = []  # of the staging buffer
        self._padding: list[Tensor] = []  # the rest of it, if that must be zeroed before it is sent
        self._memory: Workspace | None = None  # of the shard, unless that is on the host
        self._host_shard: HostShard | None = None
        self._kept_on_host: Tensor | None = None  # the values of a released shard
        self._shard_and_pieces: tuple[Tensor, list[Tensor]]

    def clear(self, mask: int) -> None:
        """Nothing is zeroed: the first write afterwards overwrites."""
        keep = ~mask
        with self.lock:
            self.present &= keep
        self.used &= keep
        self.staged &= keep
        self.summed &= keep
        self.shown &= keep
        self.has_graph &= keep
        if self.edits:
            self.edits = {gradient: edit for gradient, edit in self.edits.items() if gradient.bit & keep}
        if not (self.present or self.used or self.staged or self.summed):
            self._kept_on_host = None
            if self.holds_device_memory:
                self.release()

    def release(self, keep_on_host: bool = False) -> None:
        """Gives the shard's memory back. Sums that have not been cleared can no longer be read, or added to.

        With `keep_on_host` they can: their next use brings them back.
        """
        assert self._memory is not None
        if self.transfer is not None:
            self.transfer.wait()
        if keep_on_host:
            self._kept_on_host = self.shard.to("cpu", copy=True)
        if self._workspace is None:
            self.staging = None
        with self.lock:
            del self.shard, self.pieces
            self.holds_device_memory = False
        # Under a whole cut the user's optimizer gets views of the shard, and may have kept one.
        if self.bucket.key.whole_cut or not self._memory.release():
            self._forget_memory()

    def piece_to_serve(self, gradient: Gradient) -> Tensor:
        """For the server's thread, with the lock held. It changes nothing here."""
        if self._host_shard is not None:
            self._host_shard.synchronize()
        elif self._kept_on_host is not None:
            self.was_brought_back = True
            return gradient.sharded.piece_of(self._kept_on_host)
        elif not self.holds_device_memory:
            raise self._released_too_early()
        return self._shard_and_pieces[1][gradient.position]

    def terms_to_serve(self, gradient: Gradient) -> tuple[int, Tensor] | None:
        """As `piece_to_serve`, of a sum that may be open: what this rank adds to it, and from which element on."""
        if self.staging is not None and self._workspace is None:
            return (0, gradient.sharded.run(self.staging)) if self.staged & gradient.bit else None
        if self.summed & gradient.bit and (self.state is SumState.OPEN or self.bucket.is_first_replica):
            return gradient.sharded.piece.start, self.piece_to_serve(gradient)
        return None

    def await_host_shard(self) -> None:
        """With offload the host waits here for its copy. Any other shard that is missing has been released."""
        if self._host_shard is None:
            self._bring_back()
            return
        if self.transfer is not None:
            self.transfer.wait()
        self._host_shard.synchronize()
        self.shard, self.pieces = self._shard_and_pieces

    def norms_of_host_shard(self) -> Tensor:
        """`squared_norms` of its pieces, on the device."""
        if self._host_shard is not None and (norms := self._host_shard.norms) is not None:
            return norms
        norms = squared_norms(self.pieces)
        return upload(norms, norms.dtype, self.mesh.device)

    def open_staging(self, base: Tensor) -> None:
        if self.transfer is not None:
            self.transfer.wait()
        if self.summed and not self.holds_device_memory and self._host_shard is None:
            self._bring_back()
        if not self._views:
            self._allocate(base)
        elif self._workspace is not None:
            self._workspace.acquire()
        if self._workspace is not None:
            self.staging = self._workspace.flat
            return
        # Stage 1 sums in place. What has been summed so far stays in the shard, and so counts once.
        if not self.holds_device_memory:
            self._acquire_shard()
        if self.summed or self.edits:
            self.reopen(base)
        self.factor = base
        self.state = SumState.OPEN
        self.staging = self._shards.flat
        self.staged = self.summed
        if self.summed:
            self.staging[: self.bucket.own.start].zero_()
            self.staging[self.bucket.own.stop :].zero_()

    def forget_staging(self) -> None:
        """After an exception: see Note [Buffer lifetime]."""
        if self.staging is not None or self.transfer is not None:
            self._forget_memory()
        self.staging = self.transfer = None
        self.bucket.context.in_transit.clear()

    def target(self, gradient: Gradient) -> tuple[Tensor, bool]:
        """Where to add this rank's gradient, and whether to overwrite what is there."""
        assert self.staging is not None
        overwrite = not self.staged & gradient.bit
        self._note_staged(gradient.bit)
        return self._views[gradient.position], overwrite

    def stage(self, grads: Sequence[Tensor | None]) -> None:
        """Adds this rank's gradients, one or None for each parameter, to the staging buffer."""
        assert self.staging is not None
        # The usual case, with no look at any tensor. torch refuses a gradient that is missing or sparse.
        if not (self.staged or self._has_dtensors or torch.is_grad_enabled()) and try_copy_many(self._views, grads):
            self.staged = self.used = self.ever_used = self.all
            return
        first: tuple[list[Tensor], list[Tensor]] = ([], [])
        later: tuple[list[Tensor], list[Tensor]] = ([], [])
        mask = 0
        for gradient, view, grad in zip(self.gradients, self._views, grads, strict=True):
            if grad is None:
                continue
            mask |= gradient.bit
            if grad.requires_grad:
                self.has_graph |= gradient.bit
                grad = grad.detach()
            if gradient.sharded.is_dtensor:
                grad = gradient.sharded.local_part(grad)
            gradient.sharded.checked(grad)
            if grad.layout is not torch.strided:
                (view if self.staged & gradient.bit else view.zero_()).add_(grad.to(self.dtype))
                continue
            targets, sources = later if self.staged & gradient.bit else first
            targets.append(view)
            sources.append(grad)
        if first[0]:
            accumulate_many(*first, overwrite=True)
        if later[0]:
            accumulate_many(*later, overwrite=False)
        self._note_staged(mask)

    def reduce_scatter(self, base: Tensor, wire: torch.dtype, passes: int) -> Transfer:
        """Starts the sum over the shard group. Collective: a rank sends zeros for what it has not staged."""
        if self.staging is None:
            self.open_staging(base)
        elif self.transfer is not None:
            self.transfer.wait()
        in_place, overwrite, host = self._workspace is None, not self.summed, self._host_shard
        if host is None and not self.holds_device_memory:
            self._acquire_shard()
        if overwrite and not self.edits:
            self.factor = base
            self.state = SumState.OPEN
        else:
            self.reopen(base)
            overwrite = not self.summed
        if self.staged != self.all:
            torch._foreach_zero_([self._views[gradient.position] for gradient in self.gradients_in(~self.staged)])
        if self._padding:
            torch._foreach_zero_(self._padding)
        if not (in_place or overwrite):
            self.zero_pieces(self.all & ~self.summed)
        self.staging = None
        self.staged = 0
        self.summed = self.all
        self.has_new_terms = True
        into = None if in_place else self.shard if host is None else self._sum_on_device(with_values=not overwrite)
        is_on_its_way_up = host is not None and not overwrite
        self.transfer = collectives.reduce_scatter(
            self.mesh,
            self._shards,
            into=into,
            overwrite=overwrite,
            wire=wire,
            terms=passes if in_place else 1,
            release=None if self._workspace is None or is_on_its_way_up else self._workspace.release,
            name=self.bucket.name,
        )
        if host is not None:
            self.transfer.afterwards.insert(0, host.wait)
        self.transfer.afterwards.append(partial(self._finish_transfer, into))
        return self.transfer

    def add_to_shard(self, terms: Tensor, base: Tensor) -> None:
        """Adds the rows, each of the shard's size, with no transfer. Only for a bucket of one parameter at stage 3."""
        if not self._views:
            self._allocate(base)
            self._workspace.release()  # type: ignore[union-attr]
        elif self.transfer is not None:
            self.transfer.wait()
        if self._host_shard is None and not self.holds_device_memory:
            if self.summed:
                self._bring_back()
            self._acquire_shard()
        self.reopen(base)
        overwrite = not self.summed
        sums = self.shard if self._host_shard is None else self._sum_on_device(with_values=not overwrite)
        if self._host_shard is not None:
            self._host_shard.wait()
        for number, term in enumerate(terms):
            accumulate(sums, term, overwrite=overwrite and not number)
        if self._host_shard is not None:
            self._host_shard.to_host(sums)
        self.summed = self.used = self.all
        self.has_new_terms = True
        self.changed_on_this_rank = True  # so a replica that has added nothing opens its sum too

    def all_reduce_replicas(self, wire: torch.dtype, passes: int) -> Transfer:
        """Starts the sum over the replicas. Collective.

        A second sum within one step carries the first, which a half wire would round each time, so it travels whole.
        """
        assert self.state is SumState.OPEN
        bucket, step = self.bucket, self.gradients[0].sharded.source.updates
        is_first = self._summed_over_replicas_at != step
        self._summed_over_replicas_at = step
        sums = self.shard if self._host_shard is None else self._sum_on_device(with_values=True)
        if self._host_shard is not None:
            self._host_shard.wait()
        if is_first and wire != self.dtype:
            by_request = bucket.context.settings.reduce_dtype is not None
            transfer = collectives.all_reduce_on_half_wire(
                self.mesh, sums, bucket.replica_axes, wire, passes * self.mesh.shards, by_request, bucket.name
            )
        else:
            transfer = collectives.all_reduce(self.mesh, sums, bucket.replica_axes, bucket.name)
        transfer.afterwards.append(partial(self._finish_transfer, sums))
        self.transfer = transfer
        if self._host_shard is not None:
            self._host_shard.note_in_transit(transfer.wait)  # or the device might hold all shards at once
        return transfer

    def reopen(self, base: Tensor) -> None:
        """Makes the shard a raw sum over its own shard group again, so that more can be added."""
        if self.transfer is not None:
            self.transfer.wait()
        with self.lock:
            self.rebase(base)
            if self.state is not SumState.OPEN and self.summed and not self.bucket.is_first_replica:
                self.shard.zero_()  # the first replica's copy of the sum counts for all
            self.state = SumState.OPEN

    def rebase(self, base: Tensor) -> None:
        """See Note [Scale factors]."""
        if self.summed and self.factor is not base:
            self.shard.mul_(self.factor / base)
        self.factor = base
        for gradient, edit in self.edits.items():
            piece, sharded = self.pieces[gradient.position], gradient.sharded
            if edit.overrides_shard:
                mean = edit.piece if edit.full is None else sharded.piece_of_local(sharded.local_part(edit.full))
                piece.copy_(mean.to(base) / base)  # type: ignore[union-attr]
                if self.state is SumState.OPEN and not self.bucket.is_first_replica:
                    piece.zero_()  # the sum over the replicas is still to come, and the first one's copy counts for all
                self.summed |= gradient.bit
                edit.clean_version = 0 if edit.main_grad is None else torch_private.version_of(edit.main_grad)
            elif edit.factor is not None:
                piece.mul_(edit.factor)
            edit.factor = None
        if self.state is SumState.MEASURED:
            self.state = SumState.COMPLETE

    def zero_pieces(self, mask: int) -> None:
        if mask:
            torch._foreach_zero_([self.pieces[gradient.position] for gradient in self.gradients_in(mask)])
            self.summed |= mask

    def edit_of(self, gradient: Gradient) -> UserEdit:
        return self.edits.setdefault(gradient, UserEdit())

    def gradients_in(self, mask: int) -> list[Gradient]:
        return [gradient for gradient in self.gradients if gradient.bit & mask]

    def _note_staged(self, mask: int) -> None:
        self.staged |= mask
        self.used |= mask
        self.ever_used |= mask

    def _allocate(self, base: Tensor) -> None:
        bucket, device = self.bucket, self.mesh.device
        staging, size = Workspace(bucket.size, self.dtype, device), bucket.layout.shard_size(self.mesh.shard)
        self._shards = Shards(staging.flat, bucket.layout.bounds, self.mesh.shard)
        self._views = [sharded.view(staging.flat) for sharded in bucket.sharded_params]
        if collectives.nccl_checks_for_nan():
            self._padding = [staging.flat[gap] for gap in bucket.layout.gaps()]
        if bucket.storage.full_grad:
            self._memory = staging
            shard = self._shards.own
        elif bucket.storage.on_host:
            self._workspace = staging
            shard = bucket.state_pool.allocate(size, self.dtype)
            self._host_shard = HostShard(
                shard, [each.span for each in bucket.sharded_params], device, bucket.context.in_transit
            )
        else:
            self._workspace = staging
            self._memory = Workspace(size, self.dtype, device)
            shard = self._memory.flat
        self._shard_and_pieces = shard, [sharded.piece_of(shard) for sharded in bucket.sharded_params]
        self.factor = base
        if self._memory is not None:
            (self.shard, self.pieces) = self._shard_and_pieces
            self.holds_device_memory = True

    def _acquire_shard(self) -> None:
        assert self._memory is not None
        self._memory.acquire()
        self.shard, self.pieces = self._shard_and_pieces
        self.holds_device_memory = True

    def _forget_memory(self) -> None:
        """Leaves it to whatever still uses it."""
        self._workspace = self._memory = self._host_shard = None
        self._views = []
        self.holds_device_memory = False
        self._padding = []
        for name in ("shard", "pieces", "_shard_and_pieces", "_shards"):
            vars(self).pop(name, None)

    def _sum_on_device(self, with_values: bool) -> Tensor:
        assert self._host_shard is not None
        vars(self).pop("shard", None), vars(self).pop("pieces", None)
        return self._host_shard.to_device(with_values)

    def _finish_transfer(self, sums: Tensor | None) -> None:
        self.transfer = None
        if self._workspace is not None and self.staging is None:
            self._workspace.release()
        if self._host_shard is not None:
            self._host_shard.to_host(sums)  # type: ignore[arg-type]

    def _bring_back(self) -> None:
        if self._kept_on_host is None:
            raise self._released_too_early()
        if self._memory is None:
            with torch.inference_mode(False):
                self._allocate(self.factor)
        else:
            self._acquire_shard()
        self.shard.copy_(self._kept_on_host)
        self._kept_on_host = None
        self.was_brought_back = True

    def _released_too_early(self) -> RuntimeError:
        return RuntimeError(
            f"The last step's gradient of {self.gradients[0].sharded.name} is used in training_step, or just before. "
            "Its memory has been freed, since nothing used it there in the first steps of this fit. Use gradients in "
            "on_before_optimizer_step or on_train_batch_end, or keep them by defining on_before_zero_grad, even empty."
        )
