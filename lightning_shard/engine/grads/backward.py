"""Follows autograd through a backward pass, and hands each bucket to the reducer when its last gradient has come.

A parameter costs one hook, which only counts down. It runs just before autograd accumulates the gradient, so a bucket
that it completes is staged at the next hook, or at the end of the pass. By then the user's own hooks have run too.

Note [Local passes]
Under a Trainer, DDP averages only the backward passes that Lightning runs. A plain `loss.backward()`, as for saliency
or an adversarial example, leaves each rank its own gradient. Such a pass is left to autograd here too. Its result is an
ordinary tensor in `.grad`, which counts as assigned if it is still there at the next backward pass or step.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_shard._compat import torch_private
from lightning_shard._compat.torch_private import backward_id
from lightning_shard.engine.comm.control import Masks
from lightning_shard.engine.grads.main_grad import GradBucket, Gradient
from lightning_shard.engine.grads.reducer import GradPhase, Reducer
from lightning_shard.engine.grads.slots import GradSlots
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.params.weights import Weights

OWN_HOOKS = 1  # on each parameter
_OPEN_BUCKETS = 3  # of the largest size: gradients that never come must not keep any number of buckets waiting
_NOT_SCALED = (
    "In fp16 the loss must be scaled before backward: call `optimizer.scale(loss).backward()`, "
    "or `self.manual_backward(loss)` in a LightningModule."
)


class Backward:
    """All ranks meet as a backward pass begins and ends, so each has cleared its gradients before any is sent."""

    def __init__(self, weights: Weights, reducer: Reducer, slots: GradSlots, replan: Callable[[], None]) -> None:
        """`replan` lays out anew whatever has been unfrozen."""
        self._weights = weights
        self._reducer = reducer
        self._slots = slots
        self._replan = replan
        self._control = weights.mesh.control
        self._settings = weights.context.settings
        self._loss_scale = reducer.loss_scale
        self._streams = weights.mesh.streams  # see Note [Model streams]
        self.synchronise = True
        self.plain_passes_are_local = False  # see Note [Local passes]
        self._local_id: int | None = None  # of the last such pass
        self._loss_is_scaled = self._in_run = False
        self._final_until_step = False  # all ranks know that no user code can touch the gradients before the step
        self._passes = 0
        self._backward_id: int | None = None  # of the autograd pass that is being followed
        self._end_callback: weakref.ref[Any] | None = None
        self._sends_when_full = False
        self._owes_a_start = False  # this rank has gone on into the pass without meeting the others
        self._expected: dict[GradBucket, int] = {}  # masks: what each bucket waits for in this pass
        self._waiting: dict[GradBucket, int] = {}  # the buckets that have had a gradient, and what each still lacks
        self._complete: GradBucket | None = None
        self._epoch = -1
        self._open_limit = 0
        self._gradients: list[Gradient | None] = []  # for each of the model's parameters
        self._versions_of_hooked: dict[ShardedParam, int] = {}
        self._handles: list[RemovableHandle] = []

    def watch_parameters(self) -> None:
        """Frozen parameters are watched too, as they may be unfrozen at any time."""
        for index, param in enumerate(self._weights.params):
            if param.is_floating_point():
                required = param.requires_grad
                param.requires_grad_(True)
                self._handles.append(param.register_hook(partial(on_gradient, weakref.ref(self), index)))
                param.requires_grad_(required)

    def unwatch_parameters(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        previous = self.synchronise
        self.synchronise = False
        try:
            yield
        finally:
            self.synchronise = previous

    def scale(self, loss: Tensor) -> Tensor:
        if not self._loss_scale.enabled:
            return loss
        scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._loss_scale.scale
        if scaled.requires_grad:
            scaled.register_hook(partial(_on_scaled_loss, weakref.ref(self)))
        return scaled

    def run(self, backward: Callable[[], Any], always: bool = True) -> None:
        """Runs the backward of a scaled loss. With `always`, this rank takes part even if it gets no gradient."""
        self._recover_from_failed_pass()
        passes = self._passes
        self._in_run = True
        try:
            backward()
        finally:
            self._in_run = False
        if always and passes == self._passes:
            self._begin()
            self._end()

    def target(self, sharded: ShardedParam) -> tuple[Tensor, bool] | None:
        """For fused layers: where to add the gradient, and whether to overwrite. Valid until the next call here."""
        if backward_id() != self._backward_id and not self._enter():
            return None
        gradient = self._reducer.gradient_of.get(sharded) or _unfrozen_too_late(sharded)
        self._open_staging(gradient.bucket)
        return gradient.bucket.target(gradient)

    def add_to_shard(self, sharded: ShardedParam, terms: Tensor) -> None:
        """For a stack of experts, whose gradient has been summed where its shard lies. See Note [Experts]."""
        if backward_id() != self._backward_id:
            self._enter()
        bucket = (self._reducer.gradient_of.get(sharded) or _unfrozen_too_late(sharded)).bucket
        self._streams.order()
        bucket.add_to_shard(terms, self._reducer.base_factor(bucket))
        self._streams.order()

    def stage(self, sharded_params: list[ShardedParam], grads: Sequence[Tensor | None]) -> bool:
        """Adds gradients that autograd has not accumulated, if their parameters are all in one bucket."""
        if backward_id() != self._backward_id and not self._enter():
            return False
        first = self._reducer.gradient_of.get(sharded_params[0])
        if first is None:
            return False
        members = first.bucket.bucket.sharded_params
        if sharded_params != members:
            by_param = dict(zip(sharded_params, grads, strict=True))
            grads = list(map(by_param.pop, members, repeat(None)))
            if by_param:  # they have been laid out anew since the forward pass
                return False
        if any(map(is_not, grads, repeat(None))):
            self._open_staging(first.bucket)
            first.bucket.stage(grads)
        return True

    def _open_staging(self, bucket: GradBucket) -> None:
        self._streams.order()
        if self._complete is not None:
            self._flush(self._complete)
        if bucket not in self._waiting:
            self._open(bucket)
        if bucket.staging is None:
            self._reducer.open_staging(bucket)
            self._streams.order()

    def finalize(self, label: str, last: bool = False) -> None:
        """Afterwards all ranks have the same, complete gradients, whatever was cleared, assigned or held back.

        With `last` on all ranks, no user code runs from here to the step, so later calls need no rendezvous.
        """
        reducer, weights = self._reducer, self._weights
        if self._final_until_step and not self._changed_since_finalize():
            return
        self._recover_from_failed_pass()
        if reducer.phase is GradPhase.IN_BACKWARD:
            raise RuntimeError("An optimizer cannot step during backward, while gradients are being summed.")
        weights.require_intact()
        weights.pending.wait_for_all()
        self._replan()
        # Nothing is changed before this rendezvous, as another rank may still be reading gradients.
        unsettled = not (reducer.is_settled and self._slots.are_untouched)

        def own() -> list[int]:
            return [unsettled, weights.local_writes.exist, reducer.factors_may_differ, not last]

        any_unsettled, edited, scaled, goes_on = self._control.meet(label, masks=Masks(own, [1] * 4))[1]
        reducer.factors_may_differ = bool(scaled)
        self._final_until_step = not (goes_on or scaled)
        if edited:
            weights.settle_writes(absorb=True)
        if any_unsettled:
            self._slots.adopt()
            self._stage_leftovers(leave_hooked=False)
            self._control.rendezvous(label)
            reducer.agree(finish=True)
            self._slots.install_proxies(agreed=True)

    def finalize_for_step(self, label: str) -> None:
        if self._local_id is not None and not self._passes and self._loss_scale.enabled:
            raise RuntimeError(_NOT_SCALED)  # the model is being trained on local passes alone
        self.finalize(label)
        self._final_until_step = False

    def _changed_since_finalize(self) -> bool:
        """A wrapper around the step's closure is user code that the caller of `finalize` cannot know of."""
        reducer = self._reducer
        return reducer.factors_may_differ or not (reducer.is_settled and self._slots.are_untouched)

    def abandon(self) -> None:
        """After an exception: forgets the gradients, and waits for nothing."""
        self._forget_pass()
        self._final_until_step = False
        self._slots.forget()
        self._reducer.abandon()

    def _enter(self) -> bool:
        """Called from inside an autograd pass that accumulates gradients. It may be nested in one that is under way.

        Returns whether the pass is followed: see Note [Local passes].
        """
        self._recover_from_failed_pass()
        if self._reducer.phase is not GradPhase.IN_BACKWARD:
            is_plain = not (self._loss_is_scaled or self._in_run)
            if is_plain and self.plain_passes_are_local:
                if self._local_id != backward_id():
                    self._local_id = backward_id()
                    self._slots.make_local(self._reducer.gradients)
                return False
            if is_plain and self._loss_scale.enabled:
                raise RuntimeError(_NOT_SCALED)
            self._begin()
            torch_private.at_end_of_backward(self._new_end_callback())
        self._backward_id = backward_id()
        return True

    def _communicates(self) -> bool:
        return self._settings.shards_gradients or (self.synchronise and self._reducer.before_reduce is None)

    @torch_private.never_compiled
    def _begin(self) -> None:
        reducer = self._reducer
        self._replan()
        hooked = self._slots.find_hooked()
        communicates = self._communicates()
        reducer.own_passes += 1
        self._owes_a_start = communicates and not reducer.begin_backward(finish=self.synchronise)
        if not communicates:
            self._weights.channel.let_others_catch_up()
        self._final_until_step = False
        self._slots.adopt(hooked)
        if reducer.factors_may_differ:
            reducer.factors_may_differ = any(map(attrgetter("present"), reducer.buckets))
        reducer.drop_user_copies()
        reducer.norms.forget_overflows()
        reducer.phase = GradPhase.IN_BACKWARD
        self._passes += 1
        self._sends_when_full = communicates and (self._settings.overlap or self._settings.shards_gradients)
        self._versions_of_hooked = {each.sharded: torch_private.version_of(each.sharded.param) for each in hooked}
        # Gradients that this rank has never had are not waited for. Should one come late, its bucket is sent again.
        self._expected = {bucket: bucket.ever_used or bucket.all for bucket in reducer.buckets}
        for gradient in reducer.frozen_again:
            self._expected[gradient.bucket] &= ~gradient.bit
        if self._epoch != reducer.epoch:
            self._epoch = reducer.epoch
            self._gradients = list(map(reducer.gradient_of.get, self._weights.sharded_params))
            self._open_limit = _OPEN_BUCKETS * max((bucket.bucket.size for bucket in reducer.buckets), default=0)

    def _open(self, bucket: GradBucket) -> None:
        size = bucket.bucket.size
        for other in self._waiting:
            size += other.bucket.size
        while size > self._open_limit and self._waiting:
            oldest = next(iter(self._waiting))
            size -= oldest.bucket.size
            self._flush(oldest, send=self._settings.shards_gradients)
        self._waiting[bucket] = self._expected[bucket]

    def _flush(self, bucket: GradBucket, send: bool = True) -> None:
        """Stages what autograd has left for the bucket, and sends it on."""
        del self._waiting[bucket]
        self._complete = None
        self._stage(bucket, leave_hooked=not self.synchronise)
        if send and self._sends_when_full and bucket.staging is not None:
            if self._owes_a_start:
                self._owes_a_start = not self._reducer.begin_backward(finish=self.synchronise)
            if not self._owes_a_start:
                self._reducer.request_reduce(bucket)
        self._streams.order()

    def _stage(self, bucket: GradBucket, leave_hooked: bool) -> None:
        grads = self._slots.take(bucket, leave_hooked)
        if any(map(is_not, grads, repeat(None))):
            if bucket.staging is None:
                self._reducer.open_staging(bucket)
            bucket.stage(grads)

    def _stage_leftovers(self, leave_hooked: bool) -> None:
        """Of buckets that never became complete, and tensors that the user has put into `.grad`.

        Any rank may have none, so at stages 2 and 3 a rendezvous follows, in which the others serve its requests.
        """
        for bucket in self._slots.buckets_with_tensors():
            self._stage(bucket, leave_hooked)
            if self._settings.shards_gradients and bucket.staging is not None:
                self._reducer.request_reduce(bucket)

    def _new_end_callback(self) -> Callable[[], None]:
        callback = partial(self._end_unless_nested)
        self._end_callback = weakref.ref(callback)
        return callback

    def _end_unless_nested(self) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of the real one.
        outer = torch_private.running_node()
        if outer is None:
            self._end()
            return
        callback = self._new_end_callback()

        def hand_over(*_: Any) -> None:
            handle.remove()
            torch_private.at_end_of_backward(callback)

        handle = outer.register_hook(hand_over)

    @torch_private.never_compiled
    def _end(self) -> None:
        reducer = self._reducer
        assert reducer.phase is GradPhase.IN_BACKWARD
        self._refuse_steps_in_hooks()
        self._streams.order()
        if self._owes_a_start:
            self._owes_a_start = not reducer.begin_backward(finish=self.synchronise, insist=True)
        if self._complete is not None:
            self._flush(self._complete)
        self._stage_leftovers(leave_hooked=not self.synchronise)
        reducer.phase = GradPhase.LOCAL
        self._forget_pass()
        communicates = self._communicates()
        if communicates:
            reducer.end_backward(finish=self.synchronise)
        self._slots.install_proxies(agreed=communicates)
        self._weights.end_pass()
        self._streams.end_pass()
        if not communicates:
            reducer.note_change()
        reducer.passes_ended += 1
        self._slots.access.renew_exports()

    def _forget_pass(self) -> None:
        self._backward_id = self._end_callback = self._complete = None
        self._waiting = {}
        self._loss_is_scaled = False

    def _recover_from_failed_pass(self) -> None:
        """Autograd drops its callback when a backward pass raises. The caller has caught the error, and goes on."""
        if self._end_callback is not None and self._end_callback() is None:
            if self._control.network.failure is None:
                self._reducer.await_all()  # the other ranks' buffers must not be left half sent
            is_scaled = self._loss_is_scaled
            self.abandon()
            self._loss_is_scaled = is_scaled

    def _refuse_steps_in_hooks(self) -> None:
        for sharded, version in self._versions_of_hooked.items():
            if torch_private.version_of(sharded.param) != version:
                raise step_in_backward_refusal(sharded.name)


def step_in_backward_refusal(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} is updated during backward, from one rank's gradient, before the ranks' gradients are averaged. "
        "Remove the hook, and give the parameter to an ordinary optimizer: stage 2 frees gradients in backward anyway."
    )


def _unfrozen_too_late(sharded: ShardedParam) -> Any:
    raise RuntimeError(f"{sharded.name} was unfrozen during backward. Unfreeze it before the forward pass.")


@torch_private.never_compiled
def on_gradient(reference: weakref.ref[Backward], index: int, grad: Tensor | None) -> None:
    """The reference is weak, as the garbage collector cannot see through autograd's hooks."""
    backward = reference()
    if backward is None:
        return
    if backward_id() != backward._backward_id:
        if torch_private.grad_destination(torch_private.running_node()) != "accumulated":
            return  # `torch.autograd.grad`
        if not backward._enter():
            return
    if backward._streams.current_id() != backward._streams.only_id:  # which spares each parameter a call
        backward._streams.order()
    if backward._complete is not None:
        backward._flush(backward._complete)
    gradient = backward._gradients[index]
    if gradient is None:
        sharded = backward._weights.sharded_params[index]
        if sharded.param.requires_grad:
            _unfrozen_too_late(sharded)
        return
    bucket, waiting = gradient.bucket, backward._waiting
    if grad is None and not bucket.staged & gradient.bit:
        return  # it was linked with others, but not used in this graph
    if bucket not in waiting:
        backward._open(bucket)
    waiting[bucket] = lacking = waiting[bucket] & ~gradient.bit
    if not lacking:
        backward._complete = bucket


def _on_scaled_loss(reference: weakref.ref[Backward], grad: Tensor) -> None:
    backward = reference()
    if backward is not None:
        backward._loss_is_scaled = True
