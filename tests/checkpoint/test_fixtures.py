"""Checkpoints of every released format version must keep opening. Never write these files again."""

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
VERSIONS = range(1, FORMAT_VERSION + 1)


def tensors_of(state):
    moments = state["optimizer"]["state"]
    weights = {key: value for key, value in state["weights"].items() if isinstance(value, torch.Tensor)}
    return weights | {f"{index}.{key}": value for index, each in moments.items() for key, value in each.items()}


def _resume(folder):
    for kind in FORMATS:
        runner = fit(Everything(1, scheduler="one cycle"), {"stage": 2, "dtype": "bf16"}, 2, folder / f"{kind}.ckpt")
        assert_same(tensors_of(runner.witness.start), load_file(folder / "expected.safetensors"))
        assert runner.lr_scheduler_configs[0].scheduler.last_epoch == runner.lightning_module.counter.calls == 2 * EPOCH


@pytest.mark.parametrize("version", VERSIONS)
def test_checkpoints_of_each_version_resume(version):
    for kind in FORMATS:
        summary = summarise(DATA / f"version_{version}" / f"{kind}.ckpt", verify=True)
        assert (summary["format"], summary["format_version"], summary["complete"]) == (kind, version, True)
    ranks.run(1, _resume, DATA / f"version_{version}")
