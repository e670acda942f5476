"""Both formats, written and read without a Trainer."""

import collections
import copy
import json
import os
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.full import save_full
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.checkpoint.sharded_writer import save_sharded
from lightning_shard.checkpoint.version import stamped
from lightning_shard.values import ShardedValue, StoredValue, fill_box, read_box
from tests import ranks
from tests.checkpoint.support import (
    RunsCode,
    assert_same,
    cut,
    cut_sample,
    exchange,
    listing,
    memory_added,
    sample,
    truncate,
)
from tests.marks import READS_OLD_FILES_SAFELY

FORMATS = ["full", "sharded"]


def save(kind, path, step=1, **more):
    if kind == "full":
        save_full(stamped({**sample(step), **more}), path)
    else:
        save_sharded({**cut_sample(step), **more}, path)


def _save_on_ranks(path):
    rank = dist.get_rank()
    save_sharded(cut_sample(1, rank, dist.get_world_size()), path if rank == 0 else "ignored.ckpt", rank, exchange)
    return os.listdir()


@pytest.fixture(scope="module")
def from_three_ranks(tmp_path_factory):
    path = tmp_path_factory.mktemp("three") / "a.ckpt"
    assert ranks.run(3, _save_on_ranks, path) == [[], [], []]
    return path


def test_parts_of_three_ranks_read_back_in_one_process(from_three_ranks):
    loaded = load_checkpoint(from_three_ranks, weights_only=True)
    assert_same(loaded, sample())
    assert loaded["state_dict"]["head.weight"] is loaded["state_dict"]["embed.weight"]
    assert isinstance(loaded["optimizer_states"][0]["state"][0]["exp_avg"], StoredValue)
    for kept_by_user_code in (loaded["average"][0], loaded["state_dict"]["block._extra_state"]["scale"]):
        assert type(kept_by_user_code) is torch.Tensor


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_tools_read_the_sharded_format(from_three_ranks, tmp_path):
    expected = sample()
    weights = {key: torch.zeros_like(t) for key, t in expected["state_dict"].items() if isinstance(t, torch.Tensor)}
    dcp.load({"state_dict": weights}, checkpoint_id=from_three_ranks)
    assert_same(weights, {key: expected["state_dict"][key] for key in weights})
    dcp_to_torch_save(from_three_ranks, tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    assert_same(whole["state_dict"]["head.weight"], expected["state_dict"]["head.weight"])
    assert_same(whole["optimizer_states"][0]["state"]["0"], expected["optimizer_states"][0]["state"][0])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_box_can_be_read_from_any_cut(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    value = cut(whole, dim=data.draw(st.integers(0, len(shape) - 1)), boxes_a_rank=data.draw(st.integers(1, 4)))
    path = tmp_path_factory.getbasetemp() / "boxes.ckpt"
    save_sharded({"state_dict": {"w": value}}, path)
    corner = tuple(data.draw(st.integers(0, extent)) for extent in shape)
    size = tuple(data.draw(st.integers(0, extent - start)) for extent, start in zip(shape, corner, strict=True))
    stored, expected = load_checkpoint(path)["state_dict"]["w"], read_box(whole, corner, size)
    assert_same(stored.read(corner, size), expected)
    for into in (torch.zeros(size), torch.zeros(size[::-1], dtype=whole.dtype).permute(*range(len(size))[::-1])):
        fill_box(stored, corner, into)
        assert_same(into, expected.to(into.dtype))


def test_ties_are_written_once_and_views_without_their_buffer(tmp_path):
    buffer = torch.randn(1_000_000)
    value = cut(buffer[:50_000])
    save_sharded({"state_dict": {"a": value, "b": value.detach()}}, tmp_path / "a.ckpt")
    assert 200_000 < sum(file.stat().st_size for file in (tmp_path / "a.ckpt").iterdir()) < 220_000


def test_odd_keys_and_containers_survive(tmp_path):
    values = [torch.randn(3) for _ in range(4)]

    def build(share):
        a, b, c, d = map(share, values)
        weights = {"a.b": a, "a": {"b": b}, 1: c, "1": d, "sparse": torch.eye(2).to_sparse()}
        return {"state_dict": collections.OrderedDict(weights), "nothing": {}, "counts": collections.Counter("aab")}

    save_sharded(build(cut), tmp_path / "a.ckpt")
    assert_same(load_checkpoint(tmp_path / "a.ckpt"), build(lambda tensor: tensor))


def test_a_part_is_never_pickled_as_if_it_were_whole(tmp_path):
    value = cut(torch.ones(4))
    with pytest.raises(RuntimeError, match="cannot be pickled"):
        save_sharded({"hidden": collections.deque([value])}, tmp_path / "a.ckpt")
    assert listing(tmp_path) == []
    duplicate = copy.deepcopy(value)
    value.boxes[0][1].zero_()
    assert isinstance(duplicate, ShardedValue)
    assert duplicate.boxes[0][1].tolist() == [1, 1]


@pytest.mark.parametrize("scheme", ["", "file://", "bucket://", "memory://"])
def test_either_format_replaces_either(tmp_path, scheme):
    path = f"{scheme}{tmp_path}/new folder/läst=0.5.ckpt"
    for step, kind in enumerate(["full", "full", "sharded", "sharded", "full", "sharded"]):
        save(kind, path, step)
        assert_same(load_checkpoint(path), sample(step))
        if scheme != "memory://":
            assert len(listing(tmp_path / "new folder")) == (1 if kind == "full" else 4)


@pytest.mark.parametrize("first", FORMATS)
@pytest.mark.parametrize("second", FORMATS)
def test_saving_over_a_link_spares_what_it_points_to(tmp_path, first, second):
    save(first, tmp_path / "best[1]::a.ckpt", 1)
    (tmp_path / "last.ckpt").symlink_to("best[1]::a.ckpt")
    save(second, tmp_path / "last.ckpt", 2)
    assert_same(load_checkpoint(tmp_path / "best[1]::a.ckpt"), sample(1))
    assert_same(load_checkpoint(tmp_path / "last.ckpt"), sample(2))
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("kind", FORMATS)
def test_a_folder_of_other_things_is_not_replaced(tmp_path, kind):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CheckpointError, match=r"other things in it \(notes.txt\)"):
        save(kind, tmp_path)
    assert listing(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize("kind", FORMATS)
def test_code_in_a_checkpoint_runs_only_when_allowed(tmp_path, kind):
    save(kind, tmp_path / "a.ckpt", hyper_parameters=RunsCode(tmp_path / "ran"))
    for weights_only in (None, True):
        with pytest.raises(pickle.UnpicklingError, match=r"a\.ckpt.*weights_only=False"):
            load_checkpoint(tmp_path / "a.ckpt", weights_only)
    assert_same(load_checkpoint(tmp_path / "a.ckpt", "skip")["state_dict"], sample()["state_dict"])
    assert not (tmp_path / "ran").exists()
    load_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_code_in_the_metadata_never_runs(tmp_path):
    save("sharded", tmp_path / "a.ckpt")
    (tmp_path / "a.ckpt/.metadata").write_bytes(pickle.dumps(RunsCode(tmp_path / "ran")))
    with pytest.raises(CheckpointError, match=r"\.metadata is truncated or damaged: it names \w+\.mkdir"):
        load_checkpoint(tmp_path / "a.ckpt", weights_only=False)
    assert not (tmp_path / "ran").exists()


def test_metadata_from_a_python_that_pickles_enums_by_name(tmp_path, monkeypatch):
    encoding = dcp.metadata._MEM_FORMAT_ENCODING
    monkeypatch.setattr(encoding, "__reduce_ex__", lambda member, _: (getattr, (encoding, member.name)))
    save("sharded", tmp_path / "a.ckpt")
    assert b"getattr" in (tmp_path / "a.ckpt/.metadata").read_bytes()
    assert_same(load_checkpoint(tmp_path / "a.ckpt"), sample())


def test_a_newer_version_is_refused_by_name(tmp_path):
    torch.save({**sample(), "lightning_shard": {"format_version": 7}}, tmp_path / "full.ckpt")
    save("sharded", tmp_path / "sharded.ckpt")
    (tmp_path / "sharded.ckpt/lightning_shard.json").write_text(json.dumps({"format_version": 7}))
    (tmp_path / "sharded.ckpt/.metadata").write_text("whatever version 7 keeps here")
    for kind in FORMATS:
        with pytest.raises(CheckpointError, match=rf"{kind}.ckpt has checkpoint format version 7.*Upgrade"):
            load_checkpoint(tmp_path / f"{kind}.ckpt")


@pytest.mark.parametrize("zipped", [True, False])
def test_files_without_a_version_are_read(tmp_path, zipped):
    torch.save(sample(), tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped)
    assert_same(load_checkpoint(tmp_path / "a.ckpt", weights_only=zipped or READS_OLD_FILES_SAFELY), sample())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: truncate(file), "is truncated"),
        (lambda file: truncate(file, 0.999), "is truncated"),
        (lambda file: truncate(file, 0), "is empty"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "is not a checkpoint"),
        (lambda file: torch.save([1], file), "is not a checkpoint: it holds a list"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    save("full", tmp_path / "a.ckpt")
    damage(tmp_path / "a.ckpt")
    with pytest.raises(CheckpointError, match=f"a.ckpt {message}"):
        load_checkpoint(tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.distcp", os.remove, r"a.ckpt is incomplete: __0_\w+.distcp is missing"),
        ("*.distcp", lambda file: truncate(file, 0.999), r"__0_\w+.distcp is truncated"),
        (".metadata", os.remove, "a.ckpt is incomplete: it has no .metadata"),
        (".metadata", truncate, ".metadata is truncated"),
        ("*.json", truncate, "lightning_shard.json is damaged"),
        ("*.json", os.remove, "a.ckpt is not a sharded checkpoint"),
    ],
)
def test_a_damaged_folder_is_refused_before_any_weight_is_read(tmp_path, pattern, damage, message):
    save("sharded", tmp_path / "a.ckpt")
    damage(next((tmp_path / "a.ckpt").glob(pattern)))
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(tmp_path / "a.ckpt")


def test_the_folder_around_checkpoints_points_to_them(tmp_path):
    save("sharded", tmp_path / "a.ckpt")
    with pytest.raises(CheckpointError, match=r"Name one of them: a\.ckpt"):
        load_checkpoint(tmp_path)


def test_a_replaced_folder_is_not_read_as_the_old_one(tmp_path):
    save("sharded", tmp_path / "a.ckpt", 1)
    old = load_checkpoint(tmp_path / "a.ckpt")["state_dict"]["columns"]
    save("sharded", tmp_path / "a.ckpt", 2)
    with pytest.raises(CheckpointError, match="replaced while it was in use"):
        old.whole()


def _memory_of(kind):
    weights = {str(number): torch.ones(4096, 1024) for number in range(8)}
    save(kind, "warm.ckpt")
    assert_same(load_checkpoint("warm.ckpt"), sample())
    if kind == "full":
        saving = memory_added(lambda: save_full({"state_dict": weights}, "a.ckpt"))
    else:
        boxes = {key: cut(weight, dim=int(key) % 2) for key, weight in weights.items()}
        checkpoint = {"state_dict": boxes, "callbacks": {"average": [weights["0"], weights["2"]]}}
        saving = memory_added(lambda: save_sharded(checkpoint, "a.ckpt"))
        save_sharded({"state_dict": boxes}, "a.ckpt")

    def read_a_part():
        stored = load_checkpoint("a.ckpt")["state_dict"]
        assert all(read_box(value, (512, 0), (256, 1024)).all() for value in stored.values())
        return stored

    return saving, memory_added(read_a_part)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_saving_streams_and_loading_reads_only_a_part(kind):
    [(saving, loading)] = ranks.run(1, _memory_of, kind, backend=None)
    tensor = 4096 * 1024 * 4
    assert saving < 1.25 * tensor
    assert loading < 2.5 * tensor
