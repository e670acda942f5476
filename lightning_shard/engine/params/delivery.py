"""Turns values that lie in shards into what a state dict holds."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from lightning_shard.engine.params.bucket import Bucket, ShardedParam
from lightning_shard.values import ShardedValue

# Whole on every rank's host; whole on every rank's device; whole on rank 0's host, with stand-ins of no size elsewhere;
# or as a `ShardedValue`.
Form = Literal["everywhere", "devices", "rank 0", "sharded"]


def deliver(
    bucket: Bucket, shard: Tensor, sharded_params: list[ShardedParam], form: Form, dtype: torch.dtype
) -> list[Tensor]:
    """The whole values of some of a bucket's parameters, from this rank's `shard` of them. Collective."""
    if form == "sharded":
        return [sharded_value(sharded, sharded.piece_of(shard), dtype) for sharded in sharded_params]
    wanted = form != "rank 0" or bucket.mesh.network.rank == 0
    device = bucket.mesh.device if form == "devices" else "cpu"
    values = []
    with bucket.all_gathered(shard) as flat:
        for sharded in sharded_params:
            full = sharded.full_value(sharded.view(flat))
            values.append(full.to(device, dtype, copy=True) if wanted else stand_in(sharded.global_shape, dtype))
    return values


def sharded_value(sharded: ShardedParam, piece: Tensor, dtype: torch.dtype | None = None) -> ShardedValue:
    return ShardedValue(
        sharded.global_shape, dtype or piece.dtype, sharded.boxes(piece) if sharded.bucket.is_first_replica else []
    )


def stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)
