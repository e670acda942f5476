"""What a steady step costs the host, counted in Python calls and in operations: on a GPU each of those is a launch."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.testing import assert_close

from benchmarks.calls import CallCounter
from benchmarks.host import BUCKETS, PERSIST_BELOW
from benchmarks.workload import ADAMW, MAX_GRAD_NORM, H
from lightning_shard import shard_optimizer
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.kernels.dispatch import KERNELS
from tests.engine.side_by_side import Sharded, compare, on_ranks
from tests.kernels.paths import counting_launches, interpreted
from tests.training import STAGES, Net, adamw


class Loop:
    """The host benchmark's plain loop."""

    def __init__(self, workload, buckets, **options):
        self.model, self.tokens = workload.build(), workload.batch(0, 0)
        self.params = list(self.model.parameters())
        optimizer, size = torch.optim.AdamW(self.params, **ADAMW), sum(param.numel() for param in self.params)
        self.optimizer = shard_optimizer(self.model, optimizer, dtype="bf16", bucket_size=size // buckets, **options)

    def step(self, micro_batches=1):
        for _ in range(micro_batches):
            with torch.autocast("cpu", torch.bfloat16):
                loss = self.model(self.tokens)
            loss.backward()
        clip_grad_norm_(self.params, MAX_GRAD_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def python_calls(self, micro_batches=1):
        """Of a steady step: the first makes the plans, and the garbage collector's callbacks may run in any."""
        counts = []
        for _ in range(4):
            counter = CallCounter()
            self.step(micro_batches)
            counts.append(counter.finish())
        assert self.optimizer.skipped_steps == 0
        return min(counts)


@pytest.mark.parametrize(
    ("options", "limit"),
    [({"stage": 1}, 2950), ({"stage": 2}, 2950), ({"stage": 3, "persist_below": PERSIST_BELOW}, 4800)],
    ids=["stage 1", "stage 2", "stage 3"],
)
@on_ranks(2, fresh=True)
def test_python_calls_of_workload_h(options, limit):
    """On two ranks, since one has no rounds and sends nothing."""
    assert Loop(H, BUCKETS, **options).python_calls() <= limit


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2])
@on_ranks(1, fresh=True)
def test_launches_on_the_cuda_path_go_by_bucket_whatever_its_size(stage):
    from triton.runtime.jit import JITFunction

    def launch(kernel, *args, **kwargs):
        """The interpreter would take minutes. Only the norms need a value, or the step is skipped."""
        if kernel.fn.__name__ == "_sum_by_piece_kernel":
            for arg in args:
                if isinstance(arg, torch.Tensor) and arg.is_floating_point():
                    arg.zero_()

    def cost(**size):
        loop = Loop(replace(H, **size), buckets=1, stage=stage, fuse_grad_accumulation=False)
        with mock.patch.object(JITFunction, "run", launch):
            calls = loop.python_calls(micro_batches=2)
            with counting_launches() as launches, torch.profiler.profile() as profile:
                loop.step(micro_batches=2)
        multi_tensor = [event.name for event in profile.events() if event.name.startswith("aten::_foreach")]
        return calls, Counter(launches + multi_tensor)

    KERNELS["weight_grad"].dtypes = ()  # cuBLAS has no interpreter.
    with interpreted():
        (calls, launches), deep, wide = cost(layers=2), cost(layers=8), cost(layers=2, width=512)  # 6M elements
    assert wide[0] <= calls and wide[1] == deep[1] == launches
    # The norms' fp32 weights have a bucket of their own, so there are two.
    assert launches["_adamw_kernel"] == 2 and launches["_accumulate_kernel"] == (stage == 1) and launches.total() <= 13


def ops_of_clipping(stage, depth):
    run = Sharded(stage, Net(depth=depth), adamw, dtype="bf16")
    run.train(1)
    run.backward(1)
    with torch.profiler.profile() as profile:
        clip_grad_norm_(run.params, 0.1)
    arithmetic = ("aten::sqrt", "aten::mul", "aten::mul_", "aten::abs_", "aten::linalg_vector_norm")
    return sum(event.name in arithmetic for event in profile.events())


@on_ranks(2)
def test_clipping_takes_no_more_operations_for_more_tensors():
    for stage in STAGES:
        assert 0 < ops_of_clipping(stage, 1) == ops_of_clipping(stage, 4)


@on_ranks(2)
def test_norms_of_a_list_follow_its_order_and_each_tensors_scaling():
    def between(run):
        grads = [param.grad for param in run.params]
        grads[0].mul_(-3), grads[4].div_(2), grads[5].clamp_(-0.01, 0.01)
        chosen = [*grads[::-2], *grads[:5]]
        norms = torch.stack(torch._foreach_norm(chosen))
        assert_close(norms, torch.stack([grad.norm() for grad in chosen]))
        return norms, get_total_norm([*chosen, torch.ones(2)]), clip_grad_norm_(run.params[2:], 0.1, 1.0)

    compare(lambda run: run.train(2, between))


def test_the_default_bucket_is_a_bounded_share_of_the_model():
    limits = [Settings().bucket_limit(8, elements) for elements in (10**6, 160 * 10**6, 10**10)]
    assert limits == [2**21, 10**7, 2**25]
    assert Settings().bucket_limit(4096, 10**10) == 2**28
    assert Settings(bucket_size=5).bucket_limit(4096, 10**10) == 5


@on_ranks(2)
def test_a_transfer_that_outlasts_the_profiler_has_no_record_there():
    """gloo would write to it after it has been freed."""
    for stage in (2, 3):
        run = Sharded(stage, Net(depth=3), adamw, dtype="bf16")
        run.train(3)
        with torch.profiler.profile() as profile:
            run.train(1)
        gathers = [event for event in profile.events() if event.name.startswith("lightning_shard::gather")]
        assert gathers and not any(event.cpu_children for event in gathers)
        assert "aten::addmm" in {event.name for event in profile.events()}
