"""Modules that read or change gradients and weights themselves, against `strategy="ddp"`."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from lightning_shard import GroupShardedPrecision, full_state_dict
from tests.engine.side_by_side import exactly, naming, on_ranks, small_net
from tests.training import FP32, STAGES, Module, batches, loader, loss_of, sgd, strategy, trainer


class Noting(Module):
    def __init__(self, make_optimizer=sgd):
        super().__init__(small_net(), make_optimizer)
        self.seen = []


def fit(module, chosen, count=4, **options):
    trainer(chosen, **options).fit(module, loader(batches(count)))
    return module


def same_as_ddp(build, **options):
    expected = fit(build(), DDPStrategy(find_unused_parameters=True), **options)
    for stage in STAGES:
        with naming(f"stage {stage}"):
            module = fit(build(), strategy(stage), **options)
            assert_close(module.seen, expected.seen)
            assert_close(module.state_dict(), expected.state_dict(), **FP32)


class LogsNorms(Noting):
    def __init__(self, alone):
        super().__init__()
        self.alone = alone

    def on_before_optimizer_step(self, optimizer):
        if self.global_rank == 0 or not self.alone:
            self.seen += [grad_norm(self, 2), grad_norm(self, "inf"), self.net.head.weight.grad.flatten().clone()]


@pytest.mark.slow
@pytest.mark.parametrize("alone", [False, True], ids=["all ranks", "rank 0"])
@on_ranks(2)
def test_gradient_norms_in_the_hook_before_the_step(alone):
    same_as_ddp(lambda: LogsNorms(alone), gradient_clip_val=0.3, accumulate_grad_batches=3)
    same_as_ddp(lambda: LogsNorms(alone), gradient_clip_val=0.01, gradient_clip_algorithm="value", count=2)


@on_ranks(2)
def test_in_fp16_they_are_unscaled():
    expected = fit(LogsNorms(alone=True), "ddp", count=1).seen[:2]
    for stage in STAGES:
        module = fit(LogsNorms(alone=True), strategy(stage), 1, plugins=[GroupShardedPrecision("fp16", init_scale=1e3)])
        assert_close(module.seen[:2], expected, rtol=4 * torch.finfo(torch.float16).eps, atol=0)


class EditsGradients(Noting):
    def on_after_backward(self):
        self.net.stem.weight.grad[:, 0] = 0
        self.net.head.bias.grad = self.net.head.bias.grad / 2

    def on_before_optimizer_step(self, optimizer):
        self.net.blocks[0].up.weight.grad += 0.01
        self.net.blocks[0].down.weight.grad = None

    def optimizer_zero_grad(self, epoch, index, optimizer):
        optimizer.zero_grad(set_to_none=index % 4 == 0)


@on_ranks(2)
def test_edits_in_hooks_are_clipped_and_applied():
    same_as_ddp(EditsGradients, gradient_clip_val=0.3, accumulate_grad_batches=2, count=5)


class ClipsByHand(Noting):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, data, index):
        optimizer = self.optimizers()
        self.manual_backward(loss_of(self, data))
        if index % 3 == 0:
            self.seen.append(clip_grad_norm_(self.parameters(), 0.3))
        elif index % 3 == 1:
            self.clip_gradients(optimizer, 0.3, "norm")
        else:
            return  # this gradient joins the next
        optimizer.step()
        self.zero_grad()


@on_ranks(2)
def test_clipping_by_hand_after_manual_backward():
    same_as_ddp(ClipsByHand)
    expected = fit(ClipsByHand(), "ddp", count=1)
    for stage in STAGES:
        module = fit(ClipsByHand(), strategy(stage), 1, plugins=[GroupShardedPrecision("fp16", init_scale=1e3)])
        assert_close(module.seen, expected.seen, rtol=torch.finfo(torch.float16).eps, atol=0)


class Gan(Noting):
    def __init__(self, toggle):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(3, 30), nn.LeakyReLU(0.2, inplace=True), nn.Linear(30, 1))
        self.automatic_optimization, self.toggle = False, toggle

    def training_step(self, data, index):
        def generator_loss():
            return F.softplus(-self.critic(self(data[0]))).mean()

        def critic_loss():
            return (F.softplus(self.critic(self(data[0]).detach())) + F.softplus(-self.critic(data[1]))).mean()

        for optimizer, loss in zip(self.optimizers(), (generator_loss, critic_loss), strict=True):
            if self.toggle:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            self.seen.append([param.requires_grad for param in self.parameters()])
            optimizer.step()
            if self.toggle:
                self.untoggle_optimizer(optimizer)
        for param in self.critic.parameters():
            param.data.clamp_(-0.25, 0.25)

    def configure_optimizers(self):
        return sgd(self.net.parameters()), torch.optim.RMSprop(self.critic.parameters(), lr=1e-3, eps=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("toggle", [True, False])
@on_ranks(2)
def test_a_gan(toggle):
    same_as_ddp(lambda: Gan(toggle))


@on_ranks(2)
def test_a_gan_in_bf16_follows_ddp():
    start, expected = Gan(True).state_dict(), fit(Gan(True), DDPStrategy(find_unused_parameters=True), 5)
    for stage in STAGES:
        module = fit(Gan(True), strategy(stage, dtype="bf16"), 5)
        for name, weight in module.net.state_dict(prefix="net.").items():
            wanted = expected.state_dict()[name]
            assert (weight - wanted).norm() < 8 * torch.finfo(torch.bfloat16).eps * (wanted - start[name]).norm(), name


class LoadsInMidFit(Noting):
    def on_train_batch_start(self, data, index):
        if index == 2:
            self.optimizers().param_groups[0]["lr"] = 0.0
            self.net.load_state_dict(small_net(seed=5).state_dict())
            self.net.head.weight.data.copy_(torch.arange(12.0))
            with torch.no_grad():
                self.net.stem.bias.clamp_(min=0)

    def on_train_end(self):
        self.seen = full_state_dict(self.net)


@on_ranks(2)
def test_weight_edits_in_mid_fit_survive():
    expected = small_net(seed=5).state_dict()
    expected["head.weight"].copy_(torch.arange(12.0)), expected["stem.bias"].clamp_(min=0)
    for stage in STAGES:
        module = fit(LoadsInMidFit(), strategy(stage, dtype="bf16"))
        exactly((module.seen, module.net.state_dict()), (expected, expected))


@on_ranks(2)
def test_optimizers_that_need_whole_tensors_and_those_that_are_refused():
    same_as_ddp(lambda: Noting(torch.optim.Adafactor), gradient_clip_val=0.3)
    for stage in STAGES:
        with pytest.raises(ValueError, match="LBFGS cannot be sharded"):
            fit(Noting(torch.optim.LBFGS), strategy(stage))
