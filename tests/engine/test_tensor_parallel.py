"""A 2x2 mesh of shards and tensor-parallel ranks, against one process."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from lightning_shard import DistributedFusedLamb, full_state_dict, gathered, shard_optimizer
from lightning_shard.engine.grads.tensor_parallel import differing
from tests import ranks
from tests.training import STAGES, Module, Net, adamw, batch, loss_of, one_process, sgd, small, strategy, trainer

MESH = {"rtol": 1e-5, "atol": 1e-7}
lamb = partial(DistributedFusedLamb, lr=0.01, eps=1e-3, max_grad_norm=0.3)


def build():
    model = Net()
    for block in model.blocks:  # torch's row-wise style needs an even split
        block.up, block.down = torch.nn.Linear(12, 10), torch.nn.Linear(10, 12)
    return model


def parallelize(model, mesh):
    for block in model.blocks[:2]:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    plan = {"norm": SequenceParallel(sequence_dim=0), "up": ColwiseParallel(input_layouts=Shard(0))}
    parallelize_module(model.blocks[2], mesh, {**plan, "down": RowwiseParallel()})
    model.blocks[2].norm.register_forward_pre_hook(lambda _, args: Split.apply(args[0], mesh), prepend=True)
    parallelize_module(model.head, mesh, ColwiseParallel(output_layouts=Replicate()))  # 3 rows on 2 ranks
    return model


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mesh):
        ctx.mesh = mesh
        return x.chunk(2)[mesh.get_local_rank()].clone()

    @staticmethod
    def backward(ctx, grad):
        parts = [torch.empty_like(grad) for _ in range(2)]
        dist.all_gather(parts, grad.contiguous(), group=ctx.mesh.get_group())
        return torch.cat(parts), None


def clip(model):
    assert clip_grad_norm_(model.parameters(), 0.3) > 0.3


def train(mesh, stage, make_optimizer, before_step=None, **options):
    model = parallelize(build(), mesh["tensor_parallel"])
    optimizer = shard_optimizer(model, make_optimizer(model.parameters()), mesh=mesh, **small(stage), **options)
    for step in range(5):
        with torch.autocast("cpu", enabled="dtype" in options):
            loss = loss_of(model, batch(dist.get_rank() // 2, step))
        loss.backward()
        if before_step is not None:
            before_step(model)
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def check_plain_loop():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor_parallel"))
    for make_optimizer, before_step, stages in ((adamw, None, [2]), (sgd, clip, STAGES), (lamb, None, [1, 3])):
        expected = one_process(build(), make_optimizer, 2, 5, before_step=before_step)
        for stage in stages:
            model, optimizer = train(mesh, stage, make_optimizer, before_step)
            assert_close(full_state_dict(model), expected, **MESH)
    assert optimizer.state_dict()["state"][4]["exp_avg"].shape == (10, 12)
    model.load_state_dict(build().state_dict())
    with gathered(model):
        assert torch.equal(model.head.weight.full_tensor(), build().head.weight)

    start, expected = build().state_dict(), one_process(build(), sgd, 2, 5)
    for stage in STAGES:
        for name, weight in full_state_dict(train(mesh, stage, sgd, dtype="bf16", offload=stage == 3)[0]).items():
            assert (weight - expected[name]).norm() < 8 * 2**-7 * (expected[name] - start[name]).norm(), name

    def overflow_on_one_rank(model):
        if dist.get_rank() == 3:
            max(model.blocks.parameters(), key=lambda param: len(param.main_grad)).main_grad[0] = torch.inf

    model, optimizer = train(mesh, 2, sgd, overflow_on_one_rank)
    assert optimizer.skipped_steps == 5
    assert_close(full_state_dict(model), start, rtol=0, atol=0)

    with pytest.raises(ValueError, match=r"blocks\.0\.up\.weight needs whole tensors"):
        train(mesh, 2, torch.optim.Adafactor)


@pytest.mark.slow
def test_plain_loop():
    ranks.run(4, check_plain_loop, limit=120)


class Parallel(Module):
    def configure_model(self):
        if self.trainer.strategy.engine is None:
            parallelize(self.net, self.device_mesh["tensor_parallel"])


def check_trainer():
    expected = one_process(build(), sgd, 2, 3, before_step=clip)
    data = [batch(rank, step) for step in range(3) for rank in range(2)]
    for stage in STAGES:
        module = Parallel(build())
        fit = trainer(strategy(stage, tensor_parallel_size=2), gradient_clip_val=0.3)
        sampler = torch.utils.data.DistributedSampler(data, shuffle=False, **fit.distributed_sampler_kwargs)
        fit.fit(module, torch.utils.data.DataLoader(data, batch_size=None, sampler=sampler))
        assert_close(full_state_dict(module.net), expected, **MESH)


def test_trainer_gives_a_tensor_parallel_group_the_same_data():
    ranks.run(4, check_trainer)


class PerHead(torch.nn.Module):
    """All heads share one norm, as in Qwen3. The output starts at zero, so the first step gives it no gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.up, self.down = torch.nn.Linear(7, 4), torch.nn.Linear(4, 8), torch.nn.Linear(8, 3)
        self.norm = torch.nn.RMSNorm(2)
        torch.nn.init.zeros_(self.down.weight)

    def forward(self, x):
        return self.down(self.norm(self.up(self.stem(x)).unflatten(1, (-1, 2))).flatten(1))


def summed(grad):
    dist.all_reduce(total := grad.clone())
    return total


def train_per_head(stage, is_summed):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("shard", "tensor_parallel"))
    model = parallelize_module(PerHead(), mesh["tensor_parallel"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if is_summed:
        model.norm.weight.register_hook(summed)
    optimizer = shard_optimizer(model, sgd(model.parameters()), mesh=mesh, offload=stage == 2, **small(stage))
    for index in range(6):
        (loss_of(model, batch(0, index)) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return full_state_dict(model)


def check_per_head():
    for stage in STAGES:
        assert_close(train_per_head(stage, is_summed=True), one_process(PerHead(), sgd, 1, 3, accumulate=2), **MESH)
        with pytest.raises(RuntimeError, match=r"different gradients .* not split \(norm\.weight\)"):
            train_per_head(stage, is_summed=False)


def test_a_parameter_that_sees_only_its_ranks_heads_is_refused_until_its_gradient_is_summed():
    ranks.run(2, check_per_head)


def test_the_rounding_of_kernels_that_are_not_deterministic_is_no_difference():
    first = {"weight": [1.0, -2.0], "zero in theory": [1e-4, 2e-4], "overflowed": [math.inf, 1.0], "half": [0.3, 0.1]}
    second = {"weight": [1.001, -2.0], "zero in theory": [-3e-4, 0.0], "overflowed": [1.0, 1.0], "half": [0.1, 0.2]}
    assert differing([[first, second]]) == ["half"]
