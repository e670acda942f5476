"""A run resumes exactly, and on any other set-up with the same masters and moments."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, WeightAveraging
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_shard import GroupShardedPrecision
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.cli import main
from tests import ranks
from tests.checkpoint.models import FORMATS, Everything, fit, last_in
from tests.checkpoint.support import assert_same
from tests.training import STAGES, strategy


def _interrupted_and_not(kind, stage, scheduler, dtype):
    def plan():
        # The scale overflows at first, and grows after every third good step.
        precision = GroupShardedPrecision(dtype, init_scale=2.0**17, growth_interval=3) if dtype == "fp16" else None
        return strategy(stage, checkpoint_format=kind, dtype=dtype, precision_plugin=precision)

    folder = f"{kind}-{stage}"
    whole = fit(Everything(scheduler=scheduler), plan(), epochs=4)
    fit(Everything(scheduler=scheduler), plan(), epochs=2, callbacks=[last_in(folder)])
    resumed = fit(Everything(1, scheduler=scheduler), plan(), epochs=4, ckpt_path=f"{folder}/last.ckpt")
    if dist.get_rank() == 0:  # The other rank's BatchNorm statistics have seen a batch of its own.
        assert_same(resumed.witness.end, whole.witness.end)
    assert resumed.precision_plugin.loss_scale == whole.precision_plugin.loss_scale
    assert_same(*(run.lr_scheduler_configs[0].scheduler.state_dict() for run in (resumed, whole)))
    assert resumed.witness.end["optimizer"]["param_groups"] != resumed.witness.start["optimizer"]["param_groups"]
    assert (whole.precision_plugin.skipped_steps > 0) == (dtype == "fp16")


def _exact_resume(kind):
    settings = [("one cycle", "fp16"), ("plateau", "bf16"), ("one cycle", "bf16")]
    for stage, (scheduler, dtype) in zip(STAGES, settings if kind == "full" else settings[::-1], strict=True):
        _interrupted_and_not(kind, stage, scheduler, dtype)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_resumed_run_is_bit_identical(kind):
    ranks.run(2, _exact_resume, kind)


# What two ranks save: the optimizer and the strategy's options, by name.
SAVED = {
    "adamw-full": ("adamw", {"stage": 3, "dtype": "bf16"}),
    "adamw-sharded": ("adamw", {"stage": 2, "dtype": "bf16", "offload": True, "checkpoint_format": "sharded"}),
    "lamb-full": ("lamb", {"stage": 1, "dtype": "bf16"}),
    "lamb-sharded": ("lamb", {"stage": 3, "dtype": "bf16", "checkpoint_format": "sharded"}),
    "adafactor-full": ("adafactor", {"stage": 2, "dtype": "bf16"}),
    "adafactor-sharded": ("adafactor", {"stage": 1, "dtype": "bf16", "checkpoint_format": "sharded"}),
    "ddp": ("adamw", "ddp"),
}


def _save_all(folder):
    return {
        name: fit(Everything(optimizer=optimizer), plan, callbacks=[last_in(folder / name)]).witness.end
        for name, (optimizer, plan) in SAVED.items()
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    torch.save(ranks.run(2, _save_all, folder)[0], folder / "states.pt")
    return folder


def states_in(folder):
    return torch.load(folder / "states.pt")


def test_a_checkpoint_holds_the_masters_and_an_ordinary_optimizer_state(saved):
    folder, states = saved, states_in(saved)
    for name, state in states.items():
        checkpoint = load_checkpoint(folder / name / "last.ckpt", weights_only=True)
        assert (folder / name / "last.ckpt").is_dir() == name.endswith("sharded")
        assert_same(dict(checkpoint["state_dict"]), state["weights"], name)
        assert_same(checkpoint["optimizer_states"], [state["optimizer"]], name)
        assert_same(checkpoint["state_dict"]["frozen.weight"], Everything().frozen.weight.data)
        master = state["weights"]["first.weight"]
        assert not torch.equal(master, master.bfloat16().float())


def _resume_all(folder, plans):
    states = states_in(folder)
    for name, plan in plans:
        module = Everything(1, optimizer=SAVED[name][0])
        witness = fit(module, plan, epochs=2, ckpt_path=folder / name / "last.ckpt").witness
        assert_same(witness.start, states[name], f"{name} under {plan}")
        assert not torch.equal(witness.end["weights"]["first.weight"], witness.start["weights"]["first.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 3])
def test_any_rank_count_and_stage_resumes(saved, world):
    # The format that a run saves has no bearing on what it reads.
    plans = [
        (name, {"stage": STAGES[(number + world) % 3], "dtype": "bf16", "checkpoint_format": FORMATS[number % 3 % 2]})
        for number, name in enumerate(SAVED)
    ]
    plans += [("adamw-full", "ddp"), ("lamb-full", "ddp"), ("lamb-sharded", {"stage": 3, "offload": True})]
    ranks.run(world, _resume_all, saved, plans)


class TensorParallel(Everything):
    def configure_model(self):
        for block in self.blocks:
            styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], styles)


def _across_meshes(folder):
    states = states_in(folder)
    for kind, stage in zip(FORMATS, (2, 3), strict=True):
        name, options = f"adamw-{kind}", {"stage": stage, "dtype": "bf16", "checkpoint_format": kind}
        path = folder / name / "last.ckpt"
        first = fit(TensorParallel(1), {**options, "tensor_parallel_size": 2}, 2, path, [last_in(f"a-{kind}")])
        assert_same(first.witness.start, states[name])
        first.save_checkpoint(f"after-{kind}.ckpt")
        second = fit(Everything(1), {**options, "shard_size": 2}, 3, f"a-{kind}/last.ckpt", [last_in(f"b-{kind}")])
        if dist.get_rank() == 0:
            assert_same(second.witness.start, first.witness.end)
            for path, state in ((f"after-{kind}.ckpt", first.witness.end), (f"b-{kind}/last.ckpt", second.witness.end)):
                checkpoint = load_checkpoint(path)
                assert_same([dict(checkpoint["state_dict"]), *checkpoint["optimizer_states"]], list(state.values()))


@pytest.mark.slow
def test_tensor_parallel_size_and_shard_size_may_change(saved):
    ranks.run(4, _across_meshes, saved)


def _into_other_modules(folder):
    states = states_in(folder)
    for kind, stage in zip(FORMATS, (2, 3), strict=True):
        name, plan = f"adamw-{kind}", {"stage": stage, "dtype": "bf16"}
        with torch.device("meta"):
            on_meta, half_on_meta = Everything(1), Everything(1)
        half = Everything(1)
        for module in (half, half_on_meta):
            module.blocks.bfloat16()
        for module in (on_meta, half, half_on_meta):
            assert_same(fit(module, plan, 2, folder / name / "last.ckpt").witness.start, states[name])


@pytest.mark.slow
def test_meta_and_half_models_get_the_exact_masters(saved):
    ranks.run(2, _into_other_modules, saved)


def _with_averaging():
    for kind, stage in zip(FORMATS, (3, 2), strict=True):
        plan = {"stage": stage, "dtype": "bf16", "checkpoint_format": kind}
        whole = fit(Everything(), plan, 2, callbacks=[WeightAveraging(use_buffers=False)])
        fit(Everything(), plan, 1, callbacks=[WeightAveraging(use_buffers=False), last_in(kind)])
        resumed = fit(Everything(1), plan, 2, f"{kind}/last.ckpt", [WeightAveraging(use_buffers=False)])
        assert_same(resumed.witness.end["optimizer"], whole.witness.end["optimizer"])
        assert_same(*(list(run.lightning_module.parameters()) for run in (resumed, whole)))


@pytest.mark.slow
def test_a_callback_that_rearranges_the_checkpoint_resumes():
    ranks.run(2, _with_averaging)


def _going_back():
    def rewind(runner, module):
        if runner.current_epoch == 0:
            runner.save_checkpoint("early.ckpt")
            rewind.early = runner.witness.state_of(runner, module)
        else:
            checkpoint = runner.strategy.load_checkpoint("early.ckpt")
            runner.strategy.load_model_state_dict(checkpoint)
            runner.strategy.load_optimizer_state_dict(checkpoint)

    for stage in (1, 3):
        plan = {"stage": stage, "dtype": "bf16", "checkpoint_format": "sharded", "save_in_background": stage == 3}
        runner = fit(Everything(), plan, 2, callbacks=[LambdaCallback(on_train_epoch_end=rewind)])
        if dist.get_rank() == 0:
            assert_same(runner.witness.end, rewind.early)


def test_going_back_to_a_checkpoint_in_mid_run():
    ranks.run(2, _going_back)


WITHOUT_THE_PACKAGE = """
import sys
sys.modules["lightning_shard"] = None
import torch
from plain_model import PlainModule
for path in sys.argv[1:]:
    module = PlainModule.load_from_checkpoint(path, strict=True, weights_only=True)
    torch.save(dict(module.state_dict()), path + ".loaded")
"""


@pytest.mark.slow
def test_load_from_checkpoint_needs_no_lightning_shard(saved, tmp_path):
    folder, states = saved, states_in(saved)
    paths = {"adamw-full": f"{folder}/adamw-full/last.ckpt", "lamb-sharded": f"{tmp_path}/exported.ckpt"}
    assert main(["export", f"{folder}/lamb-sharded/last.ckpt", paths["lamb-sharded"]]) == 0
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE, *paths.values()], env=environment, check=True)
    for name, path in paths.items():
        assert_same(torch.load(path + ".loaded"), states[name]["weights"])
