"""What a user can learn about a run: `describe`, step statistics, profilers, and the messages at set-up."""

import copy
import gc
import json
import pstats
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins import BitsandbytesPrecision
from lightning.pytorch.plugins import Precision
from lightning.pytorch.profilers import AdvancedProfiler, SimpleProfiler
from torch import nn

from lightning_shard import GroupShardedStrategy, StepStatistics, describe, shard_optimizer
from lightning_shard.engine.comm import profiling
from lightning_shard.engine.comm.profiling import Meter, meter
from tests.engine.side_by_side import Sharded, on_ranks
from tests.plugin.habits import Whole, fit, held_out, on, told
from tests.training import STAGES, Block, Net, loss_of, strategy
from tests.transports import spying


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def mixed_model():
    layers = {"blocks": nn.ModuleList([Block(128), Block(128)]), "router": nn.Linear(128, 128)}
    layers |= {"small": nn.Linear(4, 4), "scaled": Scaled(128, 128), "teacher": nn.Linear(128, 128)}
    layers |= {"frozen": nn.Linear(128, 128).requires_grad_(False)}
    return nn.ModuleDict(layers)


@on_ranks(2)
def test_describe_says_what_stayed_fp32_whole_or_unfused_and_why():
    model = mixed_model()
    with pytest.raises(ValueError, match="not sharded now"):
        describe(model)
    trained = [param for name, param in model.named_parameters() if "teacher" not in name]
    options = {"keep_fp32": ["router"], "replicated_classes": [Scaled], "persist_below": 1000}
    shard_optimizer(model, torch.optim.AdamW(trained), stage=3, dtype="bf16", **options)
    if dist.get_rank() == 1:
        return  # it needs no other rank
    found = describe(model)
    names = [name for name, _ in model.named_parameters()]
    assert sorted(name for bucket in found.buckets for name in bucket.parameters) == sorted(names)
    small = {name for name, param in model.named_parameters() if param.ndim == 1}
    assert set(found.fp32) == small | {"router.weight", "scaled.weight"}
    assert "small" in found.fp32["blocks.1.norm.weight"] and "keep_fp32" in found.fp32["router.bias"]
    assert "replicated_classes" in found.whole["scaled.weight"] and "1,000" in found.whole["small.weight"]
    assert {name for name in names if name not in found.whole} == {
        f"{layer}.weight"
        for layer in ("router", "teacher", "frozen", *(f"blocks.{i}.{each}" for i in (0, 1) for each in ("up", "down")))
    }
    assert found.unfused.keys() == {"small", "scaled", "frozen"}
    assert "too small" in found.unfused["small"] and "own" in found.unfused["scaled"]
    unit = found.units[1]
    assert (unit.modules, unit.elements, unit.gathered_bytes) == (("blocks.1",), 2 * 128 * 257, 4 * 128 * 257)
    # Half of the elements, each with a master, a gradient and two moments.
    assert [found.buckets[index].device_bytes for index in unit.buckets] == [unit.elements // 2 * 16]
    assert found.device_bytes == sum(bucket.device_bytes for bucket in found.buckets) < found.ddp_bytes
    assert json.loads(json.dumps(found.as_dict()))["units"][1]["modules"] == ["blocks.1"]
    for text in (found.summary, "1 of unit 0 (blocks.0.up.weight)", "named in keep_fp32: router.weight, router.bias"):
        assert text in str(found)


@on_ranks(2)
def test_bytes_sent_are_those_that_reach_the_transport():
    for stage in STAGES:
        run = Sharded(stage, dtype="bf16")
        run.train(1)
        statistics, sent = StepStatistics(), []
        # On two ranks a ring sends each byte of an all-reduce once.
        with spying(["send", "all_reduce"], lambda tensor, *_, sent=sent: sent.append(tensor.nbytes)):
            run.train(2)
        counted = statistics.read()
        assert counted["shard/bytes_sent"] == counted["shard/bytes_within_nodes"] == sum(sent) > 0
        assert not any(statistics.read().values())


@on_ranks(2)
def test_steps_skips_and_waits_are_counted():
    Sharded(3).backward(0)  # rounds from before the statistics were made do not count
    run, statistics = Sharded(1, overlap=False), StepStatistics()
    run.train(2)
    with pytest.warns(RuntimeWarning) if run.first else mock.MagicMock():
        run.train(1, loss=lambda model, data: loss_of(model, data) * torch.nan)
    found = statistics.read(prefix="")
    assert (found["steps"], found["skipped_steps"], found["replayed_steps"]) == (3, 1, 3)
    assert found["transfer_wait_seconds"] > 0 and found["rank_wait_seconds"] > 0
    run = Sharded(3)
    run.train(1)  # no order is known in the first step
    assert [statistics.read(prefix="")["replayed_steps"], copy.deepcopy(statistics).read()["shard/steps"]] == [0, 0]


@on_ranks(2)
def test_nothing_is_measured_once_nobody_asks():
    run, statistics = Sharded(3), StepStatistics()
    del statistics
    gc.collect()
    before = meter.bytes_within_nodes, meter.seconds("ranks")
    with mock.patch.object(profiling, "time", None):
        run.train(1)
    assert (meter.users, meter.bytes_within_nodes, meter.seconds("ranks")) == (0, *before)


def test_a_wait_on_cuda_is_counted_once_the_device_has_passed_it():
    events = [mock.Mock(spec=["query", "elapsed_time"]) for _ in range(2)]  # so that `synchronize` would raise
    events[0].elapsed_time.return_value, events[1].query.return_value, own = 250.0, False, Meter()
    with (
        mock.patch.object(profiling, "is_accelerator", return_value=True),
        mock.patch.object(profiling, "_event_on", side_effect=events),
        own.timing("transfers", "", torch.device("cuda")),
    ):
        pass
    assert own.seconds("transfers") == 0
    events[1].query.return_value = True
    assert own.seconds("transfers") == own.seconds("transfers") == 0.25


@on_ranks(2)
def test_statistics_can_be_logged():
    statistics = StepStatistics()
    runner = fit(strategy(2), callbacks=[on(on_train_batch_end=lambda module: module.log_dict(statistics.read()))])
    assert runner.callback_metrics["shard/steps"] == 1 and runner.callback_metrics["shard/bytes_sent"] > 0


@on_ranks(2)
def test_ranges_name_their_bucket():
    run = Sharded(3, Net(depth=2))
    with torch.profiler.profile() as profile:
        run.train(1)
    names = {event.name for event in profile.events()}
    for bucket in describe(run.model).buckets:
        assert {f"lightning_shard::{kind} {bucket.name}" for kind in ("gather", "reduce", "wait")} <= names


class Marked(Whole):
    def training_step(self, data, index):
        loss = super().training_step(data, index)
        time.get_clock_info("monotonic")  # after stage 3 has waited for weights
        return loss


@on_ranks(2)
def test_lightnings_profilers_have_rows_for_communication():
    for profiler in (SimpleProfiler(), AdvancedProfiler()):
        seen = {}

        def read(module, profiler=profiler, seen=seen):
            if isinstance(profiler, AdvancedProfiler):
                step = pstats.Stats(profiler.profiled_actions["[Strategy]GroupShardedStrategy.training_step"])
                assert any("get_clock_info" in function for _, _, function in step.stats)
            seen["text"] = profiler.summary()

        with mock.patch.object(profiler, "describe"):
            fit(strategy(3), Marked(), count=1, validation=0, profiler=profiler, callbacks=[on(on_train_end=read)])
        assert all(f"[Communication]lightning_shard.wait_for_{kind}" in seen["text"] for kind in ("transfers", "ranks"))
        assert meter.observers == []


@on_ranks(1)
def test_true_half_precision_says_once_how_it_differs():
    for precision, times in (("bf16-true", 1), ("bf16-mixed", 0)):
        with told() as lines:
            runner = fit(GroupShardedStrategy(), count=1, validation=0, precision=precision)
            runner.test(runner.lightning_module, held_out(1), verbose=False)
        assert sum("batches and buffers are not cast" in line for line in lines) == times


def test_a_plugin_that_only_inherits_a_flags_name_is_not_told_to_pass_that_flag():
    quantising = BitsandbytesPrecision.__new__(BitsandbytesPrecision)  # building one needs the package
    for plugin, remedy in ((quantising, "quantization_config"), (type("Own", (Precision,), {})(), "derive it from")):
        with pytest.raises(ValueError, match=remedy) as refusal:
            GroupShardedStrategy(precision_plugin=plugin)
        assert "32-true" not in str(refusal.value)
