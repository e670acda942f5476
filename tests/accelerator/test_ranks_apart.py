"""Ranks that take different paths must still enter the same collectives, grouped in the same way."""

import random

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.accelerator.support import assert_equal_weights, reference, train
from tests.simulated_device.checker import checker
from tests.training import Module, Net, batch, batches, loader, loss_of, one_process, sgd, strategy, trainer

STEPS = 6  # enough for the transfers to be replayed


class DropsLayers(Net):
    """Which blocks run depends on the batch, and so on the rank."""

    def forward(self, x):
        coin = random.Random(round(float(x.sum()), 3))
        x = self.stem(x)
        for block in self.blocks:
            x = x if coin.random() < 0.3 else block(x)
        return self.head(x)


class WithHabit(Module):
    def __init__(self, habit):
        super().__init__(DropsLayers() if habit == "layer drop" else Net())
        self.habit = habit

    def on_train_batch_end(self, *_):
        if self.global_rank > 0:
            return
        if self.habit == "rank 0 logs norms":
            self.norms = [float(param.detach().norm()) for param in self.parameters()]
        if self.habit == "rank 0 keeps a weight":
            self.kept = [self.net.blocks[1].up.weight.detach()]
        if self.habit == "rank 0 runs a sample":
            with torch.no_grad():
                self(batch(0, 0)[0].cuda())

    def validation_step(self, data):
        loss_of(self, data)


def fit_with(habit, stage):
    module = WithHabit(habit)
    validation = batches(2 + dist.get_rank() * (habit == "uneven validation"))
    trainer(strategy(stage), accelerator="cuda").fit(module, loader(batches(STEPS)), loader(validation))
    assert_equal_weights(module.net.state_dict(), one_process(type(module.net)(), sgd, 2, STEPS))
    assert (stage == 3) == any("coalesced" in each for each in checker.collectives)


@pytest.mark.parametrize(
    ("habit", "stage"),
    [
        ("uneven validation", 3),
        ("rank 0 runs a sample", 3),
        ("rank 0 keeps a weight", 3),
        ("rank 0 logs norms", 3),
        ("layer drop", 3),
        ("layer drop", 2),
        ("rank 0 runs a sample", 1),
    ],
)
def test_collectives_pair_up(habit, stage):
    ranks.run_simulated(2, fit_with, habit, stage)


def train_on_gloo():
    """gloo does not tell that the GPU is wanted. A device without an index is the current one."""
    torch.cuda.set_device(dist.get_rank())
    assert_equal_weights(train(3, device="cuda"), reference())
    assert not [each for each in checker.collectives if "coalesced" in each]


def test_gloo_gets_no_coalesced_collective():
    """It has none for CUDA's tensors."""
    ranks.run_simulated(2, train_on_gloo, backend="gloo")
