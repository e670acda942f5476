"""Both formats on S3's real protocol: what goes over the wire, and what a crash leaves."""

import os
import signal
from unittest import mock

import pytest
import s3fs
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from safetensors.torch import load

from lightning_shard import CheckpointError, GroupShardedStrategy
from lightning_shard.checkpoint import files, ranges
from lightning_shard.checkpoint.full import save_full
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.checkpoint.sharded_writer import save_sharded
from lightning_shard.cli import main
from lightning_shard.values import announced
from tests import ranks
from tests.checkpoint import s3
from tests.checkpoint.models import EPOCH, FORMATS, Everything, Witness, fit, last_in
from tests.checkpoint.support import assert_same, cut, cut_sample, sample
from tests.checkpoint.test_trainer import Scored
from tests.training import Module, Net, adamw, batches, loader, trainer

pytestmark = pytest.mark.xdist_group("s3")
MIB = 2**20


@pytest.fixture(scope="module")
def running():
    with s3.server() as found:
        yield found


@pytest.fixture
def endpoint(running):
    return running[0]


@pytest.fixture
def requests(running):
    running[1].clear()
    return running[1]


def test_a_full_checkpoint_is_uploaded_once_in_parts_that_grow_with_it(requests):
    checkpoint = {"state_dict": {str(key): torch.full((MIB // 4,), float(key)) for key in range(18)}}
    with mock.patch.multiple(files, _PART_BYTES=5 * MIB, _MOST_PARTS=2):
        save_full(checkpoint, f"{s3.BUCKET}/once.ckpt")
    uploads = [request for request in requests if "partNumber" in request.query]
    assert 1 < len(uploads) <= 3 and 18 * MIB < sum(request.received for request in requests) < 19 * MIB
    assert {request.path for request in uploads} == {"/checkpoints/once.ckpt"}
    assert not any(request.is_copy for request in requests)
    assert_same(load_checkpoint(f"{s3.BUCKET}/once.ckpt"), checkpoint)


def test_a_failed_upload_leaves_the_earlier_file_and_no_parts(endpoint):
    save_full(sample(1), url := f"{s3.BUCKET}/failed.ckpt")
    with pytest.raises(Exception, match="pickle"):
        save_full({**sample(2), "hook": lambda: None}, url)
    upload = files.replacing(files.Location.of(url))
    with pytest.raises(KeyboardInterrupt), mock.patch.object(files, "_PART_BYTES", 5 * MIB), upload as stream:
        stream.write(bytes(6 * MIB))
        raise KeyboardInterrupt
    assert_same(load_checkpoint(url), sample(1))
    assert not [each for each in s3.connect(endpoint).list_multipart_uploads("checkpoints") if "failed" in each["Key"]]


def test_either_format_replaces_either_and_is_exported(endpoint):
    url = f"{s3.BUCKET}/formats/läst=0.5.ckpt"
    for step, kind in enumerate(["full", "sharded", "full"]):
        save_full(sample(step), url) if kind == "full" else save_sharded(cut_sample(step), url)
        assert_same(load_checkpoint(url), sample(step))
        assert len(s3.connect(endpoint).ls(url, refresh=True)) == (1 if kind == "full" else 3)
        assert main(["export", url, f"{s3.BUCKET}/formats/out", "--overwrite"]) == 0
        exported = load(s3.connect(endpoint).cat(f"{s3.BUCKET}/formats/out/model.safetensors"))
        assert_same(exported["columns"], sample(step)["state_dict"]["columns"])
    old = load_checkpoint(url)["state_dict"]["columns"]
    save_full(sample(9), url)
    with pytest.raises(CheckpointError, match="replaced while it was in use"):
        old.whole()


def test_announced_boxes_come_a_window_at_a_time(requests):
    weights = {str(key): torch.randn(64, 64) for key in range(12)}
    save_sharded({"state_dict": {key: cut(value) for key, value in weights.items()}}, f"{s3.BUCKET}/windows.ckpt")
    stored = load_checkpoint(f"{s3.BUCKET}/windows.ckpt")["state_dict"]
    requests.clear()
    boxes = [(value, (0, 0), value.shape) for value in stored.values()]
    with mock.patch.object(ranges, "WINDOW_BYTES", 4 * 64 * 64 * 4), announced(boxes, "Loading"):
        assert_same(stored, weights)
    assert len(requests) == 3
    assert_same(stored["3"].read((31, 5), (2, 7)), weights["3"][31:33, 5:12])


def wide(seed=0):
    return Module(Net(seed, width=128, depth=8), adamw)


def fit_wide(module, plan, epochs, ckpt_path=None, **hooks):
    plan = GroupShardedStrategy(dtype="bf16", **plan)
    runner = trainer(plan, max_epochs=epochs, callbacks=[witness := Witness(), LambdaCallback(**hooks)])
    runner.fit(module, loader(batches(1)), ckpt_path=ckpt_path)
    return witness


PLANS = {"same": {"stage": 3, "persist_below": 1000}, "other": {"stage": 2}}


def _save_and_resume(endpoint, kind):
    url, plan = f"{s3.BUCKET}/counted-{kind}.ckpt", {**PLANS["same"], "checkpoint_format": kind}
    s3.connect(endpoint)
    saved = fit_wide(wide(), plan, 1, on_train_end=lambda runner, _: runner.save_checkpoint(url))
    for name, plan in PLANS.items():
        s3.connect(endpoint, f"{name}-{dist.get_rank()}")
        with torch.device("meta"):
            module = wide(1)
        assert_same(fit_wide(module, plan, 2, url).start, saved.end)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_each_rank_reads_its_share_in_a_few_requests(endpoint, requests, kind):
    ranks.run(3, _save_and_resume, endpoint, kind, env=s3.ENVIRONMENT)
    params = list(wide().parameters())
    state = 12 * sum(param.numel() for param in params)
    for name in PLANS:
        for rank in range(3):
            own = [request for request in requests if request.user == f"{name}-{rank}"]
            # A third with the index. To verify, also a third of a full file, or the records of which it needs a part.
            least, most = (0.66, 0.75) if kind == "full" else (0.33, 0.42 if name == "same" else 0.46)
            assert least * state < sum(request.sent for request in own) < most * state
            if (kind, name) == ("sharded", "same"):  # the outline, the steps, the weights and the moments
                assert len([request for request in own if request.path.endswith(".distcp")]) == 4
                assert len(own) < 16
            assert len(own) < 2 * len(params)  # Each has four tensors, and a large one is in three chunks.


def _best_after_a_stale_listing(endpoint):
    store = s3.connect(endpoint)
    for kind in FORMATS:
        folder, plan = f"{s3.BUCKET}/stale-{kind}", {"stage": 2, "checkpoint_format": kind}

        def keeper(folder=folder):
            return ModelCheckpoint(folder, "{epoch}", monitor="score", save_last=True)

        store.pipe(f"{folder}/notes.txt", b"mine")
        store.ls(folder)
        runner = fit(module := Scored(), plan, epochs=2, callbacks=[keeper()])
        module.counter.calls = 0
        runner.test(module, loader(batches(1)), ckpt_path="best", verbose=False)
        assert module.calls_at_test == 2 * EPOCH
        store.pipe(f"{folder}/last-v1.ckpt/lightning_shard.json", b"a newer save that was cut short")
        resumed = fit(Scored(1), plan, epochs=3, callbacks=[keeper()], ckpt_path="last")
        assert_same(resumed.witness.start["optimizer"], runner.witness.end["optimizer"])


@pytest.mark.slow
def test_best_and_last_are_found_whatever_was_listed_before(endpoint):
    ranks.run(2, _best_after_a_stale_listing, endpoint, env=s3.ENVIRONMENT)


def _killed_in_the_second_save(endpoint, kind):
    def arm(runner, module):
        if runner.current_epoch == 1 and runner.global_rank == (0 if kind == "full" else 1):
            s3fs.S3File.commit = lambda file: os.kill(os.getpid(), signal.SIGKILL)  # after it has sent its parts

    s3.connect(endpoint)
    callbacks = [LambdaCallback(on_train_epoch_start=arm), last_in(f"{s3.BUCKET}/killed-{kind}")]
    fit(Everything(), {"stage": 3, "checkpoint_format": kind}, epochs=3, callbacks=callbacks)


def _resume_from_last(endpoint, kind):
    s3.connect(endpoint)
    plan, keeper = {"stage": 2, "checkpoint_format": kind}, last_in(f"{s3.BUCKET}/killed-{kind}")
    return fit(Everything(1), plan, 2, "last", [keeper]).witness.start["weights"]["counter._extra_state"]["calls"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_a_rank_killed_in_mid_save_leaves_the_previous_checkpoint(endpoint, kind):
    failures = ranks.outcomes(2, _killed_in_the_second_save, endpoint, kind, env=s3.ENVIRONMENT)
    assert sorted(failure.kind for failure in failures) == ["RankFailure", "died"], failures
    assert ranks.run(1, _resume_from_last, endpoint, kind, env=s3.ENVIRONMENT) == [EPOCH]
    store = s3.connect(endpoint)
    store.invalidate_cache()
    assert len(store.find(f"{s3.BUCKET}/killed-{kind}")) == (1 if kind == "full" else 3)
