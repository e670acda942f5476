"""A run goes on after `lightning-shard convert` with the losses of one that was never broken."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from lightning_shard import CheckpointError
from lightning_shard.checkpoint.parameter_names import by_position
from tests import ranks
from tests.checkpoint import peers
from tests.checkpoint.support import RunsCode, truncate
from tests.checkpoint.test_bad_input import run
from tests.checkpoint.test_verifying import flip
from tests.training import strategy

DEEPSPEED = Path(__file__).parents[1] / "data" / "deepspeed"


def convert(*words):
    dist.barrier()
    if dist.get_rank() == 0:
        status, text = run("convert", *words)
        assert status == 0, text
    dist.barrier()


def assert_goes_on(resumed, unbroken):
    assert resumed == pytest.approx(unbroken[3:], rel=1e-5)  # fp32, with sums in another order


def _from_fsdp(peer):
    unbroken = peers.losses(getattr(peers, peer)(), save="theirs.ckpt")
    with pytest.raises(CheckpointError, match=r"lightning-shard convert \S*theirs\.ckpt"):
        peers.losses(strategy(3), "theirs.ckpt")
    convert("theirs.ckpt", "ours.ckpt")
    assert_goes_on(peers.losses(strategy(3), "ours.ckpt"), unbroken)


@pytest.mark.parametrize("peer", ["fsdp1", "fsdp2"])
def test_a_run_comes_over_from_fsdp(peer):
    ranks.run(2, _from_fsdp, peer)


def _to_fsdp2():
    for kind in ("full", "sharded"):
        unbroken = peers.losses(strategy(2, checkpoint_format=kind), save=kind)
        convert(kind, f"{kind}-dcp", "--to", "dcp")
        assert_goes_on(peers.losses(peers.fsdp2(), f"{kind}-dcp"), unbroken)


@pytest.mark.slow
def test_a_run_goes_back_to_fsdp2():
    ranks.run(2, _to_fsdp2)


def _from_deepspeed():
    for stage, unbroken in json.loads((DEEPSPEED / "losses.json").read_text()).items():
        convert(DEEPSPEED / f"zero{stage}.ckpt", f"{stage}.ckpt")
        assert_goes_on(peers.losses(strategy(int(stage)), f"{stage}.ckpt"), unbroken[dist.get_rank()])


def test_a_run_comes_over_from_each_stage_of_deepspeed():
    ranks.run(2, _from_deepspeed)


def test_state_finds_its_parameter_by_name_or_is_refused():
    module = torch.nn.ParameterDict({name: torch.ones(1) for name in "abc"})
    optimizer = torch.optim.SGD(module.parameters())
    saved = {"state": {"c": {"m": 3}, "a": {"m": 1}}, "param_groups": [{"lr": 7, "params": ["c", "a"]}]}
    placed = by_position(saved, optimizer, module, "a.ckpt")
    assert placed["state"] == {0: {"m": 1}, 2: {"m": 3}}
    assert (placed["param_groups"][0]["lr"], placed["param_groups"][0]["params"]) == (7, [0, 1, 2])
    with pytest.raises(CheckpointError, match=r"a\.ckpt has c in group 0, and the optimizer does not"):
        by_position(saved, torch.optim.SGD([module["a"]]), module, "a.ckpt")


def refused(cause, *words):
    status, text = run(*words)
    assert status == 1 and cause in text and text.count("\n") == 1, text
    assert not os.path.exists("out") and not os.path.exists("ran")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_bad_folders_are_refused_and_no_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rest, weight = {"pytorch-lightning_version": "2.6.6"}, torch.randn(4, 3)
    for name, inside, beside in (("good", 1, 1), ("inside", RunsCode("ran"), 1), ("beside", 1, RunsCode("ran"))):
        dcp.save({"state_dict": {"w": weight, "other": inside}}, checkpoint_id=name)
        torch.save({**rest, "hyper_parameters": beside}, f"{name}/meta.pt")
    refused("lightning-shard convert", "inspect", "good")
    refused("lightning-shard convert", "inspect", DEEPSPEED / "zero3.ckpt")
    refused("--trust", "convert", "inside", "out")
    refused("--trust", "convert", "beside", "out")
    refused("exists", "convert", "good", "inside")
    refused("needs no converting", "convert", "good/meta.pt", "out")
    refused(
        "does not name its optimizer's", "convert", DEEPSPEED.with_name("version_1") / "full.ckpt", "out", "--to=dcp"
    )
    refused(f"{flip(Path('good'), weight[1]).name} is damaged", "convert", "good", "out")

    shard = Path(
        shutil.copytree(DEEPSPEED / "zero2.ckpt", "zero"), "checkpoint/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    )
    truncate(shard)
    refused(f"{shard.name} is truncated", "convert", "zero", "out")
    shard.unlink()
    refused("has 2 shards, but optim_states of the ranks [0]", "convert", "zero", "out")
    shard.with_name("mp_rank_01_model_states.pt").touch()
    refused("model, pipeline or expert parallelism", "convert", "zero", "out")
