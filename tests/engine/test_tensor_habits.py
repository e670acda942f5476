"""Less usual things that programs do with a weight give what they give with an ordinary one, under autocast."""

import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from lightning_shard import RanksDiverged
from tests import ranks
from tests.engine.side_by_side import Ordinary, Sharded, naming, on_ranks, small_net
from tests.marks import needs_torchscript
from tests.training import STAGES, batch, loss_of, sgd

X = batch(0, 9)[0]


def in_bf16(model, data):
    with torch.autocast("cpu", cache_enabled=False):
        return loss_of(model, data)


def train(run, steps=1):
    run.train(steps, loss=in_bf16)


def old_values_put_back(run):
    old = [param.data for param in run.params]
    for param in run.params:
        param.data = param.data.clone()
    train(run, 2)
    for param, values in zip(run.params, old, strict=True):
        param.data = values


def two_biases_swapped(run):
    first, second = run.model.stem.bias, run.model.blocks[0].down.bias
    first.data, second.data = second.data, first.data
    train(run)


def conjugates(run):
    pairs = torch.view_as_complex(run.model.head.weight.data.view(3, 6, 2)).conj()
    return pairs.imag + 0, pairs * 1j


def written_between_forward_and_backward(run):
    def loss(model, data):
        weight = model.head.weight
        kept = weight.data.clone()
        weight.data.copy_(kept.sign() / 4)
        value = in_bf16(model, data)
        weight.data.copy_(kept)
        return value

    run.train(2, loss=loss)


def an_array_kept_over_steps(run):
    array = run.model.stem.weight.detach().numpy()
    train(run, 2)
    seen = torch.tensor(array)
    array *= 0.5
    train(run)
    return seen


def made_like_a_weight(run):
    torch.manual_seed(0)
    weight = nn.init.trunc_normal_(run.model.stem.weight, std=0.02)
    return weight.data.new(2, 3).zero_(), weight.new_tensor([1, 2]), float(f"{weight[0, 0]:.4f}")


def state_as_an_array(run):
    train(run)
    return run.optimizer.state[run.model.stem.weight]["momentum_buffer"].cpu().numpy()


def a_zero_gradient_clamped(run):
    run.train(1, lambda run: run.model.stem.weight.grad.mul_(0).clamp_(min=0), in_bf16)


def forward_mode(run):
    params = dict(run.model.named_parameters())
    tangents = {name: torch.ones_like(param) for name, param in params.items()}
    return torch.func.jvp(lambda each: torch.func.functional_call(run.model, each, (X,)), (params,), (tangents,))


def a_frozen_script(run):
    torch.jit.save(torch.jit.freeze(torch.jit.script(run.model.head.eval())), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))(torch.ones(12))


def exported(run):
    return torch.export.export(run.model.head, (torch.ones(12),)).module()(torch.ones(12))


def compiled_on_assigned_values(run):
    torch.compiler.reset()
    for param in run.params:
        param.data = param.data / 2
    with torch.no_grad():
        return torch.compile(run.model, backend="aot_eager")(X)


HABITS = [old_values_put_back, two_biases_swapped, conjugates, written_between_forward_and_backward]
HABITS += [an_array_kept_over_steps, made_like_a_weight, state_as_an_array, a_zero_gradient_clamped, forward_mode]
HABITS += [pytest.param(habit, marks=pytest.mark.slow) for habit in (exported, compiled_on_assigned_values)]


def check(habit, build=small_net, stages=(2, 3)):
    reference = Ordinary(model := build(), sgd(model.parameters()))
    expected = habit(reference)
    for stage in stages:
        with naming(f"stage {stage}"):
            run = Sharded(stage, build(), dtype="bf16", reduce_dtype="fp32")
            assert_close(habit(run), expected)
            assert_close(run.weights(), reference.weights())


@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_a_habit(habit):
    ranks.run(2, check, habit)


@needs_torchscript
def test_a_frozen_script_can_be_saved():
    ranks.run(2, check, a_frozen_script, stages=[2])


class Standardised(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, (weight - weight.mean()) / weight.std(), bias)


def with_a_standardised_convolution():
    model = small_net()
    convolution = Standardised(4, 4, 3, padding=1)
    nn.init.normal_(convolution.weight, mean=1, std=0.01)
    return nn.Sequential(convolution, model)


class TiedByAView(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net()
        self.transposed = self.net.stem.weight.t()

    def forward(self, x):
        return self.net(F.linear(self.net.stem(x).tanh(), self.transposed))


@pytest.mark.parametrize("build", [with_a_standardised_convolution, TiedByAView], ids=lambda build: build.__name__)
def test_a_model(build):
    ranks.run(2, check, train, build)


@on_ranks(2)
def test_a_small_parameter_that_one_rank_edits_through_data_is_an_error():
    for stage in STAGES:
        run = Sharded(stage, dtype="bf16", **({"persist_below": 1000} if stage == 3 else {}))
        run.train(1)
        if dist.get_rank() == 0:
            run.model.head.bias.data.copy_(run.model.head.bias.data * 2)
        with pytest.raises(RanksDiverged, match=r"head\.bias was edited on some ranks only"):
            run.train(1)
