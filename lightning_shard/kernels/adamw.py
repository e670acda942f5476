"""Adam and AdamW in one pass over a shard: absorb edits, unscale and clip, update, write the half weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard.kernels.edits import absorb_batch, round_batch
from lightning_shard.kernels.slices import batches, on_host


@torch.no_grad()
def adamw_update(
    masters: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    weights: Sequence[Tensor] | None,
    *,
    steps: Sequence[float],
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    grad_factor: Tensor,
    skip: Tensor,
) -> None:
    """One step on dense 1-D pieces, with the gradient `grad * grad_factor`. `grads` are left as they are.

    Masters and moments are fp32. `weights`, if given, share one half dtype: their edits are absorbed first, and they
    receive the rounded masters. `steps` count this step. A nonzero `skip` changes nothing.
    """
    if not masters or (on_host(skip) and skip):
        return
    device = masters[0].device
    unread_skip = None if on_host(skip) else skip != 0
    found_inf = None if unread_skip is None else unread_skip.float()
    counts = {step: torch.full((), step, dtype=torch.float32, device=device) for step in set(steps)}
    update = torch._fused_adamw_ if decoupled else torch._fused_adam_
    for batch in batches(masters):
        parts = batch.of(masters)
        halves = None if weights is None else batch.of(weights)
        if halves:
            absorb_batch(batch, parts, halves, unread_skip)
        update(
            parts,
            batch.scaled(grads, grad_factor, parts[0].dtype),
            batch.of(exp_avgs),
            batch.of(exp_avg_sqs),
            [],
            [counts[steps[index]] for index in batch.indices],
            lr=lr,
            beta1=betas[0],
            beta2=betas[1],
            weight_decay=weight_decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
            found_inf=found_inf,
        )
        if halves:
            round_batch(parts, halves, unread_skip)
