"""The planner with the options for long sequences and experts."""

import dataclasses

import pytest
import torch

from benchmarks.gpu_checks.planned_peaks import TOLERANCE, Case, measured_peak, planned_peak
from lightning_shard import GroupShardedStrategy, chunk_loss, plan
from lightning_shard.cli import main
from tests import ranks
from tests.long_sequences import models
from tests.marks import slow_except

CPU = torch.device("cpu")
SIZES = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16, "vocab_size": 1024, "use_cache": False}


def case(family, **changes):
    def build():
        return models.build(family, **SIZES, **changes)

    return Case(build, lambda rank: torch.arange(512)[None], lambda model, ids: model(ids, labels=ids).loss, "")


def peaks(family, chunked, options):
    given = case(family, **({"num_local_experts": 64} if family == "mixtral" else {}))
    built = dataclasses.replace(given, build=lambda: chunk_loss(given.build())) if chunked else given
    options = {"stage": 3, "persist_below": 2**12, "bucket_size": 2**16, **options}
    return planned_peak(given, CPU, chunk_loss=chunked, **options), measured_peak(built, CPU, **options)


RECOMPUTED = {"activation_checkpointing": ["LlamaDecoderLayer"]}
CASES = [
    (2, "llama", True, {}),
    (2, "llama", False, {"context_parallel_size": 2}),
    (2, "llama", True, {"context_parallel_size": 2, **RECOMPUTED}),
    (2, "mixtral", False, {"expert_parallel_size": 2}),
    (4, "mixtral", True, {"expert_parallel_size": 2}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("world", "family", "chunked", "options"), CASES, ids=str)
def test_the_planned_peak_is_the_measured_one(world, family, chunked, options):
    planned, measured = ranks.run(world, peaks, family, chunked, options, limit=280)[0]
    print(f"{planned / measured:.3f} of the measured peak")
    assert planned == pytest.approx(measured, rel=TOLERANCE)


def offloading_peaks():
    """Blocks without attention, which the simulated device has in no fused form."""
    from tests.training import Net

    deep = Case(lambda: Net(width=64, depth=24), lambda rank: torch.ones(2048, 7), lambda model, x: model(x).sum(), "")
    options = {"stage": 2, "activation_checkpointing": ["Block"], "activation_offload": True}
    device = torch.device("cuda", torch.cuda.current_device())
    return planned_peak(deep, device, **options), measured_peak(deep, device, **options)


@pytest.mark.slow
def test_the_planned_peak_with_offloaded_activations():
    planned, measured = ranks.run_simulated(2, offloading_peaks)[0]
    print(f"{planned / measured:.3f} of the measured peak")
    assert planned == pytest.approx(measured, rel=TOLERANCE)


def planned(memory=None, **options):
    with torch.device("meta"):
        model = models.build("llama", **{**SIZES, "vocab_size": 32768}, num_hidden_layers=3)
    ids = torch.zeros(1, 8192, dtype=torch.long)
    return plan(model, 4, memory, reserve="0GB", example_input={"input_ids": ids, "labels": ids}, **options)


LADDER = [
    ({"chunk_loss": True}, "with chunk_loss(model),"),
    ({"activation_checkpointing": True, "activation_offload": True, "context_parallel_size": 4}, "context_parallel"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "words"), slow_except(LADDER[:1], LADDER), ids=str)
def test_it_suggests_the_cheapest_options_that_fit(options, words):
    needed = planned(**options)["stage 3"]
    result = planned(memory=needed.peak_bytes + 1)
    suggested = result.for_long_sequences
    assert result.recommended is None and suggested.peak_bytes <= needed.peak_bytes and words in str(result)
    arguments = eval(f"dict({suggested.trainer_arguments})", {"GroupShardedStrategy": GroupShardedStrategy})
    if "activation_offload" in options:
        assert arguments["strategy"].settings.activation_offload
        assert needed.host_bytes == 3 * 2048 * 64 * 4


@pytest.mark.slow
def test_the_command(tmp_path, capsys):
    models.build("mixtral", **SIZES).config.save_pretrained(tmp_path)
    arguments = ["plan", str(tmp_path), "--devices=4", "--memory=1GB", "--sequence-length=256", "--chunk-loss"]
    arguments += ["--activation-checkpointing", "--activation-offload"]
    assert not main([*arguments, "--context-parallel-size=2", "--expert-parallel-size=4"])
    assert "activation_offload=True, context_parallel_size=2, expert_parallel_size=4" in capsys.readouterr().out
    assert main([*arguments, "--expert-parallel-size=3"])
    assert "does not divide" in capsys.readouterr().err
