"""The buffers that a bucket keeps. `Bucket` allocates from this table, and the planner adds it up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from lightning_shard.engine.plan.layout import BucketKey, BucketLayout
from lightning_shard.engine.plan.settings import DTYPES, Settings
from lightning_shard.kernels.int8_moments import GROUP, GROUP_BYTES


@dataclass(frozen=True)
class StoragePlan:
    full_weights: bool  # the model's copy, whole, on the device
    weight_shard: bool  # the model's copy of the shard alone, on the device
    master: bool  # the exact shard, unless the model's copy is exact itself
    full_grad: bool
    on_host: bool  # where master, main_grad and the optimizer's state lie


def storage_plan_of(key: BucketKey, settings: Settings) -> StoragePlan:
    on_host = settings.offload or not key.trainable
    master = key.master_dtype != key.dtype or (key.trainable and settings.offload)
    # A master on the device is cast as it is gathered, so stage 3 needs no half copy beside it.
    weight_shard = key.unit is not None and (on_host or not master)
    return StoragePlan(key.unit is None, weight_shard, master, not settings.shards_gradients, on_host)


def wire_dtype_of(key: BucketKey, settings: Settings) -> torch.dtype:
    """In which a backward pass sends the gradients. Under DDP too, those of a half copy pass through its dtype."""
    assert key.grad_dtype is not None
    if key.grad_dtype != torch.float32:
        return key.grad_dtype
    if settings.reduce_dtype is not None:
        return DTYPES[settings.reduce_dtype]
    return key.dtype if key.dtype == settings.precision.half else torch.float32


@dataclass(frozen=True)
class Footprint:
    """Bytes that stay allocated on one rank, without activations and the few buffers in transit."""

    device: int
    host: int  # at most: a frozen shard has no copy here if casting it loses nothing
    ddp: int  # on the device, for the same model under DDP with gradients as views of its buckets


def footprint(buckets: Iterable[BucketLayout], settings: Settings, rank: int = 0, moments: int = 2) -> Footprint:
    """`moments` is the number of master-sized tensors in the optimizer's state: 2 for Adam and LAMB."""
    device = host = ddp = 0
    for bucket in buckets:
        key, shard = bucket.key, bucket.shard_size(rank)
        storage = storage_plan_of(key, settings)
        states = moments if key.trainable and key.optimizer is not None else 0
        device += (bucket.size * storage.full_weights + shard * storage.weight_shard) * key.dtype.itemsize
        # Adam's two moments are flat like the shard, padding included. Other optimizers keep a tensor for each piece.
        owned = shard if moments == 2 else sum(len(bucket.piece(slot, rank)) for slot in bucket.slots)
        exact = shard * storage.master * key.master_dtype.itemsize
        if states and settings.state_dtype == "int8":
            exact += sum(-(-len(bucket.piece(slot, rank)) // GROUP) for slot in bucket.slots) * GROUP_BYTES
        else:
            exact += owned * states * key.master_dtype.itemsize
        if key.grad_dtype is not None:
            exact += (bucket.size if storage.full_grad else shard) * key.grad_dtype.itemsize
        host += exact * storage.on_host
        device += exact * (not storage.on_host)
        ddp += sum(slot.numel for slot in bucket.slots) * key.given_dtype.itemsize * (1 + key.trainable + states)
    return Footprint(device, host, ddp)
