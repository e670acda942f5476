"""torch's Adam and AdamW, run by the fused kernel on moments that are flat for each bucket.

`optimizer.state` holds sharded tensors on the flat moments, so it reads and edits as usual. Neighbouring parameters of
one group and step count are updated as one span, padding included; the padding's values are never read.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from lightning_shard.engine.grads.main_grad import GradBucket, Gradient
from lightning_shard.engine.params.bucket import Bucket
from lightning_shard.engine.params.weights import Publish
from lightning_shard.engine.update import offload
from lightning_shard.engine.update.kinds import UNFUSED_ADAM_OPTIONS
from lightning_shard.engine.update.shard import OptimizerShard, Work
from lightning_shard.engine.update.state_values import StateTable, piece_of
from lightning_shard.kernels.adamw import adamw_update
from lightning_shard.kernels.host import Flag

# Each launch costs the host time, so there are two waves. The first gives the link work while the rest is updated.
_FIRST_WAVE = 1 / 4
_KEYS = ("step", "exp_avg", "exp_avg_sq")


def fused_adam_serves(shard: OptimizerShard, work: Work) -> bool:
    # torch updates a parameter as often as it is listed, one update after the other.
    if shard.stock not in (Adam, AdamW) or work.has_repeats or not work.all_fp32:
        return False
    for group in shard.optimizer.param_groups:
        if any(map(group.get, UNFUSED_ADAM_OPTIONS)) or Tensor in map(type, (group["lr"], *group["betas"])):
            return False
    return True


@dataclass
class _Launch:
    """Spans of one group, in buckets with the same dtypes and factor."""

    group: int
    bucket: GradBucket  # any of them
    counts: list[int] = field(default_factory=list)  # where each span's step count is, among those of all buckets
    spans: list[slice] = field(default_factory=list)
    operands: tuple[list[Tensor], ...] = field(default_factory=lambda: ([], [], [], [], []))


@dataclass
class _Wave:
    """Buckets that are updated together, and whose weights then travel while the next wave is updated."""

    buckets: list[Bucket] = field(default_factory=list)
    launches: dict[Any, _Launch] = field(default_factory=dict)


def _is_view_of(count: Tensor, counts: Tensor) -> bool:
    return count.untyped_storage() is counts.untyped_storage()


class _Moments:
    """One bucket's state."""

    def __init__(self, bucket: GradBucket, table: StateTable) -> None:
        self.bucket = bucket
        self._table = table
        with torch.inference_mode(False):
            self.steps = torch.zeros(len(bucket.gradients), dtype=torch.float32, device="cpu")
            self.exp_avg = torch.zeros_like(bucket.bucket.exact)
            self.exp_avg_sq = torch.zeros_like(bucket.bucket.exact)
        self.handed_out: dict[Gradient, list[Tensor]] = {}  # what was put into `optimizer.state`

    def is_intact(self, optimizer: Optimizer) -> bool:
        """Whether `optimizer.state` holds, for this bucket, just the views that it was given."""
        for gradient in self.bucket.gradients:
            state = optimizer.state.get(gradient.sharded.param)
            views = self.handed_out.get(gradient)
            if not state or views is None:
                if state or views:
                    return False
            elif not all(map(is_, map(state.get, _KEYS), views)) or not _is_view_of(views[0], self.steps):
                return False
        return True

    def hand_out(self, gradient: Gradient, optimizer: Optimizer) -> None:
        """Puts views into the parameter's state. They take over whatever values are there."""
        sharded = gradient.sharded
        state = optimizer.state[sharded.param]
        with torch.inference_mode(False):
            views = self.steps[gradient.position], sharded.piece_of(self.exp_avg), sharded.piece_of(self.exp_avg_sq)
        for key, view in zip(_KEYS, views, strict=True):
            if key in state:
                view.copy_(torch.as_tensor(state[key]) if key == "step" else piece_of(sharded, key, state[key]))
            state[key] = view if key == "step" else self._table.tensor(sharded, key, view)
        self.handed_out[gradient] = [state[key] for key in _KEYS]

    def spans(self, entries: list[tuple[Gradient, int]], steps: list[float]) -> list[tuple[int, int, slice]]:
        """Each run of neighbours with one group and step count: the group, a position in it, and its elements."""
        runs: list[tuple[int, int, slice]] = []
        for gradient, group in sorted(entries, key=lambda entry: entry[0].position):
            span, position = gradient.sharded.span, gradient.position
            if span.stop == span.start:
                continue
            if runs and runs[-1][:2] == (group, position - 1) and steps[position - 1] == steps[position]:
                span = slice(runs.pop()[2].start, span.stop)
            runs.append((group, position, span))
        return runs


class FlatAdam:
    def __init__(self, optimizer: Optimizer, offloads: bool, table: StateTable) -> None:
        self._optimizer = optimizer
        self._offloads = offloads
        self._table = table
        self._moments: dict[GradBucket, _Moments] = {}
        self._work: Work | None = None
        self._waves: list[_Wave] = []
        self._editable: list[Bucket] = []
        self._planned_for: Any = None
        self._shards: list[Tensor] = []  # of the gradients, as the waves were planned
        self._steps: list[Tensor] = []  # each bucket's step counts
        self._counts: list[Tensor] = []  # the step counts that a step raises
        self._stateless: list[Gradient] = []
        self._seen: list[Any] = []  # all that was in `optimizer.state` after the last step
        self._views: list[Tensor] = []  # the step counts that were handed out
        self._addresses: list[int] = []  # of those: `.data = ...` changes one

    def step(self, work: Work, publish: Publish, skip: Flag) -> None:
        """The optimizer gains new state and step counts only at the end, once the step is known to have been taken."""
        if work is not self._work or self._state_has_changed():
            self._prepare(work)
        steps = torch.cat(self._steps).tolist()
        factors = list(map(id, map(attrgetter("factor"), work.buckets)))
        sharing = list(map(factors.index, factors))  # which buckets have the same factor
        shards = list(map(attrgetter("shard"), work.buckets))  # see Note [Gradient memory]
        if (steps, sharing) != self._planned_for or not all(map(is_, shards, self._shards)):
            self._shards = shards
            self._plan(work, sharing)
        if self._offloads:
            for halves, wave in zip(offload.one_by_one(work, publish, fused=True), self._waves, strict=True):
                self._launch(wave, steps, skip, halves)
        else:
            for bucket in self._editable:
                bucket.absorb_edits()
            for wave in self._waves:
                self._launch(wave, steps, skip, None)
                for bucket in wave.buckets:
                    publish(bucket)
        if not skip.read():
            if self._stateless:
                while self._stateless:
                    gradient = self._stateless.pop()
                    self._moments[gradient.bucket].hand_out(gradient, self._optimizer)
                self._remember_state()
            torch._foreach_add_(self._counts, 1)
        self._planned_for = torch.cat(self._steps).tolist(), sharing

    def _launch(self, wave: _Wave, steps: list[float], skip: Flag, staged: Tensor | None) -> None:
        for launch in wave.launches.values():
            group = self._optimizer.param_groups[launch.group]
            masters, grads, exp_avgs, exp_avg_sqs, halves = launch.operands
            adamw_update(
                masters,
                grads,
                exp_avgs,
                exp_avg_sqs,
                (halves or None) if staged is None else [staged[span] for span in launch.spans],
                steps=[steps[index] + 1 for index in launch.counts],
                lr=float(group["lr"]),
                betas=group["betas"],
                eps=float(group["eps"]),
                weight_decay=float(group["weight_decay"]),
                decoupled=group["decoupled_weight_decay"],
                grad_factor=launch.bucket.factor,
                skip=skip.tensor,
            )

    def _plan(self, work: Work, sharing: list[int]) -> None:
        self._waves = [_Wave() for _ in range(len(work.buckets) if self._offloads else 2)]
        # Stage 3 gathers nothing of size after the update, and so needs only one wave.
        is_gathered = all(each.bucket.key.unit is None for each in work.buckets)
        early = _FIRST_WAVE * sum(each.bucket.size for each in work.buckets) if is_gathered else 0
        done = first_count = 0
        for index, ((grad_bucket, entries), factor) in enumerate(zip(work.buckets.items(), sharing, strict=True)):
            bucket, moments = grad_bucket.bucket, self._moments[grad_bucket]
            wave = self._waves[index if self._offloads else int(done >= early)]
            halves = bucket.half_shard_beside_master
            wave.buckets.append(bucket)
            flats = bucket.exact, grad_bucket.shard, moments.exp_avg, moments.exp_avg_sq, halves
            for group, position, span in moments.spans(entries, moments.steps.tolist()):
                key = group, factor, grad_bucket.dtype, None if halves is None else halves.dtype
                launch = wave.launches.setdefault(key, _Launch(group, grad_bucket))
                launch.counts.append(first_count + position)
                launch.spans.append(span)
                for pieces, flat in zip(launch.operands, flats, strict=True):
                    pieces += [] if flat is None else [flat[span]]
            done, first_count = done + bucket.size, first_count + len(grad_bucket.gradients)

    def _prepare(self, work: Work) -> None:
        """After any change of the work or of `optimizer.state`."""
        optimizer = self._optimizer
        self._seen = []
        self._views = []
        self._waves = []
        self._moments = {bucket: own for bucket, own in self._moments.items() if own.handed_out}
        self._counts = []
        self._stateless = []
        for bucket, entries in work.buckets.items():
            if bucket not in self._moments or not self._moments[bucket].is_intact(optimizer):
                # In new memory, since the user may have kept the old state in order to put it back later.
                self._moments[bucket] = _Moments(bucket, self._table)
                for gradient in bucket.gradients:
                    if optimizer.state.get(gradient.sharded.param):
                        self._moments[bucket].hand_out(gradient, optimizer)
            moments = self._moments[bucket]
            self._stateless += [gradient for gradient, _ in entries if gradient not in moments.handed_out]
            whole = len(entries) == len(bucket.gradients)
            self._counts += [moments.steps] if whole else [moments.steps[gradient.position] for gradient, _ in entries]
        self._work = work
        self._planned_for = None
        self._editable = [each.bucket for each in work.buckets if each.bucket.may_hide_edits]
        self._steps = [self._moments[bucket].steps for bucket in work.buckets]
        self._remember_state()

    def _remember_state(self) -> None:
        self._views = [views[0] for own in self._moments.values() for views in own.handed_out.values()]
        self._seen = self._contents()
        self._addresses = list(map(Tensor.data_ptr, self._views))

    def _contents(self) -> list[Any]:
        state = self._optimizer.state
        return [*state, *chain.from_iterable(map(dict.values, state.values()))]

    def _state_has_changed(self) -> bool:
        contents = self._contents()
        same = len(contents) == len(self._seen) and all(map(is_, contents, self._seen))
        return not same or list(map(Tensor.data_ptr, self._views)) != self._addresses
