"""Fails when a private part of Lightning or torchmetrics that the plugins use has moved."""

import copy
import inspect
import re
import sys

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.tuner import Tuner
from torchmetrics import MeanMetric

from lightning_shard.plugin import lightning_private as private
from tests.training import Module, batches, loader

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def is_used_in(source, method):
    """A method that is still there, but no longer called, has moved too."""
    return re.search(rf"\.{method}\b", inspect.getsource(source)) is not None


class Everything(Module):
    def validation_step(self, data, index):
        pass

    test_step = predict_step = validation_step


def test_the_loops_pass_through_every_seam():
    runner, reached = Trainer(max_epochs=1, num_sanity_val_steps=0, **QUIET), set()
    # These need a signal, or several ranks.
    by_source = {name for name in private.SEAMS if re.search("SIGTERM|requeue", name)}
    contexts = []
    for name in private.SEAMS:
        owner, method = private.seam(runner, name)
        assert is_used_in(sys.modules[type(owner).__module__], method) or name not in by_source
        contexts.append(
            private.wrapped(owner, method, lambda call, *a, name=name, **k: reached.add(name) or call(*a, **k))
        )
        contexts[-1].__enter__()
    data, module = loader(batches(1, rank=0)), Everything()
    runner.fit(module, data, data)
    for run in (runner.validate, runner.test, runner.predict):
        run(module, data)
    assert reached == set(private.SEAMS) - by_source


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *((WeightAveraging, method) for method in private.AVERAGE_SWAPS),
        (ModelCheckpoint, private.LINK_LAST),
    ],
)
def test_callbacks_call_the_methods_that_are_wrapped(kind, method):
    assert callable(getattr(kind, method)) and is_used_in(kind, method)


def test_model_checkpoint_is_asked_for_its_last_checkpoints_and_its_folder(tmp_path):
    keeper = ModelCheckpoint()
    runner = Trainer(**{**QUIET, "enable_checkpointing": True}, callbacks=[keeper], default_root_dir=tmp_path)
    assert private.folder_of(keeper, runner) == str(tmp_path / "checkpoints")
    assert is_used_in(type(private.seam(runner, "choice of a checkpoint")[0]), private.FIND_LAST)


def test_the_logger_that_traces_keeps_its_flag():
    assert "self._log_graph = log_graph" in inspect.getsource(TensorBoardLogger)  # building one needs TensorBoard


def test_a_metric_syncs_through_the_method_that_is_wrapped_and_its_copy_does_not():
    metric, calls = MeanMetric(distributed_available_fn=lambda: True, dist_sync_fn=lambda x, group: [x, x]), []
    metric.update(3.0)
    with private.wrapped(metric, private.METRIC_SYNC, lambda original, *args, **kwargs: calls.append(kwargs)):
        assert copy.deepcopy(metric).compute() == 3 and calls == []
        metric.compute()
    assert calls == [{"process_group": None}] and private.METRIC_SYNC not in vars(metric)


def test_the_placeholder_and_the_tuners_exit_are_recognised():
    runner, errors = Trainer(max_steps=1, **QUIET), []
    runner.fit(Module(make_optimizer=lambda params: None), loader(batches(1, rank=0)))
    assert private.is_placeholder(runner.optimizers[0])
    runner = Trainer(fast_dev_run=True, **QUIET)
    with private.wrapped(runner, "_teardown", lambda original: errors.append(sys.exc_info()[1])):
        Tuner(runner).lr_find(Module(), loader(batches(1, rank=0)), update_attr=False)
    assert private.is_tuner_exit(errors[0])


def test_what_is_set_privately_shows_publicly():
    runner, module, mesh = Trainer(val_check_interval="00:00:01:00", **QUIET), LightningModule(), object()
    private.set_device(module, torch.device("meta"))
    private.set_device_mesh(module, mesh)
    private.mark_sigterm(runner)
    assert module.device.type == "meta" and module.device_mesh is mesh and runner.received_sigterm
    assert private.validates_by_the_clock(runner) and not private.validates_by_the_clock(Trainer(**QUIET))
    assert private.trainer_of(module) is None
    module.trainer = runner
    assert private.trainer_of(module) is runner
    wrapper, base = AsyncCheckpointIO(), TorchCheckpointIO()
    private.offer_base_io(wrapper, base)
    assert wrapper.checkpoint_io is base
