"""The bytes that stay allocated, counted from the tensors that are alive."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

from benchmarks.scale_measure import live_storages
from lightning_shard import shard_optimizer
from tests import ranks
from tests.training import STAGES, adamw

WIDTH = 64


def live_bytes():
    return sum(storage.nbytes() for storage in live_storages().values())


def held(stage, depth):
    """After a step, and after `zero_grad`."""
    before = live_bytes()
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth)))
    options = {"persist_below": 0} if stage == 3 else {}
    optimizer = shard_optimizer(
        model, adamw(model.parameters()), stage=stage, dtype="bf16", bucket_size=WIDTH**2, **options
    )
    for _ in range(2):
        with torch.autocast("cpu"):
            model(torch.randn(1, WIDTH)).sum().backward()
        optimizer.step()
        with_gradients = live_bytes() - before
        optimizer.zero_grad()
    return with_gradients, live_bytes() - before


def check_table():
    held(1, 2)  # what a first run leaves behind
    gc.freeze()  # what is alive already need not be searched
    shards = dist.get_world_size()
    table = [(6 + 12 / shards, 2 + 12 / shards), (2 + 16 / shards, 2 + 12 / shards), (16 / shards, 12 / shards)]
    for stage, row in zip(STAGES, table, strict=True):
        for expected, measured in zip(row, held(stage, 18), strict=True):
            assert abs(measured / (18 * WIDTH**2) - expected) < 0.02, stage


@pytest.mark.slow
def test_bytes_a_parameter_at_each_stage():
    ranks.run(2, check_table)
    ranks.run(4, check_table)
