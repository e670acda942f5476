"""What the scale benchmark says of sockets, the store and host messages, and that real ranks agree."""

import argparse
from unittest import mock

import pytest
import torch.distributed as dist

from benchmarks import scale, scale_simulate
from benchmarks.workload import TINY
from lightning_shard._compat.distributed_private import collectives_entered
from lightning_shard.engine.comm import groups
from lightning_shard.engine.comm.control import connect
from tests import ranks
from tests.engine.test_start import connections


def alone(function, *args):
    return ranks.run(1, function, *args, backend=None)[0]


def _at_1024():
    return [scale_simulate.network_use(rank, 1024, TINY, stage=3, shard_size=8) for rank in (0, 341)]


def test_a_thousand_ranks_stay_within_ordinary_limits():
    (first, first_step), (other, other_step) = alone(_at_1024)
    assert (first["sockets"], other["sockets"], other["communicators"]) == (1023, 20, 3)
    assert first["store_requests"] < 4 * 1024 and other["store_requests"] < 64
    assert first_step == other_step and set(other_step) == {"host_exchanges", "host_messages"}
    assert other_step["host_messages"] == 10 * other_step["host_exchanges"] <= 60


def _real():
    def count(trainer):
        # gloo counts what is sent, and as much that is received.
        return {"host_messages": collectives_entered(trainer.strategy.control.group) // 2}

    mock.patch.object(groups, "FULL_MESH_RANKS", 2).start()
    before = connections()
    dist.barrier()
    connect()
    sockets = connections() - before
    dist.barrier()
    return sockets, scale_simulate.count_fit(count, TINY, stage=3)[1]["host_messages"]


def _simulated(size):
    mock.patch.object(groups, "FULL_MESH_RANKS", 2).start()
    uses = [scale_simulate.network_use(rank, size, TINY, stage=3) for rank in range(2)]
    return [(set_up["sockets"], step["host_messages"]) for set_up, step in uses]


@pytest.mark.slow
def test_the_stand_ins_count_what_real_ranks_use():
    # Six are the fewest ranks of which some need no connection.
    assert ranks.run(6, _real, fresh=True)[:2] == alone(_simulated, 6)


def _section():
    with mock.patch.object(scale, "CLUSTER_SETTINGS", {"stage 2": {"stage": 2, "workload": TINY}}):
        return scale.cluster_section(argparse.Namespace(cluster_ranks=[8]))


def test_a_small_job_connects_every_pair():
    assert "| 8 | stage 2 | 7 / 7 | 1 / 1 |" in alone(_section)
