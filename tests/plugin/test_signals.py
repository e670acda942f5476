"""Runs that end early: by an exception on one rank, by SIGTERM, or by SLURM's signal to requeue."""

import glob
import os
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_shard import RankFailure, full_state_dict
from lightning_shard.checkpoint.loading import load_checkpoint
from tests import ranks
from tests.checkpoint.models import EPOCH, Everything, Witness, fit
from tests.checkpoint.support import assert_same
from tests.checkpoint.test_trainer import WAYS
from tests.marks import slow_except
from tests.plugin import habits
from tests.training import batches, loader, strategy, trainer


def in_forward(module, step, action, rank=1):
    """Where one rank is between collectives that the others are waiting in."""
    module.blocks[1].register_forward_pre_hook(
        lambda *_: action() and None if (module.global_step, module.global_rank) == (step, rank) else None
    )
    return module


def fail():
    raise KeyError("the real cause")


def _one_rank_raises(folder, way, save):
    warnings.simplefilter("ignore")
    keeper = ModelCheckpoint(folder, "{step}", every_n_epochs=0, save_on_exception=save)
    fit(in_forward(Everything(), 3, fail), WAYS[way], epochs=3, callbacks=[keeper])


@pytest.mark.slow
@pytest.mark.parametrize(("way", "save"), [("full", False), *((way, True) for way in WAYS)])
def test_an_exception_on_one_rank_ends_the_job_and_is_shown(tmp_path, way, save):
    peer, failed = ranks.outcomes(2, _one_rank_raises, tmp_path, way, save, limit=60)
    assert (failed.kind, failed.message) == ("KeyError", "'the real cause'"), failed.trace
    assert "Rank 1 failed with KeyError: 'the real cause'" in peer.message, peer.trace
    assert os.listdir(tmp_path) == ["step=3.ckpt"] * save
    if save:
        assert load_checkpoint(tmp_path / "step=3.ckpt")["optimizer_states"][0]["state"][0]["step"] == 3


class Brittle(torch.optim.SGD):
    broken = False

    def step(self, closure=None):
        loss = closure()
        fail() if self.broken else super().step()
        return loss


def _update_is_cut_short():
    def break_optimizer(module):
        module.trainer.optimizers[0].broken = (module.global_step, module.global_rank) == (2, 1)

    keeper = ModelCheckpoint("kept", every_n_epochs=0, save_on_exception=True)
    options = {"callbacks": [keeper, habits.on(on_after_backward=break_optimizer)], "enable_checkpointing": True}
    with habits.told() as lines, pytest.raises((KeyError, RankFailure), match="the real cause"):
        habits.fit(strategy(2), habits.Whole(make_optimizer=Brittle), **options)
    assert any("save_on_exception saved nothing" in line for line in lines) == (dist.get_rank() == 0)
    assert not glob.glob("kept/*")


def test_half_updated_weights_are_not_saved_and_a_warning_says_so():
    ranks.run(2, _update_is_cut_short, limit=60, fresh=True)


def _first_rank_dies():
    module = habits.Whole()
    die = habits.on(on_before_backward=lambda module: os._exit(1) if module.global_rank == 0 else None)
    with pytest.raises(RankFailure, match=r"Rank \d on .* has ended"):
        habits.fit(strategy(3), module, callbacks=[die])
    full_state_dict(module)


def test_a_call_that_needs_a_rank_that_has_died_is_refused():
    dead, survivor = ranks.outcomes(2, _first_rank_dies, limit=60)
    assert (dead.kind, survivor.kind) == ("died", "RankFailure"), survivor.trace
    assert "Not all ranks are left" in survivor.message and "has ended, been killed" in survivor.message


def _terminated(way):
    module = in_forward(Everything(), 2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    keeper = ModelCheckpoint("kept", "{step}", every_n_epochs=0, save_on_exception=True)
    with pytest.raises(SIGTERMException):
        fit(module, WAYS[way], epochs=3, callbacks=[keeper])
    assert os.listdir("kept") == ["step=3.ckpt"]
    resumed = fit(Everything(1), WAYS[way], epochs=2, ckpt_path="kept/step=3.ckpt")
    assert resumed.witness.start["optimizer"]["state"][0]["step"] == 3


@pytest.mark.parametrize("way", WAYS)
def test_sigterm_on_one_rank_stops_all_after_the_batch(way):
    ranks.run(2, _terminated, way, limit=60, fresh=True)


def under_slurm():
    rank, here = dist.get_rank(), os.getcwd()
    slurm = {"JOB_ID": 41, "JOB_NAME": "job", "NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank, "LOCALID": rank}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in {**slurm, "NODEID": 0}.items()})
    os.environ["PATH"] = f"{here}:{os.environ['PATH']}"
    if rank == 0:  # It notes which checkpoints were complete when the job was requeued.
        with open("scontrol", "w") as script:
            script.write('#!/bin/sh\necho "$@" hpc* >> requeued\n')
        os.chmod("scontrol", 0o755)
    return here


def _requeued(way):
    here = under_slurm()

    def run(module, root, **options):
        return fit(module, WAYS[way], epochs=3, default_root_dir=root, plugins=[SLURMEnvironment()], **options)

    whole = run(in_forward(Everything(), EPOCH - 1, lambda: os.kill(os.getpid(), signal.SIGUSR1)), here)
    with open("requeued") as calls:
        assert calls.read() == "requeue 41 hpc_ckpt_1.ckpt\n"
    first_steps = []
    watch = LambdaCallback(on_train_batch_start=lambda runner, *_: first_steps.append(runner.global_step))
    resumed = run(Everything(1), here, callbacks=[watch])
    assert first_steps == list(range(EPOCH, 3 * EPOCH))
    assert_same(resumed.witness.end["optimizer"], whole.witness.end["optimizer"])


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_the_requeue_signal_leaves_a_checkpoint_that_resumes(way):
    ranks.run(2, _requeued, way, limit=60, fresh=True)


class Evaluated(Everything):
    """Rank 1 is signalled in its only batch. Rank 0 has more, and notes before which of them the job was requeued."""

    signalled = True

    def validation_step(self, data, index):
        self(data[0])
        if self.current_epoch == 0:
            self.seen = [*getattr(self, "seen", []), len(glob.glob("hpc_ckpt_*"))]
            if self.signalled and self.global_rank == 1:
                os.kill(os.getpid(), signal.SIGUSR1)

    test_step = validation_step


def _requeued_in_evaluation(way):
    here, held_out = under_slurm(), loader(batches(1 if dist.get_rank() else 3))

    def make(*callbacks):
        options = {"default_root_dir": here, "plugins": [SLURMEnvironment()], "callbacks": list(callbacks)}
        return trainer(strategy(**WAYS[way]), max_epochs=2, **options)

    def run(module):
        make(witness := Witness(), WeightAveraging(use_buffers=False)).fit(module, loader(batches(EPOCH)), held_out)
        return witness.end["optimizer"], list(module.parameters())

    whole = run(module := Evaluated())
    assert module.seen == [0, 1, 1][: len(held_out)]
    (resumed := Evaluated(1)).signalled = False
    assert_same(run(resumed), whole)
    make().test(module := Evaluated(), held_out, verbose=False)
    assert len(glob.glob("hpc_ckpt_*")) == 2


@pytest.mark.parametrize("way", slow_except(["sharded"], ["full", "sharded"]))
def test_the_requeue_signal_is_obeyed_in_the_middle_of_an_evaluation(way):
    ranks.run(2, _requeued_in_evaluation, way, limit=90, fresh=True)
