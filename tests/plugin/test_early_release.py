"""Under a Trainer, gradients are freed before `training_step`, unless the program uses them there."""

import pytest
import torch
from lightning.pytorch import Callback
from torch.testing import assert_close

from tests import ranks
from tests.engine.side_by_side import on_ranks, small_net
from tests.engine.test_idle_memory import gradient_bytes
from tests.training import FP32, STAGES, Module, batches, loader, loss_of, strategy, trainer


class Measured(Module):
    def __init__(self):
        super().__init__(small_net())
        self.held, self.seen = [], []

    def forward(self, x):
        if hasattr(self.trainer.strategy, "engine"):
            self.held.append(gradient_bytes(self) > 0)
        return self.net(x)

    def look(self):
        if self.global_rank == 0 and self.net.head.weight.grad is not None:
            self.seen.append(self.net.head.weight.grad.clone())


class AtBatchEnd(Measured):
    def on_train_batch_end(self, output, data, index):
        if index % 2:
            self.look()


class InTrainingStep(Measured):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def training_step(self, data, index):
        if index in self.steps:
            self.look()
        return super().training_step(data, index)


class BeforeZeroGrad(Measured):
    def on_before_zero_grad(self, optimizer):
        self.look()


class NeverClears(Measured):
    def optimizer_zero_grad(self, *_):
        pass


class KeepsAProxy(Measured):
    kept = None

    def on_train_batch_end(self, *_):
        self.kept = self.net.head.weight.grad

    def training_step(self, data, index):
        self.seen += [] if self.kept is None else [self.kept.clone()]
        return super().training_step(data, index)


class Manual(Measured):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, data, index):
        self.optimizers().zero_grad()
        self.manual_backward(loss_of(self, data))
        self.optimizers().step()


class HookedOnRankZero(Measured):
    def on_train_start(self):
        if self.global_rank == 0:
            self.net.register_forward_pre_hook(lambda *_: self.look())


class AsksTheModule(Callback):
    def on_train_batch_start(self, runner, module, *_):
        module.look()


def fit(module, chosen, count=3, **options):
    trainer(chosen, **options).fit(module, loader(batches(count)))
    return module


def run_both(build, stage=2, **options):
    expected, module = fit(build(), "ddp", **options), fit(build(), strategy(stage), **options)
    assert_close(module.seen, expected.seen)
    assert_close(module.state_dict(), expected.state_dict(), **FP32)
    return module


def check(build, held, stage=2, **options):
    assert run_both(build, stage, **options).held == held, build


@on_ranks(2)
def test_no_gradient_is_held_in_the_first_forward_pass_of_a_step():
    for stage in STAGES:
        check(AtBatchEnd, [False, True, False, True], stage, count=4, accumulate_grad_batches=2)
    check(Manual, [False] * 3)


@on_ranks(2)
def test_they_stay_for_a_program_that_clears_them_in_its_own_way_or_holds_them():
    for build in (BeforeZeroGrad, NeverClears, KeepsAProxy):
        check(build, [False, True, True])


@pytest.mark.slow
@on_ranks(2)
def test_a_use_in_the_first_steps_keeps_them_for_good():
    for stage in STAGES:
        module = run_both(lambda: InTrainingStep([3, 5]), stage, count=6)
        assert module.held[:3] == [False] * 3 and module.held[4:] == [True, True]
    run_both(Measured, count=6, callbacks=[AsksTheModule()])
    run_both(HookedOnRankZero, count=6)
    run_both(AddsToThem, count=6)


class AddsToThem(Measured):
    def training_step(self, data, index):
        loss_of(self, data).backward()
        return super().training_step(data, index)


class UsesAutogradGrad(Measured):
    def training_step(self, data, index):
        x = data[0].requires_grad_()
        (slope,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        return slope.square().mean() + loss_of(self.net, data)


@on_ranks(2)
def test_a_gradient_penalty_does_not_keep_them():
    assert fit(UsesAutogradGrad(), strategy(2), count=6).held == [False] * 6


def read_late():
    fit(InTrainingStep([4]), strategy(2), count=5)


def test_a_first_use_in_a_later_step_tells_all_ranks_what_to_do():
    for message in ranks.errors(2, read_late):
        assert "keep them by defining on_before_zero_grad" in message
