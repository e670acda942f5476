"""What modules and callbacks commonly do with the model in the middle of a fit."""

import copy
import io
import pickle

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.testing import assert_close

from lightning_shard import full_state_dict
from lightning_shard.checkpoint.loading import load_checkpoint
from tests import ranks
from tests.marks import HAS_TORCHSCRIPT, needs_torchscript, slow_except
from tests.plugin.habits import AS_DDP, EXACT, Whole, against_ddp, assert_ordinary, fit, held_out, on, told, weights
from tests.training import STAGES, Net, batch, batches, loader, loss_of, sgd, strategy, trainer


class Configured(Whole):
    def configure_model(self):
        """Having this hook gives the module a device mesh."""


def through_a_pickle(module):
    buffer = io.BytesIO()
    torch.save(module, buffer)
    assert b"lightning_shard" not in buffer.getvalue()
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def copied(chosen):
    copies = []

    def take(module):
        copies.append(copy.deepcopy(module))
        if module.global_rank == 0:
            copies.append(through_a_pickle(module))

    runner = fit(chosen, Configured(), max_epochs=2, callbacks=[on(on_train_epoch_end=take)])
    for twin in copies if chosen != "ddp" else ():  # DDP leaves its `forward` in them
        assert_ordinary(twin)
    exported = [torch.jit.script(twin.net)(batch(0, 0)[0]) for twin in copies[:1] if HAS_TORCHSCRIPT]
    return weights(runner), [dict(twin.state_dict()) for twin in copies], exported


def check_copies():
    against_ddp(copied, activation_checkpointing=["Block"])
    for stage in STAGES:
        trained, copies, _ = copied(strategy(stage, dtype="bf16"))
        assert_close(copies[-1], trained, **EXACT)


@pytest.mark.slow
def test_copies_and_pickles_are_ordinary_fp32_modules():
    ranks.run(2, check_copies)


class KeepsItsNet(Whole):
    def __init__(self, net):
        super().__init__(net)
        self.save_hyperparameters(logger=False)


def check_module_among_hyperparameters():
    save = on(on_train_end=lambda module: module.trainer.save_checkpoint("net.ckpt"))
    for stage in STAGES:
        runner = fit(strategy(stage, dtype="bf16"), KeepsItsNet(Net(depth=2)), callbacks=[save])
        loaded = KeepsItsNet.load_from_checkpoint("net.ckpt", weights_only=False)
        assert_ordinary(loaded)
        assert_close(dict(loaded.state_dict()), weights(runner), **EXACT)
    for background in (False, True):
        chosen = strategy(3, dtype="bf16", checkpoint_format="sharded", save_in_background=background)
        save = on(on_train_end=lambda module, path=f"net{background}": module.trainer.save_checkpoint(path))
        fit(chosen, KeepsItsNet(Net(depth=2)), callbacks=[save])
        assert_ordinary(load_checkpoint(f"net{background}", False)["hyper_parameters"]["net"])


@pytest.mark.slow
def test_a_module_among_the_hyperparameters_loads_exactly():
    ranks.run(2, check_module_among_hyperparameters)


def with_pickled_trainer(chosen):
    runner = trainer(chosen, callbacks=[PicklesTrainer()])
    runner.fit(Whole(), loader(batches(2)))
    return weights(runner), weights(runner.callbacks[0].copy)


class PicklesTrainer(Callback):
    """As starting a spawned worker does, when its collate function is a method of the data module."""

    def on_train_start(self, runner, module):
        fetcher, loader_ = runner.fit_loop._data_fetcher, runner.fit_loop._combined_loader
        iterators = fetcher.iterator, loader_._iterator
        fetcher.iterator = loader_._iterator = None  # they are not there yet when workers start
        self.copy = pickle.loads(pickle.dumps(runner))
        fetcher.iterator, loader_._iterator = iterators


def test_the_trainer_can_be_pickled_for_a_worker():
    ranks.run(2, against_ddp, with_pickled_trainer)


class BestWeights(Callback):
    def on_train_epoch_end(self, runner, module):
        if runner.current_epoch == 0:
            self.stash = copy.deepcopy(module.state_dict())
        elif runner.current_epoch == 1:
            module.load_state_dict(self.stash)


class Average(Callback):
    """Validates with the average. `take` copies a parameter."""

    def __init__(self, take=lambda param: param.detach().clone()):
        self.take = take

    def on_train_start(self, runner, module):
        self.shadow = {name: self.take(param) for name, param in module.named_parameters()}

    @torch.no_grad()
    def on_train_batch_end(self, runner, module, *args):
        for name, param in module.named_parameters():
            self.shadow[name].mul_(0.99).add_(param, alpha=0.01)

    def on_validation_start(self, runner, module):
        self.backup = {name: param.data for name, param in module.named_parameters()}
        for name, param in module.named_parameters():
            param.data = self.shadow[name]

    def on_validation_end(self, runner, module):
        for name, param in module.named_parameters():
            param.data = self.backup.pop(name)


class CopyingAverage(Average):
    def on_validation_start(self, runner, module):
        self.backup = [self.take(param) for param in module.parameters()]
        for param, average in zip(module.parameters(), self.shadow.values(), strict=True):
            param.data.copy_(average)

    def on_validation_end(self, runner, module):
        for param, own in zip(module.parameters(), self.backup, strict=True):
            param.data.copy_(own)


def with_callback(chosen, kind):
    runner = fit(chosen, max_epochs=3, count=2, callbacks=[kind()])
    return weights(runner), dict(runner.callback_metrics)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [BestWeights, Average, CopyingAverage])
def test_stashes_and_hand_made_averages(kind):
    ranks.run(2, against_ddp, with_callback, kind)


def check_half_copies():
    for stage in STAGES:
        options = {"max_epochs": 2, "enable_checkpointing": True}
        with told() as lines:
            expected = weights(fit(strategy(stage, dtype="bf16"), **options))
            for average in (Average(), CopyingAverage()):
                assert_close(
                    weights(fit(strategy(stage, dtype="bf16"), callbacks=[average], **options)), expected, **EXACT
                )
                moved = average.shadow["net.head.weight"] - Whole().net.head.weight.bfloat16()
                assert moved.count_nonzero() == moved.numel()
            restored = weights(fit(strategy(stage, dtype="bf16"), max_epochs=2, callbacks=[BestWeights()]))
        assert_close(restored, weights(fit(strategy(stage, dtype="bf16"))), **EXACT)
        assert not any("rounded" in line for line in lines)


@pytest.mark.slow
def test_under_bf16_stashes_are_exact_and_averages_move():
    ranks.run(2, check_half_copies)


def reload_all_but_one(module):
    module.load_state_dict({**module.state_dict(), "net.head.bias": full_state_dict(module)["net.head.bias"]})


def look_alone(module):
    if module.global_rank == 0:
        assert "Linear" in repr(module)
        read = {name: torch.tensor(p.detach().float().cpu().numpy()) for name, p in module.named_parameters()}
        module.seen_alone = read, module(batch(0, 0)[0]).detach()


def as_seen(masters):
    """What `look_alone` must see: an fp32 module with these weights."""
    module = Whole()
    module.load_state_dict(masters)
    return dict(module.state_dict()), module(batch(0, 0)[0]).detach()


HARMLESS = [
    lambda module: module.to(module.device),
    lambda module: module.cpu(),
    lambda module: module.float(),
    lambda module: module.freeze().unfreeze(),
    lambda module: module.eval().train(),
    lambda module: module.zero_grad(),
    reload_all_but_one,
    look_alone,
]


def check_harmless():
    for stage in STAGES:
        masters = []
        record = on(on_train_batch_end=lambda module, masters=masters: masters.append(full_state_dict(module)))
        expected = weights(fit(strategy(stage, dtype="bf16"), count=len(HARMLESS) + 1, callbacks=[record]))
        act = on(on_train_batch_end=lambda module: HARMLESS[(module.global_step - 1) % len(HARMLESS)](module))
        runner = fit(strategy(stage, dtype="bf16"), count=len(HARMLESS) + 1, callbacks=[act])
        assert_close(weights(runner), expected, **EXACT)
        if runner.is_global_zero:
            assert_close(runner.lightning_module.seen_alone, as_seen(masters[HARMLESS.index(look_alone)]), **EXACT)


@pytest.mark.slow
def test_calls_that_change_nothing_under_ddp_leave_the_masters_exact():
    ranks.run(2, check_harmless)


def change(module):
    runner, epoch = module.trainer, module.current_epoch
    if epoch == 1:
        module.net.blocks[0].requires_grad_(False)
        runner.optimizers = [torch.optim.Adam(module.parameters(), 0.01, eps=1e-3)]
    elif epoch == 2:
        module.unfreeze()
        torch.manual_seed(5)
        module.net.head.reset_parameters()
        runner.strategy.setup_optimizers(runner)
    elif epoch == 3:
        runner.optimizers = [torch.optim.Adafactor(module.parameters(), 0.01)]


def changed(chosen):
    return weights(fit(chosen, max_epochs=4, count=2, callbacks=[on(on_train_epoch_start=change)]))


def check_changes():
    against_ddp(changed, reference="ddp_find_unused_parameters_true")


def test_freezing_reinitialising_and_replacing_the_optimizer():
    ranks.run(2, check_changes)


class KeepsItsOptimizer(Whole):
    def __init__(self, make_optimizer):
        super().__init__()
        self.optimizer = make_optimizer(self.parameters())

    def configure_optimizers(self):
        return self.optimizer


def fitted_twice(chosen, make_optimizer):
    module = KeepsItsOptimizer(make_optimizer)
    runner = fit(chosen, module)
    runner.fit_loop.max_epochs = 2
    runner.fit(module, loader(batches(3)), held_out())
    return weights(runner)


@pytest.mark.parametrize("make_optimizer", slow_except([sgd], [sgd, torch.optim.Adafactor]))
def test_an_optimizer_that_outlives_a_fit_keeps_its_state(make_optimizer):
    ranks.run(2, against_ddp, fitted_twice, make_optimizer)


def new_head(module):
    module.net.head = nn.Linear(12, 3)
    module.trainer.optimizers[0].add_param_group({"params": module.net.head.parameters()})


def resize(module):
    module.net.head.bias.data = torch.zeros(1)


REFUSED = {
    "a new parameter": (new_head, "no parameter of the model at set-up.*Register it on the model before training"),
    "a new shape": (resize, "net.head.bias was given the shape.*Resize parameters before training"),
    "the wrapper": (lambda module: module.trainer.model.module, "no DDP wrapper. Use trainer.lightning_module"),
}


def check_refused(name):
    act, message = REFUSED[name]
    for stage in STAGES:
        with pytest.raises((ValueError, RuntimeError, AttributeError), match=message):
            fit(strategy(stage), callbacks=[on(on_train_batch_end=act)])


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    ranks.run(2, check_refused, name)


class Contrastive(Whole):
    def training_step(self, data, index):
        everyone = self.all_gather(self(data[0]), sync_grads=True).flatten(0, 1)
        return (everyone @ everyone.T).logsumexp(1).mean() + loss_of(self, data)


def gathered_outputs(chosen):
    return weights(fit(chosen, Contrastive()))


def test_all_gather_with_gradients():
    ranks.run(2, against_ddp, gathered_outputs)


class GraphLogger(DummyLogger):
    """Traces on rank 0, as `TensorBoardLogger(log_graph=True)` does."""

    _log_graph, outputs = True, None

    @rank_zero_only
    def log_graph(self, module):
        self.outputs = trace(module)


def trace(module):
    buffer = io.BytesIO()
    torch.jit.save(module.to_torchscript(method="trace", example_inputs=batch(0, 0)[0]), buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))(batch(0, 1)[0])


def traced(chosen):
    logger, outputs = GraphLogger(), []
    callback = on(on_train_end=lambda module: outputs.append(trace(copy.deepcopy(module))))
    return weights(fit(chosen, logger=logger, callbacks=[callback])), logger.outputs, outputs


def check_tracing():
    against_ddp(traced)
    for stage in (1, 2):
        seen = []
        note = on(on_train_end=lambda module, seen=seen: seen.append(trace(module)))
        trained = fit(strategy(stage, dtype="bf16"), callbacks=[note]).lightning_module
        assert_close(seen, [trained(batch(0, 1)[0])], **EXACT)
    with pytest.raises(RuntimeError, match=r"A trace cannot record.*copy\.deepcopy.*gathered"):
        fit(strategy(3), callbacks=[on(on_train_end=trace)])


@pytest.mark.slow
@needs_torchscript
def test_tracing_during_a_fit():
    ranks.run(2, check_tracing)


def check_export():
    x = batch(0, 0)[0]
    for stage in STAGES:
        module = fit(strategy(stage, dtype="bf16")).lightning_module
        expected = module(x)
        if HAS_TORCHSCRIPT:
            assert_close(module.to_torchscript()(x), expected, **AS_DDP)
            assert_close(module.to_torchscript(method="trace", example_inputs=x)(x), expected, **AS_DDP)
    assert_close(torch.export.export(module, (x,)).module()(x), expected, **AS_DDP)


@pytest.mark.slow
def test_export_after_a_fit():
    ranks.run(2, check_export)
