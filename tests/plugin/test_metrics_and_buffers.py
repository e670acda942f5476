"""What the ranks share beside gradients."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.strategies import DDPStrategy
from torch.testing import assert_close

from tests import ranks
from tests.plugin.habits import Whole, against_ddp, fit, held_out, on, weights, with_batch_norm
from tests.training import STAGES, loss_of, strategy


class Measuring(Whole):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()
        self.errors = torchmetrics.MetricCollection([torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()])
        self.largest = torchmetrics.CatMetric()

    def training_step(self, data, index):
        loss = loss_of(self, data)
        self.mean(loss)
        self.log("mean", self.mean, on_epoch=True)
        self.log("loss", loss, sync_dist=True, on_epoch=True, batch_size=4)
        self.log("worst", loss, sync_dist=True, on_step=False, on_epoch=True, reduce_fx="max", batch_size=4)
        self.log("own", loss)
        return loss

    def validation_step(self, data, index):
        super().validation_step(data, index)
        self.errors.update(self(data[0]), data[1])
        self.largest.update(self(data[0]).max().view(1))
        self.log_dict(self.errors)

    def on_validation_epoch_end(self):
        if self.global_rank == 0:
            self.log("norm", self.net.stem.weight.norm(), rank_zero_only=True)
        self.log("largest", self.largest.compute().sum())
        self.largest.reset()

    def test_step(self, data, index):
        self.validation_step(data, index)


def measured(chosen):
    module, uneven = Measuring(), 1 + 2 * dist.get_rank()
    runner = fit(chosen, module, max_epochs=2, validation=uneven)
    return dict(runner.callback_metrics), runner.test(module, held_out(uneven), verbose=False)


@pytest.mark.slow
def test_logging_and_torchmetrics_with_uneven_validation():
    ranks.run(2, against_ddp, measured)


class Manual(Whole):
    def __init__(self, net):
        super().__init__(net)
        self.automatic_optimization = False

    def training_step(self, data, index):
        self.optimizers().zero_grad()
        self.manual_backward(loss_of(self, data))
        self.optimizers().step()


def buffers_seen(chosen, kind, accumulate):
    module, seen = kind(with_batch_norm(seed=dist.get_rank())), []
    module.net[1].running_mean.fill_(dist.get_rank())

    def note(module):
        seen.append([buffer.clone() for buffer in module.buffers()])

    callback = on(on_train_batch_end=note, on_validation_batch_end=note)
    options = {"accumulate_grad_batches": accumulate, "val_check_interval": 3, "max_epochs": 2}
    runner = fit(chosen, module, count=4, callbacks=[callback], **options)
    return seen, weights(runner), runner.validate(module, held_out(), verbose=False)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "accumulate"), [(Whole, 1), (Whole, 2), (Manual, 1)])
def test_each_rank_has_ddps_buffers_after_every_batch(kind, accumulate):
    ranks.run(2, against_ddp, buffers_seen, kind, accumulate)


def check_unshared_buffers():
    expected = weights(fit(DDPStrategy(broadcast_buffers=False), Whole(with_batch_norm())))
    for stage in STAGES:
        assert_close(weights(fit(strategy(stage, sync_buffers=False), Whole(with_batch_norm()))), expected)
    return expected["net.1.running_mean"]


def test_sync_buffers_off_leaves_each_rank_its_own():
    assert not torch.allclose(*ranks.run(2, check_unshared_buffers))
