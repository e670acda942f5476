"""Adds a gradient into main_grad, or overwrites main_grad on first touch."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_shard.kernels.dispatch import Kernel, Sampler, addressable, worth_a_launch
from lightning_shard.kernels.language import HALVES, jit, tl, widen
from lightning_shard.kernels.slices import HOST_SLICE, blocks, scratch
from lightning_shard.kernels.tables import BLOCK, WARPS


def accumulate(target: Tensor, source: Tensor, *, overwrite: bool) -> None:
    """`target += source`, or `target = source` whatever `target` held. Same shape, any strides and float dtypes."""
    if target.shape != source.shape:
        raise ValueError(f"Cannot accumulate shape {tuple(source.shape)} into shape {tuple(target.shape)}.")
    large = worth_a_launch(target) and target.dtype == torch.float32
    if large and addressable(target, source) and _laid_out_alike(target, source):
        _KERNEL.run(target.device, source.dtype, target, source, overwrite)
    else:
        _with_torch(target, source, overwrite)


def _laid_out_alike(target: Tensor, source: Tensor) -> bool:
    """Whether both fill one run of memory, in the same order."""
    if target.device != source.device or target.numel() == 0:
        return False
    if target.is_contiguous():
        return source.is_contiguous()
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    return target.permute(order).is_contiguous() and source.permute(order).is_contiguous()


def _with_torch(target: Tensor, source: Tensor, overwrite: bool) -> None:
    if overwrite:
        target.copy_(source)
    elif target.dtype == source.dtype or not target.is_cpu or target.numel() <= HOST_SLICE // 32:
        target.add_(source)
    else:
        # On CPU a mixed add first casts its whole operand into fresh pages.
        common = torch.promote_types(target.dtype, source.dtype)
        for into, part in blocks(target, source):
            if part.dtype != common:
                part = scratch("scaled", part.numel(), common, part.device).view(part.shape).copy_(part)
            into.add_(part)


def _with_triton(target: Tensor, source: Tensor, overwrite: bool) -> None:
    size = target.numel()
    _accumulate_kernel[(-(-size // BLOCK),)](target, source, size, OVERWRITE=overwrite, BLOCK=BLOCK, num_warps=WARPS)


@jit
def _accumulate_kernel(
    target: tl.tensor, source: tl.tensor, size: tl.tensor, OVERWRITE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    # A mask would narrow the loads of every block, unless the size happened to be a multiple of 16.
    if start + BLOCK <= size:
        _accumulate_block(target + offsets, source + offsets, None, OVERWRITE)
    else:
        _accumulate_block(target + offsets, source + offsets, offsets < size, OVERWRITE)


@jit
def _accumulate_block(targets: tl.tensor, sources: tl.tensor, inside: tl.tensor, OVERWRITE: tl.constexpr) -> None:
    values = widen(tl.load(sources, mask=inside))
    if not OVERWRITE:
        values += tl.load(targets, mask=inside)
    tl.store(targets, values, mask=inside)


def _example(sampler: Sampler, dtype: torch.dtype) -> tuple[Tensor, Tensor, bool]:
    return sampler.values(BLOCK + 3), sampler.values(BLOCK + 3, dtype=dtype), False


_KERNEL = Kernel("accumulate", _with_torch, _with_triton, _example, HALVES)
