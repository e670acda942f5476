"""Sums across nodes on the device, and the bytes that `StepStatistics` counts against those that the device records."""

from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_shard import StepStatistics
from lightning_shard._compat.distributed_private import GROUP_NAMES
from tests import ranks
from tests.accelerator.test_training import check
from tests.marks import slow_except
from tests.simulated_device.checker import checker
from tests.training import Net
from tests.transports import on_nodes


def recorded_bytes():
    """By the global rank that they went to. Every collective but the all-to-all is taken for a ring."""
    members = {name: dist.get_process_group_ranks(group) for group, name in GROUP_NAMES.items()}
    sent = Counter()
    for (kind, group, sizes), count in checker.transfers.items():
        everyone = members[group]
        size, place = len(everyone), everyone.index(dist.get_rank())
        following = everyone[(place + 1) % size]
        if kind == "alltoall_base_":
            sent.update({rank: count * nbytes for rank, nbytes in zip(everyone, sizes, strict=True)})
        elif kind == "broadcast_":
            sent[following] += count * sizes[0] * (place < size - 1)
        else:
            sent[following] += count * ((2 if kind == "allreduce_" else 1) * sizes[0] * (size - 1) // size)
    return sent


def train_on_nodes(nodes, stage, **options):
    node_of = on_nodes(nodes)
    statistics = StepStatistics()
    with mock.patch.dict("os.environ", TORCH_NCCL_NAN_CHECK="1"):
        check(stage, make_model=partial(Net, depth=1), **options)
    recorded, counted = recorded_bytes(), statistics.read(prefix="")
    within = sum(nbytes for rank, nbytes in recorded.items() if node_of[rank] == node_of[dist.get_rank()])
    return [within, recorded.total() - within], [counted["bytes_within_nodes"], counted["bytes_between_nodes"]]


CASES = [
    ([2, 2], 2, {"dtype": "bf16"}),
    ([2, 1], 3, {"offload": True}),
    ([2, 2], 1, {"dtype": "fp16", "init_scale": 256.0, "shard_size": 1}),
    ([2, 2], 3, {"dtype": "bf16", "shard_size": 2}),
    ([1, 3], 1, {"dtype": "bf16"}),
    ([1, 1], 2, {"dtype": "bf16", "offload": True}),
]


@pytest.mark.parametrize(("nodes", "stage", "options"), slow_except(CASES[:2], CASES), ids=str)
def test_the_counted_bytes_are_the_recorded_ones(nodes, stage, options):
    by_rank = ranks.run_simulated(sum(nodes), train_on_nodes, nodes, stage, **options)
    for recorded, counted in by_rank:
        assert counted == recorded
    assert any(between for (_, between), _ in by_rank)


def test_empty_shards_take_two_hops():
    ranks.run_simulated(3, train_on_nodes, [2, 1], 2, make_optimizer=torch.optim.Adafactor)
