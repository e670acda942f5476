"""A round's message: five integers, of which the ranks take the maximum, and bits, of which they take the union."""

from __future__ import annotations

import struct
from collections.abc import Callable
from itertools import accumulate, pairwise
from operator import lshift
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

INTEGERS = struct.Struct("5q")
MESSAGE_BYTES = 4096


def spread(group: dist.ProcessGroup, values: Tensor, combine: Callable[..., Any]) -> Tensor:
    """Takes log2(ranks) hops, where gloo's ring takes twice the ranks. Values may be combined more than once."""
    rank, size, distance = group.rank(), group.size(), 1
    while distance < size:
        received = torch.empty_like(values)
        for work in (
            group.recv([received], (rank - distance) % size, 0),
            group.send([values], (rank + distance) % size, 0),
        ):
            work.wait()
        combine(values, received, out=values)
        distance *= 2
    return values


def exchange_messages(group: dist.ProcessGroup, message: bytearray) -> bytearray:
    spread(group, torch.frombuffer(message, dtype=torch.int64), _combine_messages)
    return message


def _combine_messages(own: Tensor, other: Tensor, out: Tensor) -> None:
    count = INTEGERS.size // own.itemsize
    highest = torch.maximum(own[:count], other[:count])
    torch.bitwise_or(own, other, out=out)[:count] = highest


def pack_masks(masks: list[int], widths: list[int]) -> int:
    return sum(map(lshift, masks, accumulate(widths, initial=0)))


def unpack_masks(bits: int, widths: list[int]) -> list[int]:
    return [bits >> start & (1 << stop - start) - 1 for start, stop in pairwise(accumulate(widths, initial=0))]
