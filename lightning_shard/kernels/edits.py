"""Carries a user's edits of half weights over to their masters."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_shard.kernels.dispatch import Kernel, Sampler
from lightning_shard.kernels.language import HALVES, jit, narrow, tl, widen
from lightning_shard.kernels.slices import blocks
from lightning_shard.kernels.tables import BLOCK, WARPS


@torch.no_grad()
def absorb_edits(master: Tensor, weight: Tensor) -> None:
    """Each element of the half `weight` whose bits are not those of the rounded `master` replaces it. Both are 1-D."""
    if master.shape != weight.shape:
        raise ValueError(f"A master of shape {tuple(master.shape)} has a weight of shape {tuple(weight.shape)}.")
    if master.numel() and master.dtype == torch.float32 and master.is_contiguous() and weight.is_contiguous():
        _KERNEL.run(master.device, weight.dtype, master, weight)
    else:
        _with_torch(master, weight)


def _with_torch(master: Tensor, weight: Tensor) -> None:
    for exact, half in blocks(master, weight):
        edited = exact.to(half.dtype).view(torch.int16) != half.view(torch.int16)
        torch.where(edited, half, exact, out=exact)


def _with_triton(master: Tensor, weight: Tensor) -> None:
    size = master.numel()
    _absorb_kernel[(-(-size // BLOCK),)](master, weight, size, BLOCK=BLOCK, num_warps=WARPS)


@jit
def _absorb_kernel(masters: tl.tensor, weights: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    if start + BLOCK <= size:
        _absorb_block(masters + offsets, weights + offsets, None)
    else:
        _absorb_block(masters + offsets, weights + offsets, offsets < size)


@jit
def _absorb_block(masters: tl.tensor, weights: tl.tensor, inside: tl.tensor) -> None:
    master, weight = tl.load(masters, mask=inside), tl.load(weights, mask=inside)
    edited = narrow(master, weight.dtype).to(tl.uint16, bitcast=True) != weight.to(tl.uint16, bitcast=True)
    master = tl.where(edited, widen(weight), master)
    # One decision for the block keeps the store wide. Whatever a masked lane holds can only cause a needless store.
    if tl.max(edited.to(tl.int32), axis=0) > 0:
        tl.store(masters, master, mask=inside)


def _example(sampler: Sampler, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    master, weight = sampler.pieces()[0].div_(3), sampler.pieces(dtype)[0]
    weight.copy_(master)[::7] = 3
    return master, weight


_KERNEL = Kernel("absorb_edits", _with_torch, _with_triton, _example, HALVES)
