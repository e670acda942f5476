"""The order of offload's copies, with copies that arrive as late as CUDA would allow."""

import contextlib
import itertools
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from lightning_shard import DistributedFusedLamb, describe
from lightning_shard.engine.comm import streams
from lightning_shard.engine.engine import engine_of
from lightning_shard.engine.update import adam, offload
from tests.engine.side_by_side import Sharded, exactly, naming, on_ranks
from tests.training import Net, adamw, sgd


@contextlib.contextmanager
def late_copies():
    """Yields a log. A copy's target holds NaN until its own side has waited, so a missing wait shows in the result."""
    log = []

    class LateCopy:
        def __init__(self, lane, target, source, after=None):
            self.lane, self.target, self.arrived = lane, target, False
            self.values = source.clone() if after is None else after.values
            target.fill_(torch.nan)
            log.append(f"start {lane}")

        def wait(self):
            log.append(f"stream waits {self.lane}")
            if self.lane == "to device":
                self._arrive()

        def synchronize(self):
            log.append(f"host waits {self.lane}")
            self._arrive()

        def _arrive(self):
            if not self.arrived:
                self.target.copy_(self.values)
            self.arrived = True

    with mock.patch.object(streams, "Copy", LateCopy):
        yield log


def train(run):
    for step in range(2):
        with run.no_sync():
            run.backward(3 * step)
            run.backward(3 * step + 1)
        run.backward(3 * step + 2)
        run.backward(step)
        torch.nn.utils.clip_grad_norm_(run.params, 0.1)
        run.model.head.weight.data.mul_(0.5)
        run.optimizer.step()
        run.optimizer.zero_grad()
    return run.weights()


@pytest.mark.slow
@on_ranks(2)
def test_late_copies_change_no_result():
    cases = [(adamw, {"dtype": "bf16"}), (adamw, {}), (adamw, {"dtype": "bf16", "state_dtype": "int8"})]
    cases += [(sgd, {"shard_size": 1}), (sgd, {"shard_size": 1, "reduce_dtype": "bf16"})]
    cases += [(DistributedFusedLamb, {"dtype": "bf16"}), (torch.optim.Adafactor, {"dtype": "bf16"})]
    for (make_optimizer, options), stage in zip(cases, itertools.cycle((2, 3))):
        with naming(f"stage {stage} {options}"):
            expected = train(Sharded(stage, Net(depth=2), make_optimizer, **options))
            with late_copies():
                exactly(train(Sharded(stage, Net(depth=2), make_optimizer, offload=True, **options)), expected)


@pytest.mark.parametrize("shard_size", [1, 2])
@on_ranks(2)
def test_the_host_waits_for_no_copy_until_backward_has_sent_all(shard_size):
    run = Sharded(2, Net(depth=4), adamw, dtype="bf16", offload=True, shard_size=shard_size)
    engine = engine_of(run.model)
    with late_copies() as log:
        run.train(1)
        run.optimizer.zero_grad()
        log.clear()
        with run.no_sync():
            run.backward(0)
        assert log.count("start to host") == len(engine.reducer.buckets) > 4
        assert len(engine.context.in_transit) <= 2
        run.backward(1)
    last_start = max(index for index, entry in enumerate(log) if entry.startswith("start"))
    assert not any(entry.startswith("host waits") for entry in log[:last_start])


@on_ranks(2)
def test_only_plain_weights_come_down_and_each_bucket_goes_up_behind_its_update():
    run = Sharded(2, Net(depth=4), adamw, dtype="bf16", offload=True)
    buckets = engine_of(run.model).weights.buckets
    plain = sum(bucket.key.dtype == torch.float32 for bucket in buckets)
    with late_copies() as log, mock.patch.object(adam, "adamw_update", lambda *_, **__: log.append("update")):
        run.backward(0)
        log.clear()
        run.optimizer.step()
    assert 0 < log.count("start to host") == plain < len(buckets)
    steps = [entry for entry, _ in itertools.groupby(log[log.index("update") :])]
    assert steps == ["update", "start to device", "stream waits to device"] * len(buckets)


@on_ranks(1)
def test_the_start_up_line_gives_the_threads_of_an_offloaded_update():
    for offloads in (False, True):
        model = Sharded(2, Net(depth=1), adamw, offload=offloads).model
        with mock.patch.object(torch, "get_num_threads", lambda: 6):
            assert ("The update runs on 6 CPU threads per rank." in describe(model).summary) == offloads


def test_a_ranks_share_of_the_cores():
    everywhere, pinned = set(range(16)), [("a", set(range(4 * rank, 4 * rank + 4))) for rank in range(4)]
    assert offload.cores_of_a_rank([("a", everywhere)] * 4 + [("b", everywhere)] * 8, 0) == 4
    assert offload.cores_of_a_rank(pinned, 1) == 4
    assert offload.cores_of_a_rank([("a", {0, 1})] * 4, 0) == 0


@pytest.mark.parametrize(("threads", "ranks", "warns"), [(1, 2, True), (4, 2, False), (1, 8, False)])
def test_one_thread_beside_idle_cores_gets_a_warning(threads, ranks, warns):
    control = SimpleNamespace(all_gather_object=lambda own: [("a", set(range(8)))] * ranks)
    mesh = SimpleNamespace(control=control, network=SimpleNamespace(rank=0), device=torch.device("cuda"))
    with mock.patch.object(torch, "get_num_threads", lambda: threads), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        offload.warn_of_idle_cores(mesh)
    assert ["OMP_NUM_THREADS=4" in str(each.message) for each in seen] == [True] * warns
