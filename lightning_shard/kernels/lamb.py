"""LAMB's two passes over a shard. Between them the caller joins the norms over the ranks.

Pass one updates the moments and sums the squares of the weights p and of the direction u. Pass two computes u again,
which is cheaper than keeping it, and moves the weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.kernels.edits import absorb_batch, round_batch
from lightning_shard.kernels.norms import sums_of_squares
from lightning_shard.kernels.slices import batches, on_host
from lightning_shard.kernels.tables import upload


class Settings(NamedTuple):
    """What a piece's update depends on. `step` counts this step."""

    step: float
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Operands(NamedTuple):
    """Dense 1-D pieces, with one dtype in each list. `weights` are the half copies, if there are any."""

    masters: Sequence[Tensor]
    grads: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]
    weights: Sequence[Tensor] | None
    settings: Sequence[Settings]


@torch.no_grad()
def lamb_moments(operands: Operands, *, grad_factor: Tensor, skip: Tensor, norm_dtype: torch.dtype) -> Tensor:
    """Pass one. Absorbs edits, updates the moments with `grad * grad_factor`, and returns `[pieces, 2]`: Σp² and Σu².

    p is rounded to `norm_dtype` for its sum. With a nonzero `skip` nothing changes, and the sums mean nothing.
    """
    return _moments_with_torch(operands, grad_factor, skip, norm_dtype)


@torch.no_grad()
def lamb_apply(operands: Operands, sums: Tensor, *, skip: Tensor) -> None:
    """Pass two. `p -= lr · r · u`, with the trust ratio r from the whole tensors' `sums`; writes the half weights."""
    norms = sums.sqrt()
    ratios = torch.where((norms == 0).any(dim=1), 1.0, norms[:, 0] / norms[:, 1])
    _apply_with_torch(operands, ratios, skip)


def _alike(operands: Operands) -> list[tuple[Settings, list[int], Operands]]:
    """The operands split by their settings, as torch's list operations take one value of each."""
    members: dict[Settings, list[int]] = {}
    for index, settings in enumerate(operands.settings):
        members.setdefault(settings, []).append(index)
    return [
        (settings, indices, Operands._make(column and [column[index] for index in indices] for column in operands))
        for settings, indices in members.items()
    ]


def _moments_with_torch(operands: Operands, grad_factor: Tensor, skip: Tensor, norm_dtype: torch.dtype) -> Tensor:
    dtype, device = operands.masters[0].dtype, operands.masters[0].device
    sums = torch.zeros(len(operands.masters), 2, dtype=dtype, device=device)
    if on_host(skip) and skip:
        return sums
    unread_skip = None if on_host(skip) else skip != 0
    found_inf = None if unread_skip is None else unread_skip.float()
    owners: list[int] = []
    partial_sums = []
    for settings, indices, alike in _alike(operands):
        step = torch.full((), settings.step, dtype=torch.float32, device=device)
        for batch in batches(alike.masters):
            masters = batch.of(alike.masters)
            if alike.weights:
                absorb_batch(batch, masters, batch.of(alike.weights), unread_skip)
            flat, directions = batch.scratch("direction", dtype, device)
            torch.mul(batch.joined(masters), settings.weight_decay, out=flat)
            # Adam with a rate of -1 adds its direction to what it is given, here the decay term, in one sweep.
            torch._fused_adam_(
                directions,
                batch.scaled(alike.grads, grad_factor, dtype),
                batch.of(alike.exp_avgs),
                batch.of(alike.exp_avg_sqs),
                [],
                [step] * len(masters),
                lr=-1.0,
                beta1=settings.beta1,
                beta2=settings.beta2,
                weight_decay=0.0,
                eps=settings.eps,
                amsgrad=False,
                maximize=False,
                found_inf=found_inf,
            )
            if norm_dtype != dtype:
                _, rounded = batch.scratch("rounded", norm_dtype, device)
                torch._foreach_copy_(rounded, masters)
                masters = rounded
            owners += [indices[index] for index in batch.indices]
            partial_sums.append(torch.stack([sums_of_squares(masters), sums_of_squares(directions)], dim=1))
    if not owners:
        return sums
    where = upload(owners, torch.int64, device)
    return sums.double().index_add_(0, where, torch.cat(partial_sums).double()).to(dtype)


def _apply_with_torch(operands: Operands, ratios: Tensor, skip: Tensor) -> None:
    if on_host(skip) and skip:
        return
    dtype, device = operands.masters[0].dtype, operands.masters[0].device
    unread_skip = None if on_host(skip) else skip != 0
    read_ratios = ratios.tolist() if on_host(ratios) else None
    for settings, indices, alike in _alike(operands):
        # u = scale · (m / (√v + eps · root) + p · weight_decay / scale), which saves two sweeps.
        root = math.sqrt(1 - settings.beta2**settings.step)
        scale = root / (1 - settings.beta1**settings.step)
        for batch in batches(alike.masters):
            masters, exp_avgs, squares = batch.of(alike.masters), batch.of(alike.exp_avgs), batch.of(alike.exp_avg_sqs)
            flat, directions = batch.scratch("direction", dtype, device)
            torch.sqrt(batch.joined(squares), out=flat).add_(settings.eps * root)
            torch.div(batch.joined(exp_avgs), flat, out=flat)
            if settings.weight_decay:
                flat.add_(batch.joined(masters), alpha=settings.weight_decay / scale)
            for index, master, direction in zip(batch.indices, masters, directions, strict=True):
                if read_ratios is not None:
                    master.add_(direction, alpha=-settings.lr * scale * read_ratios[indices[index]])
                else:
                    assert unread_skip is not None
                    direction.mul_(ratios[indices[index]]).masked_fill_(unread_skip, 0)
                    master.add_(direction, alpha=-settings.lr * scale)
            if alike.weights:
                round_batch(masters, batch.of(alike.weights), unread_skip)
