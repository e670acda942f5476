"""The order of work on the device, which no comparison of results would show."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_shard import DistributedFusedLamb, StepStatistics, describe, shard_optimizer
from lightning_shard.engine.grads import main_grad
from tests import ranks, training
from tests.accelerator.support import assert_equal_weights, loss_of, net_with_two_streams, reference, side_stream, train
from tests.marks import slow_except
from tests.simulated_device.checker import checker
from tests.training import Net, adamw, batch, sgd, small


def train_on_two_streams(stage, **options):
    assert_equal_weights(train(stage, net_with_two_streams, **options), reference(net_with_two_streams))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("stage", "offload"), [(1, False), (2, True), (3, False)])
def test_layers_on_a_second_stream(stage, offload, fused):
    ranks.run_simulated(2, train_on_two_streams, stage, offload=offload, fuse_grad_accumulation=fused)


@torch.no_grad()
def read_weights_on_two_streams(stage):
    model = Net()
    optimizer = shard_optimizer(model, sgd(model.parameters()), **small(stage))
    with torch.enable_grad():
        loss_of(model, dist.get_rank(), 0).backward()
    optimizer.step()
    side_stream().wait_stream(torch.accelerator.current_stream())
    for block in model.blocks:
        here = block.up.weight.exp()
        with side_stream():
            there = block.up.weight.exp()
    torch.accelerator.synchronize()
    assert torch.equal(here, there)


@pytest.mark.parametrize("stage", [2, 3])
def test_weights_that_are_read_on_two_streams_between_passes(stage):
    ranks.run_simulated(2, read_weights_on_two_streams, stage)


def train_with_offload(stage, **options):
    shallow = functools.partial(Net, depth=0)
    assert_equal_weights(train(stage, shallow, offload=True, **options), reference(shallow))


@pytest.mark.parametrize("shard_size", [1, 2])
def test_offload_adds_to_no_buffer_that_is_still_on_its_way_down(shard_size):
    """With few buckets, the last micro-batch's sums are still on the device when the next one's come."""
    ranks.run_simulated(2, train_with_offload, 2, shard_size=shard_size)


def train_with_nan_check(stage, **options):
    with mock.patch.dict(os.environ, TORCH_NCCL_NAN_CHECK="1"):
        train(stage, **options)


@pytest.mark.parametrize(
    ("world", "stage", "options"),
    [
        (2, 1, {}),
        (2, 2, {"make_optimizer": torch.optim.Adafactor}),
        (2, 3, {"reduce_dtype": "bf16"}),
        (3, 2, {"reduce_dtype": "bf16", "shard_size": 1}),
    ],
)
def test_no_unwritten_memory_is_sent(world, stage, options):
    """It reads as NaN here, as it may on a GPU, where NCCL's check would then stop a healthy run."""
    ranks.run_simulated(world, train_with_nan_check, stage, **options)


def gathers_before_each_host_wait(make_optimizer, **options):
    model = Net()
    optimizer = shard_optimizer(model, make_optimizer(model.parameters()), dtype="bf16", **small(2), **options)
    gathers = []
    block_host = checker._block_host

    def note(*args):
        gathers.append(sum(count for each, count in checker.collectives.items() if "allgather" in each))
        block_host(*args)

    for index in range(3):
        optimizer.zero_grad()
        loss_of(model, dist.get_rank(), index, torch.bfloat16).backward()
        gathers.clear()
        checker.collectives.clear()
        with mock.patch.object(checker, "_block_host", note):
            optimizer.step()
    return gathers


@pytest.mark.parametrize(
    ("make_optimizer", "options"), [(adamw, {}), (adamw, {"state_dtype": "int8"}), (DistributedFusedLamb, {})]
)
def test_the_update_is_queued_before_the_hosts_one_wait(make_optimizer, options):
    """The new weights' all-gathers follow the update, so they show that it was queued."""
    for gathers in ranks.run_simulated(2, gathers_before_each_host_wait, make_optimizer, **options):
        assert len(gathers) == 1
        assert gathers[0] > 0


def host_waits_with_offload(stage, make_optimizer, **options):
    """In a steady step with clipping, and how many norms the host has taken in it."""
    model = Net(depth=7)
    optimizer = shard_optimizer(model, make_optimizer(model.parameters()), offload=True, **small(stage), **options)
    assert len(describe(model).buckets) >= 12
    data = [tensor.cuda() for tensor in batch(dist.get_rank(), 0)]
    for _ in range(2):
        checker.host_waits.clear()
        with mock.patch.object(main_grad, "squared_norms") as norms_on_the_host:
            for _ in range(2):
                with torch.autocast("cuda", torch.bfloat16, enabled="dtype" in options):
                    loss = training.loss_of(model, data)
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return dict(checker.host_waits), norms_on_the_host.call_count


OFFLOADED = [
    (2, adamw, {"dtype": "bf16"}),
    (3, DistributedFusedLamb, {"dtype": "bf16"}),
    (2, adamw, {"overlap": False, "state_dtype": "int8"}),
]


@pytest.mark.parametrize(("stage", "make_optimizer", "options"), slow_except(OFFLOADED[:1], OFFLOADED))
def test_an_offloaded_steps_host_waits_do_not_go_by_bucket(stage, make_optimizer, options):
    for waits, norms in ranks.run_simulated(2, host_waits_with_offload, stage, make_optimizer, **options):
        assert sum(waits.values()) <= 7 and not norms, waits


def train_without_torch_cuda():
    expected = reference(net_with_two_streams)
    statistics = StepStatistics()  # which times the waits with events
    names = ("Stream", "Event", "stream", "current_stream", "current_device", "device")
    with mock.patch.multiple(torch.cuda, **dict.fromkeys(names)):
        assert_equal_weights(train(3, net_with_two_streams, offload=True), expected)
    assert statistics.read()


def test_streams_and_events_need_nothing_that_only_cuda_has():
    ranks.run_simulated(2, train_without_torch_cuda)
