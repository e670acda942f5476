"""LAMB's two passes over a shard. Between them the caller joins the norms over the ranks.

Pass one updates the moments and sums the squares of the weights p and of the direction u. Pass two computes u again,
which is cheaper than keeping it, and moves the weights.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from lightning_shard._compat.dispatch_private import fused_adam_
from lightning_shard.kernels.adamw import (
    AdamHyperparams,
    Operands,
    adam_direction,
    example_operands,
    kernel_dtype,
    launch_tables,
    next_moments,
)
from lightning_shard.kernels.dispatch import Kernel, Sampler, after_a_write
from lightning_shard.kernels.host import upload
from lightning_shard.kernels.language import jit, narrow, tl, triton_dtype, widen
from lightning_shard.kernels.norms import sums_of_squares
from lightning_shard.kernels.slices import batches, joined, on_host
from lightning_shard.kernels.tables import BLOCK, WARPS, lanes, locate, pointers, sum_by_piece


@torch.no_grad()
def lamb_moments(operands: Operands, *, grad_factor: Tensor, skip: Tensor, norm_dtype: torch.dtype) -> Tensor:
    """Pass one. Updates the moments with `grad * grad_factor`, and returns `[pieces, 2]`: Σp² and Σu².

    p is rounded to `norm_dtype` for its sum. With a nonzero `skip` nothing changes, and the sums mean nothing.
    """
    return _MOMENTS.run(operands.masters[0].device, kernel_dtype(operands), operands, grad_factor, skip, norm_dtype)


@torch.no_grad()
def lamb_apply(operands: Operands, sums: Tensor, *, skip: Tensor) -> None:
    """Pass two. `p -= lr · r · u`, with the trust ratio r from the whole tensors' `sums`; writes the half weights."""
    norms = sums.sqrt()
    ratios = torch.where((norms == 0).any(dim=1), 1.0, norms[:, 0] / norms[:, 1])
    _APPLY.run(ratios.device, kernel_dtype(operands), operands, ratios, skip)


def _alike(operands: Operands) -> list[tuple[AdamHyperparams, list[int], Operands]]:
    """The operands split by their settings, as torch's list operations take one value of each."""
    members: dict[AdamHyperparams, list[int]] = {}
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
    found_inf = None if on_host(skip) else (skip != 0).float()
    owners: list[int] = []
    partial_sums = []
    for settings, indices, alike in _alike(operands):
        step = torch.full((), settings.step, dtype=torch.float32, device=device)
        for batch in batches(alike.masters):
            masters = batch.of(alike.masters)
            flat, directions = batch.scratch(dtype, device)
            torch.mul(joined(masters), settings.weight_decay, out=flat)
            # Adam with a rate of -1 adds its direction to what it is given, here the decay term, in one sweep.
            fused_adam_(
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
                _, rounded = batch.scratch(norm_dtype, device)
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
            flat, directions = batch.scratch(dtype, device)
            torch.sqrt(joined(squares), out=flat).add_(settings.eps * root)
            torch.div(joined(exp_avgs), flat, out=flat)
            if settings.weight_decay:
                flat.add_(joined(masters), alpha=settings.weight_decay / scale)
            for index, master, direction in zip(batch.indices, masters, directions, strict=True):
                if read_ratios is not None:
                    master.add_(direction, alpha=-settings.lr * scale * read_ratios[indices[index]])
                else:
                    assert unread_skip is not None
                    direction.mul_(ratios[indices[index]]).masked_fill_(unread_skip, 0)
                    master.add_(direction, alpha=-settings.lr * scale)
            if alike.weights:
                torch._foreach_copy_(batch.of(alike.weights), masters)


def _moments_with_triton(operands: Operands, grad_factor: Tensor, skip: Tensor, norm_dtype: torch.dtype) -> Tensor:
    table, constants = launch_tables(operands)
    if not table.blocks:
        return constants.new_zeros(len(operands.masters), 2)
    partial_sums = constants.new_zeros(table.blocks, 2)
    _moments_kernel[(table.blocks,)](
        *table,
        constants,
        grad_factor,
        skip,
        partial_sums,
        GRAD=triton_dtype(operands.grads[0].dtype),
        NORM=triton_dtype(norm_dtype),
        BLOCK=BLOCK,
        num_warps=WARPS,
    )
    return after_a_write(sum_by_piece, table, partial_sums)


@jit
def _moments_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    constants: tl.tensor,
    grad_factor: tl.tensor,
    skip: tl.tensor,
    partial_sums: tl.tensor,
    GRAD: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    piece, row, start, count, whole = locate(rows, owners, BLOCK)
    constants += piece * 9
    factor = tl.load(grad_factor).to(tl.float32)
    out = partial_sums + tl.program_id(0).to(tl.int64) * 2
    for ALIGNED in tl.static_range(2):
        if (whole == ALIGNED) & (tl.load(skip) == 0):
            inside = lanes(count, BLOCK, ALIGNED)
            masters = pointers(row, start, 0, tl.float32, BLOCK, ALIGNED)
            exp_avgs = pointers(row, start, 2, tl.float32, BLOCK, ALIGNED)
            exp_avg_sqs = pointers(row, start, 3, tl.float32, BLOCK, ALIGNED)
            grad = widen(tl.load(pointers(row, start, 1, GRAD, BLOCK, ALIGNED), mask=inside)) * factor
            exp_avg = tl.load(exp_avgs, mask=inside)
            exp_avg_sq = tl.load(exp_avg_sqs, mask=inside)
            master = tl.load(masters, mask=inside)
            exp_avg, exp_avg_sq = next_moments(exp_avg, exp_avg_sq, grad, constants)
            tl.store(exp_avgs, exp_avg, mask=inside)
            tl.store(exp_avg_sqs, exp_avg_sq, mask=inside)
            direction = adam_direction(exp_avg, exp_avg_sq, constants) + tl.load(constants + 7) * master
            measured = widen(narrow(master, NORM))
            tl.store(out, tl.sum(tl.where(inside, measured * measured, 0.0), axis=0))
            tl.store(out + 1, tl.sum(tl.where(inside, direction * direction, 0.0), axis=0))


def _apply_with_triton(operands: Operands, ratios: Tensor, skip: Tensor) -> None:
    table, constants = launch_tables(operands)
    if table.blocks:
        dtype = triton_dtype((operands.weights or operands.masters)[0].dtype)
        _apply_kernel[(table.blocks,)](*table, constants, ratios, skip, WEIGHT=dtype, BLOCK=BLOCK, num_warps=WARPS)


@jit
def _apply_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    constants: tl.tensor,
    ratios: tl.tensor,
    skip: tl.tensor,
    WEIGHT: tl.constexpr,  # fp32 if there is no half copy.
    BLOCK: tl.constexpr,
) -> None:
    piece, row, start, count, whole = locate(rows, owners, BLOCK)
    constants += piece * 9
    rate = tl.load(constants + 6) * tl.load(ratios + piece)
    for ALIGNED in tl.static_range(2):
        if (whole == ALIGNED) & (tl.load(skip) == 0):
            inside = lanes(count, BLOCK, ALIGNED)
            masters = pointers(row, start, 0, tl.float32, BLOCK, ALIGNED)
            master = tl.load(masters, mask=inside)
            exp_avg = tl.load(pointers(row, start, 2, tl.float32, BLOCK, ALIGNED), mask=inside)
            exp_avg_sq = tl.load(pointers(row, start, 3, tl.float32, BLOCK, ALIGNED), mask=inside)
            master -= rate * (adam_direction(exp_avg, exp_avg_sq, constants) + tl.load(constants + 7) * master)
            tl.store(masters, master, mask=inside)
            if not WEIGHT.is_fp32():
                tl.store(pointers(row, start, 4, WEIGHT, BLOCK, ALIGNED), narrow(master, WEIGHT), mask=inside)


def _moments_example(sampler: Sampler, dtype: torch.dtype) -> tuple[Operands, Tensor, Tensor, torch.dtype]:
    return example_operands(sampler, dtype), sampler.scalar(0.5), sampler.scalar(0), torch.float32


def _apply_example(sampler: Sampler, dtype: torch.dtype) -> tuple[Operands, Tensor, Tensor]:
    return example_operands(sampler, dtype), sampler.values(3).abs_().add_(1), sampler.scalar(0)


_MOMENTS = Kernel("lamb_moments", _moments_with_torch, _moments_with_triton, _moments_example)
_APPLY = Kernel("lamb_apply", _apply_with_torch, _apply_with_triton, _apply_example)
