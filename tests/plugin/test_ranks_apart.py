"""Ranks that differ, or go different ways: the run finishes, or every rank stops and says why."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from lightning_shard import full_state_dict, gathered
from lightning_shard.engine.comm import watchdog
from tests import ranks
from tests.plugin.habits import EXACT, Whole, fit, on, weights
from tests.training import STAGES, Net, batches, strategy, trainer


def on_rank(rank, act):
    return lambda module: act(module) if module.global_rank == rank else None


def at_second_batch(rank, act):
    return [on(on_train_batch_end=on_rank(rank, lambda module: act(module) if module.global_step == 2 else None))]


def streamed(chosen):
    trainer(chosen).fit(Whole(), iter(batches(3 + dist.get_rank())))


def stop(module):
    module.trainer.should_stop = True


class TwoOptimizers(Whole):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [self.make_optimizer(part.parameters()) for part in (self.net.stem, self.net.head)]

    def training_step(self, data, index):
        self.manual_backward(super().training_step(data, index))
        self.optimizers()[self.global_rank].step()


OUT_OF_STEP = {
    "another optimizer": (lambda chosen: fit(chosen, TwoOptimizers()), "rank 1 is at a step of optimizer 1"),
    "3 batches against 4": (
        lambda chosen: fit(chosen, count=3 + dist.get_rank(), validation=0),
        "rank 0 is at the end of the training batches of epoch 0; rank 1 is at another training batch.*drop_last",
    ),
    "with validation": (
        lambda chosen: fit(chosen, count=3 + dist.get_rank()),
        "rank 1 is at another training batch.*drop_last",
    ),
    "with accumulation": (
        lambda chosen: fit(chosen, count=3 + dist.get_rank(), accumulate_grad_batches=2),
        "same number of training batches",
    ),
    "of unknown length": (streamed, "rank 1 is at another training batch"),
    "should_stop": (lambda chosen: fit(chosen, callbacks=at_second_batch(0, stop)), "rank 1 is at another training"),
    "saving": (
        lambda chosen: fit(chosen, callbacks=at_second_batch(0, lambda module: module.trainer.save_checkpoint("a"))),
        "rank 0 is at a state_dict.*never on rank 0 alone",
    ),
    "all_gather": (
        lambda chosen: fit(chosen, callbacks=at_second_batch(1, lambda module: module.all_gather(torch.ones(1)))),
        "rank 1 is at an all_gather",
    ),
}


def check_out_of_step(name):
    run, message = OUT_OF_STEP[name]
    for stage in STAGES:
        with pytest.raises(RuntimeError, match=f"out of step.*{message}"):
            run(strategy(stage))


@pytest.mark.parametrize("name", OUT_OF_STEP)
def test_ranks_out_of_step_stop_and_say_where_each_is(name):
    ranks.run(2, check_out_of_step, name)


def quick_watchdog():
    return mock.patch.object(watchdog, "TICK_SECONDS", 0.05)


def read_then_barrier(module):
    if module.global_rank == 0:
        module.net.stem.weight.norm()
    dist.barrier()


def state_then_barrier(module):
    if module.global_rank == 0:
        full_state_dict(module)
    dist.barrier()


def deadlock(stage, act):
    with quick_watchdog():
        fit(strategy(stage), callbacks=[on(on_train_epoch_end=act)])


def test_a_rank_in_a_collective_of_the_users_while_another_needs_it():
    for message in ranks.errors(2, deadlock, 2, state_then_barrier, limit=60):
        assert "Rank 0 needs all ranks for" in message and "rank 1 waits in a collective" in message
        assert "lightning_shard.gathered" in message


def check_no_false_alarm():
    def dawdle(module):
        dist.barrier()
        time.sleep(0.6 * module.global_rank)  # twice the watchdog's patience

    def read_alone(module):
        with gathered(module):
            read_then_barrier(module)
        on_rank(0, lambda module: module.net.head.weight.norm())(module)
        module.trainer.strategy.barrier()

    with quick_watchdog():
        for stage in STAGES:
            callback = on(on_train_start=dawdle, on_train_epoch_end=read_alone)
            assert_close(weights(fit(strategy(stage), callbacks=[callback])), weights(fit(strategy(stage))), **EXACT)


@pytest.mark.slow
def test_a_slow_rank_and_the_remedies_raise_no_alarm():
    ranks.run(2, check_no_false_alarm)


def check_differences():
    def module(change=None, **sizes):
        built = Whole(Net(**{"depth": 2, **(sizes if dist.get_rank() else {})}))
        if change is not None and dist.get_rank():
            change(built.net)
        return built

    for stage in STAGES:
        cases = {
            r"net.stem.weight is \(12, 7\).* on rank 0, but \(13, 7\).* on rank 1": module(width=13),
            "net.blocks.2.norm.weight is missing on rank 0": module(depth=3),
            "net.head.bias is .*optimizer 0 on rank 0, but .*frozen": module(
                lambda net: net.head.bias.requires_grad_(False)
            ),
            "net.count is missing on rank 0": module(lambda net: net.register_buffer("count", torch.ones(1))),
            "rank 0 registers net.stem.weight where": module(
                lambda net: net.add_module("stem", net._modules.pop("stem"))
            ),
        }
        for message, differing in cases.items():
            with pytest.raises((ValueError, RuntimeError), match=message):
                fit(strategy(stage), differing)
            assert all(type(param) is nn.Parameter and not vars(param) for param in differing.parameters())
    with pytest.raises((ValueError, RuntimeError), match="stage is 1 on rank 0, but 2 on rank 1"):
        fit(strategy(1 + dist.get_rank()))


def test_models_that_differ_are_refused_on_every_rank_by_name():
    ranks.run(2, check_differences)


def check_sizes():
    for stage in STAGES:
        for option in ("shard_size", "tensor_parallel_size"):
            with pytest.raises(ValueError, match=f"{option}=3 does not divide the 2 "):
                fit(strategy(stage, **{option: 3}))


def test_sizes_that_do_not_divide_the_ranks_are_refused_with_the_numbers():
    ranks.run(2, check_sizes)
