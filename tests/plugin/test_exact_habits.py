"""Everyday code that reads or edits weights in mid-fit gives DDP's result, however small the learning rate."""

import copy
import io

import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning
from torch import nn

from lightning_shard import RanksDiverged
from tests import ranks
from tests.plugin.habits import Whole, fit, on
from tests.training import STAGES, Net, strategy

STEPS = 6


def slow_sgd(params):
    """A step moves a weight by about a tenth of bf16's rounding."""
    return torch.optim.SGD([param for param in params if param.requires_grad], lr=5e-4, momentum=0.5)


class Habit(Whole):
    def __init__(self):
        super().__init__(Net(depth=1), slow_sgd)
        self.prepare()
        self.start = self.weight.detach().clone()

    @property
    def weight(self):
        return self.net.stem.weight

    def prepare(self):
        pass

    def result(self):
        return self.weight.detach() - self.start


class UnitRows(Habit):
    @torch.no_grad()
    def prepare(self):
        self.weight.copy_(nn.functional.normalize(self.weight.data.clone(), dim=1))

    def on_train_batch_start(self, *_):
        self.prepare()


class MaxNorm(UnitRows):
    def prepare(self):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)


class KeptOnTheHost(Habit):
    def on_train_end(self):
        self.kept = {name: value.cpu().clone() for name, value in self.state_dict().items()}

    def result(self):
        return self.kept["net.stem.weight"] - self.start


class PutBackFromNumpy(Habit):
    def on_train_batch_end(self, *_):
        if self.global_step % 3 == 2:
            self.arrays = {name: value.numpy().copy() for name, value in self.state_dict().items()}
        elif self.global_step % 3 == 0:
            self.load_state_dict({name: torch.from_numpy(array) for name, array in self.arrays.items()})


class PutBackFromAPickle(Habit):
    def on_train_batch_end(self, *_):
        if self.global_step % 3 == 2:
            torch.save(self.state_dict(), file := io.BytesIO())
            self.saved = file.getvalue()
        elif self.global_step % 3 == 0:
            self.load_state_dict(torch.load(io.BytesIO(self.saved)))


class PenaltyTowardsTheStart(Habit):
    def training_step(self, data, index):
        return super().training_step(data, index) + 200 * (self.weight - self.start).square().sum()


class LateAverage(Habit):
    def on_train_start(self):
        self.shadow = self.weight.detach().clone()

    def on_train_batch_end(self, *_):
        self.shadow -= 0.3 * (self.shadow - self.weight.detach())

    def result(self):
        return self.shadow - self.start


class Lookahead(Habit):
    def prepare(self):
        self.slow = self.weight.detach().clone()

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        if self.global_step % 2 == 0:
            self.weight.copy_(self.slow.lerp_(self.weight, 0.5))


class PrunedByHand(Habit):
    """Each weight lies just beside the threshold, where a rounded one falls on either side."""

    def prepare(self):
        self.weight.data = 0.3 + self.weight.data / 50

    def on_train_end(self):
        self.mask = self.weight > self.weight.median()

    def result(self):
        return (self.mask == (self.weight > self.weight.median())).float()


class EarlyView(Habit):
    def prepare(self):
        self.rows = self.weight.data[:4]

    def on_train_batch_end(self, *_):
        self.rows.add_(1e-4)


class MomentumMonitor(Habit):
    def on_train_end(self):
        self.norms = self.trainer.optimizers[0].state[self.weight]["momentum_buffer"].norm(dim=1)

    def result(self):
        return self.norms


class ThroughTheStorage(Habit):
    def on_train_end(self):
        storage = self.weight.untyped_storage()
        self.seen = torch.empty(0).set_(storage, self.weight.storage_offset(), self.weight.shape).clone()

    def result(self):
        return self.seen - self.start


def result_of(habit, chosen):
    module = habit()
    fit(chosen, module, STEPS, validation=0, precision="bf16-mixed")
    return module.result()


def check_habit(habit):
    expected = result_of(habit, "ddp")
    for stage in STAGES:
        # Two runs differ by a few of bf16's roundings of a gradient. With rounded weights they differ by 50% or more.
        assert (result_of(habit, strategy(stage)) - expected).norm() < 0.02 * expected.norm(), f"stage {stage}"


@pytest.mark.parametrize("habit", [*Habit.__subclasses__(), MaxNorm], ids=lambda habit: habit.__name__)
def test_a_habit_gives_ddps_result(habit):
    ranks.run(2, check_habit, habit)


def pruned(chosen):
    pruning = ModelPruning(
        "l1_unstructured", parameter_names=["weight"], amount=0.2, use_lottery_ticket_hypothesis=False
    )
    module = PrunedByHand()
    fit(chosen, module, 2, validation=0, max_epochs=3, precision="bf16-mixed", callbacks=[pruning])
    return module.weight == 0


def check_pruning():
    expected = pruned("ddp")
    assert all(torch.equal(pruned(strategy(stage)), expected) for stage in STAGES)


def test_lightnings_pruning_prunes_the_same_places():
    ranks.run(2, check_pruning)


def check_best_copy():
    def keep_best(module):
        if module.global_rank == 0:
            module.best.load_state_dict(module.net.state_dict())

    for stage in STAGES:
        module = Habit()
        module.best = copy.deepcopy(module.net).requires_grad_(False)
        with pytest.raises(RanksDiverged, match=r"best\..* was edited on some ranks only.*gathered"):
            fit(strategy(stage, dtype="bf16"), module, validation=0, callbacks=[on(on_train_epoch_end=keep_best)])


def test_a_frozen_copy_that_rank_zero_alone_updates_is_refused():
    ranks.run(2, check_best_copy)
