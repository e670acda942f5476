"""Turns values that lie in shards into what a state dict holds."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from lightning_shard.engine.bucket import Bucket
from lightning_shard.engine.member import Member
from lightning_shard.engine.values import ShardedValue

# Whole on every rank's host; whole on rank 0's, with stand-ins of no size elsewhere; or as a `ShardedValue`.
Form = Literal["everywhere", "rank 0", "sharded"]


def deliver(bucket: Bucket, shard: Tensor, members: list[Member], form: Form, dtype: torch.dtype) -> list[Tensor]:
    """The whole values of some of a bucket's members, from this rank's `shard` of them. Collective."""
    if form == "sharded":
        return [sharded_value(member, member.piece_of(shard), dtype) for member in members]
    flat = bucket.gather_whole(shard)
    wanted = form == "everywhere" or bucket.mesh.network.rank == 0
    values = []
    for member in members:
        whole = member.whole(member.view(flat))
        values.append(whole.to("cpu", dtype, copy=True) if wanted else stand_in(member.global_shape, dtype))
    bucket.context.device_pool.give(flat)
    return values


def sharded_value(member: Member, piece: Tensor, dtype: torch.dtype | None = None) -> ShardedValue:
    return ShardedValue(member.global_shape, dtype or piece.dtype, member.boxes(piece) if member.bucket.counted else [])


def stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)
