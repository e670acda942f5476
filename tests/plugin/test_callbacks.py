"""Lightning's own callbacks, and its Tuner."""

import contextlib
import glob
import io
import os
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks as cb
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_summary import summarize
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from lightning_shard import full_state_dict
from tests import ranks
from tests.plugin.habits import AS_DDP, EXACT, Whole, against_ddp, fit, held_out, on, weights, with_batch_norm
from tests.training import STAGES, batch, batches, loader, loss_of, sgd, strategy, trainer


def saved(path):
    return torch.load(path, weights_only=False)["state_dict"]


class Writer(cb.BasePredictionWriter):
    def write_on_epoch_end(self, runner, module, predictions, indices):
        self.written = predictions


def with_monitors(chosen):
    module, writer, summaries = Whole(), Writer("epoch"), []
    module.example_input_array = torch.ones(2, 7)
    module.flops_per_batch = 1000
    callbacks = [
        cb.EarlyStopping("validation", min_delta=10.0, patience=2),
        cb.GradientAccumulationScheduler({1: 2}),
        cb.LearningRateMonitor(log_momentum=True, log_weight_decay=True),
        cb.DeviceStatsMonitor(cpu_stats=True),
        cb.ThroughputMonitor(lambda data: len(data[0]), window_size=2),
        cb.SpikeDetection(rtol=100.0),
        cb.Timer("00:01:00:00"),
        cb.TQDMProgressBar(),
        cb.ModelSummary(max_depth=3),
        on(on_train_start=lambda module: summaries.append(summarize(module, 3))),
        writer,
    ]
    shown = {"enable_progress_bar": True, "enable_model_summary": True, "log_every_n_steps": 1}
    runner = fit(chosen, module, max_epochs=9, callbacks=callbacks, logger=CSVLogger("logs"), **shown)
    assert runner.current_epoch == 3 and "train/device/samples_per_sec" in runner.callback_metrics | logged(runner)
    metrics = {name: runner.callback_metrics[name] for name in ("validation", "lr-SGD", "lr-SGD-momentum")}
    runner.predict(module, held_out(2 + dist.get_rank()))
    summary = summaries[0]
    facts = [summary.total_flops, summary.trainable_parameters, summary.param_nums, summary.out_sizes[0]]
    return weights(runner), metrics, writer.written, facts


def logged(runner):
    names = runner.logger.experiment.metrics_keys if runner.is_global_zero else None
    return dict.fromkeys(runner.strategy.broadcast(names))


@pytest.mark.slow
def test_monitors_stoppers_summaries_and_writers():
    ranks.run(2, against_ddp, with_monitors)


def with_rich(chosen):
    module = Whole()
    module.example_input_array = torch.ones(2, 7)
    callbacks = [cb.RichProgressBar(), cb.RichModelSummary()]
    with contextlib.redirect_stdout(io.StringIO()) as terminal:
        runner = fit(chosen, module, callbacks=callbacks, enable_progress_bar=True, enable_model_summary=True)
    summary, _, bar = terminal.getvalue().partition("Epoch 0/0")
    return weights(runner), summary, re.findall(r"\d+/\d+", bar)


def check_rich():
    expected, summary, progress = with_rich("ddp")
    if dist.get_rank() == 0:
        assert "Trainable params: 1.5 K" in summary and "[2, 7]" in summary and progress == ["3/3"]
    for stage in STAGES:
        trained, *shown = with_rich(strategy(stage))
        assert_close(trained, expected, **AS_DDP)
        assert shown == [summary, progress]


@pytest.mark.slow
def test_rich_displays():
    ranks.run(2, check_rich)


def check_monitors_in_half():
    for stage in STAGES:
        with_monitors(strategy(stage, dtype="bf16"))


@pytest.mark.slow
def test_monitors_run_with_half_weights():
    ranks.run(2, check_monitors_in_half)


class Unfreezing(cb.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze([module.net.stem, module.net.blocks])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group([module.net.stem, module.net.blocks], optimizer, initial_denom_lr=2)


class Finetuned(Whole):
    @property
    def backbone(self):
        return self.net.blocks

    def configure_optimizers(self):
        return self.make_optimizer([param for param in self.parameters() if param.requires_grad])


def on_both_ranks_batches(callback, epochs):
    """DDP is no reference here: it never averages the gradients of what was frozen when it wrapped the model."""
    joined = [[torch.cat(pair) for pair in zip(batch(0, index), batch(1, index), strict=True)] for index in range(3)]
    runner = trainer("auto", devices=1, max_epochs=epochs, callbacks=[callback])
    runner.fit(Finetuned(), loader(joined))
    return weights(runner)


def check_unfreezing(dtype):
    for stage in STAGES:
        straight = fit(strategy(stage, dtype=dtype), Finetuned(), max_epochs=3, callbacks=[Unfreezing()])
        first = fit(strategy(stage, dtype=dtype), Finetuned(), max_epochs=2, callbacks=[Unfreezing()])
        first.save_checkpoint("unfrozen.ckpt")
        module, callback = Finetuned(), Unfreezing()
        # Lightning restores the optimizer's groups, and leaves `requires_grad` to the user.
        thaw = on(on_train_start=lambda module: module.requires_grad_())
        options = {"max_epochs": 3, "callbacks": [callback, thaw], "ckpt_path": "unfrozen.ckpt"}
        resumed = fit(strategy(stage, dtype=dtype), module, **options)
        assert_close(weights(resumed), weights(straight), **EXACT)
        # Nine steps of gradients that are each rounded to 8 bits.
        tolerance = AS_DDP if dtype == "fp32" else {"rtol": 0, "atol": 2e-3}
        assert_close(weights(straight), on_both_ranks_batches(Unfreezing(), 3), **tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_unfreezing_and_resuming(dtype):
    ranks.run(2, check_unfreezing, dtype)


def check_backbone():
    expected = on_both_ranks_batches(cb.BackboneFinetuning(1), 3)
    for stage in STAGES:
        runner = fit(strategy(stage), Finetuned(), max_epochs=3, callbacks=[cb.BackboneFinetuning(1)])
        assert_close(weights(runner), expected, **AS_DDP)


def test_backbone_finetuning():
    ranks.run(2, check_backbone)


AVERAGING = {
    "EMA": lambda: cb.EMAWeightAveraging(decay=0.9),
    "SWA": lambda: cb.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1),
}


def averaged(chosen, name):
    runner = fit(chosen, Whole(with_batch_norm()), max_epochs=2, num_sanity_val_steps=1, callbacks=[AVERAGING[name]()])
    return weights(runner), dict(runner.callback_metrics)


@pytest.mark.slow
@pytest.mark.parametrize("name", AVERAGING)
def test_averaging_with_batch_norm(name):
    ranks.run(2, against_ddp, averaged, name)


class WithAveragedModel(cb.Callback):
    def on_train_start(self, runner, module):
        self.average = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.999))

    def on_train_batch_end(self, runner, module, *args):
        self.average.update_parameters(module)


def check_slow_average():
    def run(stage, epochs, callbacks, **options):
        chosen = strategy(stage, dtype="bf16")
        return fit(chosen, max_epochs=epochs, num_sanity_val_steps=1, callbacks=callbacks, **options)

    for stage in STAGES:
        masters = []
        run(stage, 3, [on(on_train_batch_end=lambda module, masters=masters: masters.append(full_state_dict(module)))])
        averages = [masters[0]]
        for step in masters[1:]:
            averages.append({name: 0.999 * averages[-1][name] + 0.001 * step[name] for name in step})

        save = on(on_train_epoch_end=lambda module: module.trainer.save_checkpoint("average.ckpt"))
        by_hand = WithAveragedModel()
        runner = run(stage, 2, [by_hand, cb.EMAWeightAveraging(decay=0.999), save])
        tight = {"rtol": 0, "atol": 4e-7}  # one step moves the average by about 1e-5, and bf16 would round by 1e-3
        for result in (weights(runner), saved("average.ckpt"), dict(by_hand.average.module.state_dict())):
            assert_close(result, averages[5], **tight)
        assert_close(torch.load("average.ckpt")["current_model_state"], masters[5], **EXACT)
        with torch.autocast("cpu", torch.bfloat16):
            losses = [loss_of(runner.lightning_module, batch(rank, 100 + i)) for rank in (0, 1) for i in (0, 1)]
        assert_close(runner.callback_metrics["validation"], torch.stack(losses).mean(), rtol=4e-3, atol=0)
        resumed = run(stage, 3, [cb.EMAWeightAveraging(decay=0.999)], ckpt_path="average.ckpt")
        assert_close(weights(resumed), averages[8], **tight)


@pytest.mark.slow
def test_a_slow_average_follows_the_masters_through_validation_saving_and_resuming():
    ranks.run(2, check_slow_average)


def check_swa_in_half():
    for stage in STAGES:
        masters = []
        note = on(on_train_epoch_start=lambda module, masters=masters: masters.append(full_state_dict(module)))
        runner = fit(strategy(stage, dtype="bf16"), max_epochs=3, callbacks=[note, AVERAGING["SWA"]()])
        assert_close(weights(runner), {name: sum(m[name] for m in masters) / 3 for name in masters[0]}, **AS_DDP)


def test_swa_averages_the_masters():
    ranks.run(2, check_swa_in_half)


def at_first(epoch):
    return epoch == 0


def pruned(chosen, options, make_optimizer=sgd):
    pruning = cb.ModelPruning("l1_unstructured", amount=0.3, **options)
    save = on(on_train_epoch_end=lambda module: module.trainer.save_checkpoint("pruned.ckpt"))
    runner = fit(chosen, Whole(None, make_optimizer), count=2, max_epochs=2, callbacks=[pruning, save])
    return weights(runner), dict(saved("pruned.ckpt"))


def check_pruning():
    # One rewind only: on the CPU, DDP goes on to train the very tensors in which the callback keeps the first weights.
    against_ddp(pruned, {"use_lottery_ticket_hypothesis": at_first})
    once = {"apply_pruning": at_first, "use_lottery_ticket_hypothesis": False}, partial(torch.optim.SGD, lr=0.0)
    expected = pruned("ddp", *once)
    for stage in STAGES:
        assert_close(pruned(strategy(stage, dtype="bf16"), *once), expected, **EXACT)


@pytest.mark.slow
def test_pruning():
    ranks.run(2, check_pruning)


class Tunable(Whole):
    def __init__(self, keep_optimizer=False):
        super().__init__()
        self.lr, self.batch_size = 0.05, 4
        self.kept = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3) if keep_optimizer else None

    def configure_optimizers(self):
        return self.kept or torch.optim.AdamW(self.parameters(), self.lr, eps=1e-3)


def find_lr(runner, module):
    return Tuner(runner).lr_find(module, loader(batches(3)), num_training=4, max_lr=0.1, update_attr=False)


def check_lr_find():
    against_ddp(lambda chosen: find_lr(trainer(chosen, max_epochs=2), Tunable()).results)
    for stage in STAGES:
        for keep_optimizer in (False, True):
            expected = weights(fit(strategy(stage, dtype="bf16"), Tunable(keep_optimizer), max_epochs=2, validation=0))
            module, runner = Tunable(keep_optimizer), trainer(strategy(stage, dtype="bf16"), max_epochs=2)
            find_lr(runner, module)
            assert_close(module.state_dict(), Tunable().state_dict(), **EXACT)
            runner.fit(module, loader(batches(3)))
            assert_close(weights(runner), expected, **EXACT)
        finder = cb.LearningRateFinder(num_training_steps=4, max_lr=0.1, update_attr=False)
        runner = fit(strategy(stage, dtype="bf16"), Tunable(True), max_epochs=2, validation=0, callbacks=[finder])
        assert_close(weights(runner), expected, **EXACT)
    dist.barrier()
    assert not glob.glob(".lr_find*")


@pytest.mark.slow
def test_lr_find_leaves_no_trace():
    ranks.run(2, check_lr_find)


def check_batch_size_finder():
    for chosen in ("ddp", *map(strategy, STAGES)):
        with pytest.raises(MisconfigurationException, match="not supported with distributed strategies"):
            fit(chosen, Tunable(), callbacks=[cb.BatchSizeFinder()])


def test_the_batch_size_finder_is_refused_as_under_ddp():
    ranks.run(2, check_batch_size_finder)


def check_exception_checkpoint():
    def stop(module):
        if module.global_step == 2 and module.global_rank == 1:
            raise OSError("no more data")

    for stage in STAGES:
        expected = weights(fit(strategy(stage, dtype="bf16"), max_steps=2))
        callbacks = [cb.OnExceptionCheckpoint(os.getcwd(), f"stage{stage}"), on(on_train_batch_end=stop)]
        with pytest.raises((OSError, RuntimeError), match="no more data"):
            fit(strategy(stage, dtype="bf16"), callbacks=callbacks, enable_checkpointing=True)
        assert_close(dict(saved(f"stage{stage}.ckpt")), expected, **EXACT)


def test_on_exception_checkpoint_when_one_rank_fails():
    ranks.run(2, check_exception_checkpoint)
