"""Where each element of each parameter lies: a pure value, with no tensors and no process group.

A *bucket* is a flat buffer of parameters of one kind. A rank's part of it is its *shard*, and a parameter's part of a
shard is a *piece*. Three tensors on two ranks, with the alignment left out:

    even cut     a a a a a b | b b b c c .      equal shards; b has a piece on each rank
    whole cut    a a a a a | b b b b c c        each tensor has one owner, and keeps its shape there
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

ALIGNMENT = 64  # elements: 256 bytes of fp32, and 128 of a half dtype. No group of 8-bit moments may be cut.


@dataclass(frozen=True)
class BucketKey:
    """What the parameters of one bucket have in common."""

    dtype: torch.dtype  # of the copy that the model computes with
    given_dtype: torch.dtype
    grad_dtype: torch.dtype | None  # None: frozen
    optimizer: int | None = None
    whole_cut: bool = False
    unit: int | None = None  # None: whole on every rank at all times
    tensor_parallel: bool = False
    wrapped: bool = False  # its parameters are sharded tensors, and not plain views of the bucket

    @property
    def is_rounded(self) -> bool:
        return self.dtype != self.given_dtype

    @property
    def trainable(self) -> bool:
        return self.grad_dtype is not None

    @property
    def master_dtype(self) -> torch.dtype:
        """The dtype that holds the exact values."""
        if self.trainable or self.is_rounded:
            return torch.promote_types(self.dtype, torch.float32)
        return self.dtype

    @property
    def saved_dtype(self) -> torch.dtype:
        return self.master_dtype if self.trainable else self.given_dtype


@dataclass(frozen=True)
class ParameterSpec:
    name: str
    numel: int  # on one tensor-parallel rank
    key: BucketKey


@dataclass(frozen=True)
class Slot:
    index: int  # among the specs
    offset: int
    numel: int


@dataclass(frozen=True)
class BucketLayout:
    key: BucketKey
    slots: tuple[Slot, ...]
    bounds: Sequence[int]  # rank r owns bounds[r] up to bounds[r + 1]

    @property
    def size(self) -> int:
        return self.bounds[-1]

    def shard(self, rank: int) -> slice:
        return slice(self.bounds[rank], self.bounds[rank + 1])

    def shard_size(self, rank: int) -> int:
        return self.bounds[rank + 1] - self.bounds[rank]

    def gaps(self) -> list[slice]:
        """The padding: the elements that are in no slot."""
        starts = [0, *(slot.offset + slot.numel for slot in self.slots)]
        stops = [*(slot.offset for slot in self.slots), self.size]
        return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def piece(self, slot: Slot, rank: int) -> range:
        """The elements of the slot's tensor that the rank owns, counted from the tensor's first."""
        start, stop = (min(max(bound - slot.offset, 0), slot.numel) for bound in self.bounds[rank : rank + 2])
        return range(start, stop)


def lay_out(specs: Sequence[ParameterSpec], shards: int, bucket_size: int) -> tuple[BucketLayout, ...]:
    """Buckets of neighbouring parameters, in the model's order. A tensor never spans two buckets."""
    owners = _balanced_owners(specs, shards)
    return tuple(
        _cut_whole(specs, run, shards, owners) if specs[run[0]].key.whole_cut else _cut_evenly(specs, run, shards)
        for run in sorted(_runs(specs, bucket_size))
    )


def _runs(specs: Sequence[ParameterSpec], bucket_size: int) -> Iterator[list[int]]:
    filling: dict[BucketKey, tuple[list[int], int, int]] = {}
    for index, spec in enumerate(specs):
        run, filled, excess = filling.get(spec.key, ([], 0, 0))
        # A few small tensors join the large one after them: alone they would cost a collective of their own.
        if filled + spec.numel > bucket_size and filled > bucket_size // 8:
            # A bias stays with its weight. Its gradient comes last, and would hold the next bucket back.
            excess += spec.numel
            if excess > bucket_size // 64:
                yield run
                run, filled, excess = [], 0, 0
        run.append(index)
        filling[spec.key] = (run, filled + spec.numel, excess)
    yield from (run for run, _, _ in filling.values())


def _balanced_owners(specs: Sequence[ParameterSpec], shards: int) -> dict[int, int]:
    """Largest tensor first, each to the rank that holds least so far."""
    loads = [(0, rank) for rank in range(shards)]
    owners = {}
    for index in sorted((i for i, spec in enumerate(specs) if spec.key.whole_cut), key=lambda i: -specs[i].numel):
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + specs[index].numel, owners[index]))
    return owners


def _cut_evenly(specs: Sequence[ParameterSpec], run: list[int], shards: int) -> BucketLayout:
    slots, end = _pack(specs, run, 0)
    size = _round_up(max(end, 1), ALIGNMENT * shards)
    return BucketLayout(specs[run[0]].key, tuple(slots), range(0, size + 1, size // shards))


def _cut_whole(specs: Sequence[ParameterSpec], run: list[int], shards: int, owners: dict[int, int]) -> BucketLayout:
    owned: list[list[int]] = [[] for _ in range(shards)]
    for index in run:
        owned[owners[index]].append(index)
    slots: list[Slot] = []
    bounds = [0]
    for indices in owned:
        packed, end = _pack(specs, indices, bounds[-1])
        slots += packed
        bounds.append(end)
    return BucketLayout(specs[run[0]].key, tuple(slots), tuple(bounds))


def _pack(specs: Sequence[ParameterSpec], indices: list[int], offset: int) -> tuple[list[Slot], int]:
    slots = []
    for index in indices:
        slots.append(Slot(index, offset, specs[index].numel))
        offset += _round_up(specs[index].numel, ALIGNMENT)
    return slots, offset


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
