"""Linear layers that add their gradients straight into `main_grad` give what stock ones give."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from lightning_shard import describe
from lightning_shard.engine.hooks import fused_linear
from tests.engine.side_by_side import Fused, Sharded, compare, compare_fused, exactly, on_ranks, small_net
from tests.training import STAGES, batch, loss_of


def seeded(build):
    def make():
        torch.manual_seed(0)
        return build()

    return make


def between_stock_layers(*layers):
    return nn.Sequential(nn.Linear(7, 12), *layers, nn.Linear(12, 3))


class Doubled(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight, self.bias)


class Extended(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Renamed(nn.Linear):
    pass


class Shapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        cube = self.layer(x.view(2, 2, 2, 6).transpose(0, 2)).relu_().transpose(0, 2).reshape(4, 12)
        return cube + self.layer(x[0, :6]).mean() + self.layer(x[:0, :6]).sum() + self.layer(input=x[:, 6:]).mean()


class AlsoTransposed(nn.Linear):
    def forward(self, x):
        return x @ self.weight


def tied():
    first, second, third = nn.Linear(12, 12), nn.Linear(12, 12), AlsoTransposed(12, 12)
    second.weight = third.weight = first.weight
    return between_stock_layers(first, nn.Tanh(), second, first, third)


def partly_frozen():
    model = between_stock_layers(nn.Linear(12, 12), nn.Linear(12, 12, bias=False))
    model[0].bias.requires_grad_(False), model[1].weight.requires_grad_(False)
    return model


def patched():
    layer = nn.Linear(12, 12)
    layer.forward = lambda x: F.linear(x, layer.weight).sin()
    return between_stock_layers(layer)


MODELS = {
    "tied": tied,
    "subclasses": lambda: between_stock_layers(Doubled(12, 12), Extended(12, 12), Renamed(12, 12)),
    "in-place activations": lambda: between_stock_layers(nn.ReLU(True), nn.Linear(12, 12), nn.SiLU(True)),
    "shapes": lambda: between_stock_layers(Shapes()),
    "partly frozen": partly_frozen,
    "patched": patched,
}


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [True, False])
@on_ranks(2)
def test_layers_of_all_kinds(fuse):
    for name, build in MODELS.items():
        compare_fused(lambda run: run.train(2), seeded(build), label=name, fuse_grad_accumulation=fuse)


def fused_shapes(run, loss=loss_of):
    with mock.patch.object(fused_linear, "add_weight_grad", wraps=fused_linear.add_weight_grad) as add:
        run.backward(0, loss)
    assert all(call.args[2].dtype == torch.float32 for call in add.call_args_list)
    return [tuple(call.args[2].shape) for call in add.call_args_list]


@on_ranks(2)
def test_it_is_used_for_stock_layers_alone():
    build = seeded(lambda: between_stock_layers(Doubled(12, 5), Renamed(5, 12)))
    for stage in STAGES:
        for options in ({}, {"dtype": "bf16"}, {"dtype": "bf16", "level": "O1"}, {"dtype": "fp16"}):
            assert fused_shapes(Fused(stage, build(), **options)) == [(3, 12), (12, 5), (12, 7)]
        assert fused_shapes(Fused(stage, build(), fuse_grad_accumulation=False)) == []


@on_ranks(2)
def test_by_default_the_layers_work_decides():
    build = seeded(lambda: nn.Sequential(nn.Linear(7, 256), nn.Linear(256, 128), nn.Linear(128, 3)))

    def with_rows(count):
        return lambda model, data: model(data[0].repeat(count // 4, 1)).square().mean()

    for stage in STAGES:
        run = Sharded(stage, build())
        assert list(describe(run.model).unfused) == ["0", "2"]
        assert fused_shapes(run, with_rows(64)) == [(128, 256)]
        assert fused_shapes(run, with_rows(60)) == []
    compare(lambda run: [run.train(1, loss=with_rows(count)) for count in (64, 4, 64)], build)


@on_ranks(2)
def test_half_gradients_are_those_of_stock_layers_but_for_a_rounding():
    def gradients(stage, fuse, **options):
        run = Fused(stage, seeded(tied)(), dtype="bf16", fuse_grad_accumulation=fuse, **options)
        run.backward(0)
        return [param.grad.clone() for param in run.params if param.grad is not None]

    for stage in STAGES:
        for level in ("O1", "O2"):
            for on, off in zip(gradients(stage, True, level=level), gradients(stage, False, level=level), strict=True):
                assert (on - off).norm() <= torch.finfo(torch.bfloat16).eps * off.norm()


@pytest.mark.parametrize("fuse", [True, False])
@on_ranks(2)
def test_gradient_hooks_see_and_change_the_ranks_own_gradient(fuse):
    def script(run):
        seen, rank_is_ours = [], [True]

        def halve(grad):
            seen.extend([grad * (1 if run.sharded else 2)] * rank_is_ours[0])
            return grad / 2

        def work(rank, share):
            rank_is_ours[0] = rank == dist.get_rank()
            (loss_of(run.model, batch(rank, 0)) * share).backward()

        run.train(1)
        run.optimizer.zero_grad()
        with run.model.stem.weight.register_hook(halve), run.model.head.bias.register_hook(halve):
            run.on_each_rank(work)
        run.optimizer.step()
        run.train(1)
        assert len(seen) == 2
        return seen

    compare_fused(script, fuse_grad_accumulation=fuse)


@pytest.mark.parametrize("early", [True, False], ids=["before sharding", "after sharding"])
@on_ranks(2)
def test_post_accumulate_hooks_see_and_change_the_ranks_own_gradient(early):
    def mask(param):
        param.grad[0] = 0

    def hook_into(model):
        for param in (model.stem.weight, model.head.bias):
            param.register_post_accumulate_grad_hook(mask)
        return model

    def script(run):
        if not early:
            hook_into(run.model)
        return run.train(2, lambda run: run.model.stem.weight.grad.clone())

    for fuse in (True, False):
        compare_fused(script, lambda: hook_into(small_net()) if early else small_net(), fuse_grad_accumulation=fuse)


@on_ranks(2)
def test_module_hooks():
    def script(run):
        run.model.head.register_forward_hook(lambda module, args, out: out.mul_(2))
        run.model.blocks[0].up.register_full_backward_hook(lambda module, into, out: (into[0] / 2,))
        run.train(2)

    compare_fused(script)


@on_ranks(2)
def test_copies_of_a_layer_compute_with_their_own_weights():
    for stage in STAGES:
        run = Fused(stage)
        for layer in (copy.deepcopy(run.model.stem), pickle.loads(pickle.dumps(run.model.stem))):
            layer(torch.ones(2, 7)).sum().backward()
            exactly(layer.weight.grad, torch.full((12, 7), 2.0))
        assert run.model.stem.weight.grad is None


@on_ranks(2)
def test_conv1d_of_transformers():
    from transformers.pytorch_utils import Conv1D  # slow, so only where it is needed

    build = seeded(lambda: nn.Sequential(Conv1D(12, 7), nn.ReLU(True), Conv1D(12, 12), Conv1D(3, 12)))

    def with_a_probe(model, data):
        loss = loss_of(model, data)
        return loss * (1 + torch.autograd.grad(loss, model[2].weight, retain_graph=True)[0][0].sum())

    for fuse in (True, False):
        compare_fused(lambda run: run.train(loss=with_a_probe), build, fuse_grad_accumulation=fuse)
    for stage in STAGES:
        assert fused_shapes(Fused(stage, build(), dtype="bf16")) == [(3, 12), (12, 12), (12, 7)]
