"""Adam and AdamW in one pass over a shard: unscale and clip, update, write the half weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard._compat.dispatch_private import fused_adam_, fused_adamw_
from lightning_shard.kernels.dispatch import Kernel, Sampler
from lightning_shard.kernels.host import current_stream, upload
from lightning_shard.kernels.language import FLOATS, HALVES, jit, narrow, tl, triton_dtype, widen
from lightning_shard.kernels.slices import batches, on_host
from lightning_shard.kernels.tables import BLOCK, WARPS, Table, lanes, locate, pointers, table_of


class AdamHyperparams(NamedTuple):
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
    settings: Sequence[AdamHyperparams]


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

    Masters and moments are fp32. `weights`, if given, share one half dtype, and receive the rounded masters.
    `steps` count this step. A nonzero `skip` changes nothing.
    """
    if masters:
        shared = {step: AdamHyperparams(step, lr, *betas, eps, weight_decay) for step in set(steps)}
        operands = Operands(masters, grads, exp_avgs, exp_avg_sqs, weights, [shared[step] for step in steps])
        _KERNEL.run(masters[0].device, kernel_dtype(operands), operands, decoupled, grad_factor, skip)


def kernel_dtype(operands: Operands) -> torch.dtype:
    """The dtype that `Kernel.run` asks for. It is fp64, which no kernel takes, unless masters and moments are fp32."""
    wide = (operands.masters[0].dtype, operands.exp_avgs[0].dtype, operands.exp_avg_sqs[0].dtype)
    if any(dtype != torch.float32 for dtype in wide) or operands.grads[0].dtype not in FLOATS:
        return torch.float64
    return (operands.weights or operands.grads)[0].dtype


def adamw_with_torch(operands: Operands, decoupled: bool, grad_factor: Tensor, skip: Tensor) -> None:
    if on_host(skip) and skip:
        return
    masters, grads, exp_avgs, exp_avg_sqs, weights, settings = operands
    dtype, device = masters[0].dtype, masters[0].device
    found_inf = None if on_host(skip) else (skip != 0).float()
    steps = {each: torch.full((), each.step, dtype=torch.float32, device=device) for each in set(settings)}
    update = fused_adamw_ if decoupled else fused_adam_
    for batch in batches(masters):
        parts = batch.of(masters)
        # Not through grad_scale, which divides, and writes the result back into the gradient.
        update(
            parts,
            batch.scaled(grads, grad_factor, dtype),
            batch.of(exp_avgs),
            batch.of(exp_avg_sqs),
            [],
            [steps[settings[index]] for index in batch.indices],
            lr=settings[0].lr,
            beta1=settings[0].beta1,
            beta2=settings[0].beta2,
            weight_decay=settings[0].weight_decay,
            eps=settings[0].eps,
            amsgrad=False,
            maximize=False,
            found_inf=found_inf,
        )
        if weights:
            torch._foreach_copy_(batch.of(weights), parts)


def launch_tables(operands: Operands) -> tuple[Table, Tensor]:
    """The operands' table, and their constants."""
    masters, grads, exp_avgs, exp_avg_sqs, weights, settings = operands
    table = table_of(masters, grads, exp_avgs, exp_avg_sqs, *([weights] if weights else []))
    return table, constants_of(tuple(settings), masters[0].device, current_stream(masters[0].device))


@functools.lru_cache(maxsize=16)  # the buckets of a step ask for the same few
def constants_of(settings: tuple[AdamHyperparams, ...], device: torch.device, stream: int | None) -> Tensor:
    """Nine fp32 values a piece, worked out in fp64 as torch's optimizers do."""
    constants = {
        each: (
            1 - each.beta1,
            each.beta2,
            1 - each.beta2,
            1 / (1 - each.beta1**each.step),
            1 / math.sqrt(1 - each.beta2**each.step),
            each.eps,
            each.lr,
            each.weight_decay,
            1 - each.lr * each.weight_decay,
        )
        for each in set(settings)
    }
    return upload([constants[each] for each in settings], torch.float32, device)


@jit
def next_moments(exp_avg: tl.tensor, exp_avg_sq: tl.tensor, grad: tl.tensor, constants: tl.tensor) -> tuple:
    exp_avg += (grad - exp_avg) * tl.load(constants)
    return exp_avg, exp_avg_sq * tl.load(constants + 1) + tl.load(constants + 2) * grad * grad


@jit
def adam_direction(exp_avg: tl.tensor, exp_avg_sq: tl.tensor, constants: tl.tensor) -> tl.tensor:
    denominator = tl.sqrt_rn(exp_avg_sq) * tl.load(constants + 4) + tl.load(constants + 5)
    return tl.div_rn(exp_avg * tl.load(constants + 3), denominator)


def _with_triton(operands: Operands, decoupled: bool, grad_factor: Tensor, skip: Tensor) -> None:
    table, constants = launch_tables(operands)
    if table.blocks:
        _adamw_kernel[(table.blocks,)](
            *table,
            constants,
            grad_factor,
            skip,
            GRAD=triton_dtype(operands.grads[0].dtype),
            WEIGHT=triton_dtype((operands.weights or operands.masters)[0].dtype),
            DECOUPLED=decoupled,
            BLOCK=BLOCK,
            num_warps=WARPS,
        )


@jit
def _adamw_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    constants: tl.tensor,
    grad_factor: tl.tensor,
    skip: tl.tensor,
    GRAD: tl.constexpr,
    WEIGHT: tl.constexpr,  # fp32 if there is no half copy.
    DECOUPLED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    piece, row, start, count, whole = locate(rows, owners, BLOCK)
    constants += piece * 9
    factor = tl.load(grad_factor).to(tl.float32)
    for ALIGNED in tl.static_range(2):
        if (whole == ALIGNED) & (tl.load(skip) == 0):
            inside = lanes(count, BLOCK, ALIGNED)
            masters = pointers(row, start, 0, tl.float32, BLOCK, ALIGNED)
            exp_avgs = pointers(row, start, 2, tl.float32, BLOCK, ALIGNED)
            exp_avg_sqs = pointers(row, start, 3, tl.float32, BLOCK, ALIGNED)
            master = tl.load(masters, mask=inside)
            grad = widen(tl.load(pointers(row, start, 1, GRAD, BLOCK, ALIGNED), mask=inside)) * factor
            exp_avg = tl.load(exp_avgs, mask=inside)
            exp_avg_sq = tl.load(exp_avg_sqs, mask=inside)
            if DECOUPLED:
                master *= tl.load(constants + 8)
            else:
                grad += tl.load(constants + 7) * master
            exp_avg, exp_avg_sq = next_moments(exp_avg, exp_avg_sq, grad, constants)
            master -= tl.load(constants + 6) * adam_direction(exp_avg, exp_avg_sq, constants)
            tl.store(masters, master, mask=inside)
            tl.store(exp_avgs, exp_avg, mask=inside)
            tl.store(exp_avg_sqs, exp_avg_sq, mask=inside)
            if not WEIGHT.is_fp32():
                tl.store(pointers(row, start, 4, WEIGHT, BLOCK, ALIGNED), narrow(master, WEIGHT), mask=inside)


def example_operands(sampler: Sampler, dtype: torch.dtype) -> Operands:
    masters = [piece.div_(3) for piece in sampler.pieces()]  # which a half dtype cannot hold
    weights = sampler.pieces(dtype) if dtype in HALVES else None
    squares = [piece.abs_().add_(0.5) for piece in sampler.pieces()]
    settings = [AdamHyperparams(step, 0.1, 0.8, 0.9, 0.01, 0.3) for step in (1.0, 2.0, 3.0)]
    return Operands(masters, sampler.pieces(), sampler.pieces(), squares, weights, settings)


def _example(sampler: Sampler, dtype: torch.dtype) -> tuple[Operands, bool, Tensor, Tensor]:
    return example_operands(sampler, dtype), True, sampler.scalar(0.5), sampler.scalar(0)


_KERNEL = Kernel("adamw", adamw_with_torch, _with_triton, _example)
