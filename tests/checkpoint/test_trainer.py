"""What people do with checkpoints through the Trainer."""

import ctypes
import os
import threading
import time
import warnings
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO
from torch import nn

from lightning_shard import GroupShardedStrategy, full_state_dict
from lightning_shard.checkpoint import sharded_writer
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.plugin import report
from tests import ranks
from tests.checkpoint.models import EPOCH, FORMATS, Everything, fit, last_in
from tests.checkpoint.support import assert_same, memory_added
from tests.training import Module, Net, adamw, batches, loader, strategy, trainer

SHARDED = {"checkpoint_format": "sharded"}
BACKGROUND = {**SHARDED, "save_in_background": True}
WAYS = {"full": {"stage": 3}, "sharded": {"stage": 1, **SHARDED}, "background": {"stage": 2, **BACKGROUND}}


class Scored(Everything):
    """Best after the second epoch, by a score that differs between the ranks."""

    def on_train_epoch_end(self):
        self.log("score", [3.0, 1.0, 2.0][self.current_epoch % 3] + self.global_rank / 4)

    def test_step(self, data, index):
        self.calls_at_test = self.counter.calls


def slow_disk():
    """Saves in the background then last until the next one is asked for."""
    write = sharded_writer._write_file

    def slow(*args):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.1)
        return write(*args)

    return mock.patch.object(sharded_writer, "_write_file", slow)


def _best_and_last(plan):
    def keeper():
        return ModelCheckpoint("kept", "{score:.2f}", monitor="score", save_top_k=1, save_last=True)

    module = Scored()
    with slow_disk():
        runner = fit(module, plan, epochs=2, callbacks=[keeper()])
    assert sorted(os.listdir("kept")) == ["last.ckpt", "score=1.00.ckpt"]
    module.counter.calls = 0
    runner.test(module, loader(batches(1)), ckpt_path="best", verbose=False)
    assert module.calls_at_test == 2 * EPOCH
    resumed = fit(Scored(1), plan, epochs=3, callbacks=[keeper()], ckpt_path="last")
    assert_same(resumed.witness.start["optimizer"], runner.witness.end["optimizer"])
    assert sorted(os.listdir("kept")) == ["last.ckpt", "score=1.00.ckpt"]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_only_best_and_last_remain_though_names_differ_by_rank(way):
    ranks.run(2, _best_and_last, WAYS[way])


def _one_name_and_a_link(plan):
    keeper = ModelCheckpoint("kept", "same", "rising", save_top_k=-1, save_last="link", save_weights_only=True)
    never_dangles = LambdaCallback(
        on_train_batch_start=lambda *_: os.path.islink("kept/last.ckpt") and load_checkpoint("kept/last.ckpt")
    )
    with slow_disk():
        fit(Everything(), plan, epochs=3, callbacks=[keeper, never_dangles])
    found = {name: load_checkpoint(f"kept/{name}") for name in os.listdir("kept")}
    steps = {name: checkpoint["global_step"] // EPOCH for name, checkpoint in found.items()}
    assert steps == {"same.ckpt": 1, "same-v1.ckpt": 2, "same-v2.ckpt": 3, "last.ckpt": 3}
    assert os.readlink("kept/last.ckpt") == "same-v2.ckpt"
    assert "optimizer_states" not in found["last.ckpt"]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_versioned_names_links_and_weights_only(way):
    ranks.run(2, _one_name_and_a_link, WAYS[way])


def _training_goes_on():
    write, trained_on = sharded_writer._write_file, threading.Event()

    def after_more_training(*args):
        assert trained_on.wait(60)
        return write(*args)

    def at_batch_end(runner, module, *_):
        if runner.global_step == 1:
            runner.save_checkpoint("early.ckpt")
            at_batch_end.state = runner.witness.state_of(runner, module)
        else:
            assert not os.path.exists("early.ckpt")
            dist.barrier()
            trained_on.set()

    with mock.patch.object(sharded_writer, "_write_file", after_more_training):
        fit(Everything(), {"stage": 3, **BACKGROUND}, callbacks=[LambdaCallback(on_train_batch_end=at_batch_end)])
    assert_same(load_checkpoint("early.ckpt")["optimizer_states"], [at_batch_end.state["optimizer"]])
    assert_same(
        load_checkpoint("early.ckpt")["state_dict"]["first.weight"], at_batch_end.state["weights"]["first.weight"]
    )
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("checkpoint")]


def test_training_goes_on_during_a_background_save():
    ranks.run(2, _training_goes_on)


class Uploading(CSVLogger):
    def after_save_checkpoint(self, callback):
        self.uploaded = load_checkpoint(callback.best_model_path)["global_step"]


def _uploads():
    write = sharded_writer._write_file

    def slowly(*args, **kwargs):
        time.sleep(0.3)
        return write(*args, **kwargs)

    with mock.patch.object(sharded_writer, "_write_file", slowly):
        run = trainer(
            strategy(2, **BACKGROUND),
            logger=Uploading("logs"),
            callbacks=[ModelCheckpoint("saved")],
            enable_checkpointing=True,
        )
        run.fit(Module(Net()), loader(batches(2)))
    assert not run.is_global_zero or run.logger.uploaded == 2


def test_a_logger_hears_of_a_background_save_once_it_can_be_uploaded():
    ranks.run(2, _uploads)


def _after_fit_at_a_url():
    for way, plan in WAYS.items():
        url = f"bucket://{os.getcwd()}/{way}"
        runner = fit(Everything(), {**plan, "dtype": "bf16"}, epochs=2, callbacks=[ModelCheckpoint(url)])
        runner.save_checkpoint(f"{url}/after.ckpt")
        assert sorted(os.listdir(way)) == ["after.ckpt", "epoch=1-step=4.ckpt"]
        resumed = fit(Everything(1), plan, epochs=3, ckpt_path=f"{url}/after.ckpt")
        if dist.get_rank() == 0:
            assert_same(resumed.witness.start, runner.witness.end)


@pytest.mark.slow
def test_saving_after_fit_and_at_urls():
    ranks.run(2, _after_fit_at_a_url)


class Reversed(CheckpointIO):
    """Keeps each checkpoint under its name written backwards."""

    def __init__(self):
        self.options = []

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.options.append(storage_options)
        torch.save(checkpoint, os.path.basename(path)[::-1])

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return torch.load(os.path.basename(path)[::-1], weights_only=weights_only)

    def remove_checkpoint(self, path):
        os.remove(os.path.basename(path)[::-1])


def _with_checkpoint_io():
    io = Reversed()
    runner = fit(Everything(), {"stage": 3}, epochs=2, callbacks=[ModelCheckpoint("kept", "{epoch}")], plugins=[io])
    runner.save_checkpoint("mine", storage_options="fast")
    assert sorted(os.listdir()) == ["enim", "tpkc.1=hcope"]
    assert io.options == ([] if dist.get_rank() else [None, None, "fast"])
    resumed = fit(Everything(1), {"stage": 2}, epochs=3, ckpt_path="vault://epoch=1.ckpt", plugins=[Reversed()])
    assert_same(resumed.witness.start["optimizer"], runner.witness.end["optimizer"])

    fit(Everything(), {"stage": 1}, callbacks=[last_in("async")], plugins=[AsyncCheckpointIO()])
    runner = fit(Everything(), {"stage": 1, **SHARDED}, callbacks=[last_in("sharded")])
    for folder in ("async", "sharded"):
        resumed = fit(Everything(1), {"stage": 2}, 2, f"{folder}/last.ckpt", plugins=[AsyncCheckpointIO()])
        assert_same(resumed.witness.start["optimizer"], runner.witness.end["optimizer"])
    with pytest.raises(TypeError, match="storage_options"):
        runner.save_checkpoint("a.ckpt", storage_options="fast")
    with pytest.raises(ValueError, match="Reversed is given a whole checkpoint"):
        fit(Everything(), {"stage": 2, **SHARDED}, plugins=[Reversed()])


def test_a_custom_checkpoint_io():
    ranks.run(2, _with_checkpoint_io)


class AdapterOnly(Everything):
    def __init__(self, seed):
        super().__init__(seed)
        self.strict_loading = False
        self.requires_grad_(False).first.requires_grad_()

    def state_dict(self, *args, **kwargs):
        state = super().state_dict(*args, **kwargs)
        return {key: value for key, value in state.items() if key.startswith("first.")}


def _adapters():
    for kind, stage in zip(FORMATS, (2, 3), strict=True):
        plan = {"stage": stage, "dtype": "bf16", "checkpoint_format": kind}
        runner = fit(AdapterOnly(0), plan, callbacks=[last_in(kind)])
        assert list(load_checkpoint(f"{kind}/last.ckpt")["state_dict"]) == ["first.weight", "first.bias"]
        module = AdapterOnly(1)
        assert_same(fit(module, plan, 2, f"{kind}/last.ckpt").witness.start, runner.witness.end)
        assert_same(module.frozen.weight, AdapterOnly(1).frozen.weight)


def test_adapter_only_checkpoints():
    ranks.run(2, _adapters)


def _memory_of_a_sharded_save(stage):
    added = []

    def measure(runner, module):
        runner.save_checkpoint("warm.ckpt", weights_only=True)
        ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide new copies
        added.append(memory_added(lambda: runner.save_checkpoint("a.ckpt")))

    plan = strategy(stage, bucket_size=2**18, dtype="bf16", **SHARDED)
    module = Module(Net(width=384, depth=16), adamw)
    module.net.blocks[4:].bfloat16().float().requires_grad_(False)  # held in bf16 alone, and saved in fp32
    frozen = module.net.blocks[-1].up.weight.detach().clone()
    trainer(plan, callbacks=[LambdaCallback(on_train_end=measure)]).fit(module, loader(batches(1)))
    assert_same(load_checkpoint("a.ckpt")["state_dict"]["net.blocks.15.up.weight"], frozen)
    return added[0], sum(param.nbytes for param in module.net.blocks[0].parameters())


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_a_sharded_save_needs_less_than_one_unit_of_weights_and_moments(stage):
    for added, unit in ranks.run(2, _memory_of_a_sharded_save, stage):
        assert added < 3 * unit


def _memory_of_a_sharded_load():
    module, added = Module(Net(width=1024, depth=1), adamw), []

    def measure(runner, module):
        runner.save_checkpoint("a.ckpt", weights_only=True)
        expected, stored = full_state_dict(module), load_checkpoint("a.ckpt")["state_dict"]
        module.load_state_dict({name: torch.zeros_like(value) for name, value in expected.items()})
        ctypes.CDLL(None).malloc_trim(0)
        added.append(memory_added(lambda: module.load_state_dict(stored)))
        assert_same(full_state_dict(module), expected)

    plan = strategy(3, dtype="bf16", **SHARDED)
    trainer(plan, callbacks=[LambdaCallback(on_train_end=measure)]).fit(module, loader(batches(1)))
    return added[0], module.net.blocks[0].up.weight.nbytes // 2


def test_stage_3_reads_its_pieces_straight_into_the_masters():
    for added, piece in ranks.run(2, _memory_of_a_sharded_load):
        assert added < piece / 2


def _warnings_with_little_memory():
    said = {}
    for kind, free in (("full", 10**9), ("full", 4000), ("sharded", 4000)):
        with mock.patch.object(report, "available_host_bytes", return_value=free):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                fit(Everything(), {"stage": 2, "checkpoint_format": kind})
            said[kind, free] = [str(item.message) for item in caught if "checkpoint_format" in str(item.message)]
    return said


def test_set_up_warns_if_a_full_checkpoint_will_not_fit():
    [said] = ranks.run(1, _warnings_with_little_memory)
    assert said["full", 10**9] == said["sharded", 4000] == []
    # 664 trained elements of 12 bytes, 80 frozen ones of 4, and 10 codes.
    assert "takes 8.3 kB of rank 0's host memory, where 4.0 kB are free" in said["full", 4000][0]


@pytest.mark.parametrize("kind", FORMATS)
def test_saving_without_a_process_group(tmp_path, kind):
    runner = pl.Trainer(
        strategy=GroupShardedStrategy(checkpoint_format=kind), accelerator="cpu", devices=2, logger=False
    )
    module = Module(nn.Linear(2, 3))
    runner.strategy.connect(module)
    runner.save_checkpoint(tmp_path / "a.ckpt")
    assert_same(runner.strategy.load_checkpoint(tmp_path / "a.ckpt")["state_dict"], module.state_dict())
