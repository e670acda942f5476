"""torch's Adam and AdamW under `state_dtype="int8"`.

A parameter's state holds `step`, and the moments of this rank's piece as one object, under a key of its own: code that
expects `exp_avg` there fails, rather than taking codes for values. The layout cuts a tensor only at multiples of
`ALIGNMENT` from its first element, so the groups that share a scale are the same on any number of ranks.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from lightning_shard.engine.grads.main_grad import GradBucket, Gradient
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.params.weights import Publish
from lightning_shard.engine.update import offload
from lightning_shard.engine.update.kinds import int8_refusal, require_int8_possible
from lightning_shard.engine.update.shard import OptimizerShard, Work
from lightning_shard.engine.update.state_values import piece_of
from lightning_shard.kernels.adamw import AdamHyperparams
from lightning_shard.kernels.adamw_int8 import adamw_int8_update
from lightning_shard.kernels.host import Flag
from lightning_shard.kernels.int8_moments import GROUP, Int8Moments

_PACKED = "int8_moments"
_MOMENTS = {"exp_avg": False, "exp_avg_sq": True}  # whether each is the second


def require_int8_step_possible(shard: OptimizerShard, work: Work, kwargs: dict[str, Any]) -> None:
    """Groups may have been added, loaded or edited since set-up."""
    require_int8_possible(shard.stock, shard.optimizer)
    if kwargs:
        raise TypeError(f"{shard.stock.__name__}.step() takes no argument {next(iter(kwargs))!r}.")
    if work.has_repeats:
        raise int8_refusal("a parameter that is listed twice", "List each once")
    if not work.all_fp32:
        raise int8_refusal("float64 or complex parameters", "Train them in float32")


def int8_step(shard: OptimizerShard, work: Work, publish: Publish, skip: Flag) -> None:
    updates = offload.one_by_one(work, publish, fused=True)
    for halves, (grad_bucket, entries) in zip(updates, work.buckets.items(), strict=True):
        _update(shard, grad_bucket, entries, halves, skip.tensor)


def _update(
    shard: OptimizerShard,
    grad_bucket: GradBucket,
    entries: list[tuple[Gradient, int]],
    halves: Tensor | None,
    skip: Tensor,
) -> None:
    bucket = grad_bucket.bucket
    launches: dict[tuple[int, float], list[tuple[slice, Int8Moments]]] = defaultdict(list)
    for gradient, index in entries:
        state = shard.optimizer.state[gradient.sharded.param]
        pack(gradient.sharded, state)
        step = float(state.get("step", 0)) + 1
        state["step"] = torch.tensor(step, dtype=torch.float32, device="cpu")
        if gradient.sharded.piece:
            launches[index, step].append((gradient.sharded.span, state[_PACKED]))
    for (index, step), pieces in launches.items():
        group = shard.optimizer.param_groups[index]
        numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
        adamw_int8_update(
            [bucket.exact[span] for span, _ in pieces],
            [grad_bucket.shard[span] for span, _ in pieces],
            [moments for _, moments in pieces],
            None if halves is None else [halves[span] for span, _ in pieces],
            AdamHyperparams(step, *map(float, numbers)),
            group["decoupled_weight_decay"],
            grad_bucket.factor,
            skip,
        )


def pack(sharded: ShardedParam, state: dict[str, Any]) -> None:
    """Gives the state 8-bit moments if it has none. They take over any ordinary moments that are there."""
    if _PACKED not in state:
        assert not sharded.piece or sharded.piece.start % GROUP == 0
        state[_PACKED] = Int8Moments(len(sharded.piece), sharded.bucket.state_pool.device)
    for key, second in _MOMENTS.items():
        if key in state:
            state[_PACKED].write(second, piece_of(sharded, key, state[key]))
            del state[key]


def unpacked(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of any optimizer's state for one parameter, in which 8-bit moments are fp32 pieces on the host."""
    ordinary = dict(state)
    if (moments := ordinary.pop(_PACKED, None)) is not None:
        ordinary.update({key: moments.read(second) for key, second in _MOMENTS.items() if key not in state})
    return ordinary
