"""Checkpoints of every release must keep opening. Never write these files again."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_shard.checkpoint.summary import summarise
from lightning_shard.checkpoint.version import FORMAT_VERSION
from tests import ranks
from tests.checkpoint.models import EPOCH, FORMATS, Everything, fit
from tests.checkpoint.support import assert_same

DATA = Path(__file__).parents[1] / "data"
# A folder's format version, and the ranks that resume it. Releases have added optional entries to version 1: 0.2.0 a
# checksum, and 0.3.0 the parameters' names and each rank's state, which only as many ranks as saved it get back.
FIXTURES = {"version_1": (1, 1), "release_0.2.0": (1, 1), "release_0.3.0": (1, 2)}


def tensors_of(state):
    moments = state["optimizer"]["state"]
    weights = {key: value for key, value in state["weights"].items() if isinstance(value, torch.Tensor)}
    return weights | {f"{index}.{key}": value for index, each in moments.items() for key, value in each.items()}


def _resume(folder):
    for kind in FORMATS:
        runner = fit(Everything(1, scheduler="one cycle"), {"stage": 2, "dtype": "bf16"}, 2, folder / f"{kind}.ckpt")
        assert_same(tensors_of(runner.witness.start), load_file(folder / "expected.safetensors"))
        assert runner.lr_scheduler_configs[0].scheduler.last_epoch == runner.lightning_module.counter.calls == 2 * EPOCH


@pytest.mark.parametrize("name", FIXTURES)
def test_checkpoints_of_each_release_resume(name):
    version, world = FIXTURES[name]
    for kind in FORMATS:
        summary = summarise(DATA / name / f"{kind}.ckpt", verify=True)
        assert (summary["format"], summary["format_version"], summary["complete"]) == (kind, version, True)
    ranks.run(world, _resume, DATA / name)


def test_every_format_version_has_a_fixture():
    assert {version for version, _ in FIXTURES.values()} == set(range(1, FORMAT_VERSION + 1))
