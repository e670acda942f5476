"""On a disk too, each rank reads only its piece of a meta model's weights. Rank 0 shows the progress of long work."""

import contextlib
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

from lightning_shard import full_state_dict, load_pretrained, progress, record_init, shard_optimizer, values
from lightning_shard.cli import main
from tests import ranks
from tests.checkpoint.models import FORMATS, Everything, fit, last_in
from tests.checkpoint.support import assert_same, exchange
from tests.checkpoint.test_resume import TensorParallel
from tests.training import Module, Net, adamw, batches, loader, small, strategy, trainer


@contextlib.contextmanager
def elements_read():
    """Of stored values, and of whatever is read in boxes."""
    counts = []
    with mock.patch.object(values, "count_as_read", lambda box: counts.append(box.numel())):
        yield counts


def _pretrained(path):
    expected, rank = Net(5, width=64).state_dict(), dist.get_rank()
    for stage, loaders in ((1, (0, 1, 2)), (3, (0, 1, 2)), (3, (0,))):
        with torch.device("meta"), record_init():
            net = Net(width=64)
        with elements_read() as counts:
            if rank in loaders:
                load_pretrained(net, path, strict=False)
            shard_optimizer(net, adamw(net.parameters()), dtype="bf16", **{**small(stage), "bucket_size": 20_000})
        weights = full_state_dict(net)
        assert weights.pop("head.weight").std() > 0.01  # The file lacks it, and it shares a bucket with others.
        assert_same(dict(weights), {key: expected[key] for key in weights})
        share = sum(counts) / sum(value.numel() for value in weights.values())
        assert share == pytest.approx((rank in loaders) / len(loaders), abs=0.03)


def test_each_rank_reads_its_piece_of_pretrained_weights_unless_only_rank_0_loads_them(tmp_path):
    weights = Net(5, width=64).state_dict()
    del weights["head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    ranks.run(3, _pretrained, tmp_path)


def _half_model_resumes():
    for kind in FORMATS:
        runner = trainer(strategy(2, dtype="bf16", checkpoint_format=kind))
        runner.fit(saved := Module(Net(width=64), adamw), loader(batches(1)))
        runner.save_checkpoint(kind)
        with torch.device("meta"):
            module = Module(Net(width=64), adamw).bfloat16()
        with elements_read() as counts:
            trainer(strategy(1, dtype="bf16")).fit(module, loader(batches(1)), ckpt_path=kind)
        assert_same(full_state_dict(module), saved.state_dict())
        weights_and_moments = 3 * sum(param.numel() for param in saved.parameters())
        assert sum(counts) / weights_and_moments == pytest.approx(1 / 2, abs=0.03)


def test_a_half_model_on_the_meta_device_reads_its_piece_of_the_masters_once():
    ranks.run(2, _half_model_resumes)


def _on_meshes():
    for kind, mesh in zip(FORMATS, ({"shard_size": 2}, {"tensor_parallel_size": 2}), strict=True):
        saved = fit(Everything(), {"stage": 3, "checkpoint_format": kind}, callbacks=[last_in(kind)]).witness.end
        saved = exchange(saved)[0]  # Its buffers are the ones in the checkpoint.
        with torch.device("meta"):
            module = (TensorParallel if "tensor_parallel_size" in mesh else Everything)(1)
        assert_same(fit(module, {"stage": 2, **mesh}, 2, f"{kind}/last.ckpt").witness.start, saved)


@pytest.mark.slow
def test_pieces_reach_replicas_and_tensor_parallel_ranks():
    ranks.run(4, _on_meshes)


def _shown(quiet_seconds):
    with mock.patch.object(progress, "QUIET_SECONDS", quiet_seconds), contextlib.redirect_stderr(text := io.StringIO()):
        for kind in FORMATS:
            plan = {"stage": 3, "checkpoint_format": kind}
            fit(Everything(), plan, callbacks=[last_in(f"{kind}-{quiet_seconds}")])
        with torch.device("meta"):
            module = Everything()
        fit(module, plan, 2, path := f"{kind}-{quiet_seconds}/last.ckpt")
        if dist.get_rank() == 0:
            assert main(["export", path, f"out-{quiet_seconds}"]) == 0
    return text.getvalue()


def _long_and_short():
    return _shown(0), _shown(1000)


@pytest.mark.slow
def test_rank_0_shows_the_progress_of_long_work():
    (long, short), others = ranks.run(2, _long_and_short)
    for work in ("Saving last.ckpt", "Loading the weights", "Loading the optimizer's state", "Exporting"):
        assert f"{work}: 100%" in long
    assert not any("%|" in text for text in (short, *others))
