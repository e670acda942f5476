"""One rank reads, saves or runs the model, or takes its own way, while the others wait for it in the user's code."""

import copy
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from lightning_shard import RanksDiverged
from lightning_shard.engine.comm import requests
from tests import ranks
from tests.engine.side_by_side import Ordinary, Sharded, compare, exactly, naming, on_ranks, small_net
from tests.training import FP32, STAGES, Net, batch, sgd

X = batch(0, 9)[0]


def saved_and_loaded(model):
    safetensors.torch.save_model(model, "model.safetensors")
    return safetensors.torch.load_file("model.safetensors")


READS = [
    lambda model: {name: value.clone() for name, value in model.state_dict().items()},
    lambda model: copy.deepcopy(model).state_dict(),
    saved_and_loaded,
]


@pytest.mark.parametrize("world", [2, 3])
def test_one_rank_reads_exact_weights_while_the_others_wait_in_a_barrier(world):
    ranks.run(world, read_beside_a_barrier)


def read_beside_a_barrier():
    for stage, (reader, read) in itertools.product(STAGES, enumerate(READS)):
        run = Sharded(stage, dtype="bf16")
        run.train(1)
        expected, reference = run.weights(), small_net()
        reference.load_state_dict(expected)
        if dist.get_rank() == reader % dist.get_world_size():
            with naming(f"stage {stage}, read {reader}"), torch.no_grad():
                exactly(dict(read(run.model)), dict(expected))
                exactly(run.model(X), reference(X))
                with run.autocast():
                    exactly(run.model(X), reference(X))
        dist.barrier()
        run.train(1)


@pytest.mark.slow
@on_ranks(2)
def test_one_rank_reads_while_the_other_waits_for_a_file():
    run = Sharded(3, dtype="bf16")
    if run.first:
        exactly(run.model.head.weight.clone(), small_net().head.weight)
        Path("done").touch()
    while not Path("done").exists():
        time.sleep(0.01)
    run.train(1)


@on_ranks(2)
def test_one_rank_reads_whole_gradients_while_the_other_waits_in_a_barrier():
    def script(run):
        def look(run):
            nn.utils.clip_grad_value_(run.params, 0.05)
            seen = [(param.grad.norm(), param.grad.clone()) for param in run.params] if run.first else None
            dist.barrier()
            return seen

        return run.train(2, look)

    compare(script)
    assert_close(script(Sharded(2, offload=True)), script(Sharded(2)))


@pytest.mark.parametrize("waits", [True, False])
@on_ranks(2)
def test_one_rank_takes_the_optimizers_state_dict(waits):
    cases = [(torch.optim.AdamW, {}), (torch.optim.Adafactor, {}), (torch.optim.AdamW, {"state_dtype": "int8"})]
    for stage, (make_optimizer, options) in zip(STAGES, cases, strict=True):
        run = Sharded(stage, None, make_optimizer, **options)
        run.train(2)
        expected = run.optimizer.state_dict()
        if run.first:
            found = run.optimizer.state_dict()
            exactly(found["state"], expected["state"])
            assert found["param_groups"] == expected["param_groups"]
        if waits:
            dist.barrier()
        run.train(1)


@pytest.mark.parametrize("shard_size", [1, 2])
@on_ranks(2)
def test_one_rank_reads_gradients_under_no_sync_while_the_other_waits(shard_size):
    def script(run):
        seen = []
        for index in range(2):
            with run.no_sync():
                run.backward(index)
            if run.first:
                grads = [param.grad for param in run.params]
                seen += [nn.utils.get_total_norm(grads), grads[0].abs().max(), grads[2].flatten().clone()]
            dist.barrier()
        run.backward(2)
        run.optimizer.step()
        return seen

    compare(script, shard_size=shard_size)


def edit_a_view_of_an_open_sum():
    run = Sharded(2)
    with run.no_sync():
        run.backward(0)
    if run.first:
        run.params[0].grad.view(-1).zero_()
    dist.barrier()
    run.backward(1)


def test_its_edit_of_what_it_has_read_there_is_an_error():
    assert "stem.weight was edited on one rank" in ranks.errors(2, edit_a_view_of_an_open_sum, limit=30)[0]


@pytest.mark.slow
@on_ranks(2)
def test_a_rank_that_has_read_alone_does_not_edit_under_a_slower_one():
    def script(run):
        def look(run):
            alone = run.params[0].grad.clone() if run.first else None
            dist.barrier()
            time.sleep(0.3 * (run.sharded and not run.first))
            together = run.params[0].grad.clone()
            nn.utils.clip_grad_value_(run.params, 0.05)
            for state in run.optimizer.state.values():
                state["momentum_buffer"].mul_(0.5)
            return alone, together

        return run.train(2, look)

    with mock.patch.dict(requests.PATIENCE, {requests.Request.READ_GRADIENT: 0.05}):
        compare(script)


@on_ranks(2)
def test_another_thread_and_a_forked_process_read_without_a_round():
    def read(into):
        into.put(run.model.stem.weight.tolist())

    for stage in (2, 3):
        run, fork = Sharded(stage, dtype="bf16"), multiprocessing.get_context("fork")
        run.train(1)
        expected = run.weights()["stem.weight"].tolist()
        for kind in (threading.Thread, fork.Process):
            reader = kind(target=read, args=(answers := fork.Queue(),))
            reader.start()
            assert answers.get(timeout=60) == expected
            reader.join()
            run.weights()


class Wandering(nn.Module):
    """Each rank takes its own way between collectives of the user's, in forward and in backward."""

    def __init__(self, seed):
        super().__init__()
        self.net, self.seed = Net(depth=4), seed

    def forward(self, x, rank, step, communicates):
        # The first steps are alike, so that a plan is learnt. A collective may come for the first time after that.
        shared, own = random.Random(f"{self.seed} {max(step, 3)}"), random.Random(f"{self.seed} {step} {rank}")
        x = self.net.stem(x)
        for block in self.net.blocks:
            for _ in range(1 if step < 4 else own.choice([0, 1, 1, 1, 2])):
                x = block(x)
            if shared.random() < (0.15 if step < 4 else 0.3) and communicates:
                x = x.clone()
                dist.all_reduce(torch.ones(1))
                x.register_hook(lambda _: dist.barrier())
        # On a rank without the head, backward may come to a collective before any gradient.
        return self.net.head(x) if step < 4 or own.random() < 0.5 else x[:, :3]


def wander(run, steps=8):
    def backward(rank, share):
        x, y = batch(rank, step)
        (nn.functional.mse_loss(run.model(x, rank, step, run.sharded), y) * share).backward()

    for step in range(steps):
        run.optimizer.zero_grad()
        run.on_each_rank(backward)
        run.optimizer.step()
        if run.sharded and step % 3 == dist.get_rank():
            with torch.no_grad():
                run.model.net(X)
        dist.barrier()


def wander_on_all(seeds):
    for seed in seeds:
        reference = Ordinary(model := Wandering(seed), sgd(model.parameters()))
        wander(reference)
        options = {"reshard_after_forward": seed % 4 > 0} if seed % 3 else {"offload": seed % 2 == 0}
        run = Sharded(3 if seed % 3 else 2, Wandering(seed), replay=seed % 5 != 4, **options)
        with naming(f"seed {seed}"):
            wander(run)
            assert_close(run.weights(), reference.weights(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("world", "seeds"), [(2, range(6)), (3, range(6, 9))])
def test_ranks_take_different_ways_between_collectives_of_their_own(world, seeds):
    ranks.run(world, wander_on_all, seeds)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "seeds"), [(2, range(100, 140)), (4, range(200, 215))])
def test_a_longer_search_over_such_ways(world, seeds):
    ranks.run(world, wander_on_all, seeds, limit=280)


@on_ranks(2)
def test_one_rank_may_swap_other_weights_in_and_back():
    for stage in STAGES:
        run, undisturbed = Sharded(stage, dtype="bf16"), Sharded(stage, dtype="bf16")
        run.train(1), undisturbed.train(1)
        if run.first:
            stash = copy.deepcopy(run.model.state_dict())
            run.model.load_state_dict(small_net(5).state_dict())
            exactly(run.model(X), small_net(5)(X))
            run.model.load_state_dict(stash)
        dist.barrier()
        run.train(1), undisturbed.train(1)
        assert_close(run.weights(), undisturbed.weights(), **FP32)


@on_ranks(2)
def test_weights_that_one_rank_writes_and_broadcasts_are_kept():
    for stage in STAGES:
        run = Sharded(stage, dtype="bf16")
        for param, value in zip(run.params, small_net(5).parameters(), strict=True):
            if dist.get_rank() == 1:
                param.data.copy_(value)
            dist.broadcast(param.data, 1)
        exactly(run.weights(), small_net(5).state_dict())


@pytest.mark.parametrize("frozen", [False, True])
@on_ranks(2)
def test_a_write_that_only_one_rank_makes_is_an_error(frozen):
    edits = [lambda param: param.mul_(2), lambda param: setattr(param, "data", torch.zeros_like(param))]
    for stage, name, edit in itertools.product(STAGES, ("head.weight", "head.bias"), edits):
        model = small_net()
        model.head.requires_grad_(not frozen)
        run = Sharded(stage, model, dtype="bf16")
        if run.first:
            with torch.no_grad():
                edit(model.get_parameter(name))
        with pytest.raises(RanksDiverged, match=rf"{name} was edited on some ranks only.*gathered"):
            run.train(1)


SAVES_AFTER_THE_END = """
import time, torch, torch.distributed as dist
from tests.engine.side_by_side import Sharded, exactly

dist.init_process_group("gloo")
run = Sharded(2, dtype="bf16")
run.train(2)
expected = run.weights()
if {destroys}:
    dist.destroy_process_group()
if run.first:
    time.sleep(0.5)
    torch.save(run.model.state_dict(), "model.pt")
    exactly(torch.load("model.pt"), expected)
"""


@pytest.mark.slow
@pytest.mark.parametrize("destroys", [False, True])
def test_rank_zero_saves_after_the_others_have_come_to_the_end(destroys, tmp_path):
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ranks.free_port()), "WORLD_SIZE": "2"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", SAVES_AFTER_THE_END.format(destroys=destroys)]
    processes = [
        subprocess.Popen(command, cwd=tmp_path, env={**os.environ, **environment, "RANK": str(rank)}) for rank in (0, 1)
    ]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert (tmp_path / "model.pt").exists()
