"""A rank fails, dies or freezes, or ranks wait for each other: on gloo, and on a backend that fails as NCCL does."""

import contextlib
import logging
import os
import signal
import socket
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

from lightning_shard import RankFailure, full_state_dict, shard_optimizer
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.engine.comm import collectives, peers, store, watchdog
from lightning_shard.engine.comm.control import connect
from lightning_shard.engine.comm.mesh import Mesh, MeshAxes, grid_from_sizes
from tests import nccl_like, ranks
from tests.plugin import habits
from tests.training import FP32, STAGES, Net, batch, loss_of, one_process, sgd, small, strategy

LIKE_NCCL = {"backend": nccl_like.NAME, "limit": 60}
BACKENDS = ("gloo", nccl_like.NAME)
TICK = 0.03


def quick_mesh():
    mock.patch.object(watchdog, "TICK_SECONDS", TICK).start()
    mesh = Mesh(connect(), grid_from_sizes(dist.get_world_size(), None, 1), torch.device("cpu"))
    return mesh, mesh.network, dist.get_rank()


def start_sum(mesh, value=1.0, size=2):
    tensor = torch.full((size,), value)
    return tensor, collectives.all_reduce(mesh, tensor, MeshAxes.SHARDS)


def summed(mesh, value=1.0):
    tensor, transfer = start_sum(mesh, value)
    transfer.wait()
    return tensor[0].item()


def listen():
    """The package's log, from now on."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("lightning_shard").addHandler(handler)
    return lines


def meet_in_store(name):
    """Needs no group, and is no call that the watchdog knows."""
    shared = dist.distributed_c10d._get_default_store()
    shared.add(name, 1)
    assert store.poll(lambda: shared.add(name, 0) == dist.get_world_size(), 40)


def train(model, optimizer, steps):
    for index in range(steps):
        loss_of(model, batch(dist.get_rank(), index)).backward()
        optimizer.step()
        optimizer.zero_grad()


def _trains():
    for stage in STAGES:
        model = Net(depth=1)
        train(model, shard_optimizer(model, sgd(model.parameters()), **small(stage)), 2)
        assert_close(full_state_dict(model), one_process(Net(depth=1), sgd, 2, 2), **FP32)
    return nccl_like.records


def test_the_test_backend_trains_and_records_the_same_collectives_on_all_ranks():
    first, second = ranks.run(2, _trains, **LIKE_NCCL)
    assert first == second and {"all_gather", "reduce_scatter"} <= {k for each in first.values() for k, *_ in each}


def _recovery():
    mesh, network, rank = quick_mesh()
    mock.patch.object(watchdog, "_TICKS_BEFORE_ABORTING", -1).start()
    names = [network.communicators[0].name]
    for stale in (False, True):
        if stale and rank:
            start_sum(mesh, 1000.0)  # of the same size as the next, as equal layers are
        network.fail("a test")
        assert network.recover(30)
        names.append(network.communicators[0].name)
        assert summed(mesh, 1.0 + rank) == 3.0
    assert names[0] == names[1] != names[2] and not nccl_like.mispaired

    if rank:
        dist.all_reduce(torch.ones(1), async_op=True)
    network.fail("a test")
    assert not network.recover(30), "the default group is out of step"


def test_recovery_keeps_communicators_only_if_they_are_in_step():
    ranks.run(2, _recovery, **LIKE_NCCL)


def _saves_after_failing_ahead(folder):
    def fail_ahead(module):
        if (module.global_step, module.global_rank) == (2, 1):
            start_sum(module.trainer.strategy.engine.mesh)
            raise KeyError("the real cause")

    options = {"process_group_backend": nccl_like.NAME}
    expected = habits.weights(habits.fit(strategy(3, **options), count=2, validation=0))
    keeper = ModelCheckpoint(folder, "kept", every_n_epochs=0, save_on_exception=True)
    callbacks = [keeper, habits.on(on_train_batch_end=fail_ahead)]
    with pytest.raises((KeyError, RankFailure), match="the real cause"):
        habits.fit(strategy(3, **options), validation=0, callbacks=callbacks, enable_checkpointing=True)
    assert_close(dict(load_checkpoint(folder / "kept.ckpt")["state_dict"]), expected, **habits.EXACT)
    assert not nccl_like.mispaired


@pytest.mark.slow
def test_save_on_exception_is_exact_after_a_rank_has_run_ahead(tmp_path):
    ranks.run(2, _saves_after_failing_ahead, tmp_path, **LIKE_NCCL)


def _fails_in_a_replayed_forward(folder):
    def fail_midway(*_):
        if (module.global_step, module.global_rank) == (4, 1):
            assert module.trainer.strategy.control.schedule.due
            raise KeyError("the real cause")

    module, options = habits.Whole(Net(depth=3)), {"process_group_backend": nccl_like.NAME}
    module.net.blocks[0].register_forward_pre_hook(fail_midway)
    keeper = ModelCheckpoint(folder, "{step}", every_n_epochs=0, save_on_exception=True)
    with pytest.raises((KeyError, RankFailure), match="the real cause"):
        habits.fit(strategy(3, **options), module, 6, validation=0, callbacks=[keeper], enable_checkpointing=True)
    saved = load_checkpoint(folder / "step=4.ckpt")["state_dict"]
    assert_close({key[4:]: value for key, value in saved.items()}, one_process(Net(depth=3), sgd, 2, 4), **FP32)


def test_save_on_exception_saves_after_a_failure_in_a_replayed_segment(tmp_path):
    ranks.run(2, _fails_in_a_replayed_forward, tmp_path, **LIKE_NCCL)


def _blocked_behind_a_transfer(dies):
    (mesh, network, rank), lines = quick_mesh(), listen()
    if rank:
        os._exit(1) if dies else network.fail_with(KeyError("the real cause"))
        assert lines == ["Rank 1 stops. Rank 1 failed with KeyError: 'the real cause'"]
    else:
        cause = f"Rank 1 on {socket.gethostname()} has ended" if dies else "the real cause"
        nccl_like.run_ahead()
        with pytest.raises(RankFailure, match=cause) as raised:
            summed(mesh)
            nccl_like.synchronize()
        assert len(lines) == 1 and cause in lines[0]
        nccl_like.run_ahead(False)
        network.fail_with(raised.value)
    if not dies:
        meet_in_store("woken")
        assert not network.recover(30), "rank 0 has computed with a transfer that was cut off"
        network.reconnect()
        with pytest.raises(RuntimeError, match="cannot be trusted"):
            summed(mesh)
        assert summed(quick_mesh()[0]) == 2.0


@pytest.mark.parametrize("dies", [False, True])
def test_a_rank_that_waits_for_the_device_logs_the_cause_and_is_woken(dies):
    first, second = ranks.outcomes(2, _blocked_behind_a_transfer, dies, **LIKE_NCCL)
    assert first is None, first.trace
    assert second.kind == "died" if dies else second is None, second.trace


def _blocked_in_the_users_collective():
    (_, network, rank), lines = quick_mesh(), listen()
    if rank:
        return network.fail_with(KeyError("the real cause"))
    with pytest.raises(RuntimeError):
        dist.barrier()
    assert len(lines) == 1 and "the real cause" in lines[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failure_wakes_a_rank_in_the_users_collective(backend):
    ranks.run(2, _blocked_in_the_users_collective, backend=backend, limit=60, fresh=True)


def in_a_round(mesh):
    mesh.control.rendezvous("a test")


def on_the_device(mesh):
    nccl_like.run_ahead()
    summed(mesh)
    nccl_like.synchronize()


def in_own_group(group):
    dist.all_reduce(torch.ones(1), group=group)


def in_a_barrier(_):
    dist.barrier()


def _deadlock(ours, theirs):
    (mesh, network, rank), own = quick_mesh(), dist.new_group()
    if theirs is in_own_group and dist.get_backend() == "gloo":  # gloo counts these among the collectives
        for work in [dist.isend(torch.ones(1), 0, own) if rank else dist.irecv(torch.ones(1), 1, own)]:
            work.wait()
    try:
        theirs(own) if rank else ours(mesh)
    except RuntimeError as error:
        network.fail_with(error)
        raise


@pytest.mark.parametrize(
    ("backend", "ours", "theirs"),
    [
        ("gloo", summed, in_a_barrier),
        ("gloo", in_a_round, in_own_group),
        (nccl_like.NAME, in_a_round, in_a_barrier),
        (nccl_like.NAME, on_the_device, in_a_barrier),
    ],
)
def test_ranks_that_wait_for_each_other_stop_and_say_why(backend, ours, theirs):
    for message in ranks.errors(2, _deadlock, ours, theirs, backend=backend, limit=60):
        assert "Rank 0 needs all ranks for" in message and "rank 1 waits in a collective" in message


def _healthy():
    (mesh, network, rank), lines = quick_mesh(), listen()

    def dawdle():
        time.sleep(3 * TICK * watchdog._TICKS_BEFORE_ASKING_RANKS)

    def with_messages():
        if rank < 2:
            dist.send(torch.ones(1), 0) if rank else dist.recv(torch.ones(1), 1)

    def busy_after_a_message():
        with_messages()
        rank or dawdle()
        in_a_round(mesh)

    def waiting_for_a_slow_sender():
        rank == 1 and dawdle()
        with_messages()
        in_a_round(mesh)

    def busy_after_an_asynchronous_sum():
        rank and in_a_round(mesh)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        rank or (dawdle(), in_a_round(mesh))
        work.wait()

    def waiting_in_a_sum_that_another_has_left():
        """Rank 0 has sent and received the most, and rank 1 is slow."""
        rank == 1 and dawdle()
        work = dist.all_reduce(torch.ones(1), async_op=rank == 2)
        in_a_round(mesh)
        work and work.wait()

    busy_after_a_message()
    waiting_for_a_slow_sender()
    busy_after_an_asynchronous_sum()
    waiting_in_a_sum_that_another_has_left()
    assert summed(mesh) == 3.0 and network.cause is None and not lines


@pytest.mark.slow
def test_no_run_is_stopped_on_a_guess():
    ranks.run(3, _healthy, limit=60, fresh=True)


def _stalls():
    mesh, _, rank = quick_mesh()
    connect(timedelta(seconds=2))
    if rank != 1:
        with pytest.raises(RankFailure, match=f"Rank 1 on {socket.gethostname()} did not arrive.*timeout"):
            in_a_round(mesh)
    meet_in_store("timed out")


def test_a_timeout_names_the_rank_that_stalled():
    ranks.run(3, _stalls, limit=60, fresh=True)


def _store_freezes():
    mock.patch.object(store, "PATIENCE_SECONDS", 0.2).start()
    mock.patch.object(peers, "_SECONDS_TO_ANSWER", 0.5).start()
    mesh, network, rank = quick_mesh()
    connect(timedelta(seconds=3))
    pids = mesh.control.all_gather_object(os.getpid())
    if not rank:
        return os.kill(os.getpid(), signal.SIGSTOP)
    with open(f"/proc/{pids[0]}/stat") as status:
        assert store.poll(lambda: status.seek(0) or ") T " in status.read(), 30)
    try:
        with pytest.raises(RankFailure, match=r"Rank 0 on .* stopped answering"):
            in_a_round(mesh)
        assert not network.recover(0.1)
    finally:
        os.kill(pids[0], signal.SIGCONT)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/stat"), reason="needs /proc to see that a process has stopped")
def test_a_frozen_store_holds_no_rank_past_the_timeout():
    ranks.run(2, _store_freezes, limit=60, fresh=True)


def _attempts():
    rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
    lasting = dist.TCPStore("127.0.0.1", port, 2, is_master=not rank)
    for attempt in range(3):
        # Only the default group's keys are new, or gloo itself might take the last attempt's addresses.
        dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), lasting), rank=rank, world_size=2)
        dist.distributed_c10d._pg_map[dist.group.WORLD] = "gloo", lasting
        mesh, network, _ = quick_mesh()
        with pytest.raises(RankFailure, match=f"in attempt {attempt}") if not rank else contextlib.nullcontext():
            network.fail(f"in attempt {attempt}") if rank else in_a_round(mesh)
        if rank:
            lasting.add("lightning_shard/tickets", 1)  # as if an attempt had ended during set-up
        dist.barrier()
        dist.destroy_process_group()


def test_an_attempt_sees_nothing_that_an_earlier_one_left_in_the_store():
    ranks.run(2, _attempts, backend=None, limit=60)


def _dies_in_lightnings_collective():
    def die(module):
        with (
            mock.patch.object(dist, "barrier", lambda *_, **__: os._exit(1))
            if dist.get_rank()
            else contextlib.nullcontext()
        ):
            module.trainer.strategy.barrier()

    habits.fit(strategy(2), callbacks=[habits.on(on_train_start=die)])


def test_a_rank_that_dies_in_one_of_lightnings_collectives_is_a_rank_failure():
    survivor, dead = ranks.outcomes(2, _dies_in_lightnings_collective, limit=60)
    assert (survivor.kind, dead.kind) == ("RankFailure", "died"), survivor.trace
