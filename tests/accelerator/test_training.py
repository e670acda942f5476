"""A plain loop with each setting, against one process. Two micro-batches a step, and clipping."""

import os
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_shard import DistributedFusedLamb, KernelFallbackWarning, full_state_dict, shard_optimizer
from lightning_shard.kernels import dispatch
from tests import ranks
from tests.accelerator.support import HALVES, assert_equal_weights, assert_similar_update, loss_of, reference, train
from tests.differential.models import Lamb
from tests.kernels.paths import counting_launches
from tests.simulated_device.checker import checker
from tests.training import STAGES, Block, Net, one_process, sgd, small

# A large eps keeps the size of a gradient visible in the update.
adamw = partial(torch.optim.AdamW, lr=0.01, eps=0.1)
lamb = partial(DistributedFusedLamb, lr=0.01, eps=0.1)
plain_lamb = partial(Lamb, lr=0.01, eps=0.1)
# An 8-bit moment is off by less than an eighth, up or down.
INT8_SHARE = 1 / 16


def check(stage, make_optimizer=sgd, make_model=Net, **options):
    half = HALVES.get(options.get("dtype"))
    weights = train(stage, make_model, make_optimizer, **options)
    expected = reference(make_model, plain_lamb if make_optimizer is lamb else make_optimizer, half)
    if options.get("state_dtype") == "int8":
        assert_similar_update(weights, expected, make_model(), INT8_SHARE)
    elif half is not None or "reduce_dtype" in options:
        # A master that differs in its last bit may round to another half weight.
        assert_similar_update(weights, expected, make_model(), 2 * torch.finfo(half or torch.bfloat16).eps)
    else:
        assert_equal_weights(weights, expected)
    return set(checker.collectives)


def case(stage, make_optimizer=sgd, **options):
    name = getattr(make_optimizer, "func", make_optimizer).__name__
    words = [f"stage {stage}", name, *(f"{key}={value}" for key, value in options.items())]
    return pytest.param(stage, make_optimizer, options, id=", ".join(words))


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_takes_nccls_collectives(stage):
    for collectives in ranks.run_simulated(2, check, stage):
        kinds = {each.split()[0] for each in collectives}
        assert "_reduce_scatter_base_" in kinds and "send" not in kinds
        assert ("allgather_into_tensor_coalesced_" in kinds) == (stage == 3)  # so some unit has several buckets


@pytest.mark.parametrize(
    ("stage", "make_optimizer", "options"),
    [
        case(1, adamw, dtype="bf16"),
        case(2, adamw, dtype="bf16", reduce_dtype="bf16"),
        case(3, adamw, dtype="fp16", init_scale=256.0, fuse_grad_accumulation=True),
        case(3, sgd, reshard_after_forward=False, overlap=False),
        case(3, sgd, activation_checkpointing="blocks.*"),
        case(2, sgd, offload=True),
        case(3, adamw, offload=True, dtype="bf16"),
        case(2, adamw, state_dtype="int8", dtype="bf16"),
        case(3, adamw, state_dtype="int8", offload=True),
        case(1, lamb),
        case(3, lamb, dtype="bf16"),
        case(2, lamb, offload=True),
        case(2, torch.optim.Adafactor),  # whole tensors, and so unequal shards
        case(3, torch.optim.Adafactor, offload=True),
    ],
)
def test_settings(stage, make_optimizer, options):
    ranks.run_simulated(2, check, stage, make_optimizer, **options)


@pytest.mark.parametrize(
    ("stage", "make_optimizer", "options"),
    [
        case(1, lamb, shard_size=2),
        case(3, sgd, shard_size=2, offload=True),
        case(2, sgd, shard_size=1, reduce_dtype="bf16"),
    ],
)
def test_replicas(stage, make_optimizer, options):
    ranks.run_simulated(4, check, stage, make_optimizer, partial(Net, depth=1), **options)


def skip_steps(make_optimizer, **options):
    """The update is queued before the host knows of the overflow. It must leave no trace, not even new state."""
    results = []
    for batches in ([0, 1], [None, 0, None, 1]):
        model = Net(depth=1)
        optimizer = shard_optimizer(model, make_optimizer(model.parameters()), dtype="bf16", **small(2), **options)
        for index in batches:
            factor = torch.inf if index is None and dist.get_rank() == 1 else 1.0
            (loss_of(model, dist.get_rank(), index or 0, torch.bfloat16) * factor).backward()
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Skipped an optimizer step")
                optimizer.step()
            optimizer.zero_grad()
            assert bool(optimizer.state) == (optimizer.skipped_steps != 1 or index is not None)
        assert optimizer.skipped_steps == batches.count(None)
        results.append([full_state_dict(model), optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("make_optimizer", "options"), [(adamw, {}), (adamw, {"state_dtype": "int8"}), (lamb, {})])
def test_a_skipped_step_changes_nothing(make_optimizer, options):
    ranks.run_simulated(2, skip_steps, make_optimizer, **options)


def check_with_kernels(stage, make_optimizer, **options):
    """The interpreter is slow, so the model is tiny, and the self-checks are left to tests/kernels."""
    with (
        mock.patch.dict(os.environ, LIGHTNING_SHARD_KERNELS="1"),
        mock.patch.object(dispatch.Kernel, "_check"),
        warnings.catch_warnings(),
        counting_launches() as launches,
    ):
        warnings.simplefilter("error", KernelFallbackWarning)
        check(stage, make_optimizer, partial(Net, depth=0), dtype="bf16", **options)
    return set(launches)


@pytest.mark.parametrize(
    ("stage", "make_optimizer", "options", "kernel"),
    [
        (2, adamw, {"fuse_grad_accumulation": True}, "_adamw_kernel"),
        (3, adamw, {"state_dtype": "int8"}, "_adamw_int8_kernel"),
        (1, lamb, {}, "_apply_kernel"),
    ],
)
def test_tritons_kernels(stage, make_optimizer, options, kernel):
    for launches in ranks.run_simulated(2, check_with_kernels, stage, make_optimizer, **options):
        assert {kernel, "_norms_kernel"} <= launches


def net_that_splits_evenly():
    net = Net(depth=0)
    net.blocks.append(block := Block())
    block.up = nn.Linear(12, 32)
    block.down = nn.Linear(32, 12)
    return net


def check_tensor_parallelism():
    mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("shard", "tensor_parallel"))
    expected = one_process(net_that_splits_evenly(), sgd, world=2, steps=2)
    for stage in STAGES:
        model = net_that_splits_evenly()
        parallelize_module(
            model.blocks[0], mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
        optimizer = shard_optimizer(model, sgd(model.parameters()), mesh=mesh, **small(stage))
        for step in range(2):
            loss_of(model, mesh["shard"].get_local_rank(), step).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_equal_weights(full_state_dict(model), expected)


def test_tensor_parallelism():
    ranks.run_simulated(4, check_tensor_parallelism)
