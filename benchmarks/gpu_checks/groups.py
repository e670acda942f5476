"""Shard groups that are smaller than the world, under a default group that Lightning has made."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.gpu_checks import devices, training
from benchmarks.gpu_checks.report import Check, left_out

RANKS = 4
NOTE = "The default group is bound to its device, as Lightning makes it, so NCCL's smaller groups are split from it."


def checks(device: torch.device) -> Iterator[Check]:
    world = devices.world_size()
    for name, stage, options in [
        ("All ranks, stage 2", 2, {}),
        ("Shards of 2 ranks, stage 2", 2, {"shard_size": 2}),
        ("Shards of 2 ranks, stage 3, bf16 wire", 3, {"shard_size": 2, "reduce_dtype": "bf16"}),
        ("Shards of 2 ranks, stage 3, offload", 3, {"shard_size": 2, "offload": True}),
        ("Shards within a node, stage 3", 3, {"shard_size": "node"}),
    ]:
        if options.get("shard_size") == 2 and world % 2:
            yield name, left_out("the number of ranks is odd")
        else:
            yield name, partial(_fit, device, stage, options)


def _fit(device: torch.device, stage: int, options: dict[str, Any]) -> dict:
    module = training.Module(training.workload(device).build())
    row = training.fit_and_compare(module, device, "bf16", stage, options)
    if device.type == "cuda" and dist.group.WORLD.bound_device_id != device:
        return {**row, "error": "The default group is not bound to the device, so no group was split from it."}
    return row
