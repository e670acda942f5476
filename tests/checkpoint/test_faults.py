"""Saving and loading that go wrong in a run: every rank stops with the cause, and nothing is lost."""

import contextlib
import errno
import os
import pickle
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from lightning_shard.checkpoint import folder as layout
from lightning_shard.checkpoint import sharded_writer
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.checkpoint.matching import check_fit
from tests import ranks
from tests.checkpoint.models import EPOCH, FORMATS, Everything, fit, last_in
from tests.checkpoint.support import RunsCode, assert_same, disk_limit, disk_of_its_own, listing, truncate
from tests.checkpoint.test_trainer import WAYS


def _second_save_fails(folder, way, kill):
    with contextlib.ExitStack() as stack:

        def fill_the_disk(runner, module):
            if runner.current_epoch == 1 and runner.global_rank == (0 if way == "full" else 1):
                while not (folder / "last.ckpt").exists():  # The first save may be under way in the background.
                    os.sched_yield()
                stack.enter_context(disk_limit(3000, kill))
                if kill and way == "background":
                    stack.enter_context(mock.patch.object(sharded_writer, "_write_file", once_training_goes_on))
            elif runner.current_epoch == 2 and runner.global_rank == 1 and kill:
                goes_on.set()
                threading.Event().wait(60)  # so that it does not die within one of Lightning's own collectives

        def once_training_goes_on(*args, write=sharded_writer._write_file):
            goes_on.wait(60)
            return write(*args)

        goes_on = threading.Event()
        callbacks = [LambdaCallback(on_train_epoch_start=fill_the_disk), last_in(folder)]
        fit(Everything(), WAYS[way], epochs=3, callbacks=callbacks)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_full_disk_stops_every_rank(tmp_path, way):
    for failure in ranks.outcomes(2, _second_save_fails, tmp_path, way, kill=False):
        assert failure.kind == "OSError"
        assert f"Cannot write {tmp_path}/last.ckpt: {os.strerror(errno.EFBIG)}" in failure.message
    assert os.listdir(tmp_path) == ["last.ckpt"]
    assert load_checkpoint(tmp_path / "last.ckpt")["global_step"] == EPOCH


def _resume_from_last(folder):
    keeper = ModelCheckpoint(folder, filename="last", enable_version_counter=False)
    runner = fit(Everything(1), {"stage": 2}, epochs=2, callbacks=[keeper], ckpt_path="last")
    return runner.witness.start["weights"]["counter._extra_state"]["calls"]


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_rank_killed_in_mid_save_leaves_the_previous_checkpoint(tmp_path, way):
    failures = ranks.outcomes(3, _second_save_fails, tmp_path, way, kill=True)
    assert sorted(failure.kind for failure in failures) == ["RankFailure", "RankFailure", "died"], failures
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == ["last.ckpt"]
    assert ranks.run(1, _resume_from_last, tmp_path) == [EPOCH]
    assert os.listdir(tmp_path) == ["last.ckpt"]


def _unwritable():
    Path("a file").touch()
    for plan in WAYS.values():
        with pytest.raises(OSError, match=r"Cannot write \S+/a file/kept(/last\.ckpt)?: Not a directory"):
            fit(Everything(), plan, callbacks=[last_in("a file/kept")])
    os.makedirs("read-only", 0o555, exist_ok=True)
    runner = fit(Everything(), WAYS["full"])
    if os.getuid() == 0:  # who may write anywhere
        os.setuid(65534)
    with pytest.raises(PermissionError, match=r"Cannot write \S+/read-only/a\.ckpt: Permission denied"):
        runner.save_checkpoint("read-only/a.ckpt")


def test_a_folder_that_cannot_be_written_stops_every_rank():
    ranks.run(2, _unwritable, fresh=True)


def _bad_checkpoints(kind):
    def refused(module, path, error, message):
        before = {key: value.clone() for key, value in module.named_parameters()}
        with pytest.raises(error, match=message):
            fit(module, {"stage": 3}, 2, path)
        assert_same(dict(module.named_parameters()), before)

    def on_rank_zero(action):
        dist.barrier()
        if dist.get_rank() == 0:
            action()
        dist.barrier()

    plan = {"stage": 2, "checkpoint_format": kind}
    runner = fit(Everything(), plan, callbacks=[last_in(".")])
    wider, deeper = Everything(1), Everything(1)
    wider.frozen, deeper.more = nn.Linear(8, 10), nn.Linear(2, 2)
    refused(wider, "last.ckpt", CheckpointError, r"last.ckpt does not fit .* frozen.weight is \[10, 7\] there")
    refused(deeper, "last.ckpt", CheckpointError, "it lacks more.weight, more.bias. No weight was changed")
    refused(Everything(1), "nowhere.ckpt", FileNotFoundError, "nowhere.ckpt")

    runner.lightning_module.hparams["trap"] = RunsCode(f"ran-{dist.get_rank()}")
    runner.save_checkpoint("code.ckpt")
    refused(Everything(1), "code.ckpt", pickle.UnpicklingError, "weights_only=False")
    assert not os.path.exists("ran-0")

    file = Path("last.ckpt") if kind == "full" else next(Path("last.ckpt").glob("__1_*"))
    on_rank_zero(lambda: truncate(file))
    refused(Everything(1), "last.ckpt", CheckpointError, f"{file.name} is truncated")
    if kind == "sharded":
        on_rank_zero(file.unlink)
        refused(Everything(1), "last.ckpt", CheckpointError, f"{file.name} is missing")


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_a_bad_checkpoint_is_refused_on_every_rank_before_any_weight_changes(kind):
    ranks.run(2, _bad_checkpoints, kind)


def _copies_on_each_node():
    rank = dist.get_rank()
    fit(Everything(), {"stage": 2}, epochs=2, callbacks=[ModelCheckpoint("kept", "{epoch}", save_top_k=-1)])
    kept = Path("kept").resolve()
    os.mkdir(f"node-{rank}")
    os.chdir(f"node-{rank}")
    shutil.copy(kept / f"epoch={rank}.ckpt", "stale.ckpt")
    with pytest.raises(CheckpointError, match=r"different checkpoints: stale\.ckpt is of step 2 on rank 0"):
        fit(Everything(), {"stage": 2}, 3, "stale.ckpt")
    shutil.copy(kept / "epoch=0.ckpt", f"copy-{rank}.ckpt")
    assert fit(Everything(), {"stage": 2}, 2, f"copy-{rank}.ckpt").lightning_module.counter.calls == 2 * EPOCH
    if rank == 1:
        truncate("copy-1.ckpt")
    with pytest.raises(CheckpointError, match=r"copy-1\.ckpt is truncated"):
        fit(Everything(), {"stage": 2}, 2, f"copy-{rank}.ckpt")


def test_each_node_may_have_a_copy_if_all_are_whole_and_the_same():
    ranks.run(2, _copies_on_each_node)


def _last_on_one_node():
    rank, shared = dist.get_rank(), Path("shared").resolve()
    fit(Everything(), {"stage": 2}, callbacks=[last_in(shared)])
    os.mkdir(f"node-{rank}")
    for owner in (0, 1):
        if rank == owner:
            shutil.copytree(shared, f"node-{rank}/{owner}")
        with disk_of_its_own(f"node-{rank}") as disk:
            message = rf"Rank {owner} resumes from \S+last\.ckpt, but rank {1 - owner} finds no checkpoint"
            with pytest.raises(CheckpointError, match=message):
                fit(Everything(), {"stage": 2}, 2, "last", [last_in(f"{disk}/{owner}")])
    resumed = fit(Everything(), {"stage": 2}, 2, "last", [last_in("elsewhere" if rank else shared)])
    assert resumed.witness.start["weights"]["counter._extra_state"]["calls"] == EPOCH


def test_all_ranks_resume_from_last_or_stop_with_the_cause():
    ranks.run(2, _last_on_one_node)


def _folders_of_their_own():
    os.mkdir(node := f"node-{dist.get_rank()}")
    module = Everything()
    with disk_of_its_own(node) as disk, mock.patch.object(layout, "_SECONDS_FOR_A_NAME", 0):
        with pytest.raises(CheckpointError, match="kept: not every rank sees what rank 0 writes"):
            fit(module, WAYS["sharded"], callbacks=[last_in(f"{disk}/kept")])
        assert module.counter.calls == 0 and listing(node) == ["kept"]
        fit(Everything(), WAYS["full"], callbacks=[last_in(f"{disk}/kept")])


def test_a_folder_that_the_nodes_do_not_share_is_found_before_training():
    ranks.run(2, _folders_of_their_own)


class Renamed(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *args):
        state[prefix + "weight"] = state.pop(prefix + "kernel").t()
        super()._load_from_state_dict(state, prefix, *args)


def test_a_module_that_converts_old_keys_has_the_last_word():
    module = nn.Sequential(Renamed(2, 3), nn.LazyLinear(4), nn.BatchNorm1d(4))
    weight = module[0].weight.clone()
    weights = {"0.kernel": torch.ones(2, 3), "0.bias": torch.ones(3), "1.weight": torch.ones(4, 3)}
    weights |= {"1.bias": torch.ones(4), **nn.BatchNorm1d(4).state_dict(prefix="2.")}
    del weights["2.num_batches_tracked"]
    check_fit(module, weights, True, "old.ckpt")
    with pytest.raises(CheckpointError, match=r"old\.ckpt does not fit"):
        check_fit(module, {**weights, "0.kernel": torch.ones(3, 2)}, True, "old.ckpt")
    assert torch.equal(module[0].weight, weight)
    module.load_state_dict(weights)
    assert module[1].weight.tolist() == [[1.0] * 3] * 4
    with pytest.warns(UserWarning, match=r"No key of other\.ckpt"):
        check_fit(module, {"other": torch.ones(1)}, False, "other.ckpt")
