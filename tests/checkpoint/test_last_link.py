"""With `save_last="link"`, a kill at any moment leaves "last" at a whole checkpoint."""

import contextlib
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn

from lightning_shard.checkpoint.files import Location, link
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.checkpoint.sharded_writer import save_sharded
from tests import ranks
from tests.checkpoint.models import EPOCH, Everything, fit
from tests.checkpoint.support import assert_same, cut_sample, sample
from tests.checkpoint.test_trainer import WAYS


@contextlib.contextmanager
def copies_before_each_change(folder):
    """Yields a list of copies of `folder`: what a kill would leave just before each call that changes a name."""
    copies, copying = [], []

    def after_a_copy(function):
        def call(*args, **kwargs):
            if not copying:
                copying.append(True)
                copies.append(shutil.copytree(folder, f"killed-{len(copies)}", symlinks=True))
                copying.clear()
            return function(*args, **kwargs)

        return call

    names = ("replace", "rename", "remove", "unlink", "rmdir", "symlink")
    with mock.patch.multiple(os, **{name: after_a_copy(getattr(os, name)) for name in names}):
        yield copies


def step_of_last(folder):
    """As Lightning itself chooses."""
    runner = Trainer(accelerator="cpu", logger=False, callbacks=[ModelCheckpoint(folder, save_last="link")])
    chosen = runner._checkpoint_connector._parse_ckpt_path(TrainerFn.FITTING, "last", True, True)
    return chosen and load_checkpoint(chosen)["global_step"]


def _killed_at_each_moment(way):
    with contextlib.ExitStack() as stack:
        found = []

        def watch(runner, module):
            if runner.current_epoch == 1:
                while not os.path.exists("run/last.ckpt"):  # The first save may be under way in the background.
                    os.sched_yield()
                found.append(stack.enter_context(copies_before_each_change("run")))

        callbacks = [LambdaCallback(on_train_epoch_start=watch), ModelCheckpoint("run", save_last="link")]
        fit(Everything(), WAYS[way], 2, callbacks=callbacks)
    steps = [step_of_last(copy) for copy in found[0]]
    assert set(steps) == {EPOCH, 2 * EPOCH} and steps == sorted(steps)
    assert sorted(os.listdir("run")) == [f"epoch=1-step={2 * EPOCH}.ckpt", "last.ckpt"]
    assert Path("run/last.ckpt").is_symlink()


@pytest.mark.parametrize("way", WAYS)
def test_last_is_whole_at_each_moment_of_a_save(way):
    ranks.run(1, _killed_at_each_moment, way)


def test_last_is_whole_while_a_link_and_a_folder_replace_each_other(tmp_path, monkeypatch):
    """As when a resumed run has no new best checkpoint to point at, and later has one."""
    monkeypatch.chdir(tmp_path)
    save_sharded(cut_sample(1), "run/best.ckpt")
    link(last := Location.of("run/last.ckpt"), best := Location.of("run/best.ckpt"))
    with copies_before_each_change("run") as copies:
        save_sharded(cut_sample(2), "run/last.ckpt")
        link(last, best)
    assert {step_of_last(copy) for copy in copies} == {1, 2}
    assert sorted(os.listdir("run")) == ["best.ckpt", "last.ckpt"]


def test_a_disk_without_links_gets_a_copy(tmp_path):
    save_sharded(cut_sample(), tmp_path / "best.ckpt")
    with mock.patch.object(os, "symlink", side_effect=PermissionError):
        link(Location.of(tmp_path / "last.ckpt"), Location.of(tmp_path / "best.ckpt"))
    assert_same(load_checkpoint(tmp_path / "last.ckpt"), sample())
