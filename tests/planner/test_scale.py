"""What the scale benchmark claims, at a small size."""

import argparse
import collections
from unittest import mock

import pytest
from torch import nn

from benchmarks import scale, scale_measure, scale_simulate
from benchmarks.scale_measure import Block, sharded, step
from lightning_shard import plan
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.engine import engine_of
from tests import ranks
from tests.training import STAGES
from tests.transports import NATIVE_REDUCTIONS, spying, transport

WIDTH = 64


def warmed_up(stage, **options):
    model = nn.Sequential(*(Block(WIDTH, 16) for _ in range(4)))
    optimizer = sharded(model, stage, bucket_size=8 * (WIDTH + 1) * WIDTH, **options)
    for _ in range(3):
        step(model, optimizer, WIDTH, half="dtype" in options)
    return model, optimizer


def check_no_growth():
    for stage in STAGES:
        gain = scale_measure.growth(20, stage)
        assert gain["tensor_bytes"] == 0 and gain["objects"] < 15, (stage, gain)


@pytest.mark.slow
def test_steps_leave_nothing_behind():
    ranks.run(2, check_no_growth, fresh=True)


def check_traffic():
    counts = collections.Counter()

    def sharded(out, source, *splits):
        counts.update(calls=1, bytes=source.nbytes if splits else abs(out.nbytes - source.nbytes))

    def coalesced(mesh, buffers, name, gather=collectives._all_gather_coalesced):
        counts.update(calls=1, bytes=sum(shards.flat.nbytes - shards.own.nbytes for shards in buffers))
        return gather(mesh, buffers, name)

    mock.patch.object(collectives, "_all_gather_coalesced", coalesced).start()
    names = ("all_gather_single", "all_gather_into_tensor", *NATIVE_REDUCTIONS)
    with transport(native=True), spying(names, sharded), spying(["all_reduce"], lambda _: counts.update(calls=1)):
        compare_traffic(counts)


def compare_traffic(counts):
    for stage in STAGES:
        model, optimizer = warmed_up(stage, dtype="bf16")
        counts.clear()
        step(model, optimizer, WIDTH, half=True)
        layouts = [bucket.layout for bucket in engine_of(model).weights.buckets]
        claimed = scale_simulate.traffic(layouts, engine_of(model).settings, 2)
        spared = claimed.collectives - counts["calls"]  # at stage 3, units that are still there when backward begins
        assert 0 <= spared <= (2 if stage == 3 else 0), (stage, claimed, counts)
        last_unit = [
            layout.size * layout.key.dtype.itemsize // 2
            for layout in layouts
            if layout.key.unit == layouts[-1].key.unit
        ]
        assert len(last_unit) > 1 and counts["bytes"] == claimed.sent_bytes - spared * sum(last_unit)


def test_simulated_traffic_equals_that_of_real_ranks():
    ranks.run(2, check_traffic)


@pytest.mark.parametrize(("count", "stage"), [(8, 2), (4096, 3)])
def test_llama_8b_has_little_padding_and_the_planned_bytes(count, stage):
    model = scale_simulate.llama(*scale_simulate.LLAMAS["8B"])
    planned = plan(model, count)[f"stage {stage}"].device_bytes - sum(buffer.nbytes for buffer in model.buffers())
    result = scale_simulate.simulate(model, count, stage)
    assert 0 <= result["padding"] < 0.01
    assert result["bytes"] == planned


def report_rows():
    arguments = argparse.Namespace(tensors=[20], steps=3)
    return [scale.MEASURED[name](arguments).count("\n| ") for name in ("tensors", "growth")]


@pytest.mark.slow
def test_the_report_has_a_row_for_each_setting():
    assert ranks.run(2, report_rows, fresh=True)[0] == [2 + 4, 2 + 3]
