"""Carries a user's edits of half weights over to their masters."""

from __future__ import annotations

import torch
from torch import Tensor

from lightning_shard.kernels.slices import Batch, batches, on_host, scratch


@torch.no_grad()
def absorb_edits(master: Tensor, weight: Tensor) -> None:
    """Each element of the half `weight` whose bits are not those of the rounded `master` replaces it. Both are 1-D."""
    for batch in batches([master]):
        absorb_batch(batch, batch.of([master]), batch.of([weight]))


def absorb_batch(batch: Batch, masters: list[Tensor], weights: list[Tensor], skip: Tensor | None = None) -> None:
    """The torch path, on a batch's own parts. `skip` is a boolean flag that the host has not looked at."""
    if on_host(masters[0]) and not _any_edit(batch, masters, weights):
        return
    for master, weight in zip(masters, weights, strict=True):
        edited = master.to(weight.dtype).view(torch.int16) != weight.view(torch.int16)
        torch.where(edited if skip is None else edited & ~skip, weight, master, out=master)


def round_batch(masters: list[Tensor], weights: list[Tensor], skip: Tensor | None = None) -> None:
    """Writes the rounded masters to the weights. A skipped step must leave an edit that it did not absorb."""
    if skip is None:
        torch._foreach_copy_(weights, masters)
        return
    for master, weight in zip(masters, weights, strict=True):
        torch.where(skip, weight, master.to(weight.dtype), out=weight)


def _any_edit(batch: Batch, masters: list[Tensor], weights: list[Tensor]) -> bool:
    master, weight = batch.joined(masters), batch.joined(weights)
    rounded = scratch("rounded", weight.numel(), weight.dtype, weight.device).copy_(master)
    # Both steps are vectorised, which torch.equal and a comparison to bool are not.
    return bool(rounded.view(torch.int16).bitwise_xor_(weight.view(torch.int16)).view(torch.uint8).max())
