"""How the element-wise optimizers and LAMB update this rank's pieces of the masters."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.mesh import MeshAxes
from lightning_shard.engine.grads.reducer import clip_factor
from lightning_shard.engine.params.weights import Publish
from lightning_shard.engine.tensor.sharded_tensor import VALUES
from lightning_shard.engine.update import offload
from lightning_shard.engine.update.adam import FlatAdam, fused_adam_serves
from lightning_shard.engine.update.adam_int8 import int8_step, require_int8_step_possible
from lightning_shard.engine.update.kinds import SCALAR_STATE
from lightning_shard.engine.update.shard import OptimizerShard, Work
from lightning_shard.engine.update.state_values import piece_of
from lightning_shard.kernels.host import Flag
from lightning_shard.optim.lamb import DistributedFusedLamb, Piece

Updater = Callable[[Work, Publish, Flag], None]


def choose_updater(shard: OptimizerShard, work: Work, kwargs: dict[str, Any]) -> tuple[Updater, bool]:
    """The updater, and whether it obeys the skip flag on the device, so that it may be run before the flag is read."""
    offloads = shard.context.weights.context.settings.offload
    if shard.int8_state:
        require_int8_step_possible(shard, work, kwargs)
        return partial(_uncounted_if_skipped, shard, partial(int8_step, shard)), not offloads
    if not kwargs and fused_adam_serves(shard, work):
        shard.updater = shard.updater or FlatAdam(shard.optimizer, offloads, shard.context.state)
        return shard.updater.step, not offloads
    shard.updater = None
    on_pieces = _with_state_in_pieces(shard, work)
    if shard.stock is DistributedFusedLamb:
        return partial(on_pieces(_uncounted_if_skipped), shard, partial(_lamb, shard, kwargs)), not offloads
    return partial(on_pieces(_stock_on_pieces), shard, kwargs), False


def _uncounted_if_skipped(shard: OptimizerShard, update: Updater, work: Work, publish: Publish, skip: Flag) -> None:
    """For an update whose kernels obey the flag, but which makes state and counts the step on the host regardless."""
    states = shard.optimizer.state
    had_state = list(map(bool, map(states.get, work.params)))
    update(work, publish, skip)
    if skip.read():
        for param, is_old in zip(work.params, had_state, strict=True):
            if is_old:
                states[param]["step"] -= 1
            else:
                del states[param]


def _stock_on_pieces(shard: OptimizerShard, kwargs: dict[str, Any], work: Work, publish: Publish, skip: Flag) -> None:
    """The optimizer's own `step`, once for each bucket, while its groups list the pieces of the masters."""
    optimizer = shard.optimizer
    mean_shard = shard.context.reducer.mean_shards(list(work.buckets))
    own_groups, own_state = optimizer.param_groups, optimizer.state
    updates = offload.one_by_one(work, publish, fused=False)
    for _, (bucket, entries) in zip(updates, work.buckets.items(), strict=True):
        groups = {index: {**own_groups[index], "params": []} for _, index in entries}
        state: defaultdict[Tensor, Any] = defaultdict(dict)
        exact, mean = bucket.bucket.exact, mean_shard(bucket)
        for gradient, index in entries:
            span = gradient.sharded.span
            master = exact[span]
            master.grad = mean[span]
            state[master] = own_state[gradient.sharded.param]
            groups[index]["params"].append(master)
        optimizer.param_groups = list(groups.values())
        optimizer.state = state
        try:
            shard.stock_step(**kwargs)
        finally:
            optimizer.param_groups = own_groups
            optimizer.state = own_state
    for param in [param for param, state in own_state.items() if not state]:  # plain SGD has no entries
        del own_state[param]


def _lamb(shard: OptimizerShard, kwargs: dict[str, Any], work: Work, publish: Publish, skip: Flag) -> None:
    optimizer, mesh, pieces = shard.optimizer, shard.context.weights.mesh, []
    assert isinstance(optimizer, DistributedFusedLamb)
    # Buckets that share a factor share their launches. Clipping makes new factors, so that `.grad` stays as it is.
    factors = {id(bucket.factor): bucket.factor for bucket in work.buckets}
    if optimizer.max_grad_norm and optimizer.clip_after_allreduce:
        clip = clip_factor(shard.context.reducer.norms.total_norm(work.present), optimizer.max_grad_norm)
        factors = {key: factor * clip for key, factor in factors.items()}
    offload.absorb_edits(each.bucket for each in work.buckets)
    for grad_bucket, entries in work.buckets.items():
        bucket, halves = grad_bucket.bucket, grad_bucket.bucket.half_shard_beside_master
        for gradient, index in dict(entries).items():  # listed twice, a piece would race with itself on a GPU
            span = gradient.sharded.span
            pieces.append(
                Piece(
                    gradient.sharded.param,
                    optimizer.param_groups[index],
                    bucket.exact[span],
                    grad_bucket.pieces[gradient.position],
                    factors[id(grad_bucket.factor)],
                    None if halves is None else halves[span],
                    bucket.key.dtype,
                    bucket.is_first_replica,
                )
            )
    optimizer.update_pieces(
        pieces,
        skip=skip.tensor,
        sum_over_ranks=lambda sums: collectives.all_reduce(mesh, sums, MeshAxes.ALL).wait(),
        **kwargs,
    )
    for grad_bucket in work.buckets:
        if grad_bucket.bucket.half_shard_beside_master is None:
            grad_bucket.bucket.round_masters()
        publish(grad_bucket.bucket)


@contextlib.contextmanager
def _with_state_in_pieces(shard: OptimizerShard, work: Work) -> Iterator[None]:
    """For a while `optimizer.state` holds this rank's flat pieces. Afterwards it has sharded tensors, also new ones."""
    states, shown = shard.optimizer.state, {}
    chosen = [gradient.sharded for gradient in work.present.gradients]
    for sharded in chosen:
        state, exact = states.get(sharded.param, {}), sharded.bucket.exact
        for key, value in state.items():
            if isinstance(value, Tensor) and key not in SCALAR_STATE:
                state[key] = piece = piece_of(sharded, key, value)
                if piece is getattr(getattr(value, VALUES, None), "piece", None) and piece.device == exact.device:
                    shown[id(piece)] = piece, value
                else:
                    state[key] = piece.to(exact, copy=True, memory_format=torch.contiguous_format)
    try:
        yield
    finally:
        for sharded in chosen:
            state = states.get(sharded.param, {})
            for key, piece in state.items():
                if isinstance(piece, Tensor) and key not in SCALAR_STATE:
                    known = shown.get(id(piece))
                    state[key] = shard.context.state.tensor(sharded, key, piece) if known is None else known[1]
