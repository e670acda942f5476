"""The pass of adamw.py for 8-bit moments, which are in fp32 only a block or a slice at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.kernels.adamw import (
    AdamHyperparams,
    Operands,
    adam_direction,
    adamw_with_torch,
    constants_of,
    example_operands,
    next_moments,
)
from lightning_shard.kernels.dispatch import Kernel, Sampler
from lightning_shard.kernels.host import current_stream
from lightning_shard.kernels.int8_moments import (
    GROUP,
    Int8Moments,
    codes_of,
    decode,
    decoded,
    dithers,
    encode,
    encoded,
    groups_of,
    scales_of,
)
from lightning_shard.kernels.language import jit, narrow, tl, triton_dtype, widen
from lightning_shard.kernels.slices import batches, joined
from lightning_shard.kernels.tables import BLOCK, WARPS, lanes, locate, pointers, table_of

Pieces = Sequence[Tensor]


class _Operands(NamedTuple):
    masters: Pieces
    grads: Pieces
    packed: Pieces  # the `data` of each piece's `Int8Moments`
    weights: Pieces | None
    settings: AdamHyperparams


@torch.no_grad()
def adamw_int8_update(
    masters: Pieces,
    grads: Pieces,
    moments: Sequence[Int8Moments],
    weights: Pieces | None,
    settings: AdamHyperparams,
    decoupled: bool,
    grad_factor: Tensor,
    skip: Tensor | None = None,
) -> None:
    """As `adamw_update`, for pieces with one step count. Masters move by the moments before those are rounded."""
    if masters:
        dtype = (weights or grads)[0].dtype
        operands = _Operands(masters, grads, [each.data for each in moments], weights, settings)
        skip = grad_factor.new_zeros(()) if skip is None else skip
        _KERNEL.run(masters[0].device, dtype, operands, decoupled, grad_factor, skip)


def _with_torch(operands: _Operands, decoupled: bool, grad_factor: Tensor, skip: Tensor) -> None:
    """In a skipped step the moments are decoded and encoded again, which changes no code: see Note [Codes]."""
    masters, grads, packed, weights, settings = operands
    device = masters[0].device
    dither = dithers(settings.step, device)
    codes, scales = (
        [[of(data, second) for data in packed] for second in (False, True)] for of in (codes_of, scales_of)
    )
    for batch in batches(codes[0], GROUP):
        parts = batch.of(masters)
        groups = slice(None) if batch.span is None else groups_of(batch.span)
        staged, widened = [], []
        for second in (0, 1):
            own_codes, own_scales = batch.of(codes[second]), [scales[second][index][groups] for index in batch.indices]
            flat, padded = batch.scratch(torch.float32, device)
            all_codes, all_scales = joined(own_codes), torch.cat(own_scales)
            decode(all_codes, all_scales, flat)
            staged.append((flat, own_codes, all_codes, own_scales, all_scales))
            # The padding stays zero, and so has no part in a scale.
            widened.append([each[: len(part)] for each, part in zip(padded, parts, strict=True)])
        halves = None if weights is None else batch.of(weights)
        in_fp32 = Operands(parts, batch.of(grads), widened[0], widened[1], halves, [settings] * len(parts))
        adamw_with_torch(in_fp32, decoupled, grad_factor, skip)
        for row, (flat, own_codes, all_codes, own_scales, all_scales) in zip(dither, staged, strict=True):
            encode(flat, row, all_codes, all_scales)
            torch._foreach_copy_(own_scales, all_scales.split([size // GROUP for size in batch.sizes]))
            if len(own_codes) > 1:
                torch._foreach_copy_(own_codes, all_codes.split(batch.sizes))


def _with_triton(operands: _Operands, decoupled: bool, grad_factor: Tensor, skip: Tensor) -> None:
    masters, grads, packed, weights, settings = operands
    device = masters[0].device
    # The kernel finds the rest of a piece's moments from the address of its first codes and its size.
    first_codes = [data[: len(master)] for data, master in zip(packed, masters, strict=True)]
    table = table_of(masters, grads, first_codes, *([weights] if weights else []))
    if table.blocks:
        _adamw_int8_kernel[(table.blocks,)](
            *table,
            constants_of((settings,), device, current_stream(device)),
            dithers(settings.step, device),
            grad_factor,
            skip,
            GRAD=triton_dtype(grads[0].dtype),
            WEIGHT=triton_dtype((weights or masters)[0].dtype),
            DECOUPLED=decoupled,
            BLOCK=BLOCK,
            GROUP=GROUP,
            num_warps=WARPS,
        )


@jit
def _adamw_int8_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    constants: tl.tensor,
    dither: tl.tensor,
    grad_factor: tl.tensor,
    skip: tl.tensor,
    GRAD: tl.constexpr,
    WEIGHT: tl.constexpr,  # fp32 if there is no half copy.
    DECOUPLED: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    _, row, start, count, whole = locate(rows, owners, BLOCK)
    factor = tl.load(grad_factor).to(tl.float32)
    places = tl.arange(0, GROUP)
    groups = tl.arange(0, BLOCK // GROUP)
    all_groups = (tl.load(row) + GROUP - 1) // GROUP
    for ALIGNED in tl.static_range(2):
        if (whole == ALIGNED) & (tl.load(skip) == 0):
            inside = lanes(count, BLOCK, ALIGNED)
            has_scale = groups * GROUP < count
            masters = pointers(row, start, 0, tl.float32, BLOCK, ALIGNED)
            firsts = pointers(row, start, 2, tl.int8, BLOCK, ALIGNED)
            seconds = pointers(row, start + all_groups * GROUP, 2, tl.uint8, BLOCK, ALIGNED)
            scales = pointers(row, start // GROUP + all_groups * GROUP, 2, tl.int16, BLOCK // GROUP, False)
            master = tl.load(masters, mask=inside)
            grad = widen(tl.load(pointers(row, start, 1, GRAD, BLOCK, ALIGNED), mask=inside)) * factor
            exp_avg = decoded(tl.load(firsts, mask=inside, other=0), tl.load(scales, mask=has_scale), 127, GROUP)
            exp_avg_sq = decoded(
                tl.load(seconds, mask=inside, other=0), tl.load(scales + all_groups, mask=has_scale), 255, GROUP
            )
            if DECOUPLED:
                master *= tl.load(constants + 8)
            else:
                grad += tl.load(constants + 7) * master
            # What lies beyond the piece must have no part in a scale.
            exp_avg, exp_avg_sq = next_moments(exp_avg, exp_avg_sq, tl.where(inside, grad, 0.0), constants)
            master -= tl.load(constants + 6) * adam_direction(exp_avg, exp_avg_sq, constants)
            first, first_scale = encoded(exp_avg, tl.load(dither + places), 0, 127)
            second, second_scale = encoded(exp_avg_sq, tl.load(dither + GROUP + places), 1, 255)
            tl.store(masters, master, mask=inside)
            tl.store(firsts, tl.where(exp_avg < 0, -first, first).to(tl.int8), mask=inside)
            tl.store(seconds, second.to(tl.uint8), mask=inside)
            # Several threads may read one scale, and none may find it replaced already.
            tl.debug_barrier()
            tl.store(scales, first_scale, mask=has_scale)
            tl.store(scales + all_groups, second_scale, mask=has_scale)
            if not WEIGHT.is_fp32():
                tl.store(pointers(row, start, 3, WEIGHT, BLOCK, ALIGNED), narrow(master, WEIGHT), mask=inside)


def _example(sampler: Sampler, dtype: torch.dtype) -> tuple[_Operands, bool, Tensor, Tensor]:
    """With these betas the new moments are exact in fp32, so both paths must arrive at the same codes."""
    masters, grads, exp_avgs, exp_avg_sqs, weights, _ = example_operands(sampler, dtype)
    moments = [Int8Moments(len(master), sampler.device) for master in masters]
    for each, first, second in zip(moments, exp_avgs, exp_avg_sqs, strict=True):
        each.write(False, first)
        each.write(True, second)
    settings = AdamHyperparams(3.0, 0.1, 0.5, 0.75, 0.01, 0.3)
    packed = [each.data for each in moments]
    return _Operands(masters, grads, packed, weights, settings), True, sampler.scalar(0.5), sampler.scalar(0)


_KERNEL = Kernel("adamw_int8", _with_torch, _with_triton, _example)
