"""Adds a gradient into main_grad, or overwrites main_grad on first touch."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_shard.kernels.slices import HOST_SLICE, blocks, scratch


@torch.no_grad()
def accumulate(target: Tensor, source: Tensor, *, overwrite: bool) -> None:
    """`target += source`, or `target = source` whatever `target` held. Same shape, any strides and float dtypes."""
    if target.shape != source.shape:
        raise ValueError(f"Cannot accumulate shape {tuple(source.shape)} into shape {tuple(target.shape)}.")
    _with_torch(target, source, overwrite)


def _with_torch(target: Tensor, source: Tensor, overwrite: bool) -> None:
    if overwrite:
        target.copy_(source)
    elif target.dtype == source.dtype or not target.is_cpu or target.numel() <= HOST_SLICE // 16:
        target.add_(source)
    else:
        # On CPU a mixed add first casts its whole operand into fresh pages.
        common = torch.promote_types(target.dtype, source.dtype)
        for into, part in blocks(target, source):
            if part.dtype != common:
                part = scratch("scaled", part.numel(), common, part.device).view(part.shape).copy_(part)
            into.add_(part)
