"""The engine in a plain loop, against one process that sees all ranks' data."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

from lightning_shard import full_state_dict, shard_optimizer
from tests import ranks
from tests.marks import slow_except
from tests.training import FP32, STAGES, Net, adamw, batch, loss_of, master_weight_loop, one_process, sgd, small
from tests.transports import transport

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def train(stage, make_optimizer=sgd, steps=4, accumulate=1, before_step=None, no_sync=True, **options):
    model = Net(seed=dist.get_rank())  # all must start from rank 0's
    optimizer = shard_optimizer(model, make_optimizer(model.parameters()), **{**small(stage), **options})
    half = HALF.get(options.get("dtype"))
    for index in range(steps * accumulate):
        last = (index + 1) % accumulate == 0
        with optimizer.no_sync() if no_sync and not last else contextlib.nullcontext():
            with torch.autocast("cpu", half, enabled=half is not None):
                loss = loss_of(model, batch(dist.get_rank(), index)) / accumulate
            optimizer.scale(loss).backward()
        if last:
            if before_step is not None:
                before_step(model)
            optimizer.step()
            optimizer.zero_grad(set_to_none=index % 4 < 2)
    return full_state_dict(model)


def clip_by_norm(model):
    assert clip_grad_norm_(model.parameters(), 0.3) > 0.3


def clip_by_largest(model):
    assert clip_grad_norm_(model.parameters(), 0.05, norm_type="inf") > 0.05


def clip_by_value(model):
    clip_grad_value_(model.parameters(), 0.02)


def check_fp32(cases, stages=STAGES):
    for case in cases:
        shared = {name: case[name] for name in ("accumulate", "before_step") if name in case}
        expected = one_process(Net(), case.get("make_optimizer", sgd), dist.get_world_size(), 4, **shared)
        for stage in stages[1:] if case.get("offload") else stages:
            assert_close(train(stage, **case), expected, **FP32, msg=lambda text, at=(stage, case): f"{at}: {text}")


def through(native, check, *args):
    with transport(native):
        check(*args)


@pytest.mark.slow
@pytest.mark.parametrize("world", [1, 2, 3])
def test_fp32_equals_one_process(world):
    cases = [{}, {"make_optimizer": adamw}, {"overlap": False}, {"fuse_grad_accumulation": True}]
    cases += [{"accumulate": 3}, {"accumulate": 2, "no_sync": False}, {"bucket_size": None}]
    cases += [{"before_step": clip} for clip in (clip_by_norm, clip_by_value, clip_by_largest)]
    cases += [
        {"offload": True, "accumulate": 2, "before_step": clip_by_norm, "make_optimizer": make} for make in (sgd, adamw)
    ]
    ranks.run(world, check_fp32, cases)


@pytest.mark.slow
def test_replicas_equal_one_process():
    cases = [{"accumulate": 2, "no_sync": no_sync, "before_step": clip_by_norm} for no_sync in (True, False)]
    cases += [{"offload": True, "before_step": clip_by_value}, {"make_optimizer": adafactor}]
    ranks.run(4, check_fp32, [{**case, "shard_size": 2} for case in cases])


def adafactor(params):
    return torch.optim.Adafactor(params, lr=0.01)


@pytest.mark.slow
def test_the_collectives_of_nccl_give_the_same():
    ranks.run(3, through, True, check_fp32, [{"accumulate": 2}, {"make_optimizer": adafactor}, {"offload": True}])


@pytest.mark.slow
def test_every_element_wise_optimizer():
    optim = torch.optim
    kinds = [
        partial(cls, lr=1e-3, eps=1e-4) for cls in (optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop)
    ]
    kinds += [partial(optim.Adagrad, initial_accumulator_value=0.1), optim.Adadelta, optim.ASGD, optim.Rprop, optim.SGD]
    kinds += [partial(optim.AdamW, eps=1e-4, **{option: True}) for option in ("amsgrad", "maximize", "fused")]
    for first, stage in enumerate(STAGES):  # The update is the same at every stage.
        ranks.run(2, check_fp32, [{"make_optimizer": kind} for kind in kinds[first::3]], [stage])


def check_half(dtype):
    scaling = {"init_scale": 1024.0} if dtype == "fp16" else {}
    start = Net().state_dict()
    expected = master_weight_loop(Net(), sgd, 2, 4, HALF[dtype], scale=scaling.get("init_scale", 1.0))
    by_stage = {}
    for stage in STAGES:
        # Unfused, each gradient is rounded just as the reference's is.
        assert_close(train(stage, dtype=dtype, fuse_grad_accumulation=False, **scaling), expected, **FP32)
        for options in (
            {},
            {"reduce_dtype": "fp32"},
            {"reduce_dtype": dtype},
            {"master_grad": False},
            {"offload": stage > 1},
        ):
            result = train(stage, dtype=dtype, **options, **scaling)
            by_stage.setdefault(stage, result)
            for name, weight in result.items():
                # A few roundings a gradient, and their echo through four steps.
                change = (expected[name] - start[name]).norm()
                assert (weight - expected[name]).norm() < 4 * torch.finfo(HALF[dtype]).eps * change, (
                    stage,
                    options,
                    name,
                )
    # Stages 2 and 3 round alike, so with default options they agree far more closely than with the reference.
    assert_close(by_stage[3], by_stage[2], **FP32)


@pytest.mark.parametrize(
    ("dtype", "native"),
    slow_except([("bf16", False), ("fp16", False)], [("bf16", False), ("fp16", False), ("bf16", True)]),
)
def test_half_follows_a_master_weight_loop(dtype, native):
    ranks.run(2, through, native, check_half, dtype)
