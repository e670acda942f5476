"""The Trainer's arguments and the module's hooks, against `strategy="ddp"`."""

import contextlib
import inspect
import itertools
import types
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from tests import ranks
from tests.plugin.habits import AS_DDP, Whole, against_ddp, fit, held_out, on, weights, with_batch_norm
from tests.training import STAGES, batch, batches, loader, loss_of, strategy, trainer

ARGUMENTS = {
    "limits": {
        "max_epochs": 9,
        "max_steps": 5,
        "min_steps": 2,
        "min_epochs": 1,
        "max_time": "00:01:00:00",
        "limit_train_batches": 3,
        "limit_val_batches": 1,
        "check_val_every_n_epoch": 2,
        "num_sanity_val_steps": 1,
        "reload_dataloaders_every_n_epochs": 1,
    },
    "validation inside a window": {"accumulate_grad_batches": 3, "val_check_interval": 2},
    "debugging": {"detect_anomaly": True, "deterministic": True, "overfit_batches": 2, "profiler": "simple"},
    "fast_dev_run": {"fast_dev_run": 2, "profiler": "advanced", "benchmark": True},
    "barebones": {"barebones": True},
    "torch's profiler": {"profiler": "pytorch", "limit_train_batches": 2, "limit_val_batches": 0},
}


def with_arguments(chosen, options):
    runner = fit(chosen, count=4, **options)
    return weights(runner), dict(runner.callback_metrics), runner.global_step


@pytest.mark.slow
@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments(name):
    ranks.run(2, against_ddp, with_arguments, ARGUMENTS[name])


def clipped(chosen):
    cases = [(0.3, "norm"), (0.02, "value"), (None, None)]
    results = [weights(fit(chosen(), gradient_clip_val=limit, gradient_clip_algorithm=how)) for limit, how in cases]
    for result in results[:2]:
        assert (result["net.head.weight"] - results[2]["net.head.weight"]).abs().max() > 1e-3
    return results


def check_clipping():
    expected = clipped(lambda: "ddp")
    for stage in STAGES:
        assert_close(clipped(lambda stage=stage: strategy(stage)), expected, **AS_DDP)


@pytest.mark.slow
def test_clipping_by_norm_and_by_value():
    ranks.run(2, check_clipping)


def hooks_called(chosen):
    calls, module = [], Whole()

    def noting(name, method):
        def call(self, *args, **kwargs):
            calls.append(name)
            return method(*args, **kwargs)

        call.__signature__ = inspect.signature(method.__func__)
        return types.MethodType(call, module)

    names = [name for base in (ModelHooks, DataHooks, CheckpointHooks) for name in vars(base) if name[0] != "_"]
    names += ["optimizer_step", "optimizer_zero_grad", "backward", "configure_gradient_clipping"]
    for name in names:
        if not name.endswith(("_dataloader", "sharded_model")):
            setattr(module, name, noting(name, getattr(module, name)))
    of_callbacks = inspect.signature(LambdaCallback).parameters
    callback = LambdaCallback(**{name: lambda *a, name=name, **k: calls.append(f"cb {name}") for name in of_callbacks})
    runner = fit(chosen, module, count=7, accumulate_grad_batches=3, num_sanity_val_steps=1, callbacks=[callback])
    runner.save_checkpoint("hooks.ckpt")
    runner.test(module, held_out(), ckpt_path="hooks.ckpt", verbose=False)
    runner.predict(module, held_out())
    return calls, weights(runner)


def check_hooks():
    expected_calls, expected = hooks_called("ddp")
    for stage in STAGES:
        calls, result = hooks_called(strategy(stage))
        assert calls == expected_calls
        assert calls.count("on_before_optimizer_step") == calls.count("optimizer_step") == 3
        assert calls.count("on_after_backward") == 7
        assert_close(result, expected, **AS_DDP)


@pytest.mark.slow
def test_every_hook_is_called_as_often_and_in_the_same_order():
    ranks.run(2, check_hooks)


class Overriding(Whole):
    def configure_model(self):
        self.extra = nn.Linear(3, 3)

    def forward(self, x):
        return self.extra(self.net(x))

    def configure_callbacks(self):
        return on(on_train_epoch_end=lambda module: module.log("norm", module.extra.weight.norm()))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps + 1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}, {"scheduler": plateau, "monitor": "validation"}]

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step(*([] if metric is None else [metric]))

    def on_after_batch_transfer(self, data, dataloader_idx):
        return data[0] * 2, data[1]

    def on_train_batch_start(self, data, index):
        return -1 if (self.current_epoch, index) == (1, 2) else None

    def backward(self, loss):
        (loss * 0.5).backward()

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.2 * (1 + self.current_epoch), "norm")

    def optimizer_step(self, epoch, index, optimizer, closure):
        if index == 1:
            closure()
        else:
            optimizer.param_groups[0]["lr"] *= 0.5
            optimizer.step(closure=closure)

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=False)


def with_overrides(chosen):
    runner = fit(chosen, Overriding(), max_epochs=3)
    return weights(runner), dict(runner.callback_metrics), runner.optimizers[0].param_groups[0]["lr"]


def test_overridden_hooks():
    ranks.run(2, against_ddp, with_overrides)


class Data(pl.LightningDataModule):
    def setup(self, stage):
        self.rows = TensorDataset(*batch(0, 0, rows=18))

    def train_dataloader(self):
        return CombinedLoader([DataLoader(self.rows, 3), DataLoader(self.rows, 5)], "max_size_cycle")

    def val_dataloader(self):
        return [DataLoader(self.rows, 4), DataLoader(self.rows, 9)]


class FromIterator(Whole):
    def training_step(self, dataloader_iter):
        pair, _, _ = next(dataloader_iter)
        return sum(loss_of(self, data) for data in pair)

    def validation_step(self, data, index, dataloader_idx):
        super().validation_step(data, index)


def with_data_module(chosen):
    logger = CSVLogger("logs")
    runner = trainer(chosen, use_distributed_sampler=True, max_epochs=2, logger=logger, log_every_n_steps=1)
    runner.fit(FromIterator(), Data())
    assert len(runner.train_dataloader[0].sampler) == 9
    return weights(runner), dict(runner.callback_metrics)


@pytest.mark.slow
def test_data_modules_samplers_several_loaders_and_dataloader_iter():
    ranks.run(2, against_ddp, with_data_module)


def check_validation_by_the_clock():
    for stage in STAGES:
        validated = []
        # Only rank 1's clock ever says that a validation is due.
        clock = types.SimpleNamespace(monotonic=itertools.count(0, 40 * dist.get_rank()).__next__)
        callback = on(on_validation_end=lambda module, validated=validated: validated.append(module.global_step))
        with contextlib.ExitStack() as stack:
            for loop in ("fit_loop", "training_epoch_loop", "evaluation_loop"):
                stack.enter_context(mock.patch(f"lightning.pytorch.loops.{loop}.time", clock))
            fit(strategy(stage), count=5, val_check_interval="00:00:01:00", callbacks=[callback])
        assert validated == [2, 4]


def test_validation_by_the_clock_is_agreed_on():
    ranks.run(2, check_validation_by_the_clock)


def check_sync_batchnorm():
    for stage, stays_sharded in itertools.product(STAGES, (False, True)):
        module, seen = Whole(with_batch_norm()), []
        with mock.patch("lightning_shard.plugin.report.available_host_bytes", lambda: 0):
            if stays_sharded:
                trainer(strategy(stage)).validate(module, held_out(), verbose=False)
        module.eval()  # SyncBatchNorm trains on GPUs only
        callback = on(on_train_start=lambda module, seen=seen: seen.append(type(module.net[1])))
        fit(strategy(stage), module, sync_batchnorm=True, callbacks=[callback])
        assert seen == [nn.SyncBatchNorm] and not isinstance(module.net[1], nn.SyncBatchNorm)
        assert not torch.equal(module.net[1].weight, torch.ones(12))


def test_sync_batchnorm_converts_the_layers_and_back():
    ranks.run(2, check_sync_batchnorm)


class Saliency(Whole):
    def predict_step(self, data, index):
        with torch.enable_grad():
            x = data[0].clone().requires_grad_()
            return torch.autograd.grad(self(x).square().sum(), x)[0]


def saliency(chosen):
    return trainer(chosen, inference_mode=False).predict(Saliency(), loader(batches(2 + dist.get_rank())))


def test_gradients_in_prediction_without_inference_mode():
    ranks.run(2, against_ddp, saliency)
