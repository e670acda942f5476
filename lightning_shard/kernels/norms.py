"""The squared norm and the non-finite flag of each piece of a shard."""

from __future__ import annotations

import array
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_shard.kernels.dispatch import Kernel, Sampler
from lightning_shard.kernels.language import jit, tl, triton_dtype, widen
from lightning_shard.kernels.slices import HOST_SLICE, on_host
from lightning_shard.kernels.tables import BLOCK, WARPS, lanes, locate, pointers, sum_by_piece, table_of

# torch's CPU norm adds up in a few fp32 lanes, so its error grows with the length: about 1e-6 at worst for this one.
_ROW = 1024


@torch.no_grad()
def squared_norms(pieces: Sequence[Tensor]) -> Tensor:
    """`[len(pieces), 2]`: each piece's sum of squares, and 1.0 if it holds inf or NaN.

    A finite piece whose sum overflows is not flagged. The result is fp32, or fp64 for fp64 pieces.
    """
    if not pieces:
        raise ValueError("squared_norms needs at least one piece, to know the device.")
    return _KERNEL.run(pieces[0].device, pieces[0].dtype, pieces)


def sums_of_squares(pieces: Sequence[Tensor]) -> Tensor:
    """The torch path's first column."""
    dtype = torch.promote_types(pieces[0].dtype, torch.float32)
    if not on_host(pieces[0]):
        return torch.stack(torch._foreach_norm(_without_empty(pieces), 2, dtype=dtype)).square_()
    short, sizes = pieces, list(map(Tensor.numel, pieces))
    if max(sizes) > _ROW:
        short = [piece if piece.numel() <= _ROW else _row_norms(piece, dtype) for piece in pieces]
        sizes = list(map(Tensor.numel, short))
    # One pass over all of them together: a norm of each would cost a few microseconds, however short it is.
    lengths = torch.frombuffer(array.array("q", sizes), dtype=torch.int64)
    wide = torch.cat(list(short)).double()
    return torch.segment_reduce(wide.square_(), "sum", lengths=lengths, unsafe=True).to(dtype)


def _row_norms(piece: Tensor, dtype: torch.dtype) -> Tensor:
    """At most `_ROW` values whose norm is that of `piece`."""
    norms = []
    for part in (piece,) if piece.dtype == dtype else piece.split(HOST_SLICE):
        part = part.to(dtype)
        tail = part.numel() % _ROW
        if tail:
            norms.append(torch.linalg.vector_norm(part[-tail:], dim=0, keepdim=True))
            part = part[:-tail]
        norms.append(torch.linalg.vector_norm(part.view(-1, _ROW), dim=1))
    joined = norms[0] if len(norms) == 1 else torch.cat(norms)
    return joined if joined.numel() <= _ROW else _row_norms(joined, dtype)


def _without_empty(pieces: Sequence[Tensor]) -> list[Tensor]:
    zero = pieces[0].new_zeros(1)
    return [piece if piece.numel() else zero for piece in pieces]


def _with_torch(pieces: Sequence[Tensor]) -> Tensor:
    sums = sums_of_squares(pieces)
    if not on_host(sums):
        largest = torch.stack(torch._foreach_norm(_without_empty(pieces), float("inf")))
        return torch.stack([sums, (sums.isnan() | ~largest.isfinite()).to(sums.dtype)], dim=1)
    table = torch.stack([sums, torch.zeros_like(sums)], dim=1)
    for index, finite in enumerate(map(math.isfinite, sums.tolist())):
        if not finite:
            table[index, 1] = not all(part.isfinite().all() for part in pieces[index].split(HOST_SLICE))
    return table


def _with_triton(pieces: Sequence[Tensor]) -> Tensor:
    table = table_of(pieces)
    if not table.blocks:
        return pieces[0].new_zeros(len(pieces), 2, dtype=torch.float32)
    partial_sums = pieces[0].new_empty(table.blocks, 2, dtype=torch.float32)
    # Few warps: with one operand, each thread needs several loads in flight to keep the memory busy.
    dtype = triton_dtype(pieces[0].dtype)
    _norms_kernel[(table.blocks,)](*table, partial_sums, DTYPE=dtype, BLOCK=BLOCK, num_warps=WARPS // 4)
    sums = sum_by_piece(table, partial_sums)
    sums[:, 1].clamp_(max=1)
    return sums


@jit
def _norms_kernel(
    rows: tl.tensor, owners: tl.tensor, partial_sums: tl.tensor, DTYPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    _, row, start, count, whole = locate(rows, owners, BLOCK)
    for ALIGNED in tl.static_range(2):
        if whole == ALIGNED:
            piece = pointers(row, start, 0, DTYPE, BLOCK, ALIGNED)
            values = widen(tl.load(piece, mask=lanes(count, BLOCK, ALIGNED), other=0.0))
            exponent_is_full = (values.to(tl.int32, bitcast=True) & 0x7F800000) == 0x7F800000
            out = partial_sums + tl.program_id(0).to(tl.int64) * 2
            tl.store(out, tl.sum(values * values, axis=0))
            tl.store(out + 1, tl.sum(exponent_is_full.to(tl.float32), axis=0))


def _example(sampler: Sampler, dtype: torch.dtype) -> tuple[list[Tensor]]:
    broken = [sampler.values(5, dtype=dtype).fill_(value) for value in (torch.inf, torch.nan)]
    return ([*sampler.pieces(dtype), *broken],)


_KERNEL = Kernel("squared_norms", _with_torch, _with_triton, _example)
