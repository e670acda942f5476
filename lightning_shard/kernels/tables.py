"""Tables that let one launch work on any number of pieces.

Each piece is cut into blocks, and each block gets one Triton program. `owners` gives a block's piece, and `rows` holds
eight 64-bit integers a piece: its size, its first block, whether it is aligned, and the addresses of its operands.

Triton uses wide loads only where it can prove that a block is whole and aligned. So a kernel's body stands in
`for ALIGNED in tl.static_range(2)`, which compiles it twice, and each program runs the form that suits its block.
"""

from __future__ import annotations

import functools
import threading
from collections import OrderedDict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard.kernels.dispatch import addressable
from lightning_shard.kernels.host import current_stream, upload
from lightning_shard.kernels.language import jit, tl

BLOCK = 2048
WARPS = 8
_OPERANDS = 5
_CACHE_BYTES = 4 << 20
_kind_of = attrgetter("dtype", "device")


class Table(NamedTuple):
    rows: Tensor
    owners: Tensor

    @property
    def blocks(self) -> int:
        return self.owners.numel()

    @property
    def footprint(self) -> int:
        """Bytes, with the allocator's rounding. Tables with equal sizes share their `owners`."""
        return self.rows.nbytes + 1024


class _Cache:
    """The tables used last. Keys are addresses, so no tensor is kept alive, and a stale table can never be found."""

    def __init__(self) -> None:
        self.tables: OrderedDict[tuple[Any, ...], Table] = OrderedDict()
        self.footprint = 0
        self.lock = threading.Lock()


_cache = _Cache()


def table_of(*operands: Sequence[Tensor]) -> Table:
    """The table for lists of dense pieces. The lists have equal sizes, and each has one dtype."""
    device = operands[0][0].device
    sizes = tuple(map(Tensor.numel, operands[0]))
    addresses = tuple(tuple(map(Tensor.data_ptr, pieces)) for pieces in operands)
    key = (device, current_stream(device), sizes, addresses, tuple(pieces[0].dtype for pieces in operands))
    with _cache.lock:
        table = _cache.tables.pop(key, None)
        if table is None:
            _check(operands, sizes, device)
            table = _build(sizes, addresses, device)
            _cache.footprint += table.footprint
        while _cache.tables and _cache.footprint > _CACHE_BYTES:
            _cache.footprint -= _cache.tables.popitem(last=False)[1].footprint
        _cache.tables[key] = table
    return table


def _check(operands: Sequence[Sequence[Tensor]], sizes: tuple[int, ...], device: torch.device) -> None:
    for pieces in operands:
        if tuple(map(Tensor.numel, pieces)) != sizes or set(map(_kind_of, pieces)) != {(pieces[0].dtype, device)}:
            raise ValueError("the pieces of one launch differ in size, dtype or device")
        if not (addressable(*pieces) and all(map(Tensor.is_contiguous, pieces))):
            raise ValueError("a piece is not dense")


def _build(sizes: tuple[int, ...], addresses: Sequence[Sequence[int]], device: torch.device) -> Table:
    """Gradients get new memory in every step, which may lie elsewhere. So this runs no Python call per piece."""
    blank, owners = _blocks_of(sizes, device, current_stream(device))
    rows, columns = blank.clone(), torch.tensor(addresses, dtype=torch.int64, device="cpu").T
    rows[:, 2], rows[:, 3 : 3 + len(addresses)] = (columns % 16 == 0).all(dim=1), columns
    return Table(upload(rows, torch.int64, device), owners)


@functools.lru_cache(maxsize=256)
def _blocks_of(sizes: tuple[int, ...], device: torch.device, stream: int | None) -> tuple[Tensor, Tensor]:
    """What does not depend on addresses: the first two columns of `rows`, on the host, and `owners`."""
    with torch.inference_mode(False):
        rows = torch.zeros(len(sizes), 3 + _OPERANDS, dtype=torch.int64, device="cpu")
        rows[:, 0] = torch.tensor(sizes, device="cpu")
        counts = (rows[:, 0] + BLOCK - 1) // BLOCK
        rows[:, 1] = counts.cumsum(0) - counts
        return rows, upload(torch.repeat_interleave(counts), torch.int32, device)


@jit
def locate(rows: tl.tensor, owners: tl.tensor, BLOCK: tl.constexpr) -> tuple:
    """This program's piece, its row, the block's start and length in it, and whether the block is whole and aligned."""
    block = tl.program_id(0).to(tl.int64)
    piece = tl.load(owners + block).to(tl.int64)
    row = rows + piece * 8
    start = (block - tl.load(row + 1)) * BLOCK
    count = tl.minimum(tl.load(row) - start, BLOCK).to(tl.int32)
    return piece, row, start, count, (count == BLOCK) & (tl.load(row + 2) != 0)


@jit
def lanes(count: tl.tensor, BLOCK: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """The mask of a block's elements. For a whole block it is a constant, which the compiler drops."""
    return tl.arange(0, BLOCK) < (BLOCK if ALIGNED else count)


@jit
def pointers(
    row: tl.tensor,
    start: tl.tensor,
    OPERAND: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    first = tl.load(row + 3 + OPERAND).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first + start + tl.arange(0, BLOCK)


def sum_by_piece(table: Table, partial_sums: Tensor) -> Tensor:
    """`[blocks, 2]` summed to `[pieces, 2]` in a fixed order, which atomic adds would not give."""
    sums = partial_sums.new_empty(len(table.rows), 2)
    _sum_by_piece_kernel[(len(table.rows),)](table.rows, partial_sums, sums, BLOCK=BLOCK, WIDTH=1024)
    return sums


@jit
def _sum_by_piece_kernel(
    rows: tl.tensor, partial_sums: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    piece = tl.program_id(0).to(tl.int64)
    block = tl.load(rows + piece * 8 + 1)
    end = block + (tl.load(rows + piece * 8) + BLOCK - 1) // BLOCK
    columns = tl.arange(0, 2)
    total = tl.zeros((WIDTH, 2), tl.float32)
    while block < end:
        blocks = block + tl.arange(0, WIDTH)[:, None]
        total += tl.load(partial_sums + blocks * 2 + columns[None, :], mask=blocks < end, other=0.0)
        block += WIDTH
    tl.store(sums + piece * 2 + columns, tl.sum(total, axis=0))
