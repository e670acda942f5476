"""Loading compares what it reads with the checksums, and the ranks share that work."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_shard import CheckpointError
from lightning_shard.checkpoint import checksums
from lightning_shard.checkpoint.checksums import Share
from lightning_shard.checkpoint.full import save_full
from lightning_shard.checkpoint.loading import agreed_share, load_checkpoint
from lightning_shard.checkpoint.matching import check_state
from lightning_shard.checkpoint.sharded_writer import save_sharded
from tests import ranks
from tests.checkpoint.models import FORMATS, Everything, fit, last_in
from tests.checkpoint.support import assert_same, cut, cut_sample, exchange, sample
from tests.marks import READS_OLD_FILES_SAFELY


def save(kind, weights, path):
    if kind == "full":
        save_full({"state_dict": weights}, path)
    else:
        save_sharded({"state_dict": {key: cut(value) for key, value in weights.items()}}, path)


def flip(path, values):
    """Changes one bit of these values, in whichever file of the checkpoint holds them. Returns that file."""
    wanted = values.numpy().tobytes()
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        data = bytearray(file.read_bytes())
        if (at := data.find(wanted)) >= 0:
            data[at] ^= 1
            file.write_bytes(data)
            return file
    raise LookupError(f"{path} does not hold {values}")


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("scheme", ["", "bucket://"])
def test_each_changed_value_is_found_by_exactly_one_share(tmp_path, kind, scheme):
    weights = {str(key): torch.randn(size) for key, size in enumerate([8, 3000, 100, 2100])}
    path = tmp_path / "myarchive.ckpt"
    with mock.patch.object(checksums, "_BLOCK_BYTES", 4099):  # Blocks then end within elements.
        for value in weights.values():
            for damaged in (value[:2], value[-2:]):
                save(kind, weights, path)
                assert_same(load_checkpoint(f"{scheme}{path}")["state_dict"], weights)
                file = flip(path, damaged)
                found = []
                for part in range(3):
                    try:
                        load_checkpoint(f"{scheme}{path}", share=Share(part, 3))
                    except CheckpointError as error:
                        found.append(str(error))
                assert len(found) == 1 and f"{file.name} is damaged" in found[0]


def test_a_remote_folder_verifies_each_record_that_a_read_touches(tmp_path):
    weights = {"good": torch.randn(40), "bad": torch.randn(40)}
    save("sharded", weights, tmp_path / "a.ckpt")
    file = flip(tmp_path / "a.ckpt", weights["bad"][18:20])
    stored = load_checkpoint(f"bucket://{tmp_path}/a.ckpt")["state_dict"]
    assert_same(stored["good"].read((3,), (20,)), weights["good"][3:23])
    for size in (2, 40, 2):  # a part of the damaged record, and all of it
        with pytest.raises(CheckpointError, match=f"{file.name} is damaged"):
            stored["bad"].read((0,), (size,))


def test_torchs_own_file_is_verified_whatever_its_name(tmp_path):
    for name in ("myarchive.ckpt", "data.ckpt", "größte" * 20):
        torch.save(checkpoint := {"w": torch.randn(50), "none": torch.ones(0)}, tmp_path / name)
        assert_same(load_checkpoint(tmp_path / name), checkpoint)
        flip(tmp_path / name, checkpoint["w"][-2:])
        with pytest.raises(CheckpointError, match="does not match its checksum"):
            load_checkpoint(tmp_path / name)


def test_files_without_checksums_still_open(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        save_full(sample(), tmp_path / "full")
        save_sharded(cut_sample(), tmp_path / "sharded")
    torch.save(sample(), tmp_path / "old", _use_new_zipfile_serialization=False)
    for name in ("full", "sharded", "old"):
        assert_same(load_checkpoint(tmp_path / name, weights_only=name != "old" or READS_OLD_FILES_SAFELY), sample())


def _resume_from_damaged(kind):
    rank, path = dist.get_rank(), Path("last.ckpt")
    end = fit(Everything(), {"stage": 3, "checkpoint_format": kind}, callbacks=[last_in(".")]).witness.end
    assert agreed_share(path, rank, exchange) == (rank, 2)
    (shutil.copy if kind == "full" else shutil.copytree)(path, f"copy-{rank}")
    assert agreed_share(f"copy-{rank}", rank, exchange) == (0, 1)
    if rank == 0:
        largest = max((state["exp_avg_sq"] for state in end["optimizer"]["state"].values()), key=torch.numel)
        flip(path, largest.flatten()[-1:])
    dist.barrier()
    module = Everything(1)
    before = {key: value.clone() for key, value in module.named_parameters()}
    with pytest.raises(CheckpointError, match=r"last\.ckpt\S* is damaged: the tensor at byte"):
        fit(module, {"stage": 2}, 2, path)
    assert_same(dict(module.named_parameters()), before)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_changed_moment_stops_every_rank_before_any_weight_changes(kind):
    ranks.run(2, _resume_from_damaged, kind)


def _resume_without_a_moment():
    module = Everything()
    module.on_save_checkpoint = lambda checkpoint: checkpoint["optimizer_states"][0]["state"][1].pop("exp_avg_sq")
    fit(module, {"stage": 2}, callbacks=[last_in(os.getcwd())])
    with pytest.raises(CheckpointError, match=r"last\.ckpt lacks exp_avg_sq in AdamW's state of parameter 1"):
        fit(Everything(), {"stage": 2}, 2, "last.ckpt")


def test_a_missing_moment_is_refused_before_training():
    ranks.run(1, _resume_without_a_moment)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adafactor, torch.optim.RMSprop, torch.optim.NAdam])
def test_each_entry_of_a_stock_optimizer_is_due_unless_the_parameter_was_never_stepped(kind):
    params = [torch.ones(shape, requires_grad=True) for shape in [(2, 2), (2, 3), (2,), (3,), (4,)]]
    optimizer = kind(params, **({"amsgrad": True} if kind is torch.optim.Adam else {}))
    sum(param.sum() for param in params[:-1]).backward()
    optimizer.step()
    saved = optimizer.state_dict()
    check_state(optimizer, saved, "a.ckpt")
    for index, state in saved["state"].items():
        for key in state:
            table = {**saved["state"], index: {other: state[other] for other in state if other != key}}
            with pytest.raises(CheckpointError, match=rf"a\.ckpt lacks {key} in .* parameter {index}"):
                check_state(optimizer, {**saved, "state": table}, "a.ckpt")
