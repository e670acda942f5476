"""What DDP leaves to each rank stays that rank's own: a plain backward's gradient, and values that it writes alone."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from lightning_shard import ShardedEMA, full_state_dict
from tests import ranks
from tests.engine.side_by_side import on_ranks
from tests.marks import slow_except
from tests.plugin.habits import AS_DDP, Whole, against_ddp, fit, held_out, weights
from tests.plugin.test_clones_and_patches import AliasedTeacher, Meta, OneFlatVector, Set
from tests.training import STAGES, Net, batch, loss_of, strategy, trainer


class Recording(Whole):
    def __init__(self):
        super().__init__()
        self.seen = []

    def loss_on(self, index):
        return loss_of(self, [each.to(self.device) for each in batch(self.global_rank, index)])

    def note_gradients(self):
        self.seen.append([param.grad.clone() for param in self.parameters()])


class Fisher(Recording):
    def on_train_epoch_end(self):
        self.note_gradients()
        self.loss_on(50).backward()  # on top of the last step's mean
        self.note_gradients()
        for index in range(1 + self.global_rank):
            self.zero_grad()
            self.loss_on(60 + index).backward()
            self.note_gradients()


class Adversarial(Recording):
    def training_step(self, data, index):
        loss_of(self, data).backward()  # while micro-batches accumulate, it counts in the next mean
        push = self.net.stem.weight.grad.sign()[0] if index % 2 == 0 else 0
        return loss_of(self, (data[0] + push, data[1]))

    def on_train_batch_start(self, data, index):
        if index % 2 == 0:
            self.zero_grad()


def _recorded(chosen, kind, accelerator="cpu"):
    module = kind()
    runner = fit(chosen, module, 4, validation=0, max_epochs=2, accumulate_grad_batches=2, accelerator=accelerator)
    return module.seen, weights(runner)


@pytest.mark.parametrize("kind", [Fisher, Adversarial])
@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_a_plain_backward_gives_the_ranks_own_gradient(kind, fused):
    against_ddp(_recorded, kind, fuse_grad_accumulation=fused)


class Saliency(Whole):
    def predict_step(self, data, index):
        with torch.enable_grad():
            self.zero_grad()
            loss_of(self, data).backward()
        return self.net.head.weight.grad.clone()


def _saliency(chosen):
    return trainer(chosen, inference_mode=False).predict(Saliency(), held_out(1 + dist.get_rank()))


@on_ranks(2)
def test_ranks_may_differentiate_unequally_many_predictions():
    against_ddp(_saliency)


class PlainTraining(Whole):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, data, index):
        self.zero_grad()
        loss_of(self, data).backward()
        self.optimizers().step()


@on_ranks(2, fresh=True)
def test_a_step_averages_plain_gradients_unless_they_lack_the_loss_scale():
    expected = weights(fit("ddp", validation=0))
    assert_close(weights(fit(strategy(2), PlainTraining(), validation=0)), expected, **AS_DDP)
    with pytest.raises(RuntimeError, match="manual_backward"):
        fit(strategy(2, dtype="fp16"), PlainTraining(), validation=0)


class Queues(Whole):
    """Frozen parameters that each rank fills from its own data. The counts differ only in their order."""

    def __init__(self):
        super().__init__()
        self.queue = nn.Linear(3, 16, bias=False).requires_grad_(False)
        self.counts = nn.Parameter(torch.zeros(3000), requires_grad=False)

    def training_step(self, data, index):
        self.queue.weight.data = torch.cat([data[1], self.queue.weight.data[:-4]])
        self.counts.data[3 * (index + 700 * self.global_rank)] += 1
        return loss_of(self, data) + self.queue(self(data[0])).square().mean() * self.counts[:9].sum().add(1)


def _queues(chosen):
    module = Queues()
    runner = fit(chosen, module, validation=0)
    runner.save_checkpoint("queues.ckpt")
    saved = torch.load("queues.ckpt", weights_only=False)["state_dict"]
    dist.barrier()
    return dict(module.state_dict()), dict(saved)


@on_ranks(2)
def test_a_frozen_parameter_keeps_each_ranks_values_and_the_first_ranks_are_saved():
    against_ddp(_queues)


class FrozenLate(Queues):
    """The optimizer has the queues, and a layer of theirs is unfrozen in mid-fit."""

    def __init__(self):
        super().__init__()
        self.counts.requires_grad_()
        self.table = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.net.head.bias.requires_grad_(False)

    def on_train_batch_start(self, data, index):
        self.counts.requires_grad_(False)
        if index == 0:
            self.table.data.copy_(data[1][0])
        if index == 2 and not isinstance(self.trainer.model, DistributedDataParallel):
            self.net.head.bias.requires_grad_()  # DDP would not average its gradient, and no step follows

    def optimizer_step(self, epoch, index, optimizer, closure):
        return optimizer.step(closure) if index < 2 else closure()


def _frozen_late(chosen):
    return weights(fit(chosen, FrozenLate(), validation=0))


@on_ranks(2)
def test_ranks_keep_their_values_whenever_a_parameter_was_frozen_and_through_a_new_layout():
    against_ddp(_frozen_late, reference="ddp_find_unused_parameters_true")


@on_ranks(2, fresh=True)
def test_an_average_of_values_that_differ_between_ranks_is_refused():
    with pytest.raises(RuntimeError, match=r"has other values on each rank.*buffer"):
        fit(strategy(2), Queues(), callbacks=[ShardedEMA(decay=0.5)])


class InitialisedFromData(Whole):
    def __init__(self, source):
        super().__init__(Net(depth=1))
        self.source = source

    def on_train_batch_start(self, data, index):
        if index == 0:
            x = batch(self.global_rank if self.source is None else self.source, 0)[0].to(self.device)
            self.net.stem.weight.data.div_(x.std(0))
            self.net.head.bias.data.copy_(x[0, :3])
            self.net.stem.bias.data = x.flatten()[:12].clone()

    def training_step(self, data, index):
        return loss_of(self, data) * bool(index)  # in the first step the ranks' weights still differ


@on_ranks(2)
def test_a_trained_parameter_that_ranks_write_differently_takes_the_first_ranks_values():
    expected = weights(fit("ddp", InitialisedFromData(0), validation=0))
    for stage in STAGES:
        module = InitialisedFromData(None)
        fit(strategy(stage), module, validation=0)
        assert_close(dict(full_state_dict(module)), expected, **AS_DDP)


def test_on_the_simulated_device():
    ranks.run_simulated(2, _on_the_device)


def _on_the_device():
    expected = Saliency().predict_step(batch(dist.get_rank(), 100), 0)
    for stage in STAGES:
        runner = trainer(strategy(stage), accelerator="cuda", inference_mode=False)
        assert_close(runner.predict(Saliency(), held_out(1))[0].cpu(), expected, **AS_DDP)
        fit(strategy(stage), module := Queues(), validation=0, accelerator="cuda")
        assert module.counts.nonzero().min() == 2100 * dist.get_rank()


def _as_ddp_on_the_device(kind):
    def run(chosen):
        if kind is InitialisedFromData:
            module = InitialisedFromData(0 if chosen == "ddp" else None)
        elif issubclass(kind, Recording):
            return _recorded(chosen, kind, "cuda")
        else:
            module = kind()
        return weights(fit(chosen, module, validation=0, accelerator="cuda"))

    against_ddp(run)


@pytest.mark.parametrize(
    "kind", slow_except([Fisher], [Fisher, Adversarial, InitialisedFromData, AliasedTeacher, OneFlatVector, Meta, Set])
)
def test_as_under_ddp_on_the_simulated_device(kind):
    ranks.run_simulated(2, _as_ddp_on_the_device, kind)
