"""The replayed schedule. The differential test has more ways to leave it."""

import contextlib
import gc
import logging
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from lightning_shard import StepStatistics
from tests.engine.side_by_side import Sharded, compare, exactly, on_ranks
from tests.marks import slow_except
from tests.plugin.habits import on
from tests.training import STAGES, Module, Net, batch, batches, loader, loss_of, strategy, trainer

SMALL = 8000  # bytes


@contextlib.contextmanager
def messages():
    """The names of this rank's sends and all-reduces that carry no bucket."""
    found, send, all_reduce = [], dist.ProcessGroup.send, dist.ProcessGroup.allreduce

    def counting_send(group, tensors, *args):
        if tensors[0].nbytes < SMALL:
            found.append("send")
        return send(group, tensors, *args)

    def counting_all_reduce(group, *args):
        found.append("all-reduce")
        return all_reduce(group, *args)

    with mock.patch.multiple(dist.ProcessGroup, send=counting_send, allreduce=counting_all_reduce):
        yield found


class Tied(nn.Module):
    """Each bucket is larger than a small message. The head reads the stem's weight outside the stem's forward."""

    def __init__(self, depth):
        super().__init__()
        self.stem = nn.Linear(128, 128, bias=False)
        self.blocks = nn.ModuleList(nn.Linear(128, 128, bias=False) for _ in range(depth))

    def forward(self, x):
        x = self.stem(nn.functional.pad(x, (0, 121)))
        for block in self.blocks:
            x = x + block(x).tanh()
        return (x @ self.stem.weight.T)[:, :3]


def messages_of_a_trainer_step(stage, depth, buffer=None, **options):
    net = Tied(depth)
    net.register_buffer("table", buffer)
    with messages() as found:
        counts = []
        callback = on(on_train_batch_end=lambda module: counts.append(len(found)))
        run = trainer(strategy(stage, **options), callbacks=[callback], gradient_clip_val=0.1)
        run.fit(Module(net), loader(batches(6)))
    return counts[-1] - counts[-2]


@pytest.mark.parametrize("stage", slow_except([2, 3], STAGES))
@on_ranks(2)
def test_a_steady_trainer_step_sends_at_most_six_small_messages(stage):
    assert 4 < messages_of_a_trainer_step(stage, 2) == messages_of_a_trainer_step(stage, 24) <= 6
    assert messages_of_a_trainer_step(stage, 2, torch.ones(3)) <= 6  # beside the buffers' broadcast, which DDP has too
    assert messages_of_a_trainer_step(stage, 24, replay=False) > 24


class Wayward(Net):
    """`way(rank, step)` lists the blocks to run, with None for a collective of the user's."""

    def __init__(self, way):
        super().__init__(depth=5)
        self.way = way

    def forward(self, x, rank, step):
        x = self.stem(x)
        for index in self.way(rank, step):
            if index is not None:
                x = self.blocks[index](x)
            elif rank == dist.get_rank():
                dist.all_reduce(torch.ones(1))
        return self.head(x)


def train_wayward(run, steps):
    def backward(rank, share):
        data = batch(rank, step)
        (nn.functional.mse_loss(run.model(data[0], rank, step), data[1]) * share).backward()

    for step in steps:  # noqa: B007
        run.optimizer.zero_grad()
        run.on_each_rank(backward)
        run.optimizer.step()


@on_ranks(2)
def test_a_rank_may_leave_the_plan_before_a_collective_of_the_users():
    def way(rank, step):
        """The collective comes only now and then, and the second time rank 0 has gone back."""
        back = [0] if rank == 0 and step == 9 else []
        return [0, 1, 2, *back, 3, *([None] if step in (4, 9) else []), 4]

    compare(lambda run: train_wayward(run, range(11)), lambda: Wayward(way))


def counted(run, steps):
    statistics = StepStatistics()
    train_wayward(run, steps)
    found = statistics.read(prefix="")
    return found["replayed_steps"], found["plan_departures"]


@on_ranks(2)
def test_counters_and_the_log_say_when_and_why_a_plan_is_left():
    run = Sharded(3, Wayward(lambda rank, step: [0, 1, 2, 3, 4, *[0] * (rank == 1 and step == 6)]))
    train_wayward(run, range(4))
    assert counted(run, [4, 5]) == (2, 0)
    log = logging.getLogger("lightning_shard.schedule")
    with mock.patch.object(log, "debug") as debug:
        replayed, departures = counted(run, [6])
    lines = "\n".join(call.args[0] % call.args[1:] for call in debug.call_args_list)
    assert replayed == 0 and departures > 0 and "left their plan after a step of optimizer 0" in lines
    # In forward it needs a block after the plan's last, and its backward begins in another place.
    for line in ("Rank 1 asks for the weights of blocks.0", "Rank 1 leaves the plan for backward"):
        assert (line in lines) == (dist.get_rank() == 1)
    assert counted(run, [7, 8]) == (2, 0)


@on_ranks(2)
def test_a_plan_follows_a_lasting_change_and_a_restless_model_gets_none():
    def way(rank, step):
        return range(5) if step < 4 else [0, 4] if step < 20 else [(step + rank) % 5, step % 3]

    run = Sharded(3, Wayward(way))
    train_wayward(run, range(18))
    assert counted(run, [18, 19]) == (2, 0)
    train_wayward(run, range(20, 26))
    assert counted(run, range(26, 30)) == (0, 0)


@on_ranks(2)
def test_results_do_not_depend_on_the_schedule():
    for stage in STAGES:
        runs = [Sharded(stage, Net(), dtype="bf16", replay=replay) for replay in (True, False)]
        for run in runs:
            run.train(6)
        exactly(*(run.weights() for run in runs))


@on_ranks(2)
def test_a_model_in_the_plan_may_be_deleted_whenever_each_rank_collects_it():
    student, teacher = Sharded(3, Net()), Sharded(3, Net(1))

    def loss(model, data):
        own = loss_of(model, data)
        with torch.no_grad():
            return own if teacher is None else own.add_(loss_of(teacher.model, data))

    gc.disable()
    try:
        student.train(5, loss=loss)
        alive, teacher = weakref.ref(teacher.model), None
        if dist.get_rank() == 0:
            gc.collect()
        student.train(5, loss=loss)
    finally:
        gc.enable()
    gc.collect()
    reference = Sharded(3, Net(), replay=False)
    reference.train(5), reference.train(5)
    assert alive() is None
    assert_close(student.weights(), reference.weights())


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
@on_ranks(4)
def test_replicas_are_summed_during_backward(stage):
    run, calls = Sharded(stage, Net(depth=6), shard_size=2), []
    run.train(1)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        run.model.stem.weight.register_hook(lambda grad: calls.append(all_reduce.call_count))
        run.backward(1)
    assert calls[0] >= all_reduce.call_count - 6 > 3
