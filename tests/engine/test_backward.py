"""Other kinds of backward pass, and parameters that some ranks, or all, leave unused."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_shard.engine.comm.pool import Workspace
from lightning_shard.engine.engine import engine_of
from tests.engine.side_by_side import Sharded, compare, exactly, on_ranks
from tests.training import STAGES, Net, adamw, batch, loss_of


def input_penalty(model, data):
    x = data[0].clone().requires_grad_()
    out = model(x)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    return (out - data[1]).square().mean() + slope.square().mean()


def weight_penalty(model, data):
    loss = loss_of(model, data)
    grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + sum(grad.square().sum() for grad in grads) / 100


def with_a_probe(model, data):
    loss = loss_of(model, data)
    probed = torch.autograd.grad(loss, [model.head.weight, model.stem.bias], retain_graph=True)
    return loss / (1 + sum(grad.norm() for grad in probed))


def adversarial(model, data):
    x = data[0].clone().requires_grad_()
    loss_of(model, (x, data[1])).backward(inputs=[x])
    return loss_of(model, (x.detach() + x.grad, data[1]))


def inner_activation(model, data, with_output=True):
    seen = []
    with model.blocks[0].up.register_forward_hook(lambda module, args, out: seen.append(out)):
        loss = loss_of(model, data)
    return seen[0].square().mean() + loss if with_output else seen[0].square().mean()


def inner_activation_alone(model, data):
    return inner_activation(model, data, with_output=False)


def called_twice(model, data):
    return loss_of(model, data) + model(data[0].flip(1)).square().mean()


def with_weight_decay(model, data):
    return loss_of(model, data) + sum(param.square().sum() for param in model.parameters()) / 100


def forward_mode(model, data):
    with torch.autograd.forward_ad.dual_level():
        out = model.stem(torch.autograd.forward_ad.make_dual(data[0], torch.ones(4, 7)))
        slope = torch.autograd.forward_ad.unpack_dual(out).tangent
    return loss_of(model, data) + slope.square().mean()


def jacobian(model, data):
    slopes = torch.autograd.functional.jacobian(model, data[0][0], create_graph=True, vectorize=True)
    return loss_of(model, data) + slopes.square().mean()


LOSSES = [input_penalty, weight_penalty, with_a_probe, adversarial, inner_activation, inner_activation_alone]
LOSSES += [called_twice, with_weight_decay, forward_mode, jacobian]


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [True, False])
@on_ranks(2)
def test_other_kinds_of_loss(fuse):
    def script(run):
        def gradients(run):
            return [None if param.grad is None else param.grad.clone() for param in run.params[::4]]

        return {loss.__name__: run.train(1, gradients, loss) for loss in LOSSES}

    compare(script, make_optimizer=lambda params: torch.optim.SGD(params, lr=0.01), fuse_grad_accumulation=fuse)


@on_ranks(2)
def test_autograd_grad_is_local_and_leaves_gradients_alone():
    def script(run):
        data = batch(dist.get_rank(), 5)
        before = torch.autograd.grad(loss_of(run.model, data), run.params)
        assert all(param.grad is None for param in run.params)
        run.backward(0)
        alone = torch.autograd.grad(loss_of(run.model, data), run.params) if run.first else None
        run.optimizer.step()
        return before, alone

    compare(script)


@on_ranks(2)
def test_retain_graph_and_inputs():
    def script(run):
        def work(rank, share):
            out = run.model(batch(rank, 0)[0])
            (out.square().mean() * share).backward(retain_graph=True)
            (out.abs().mean() * share).backward(retain_graph=True, inputs=[run.model.stem.weight, run.model.head.bias])
            out.backward(torch.full_like(out, share / 10))

        for _ in range(2):
            run.on_each_rank(work)
            run.optimizer.step()
            run.optimizer.zero_grad()

    compare(script)


@pytest.mark.filterwarnings("ignore:Using backward")
@on_ranks(2)
def test_backward_with_create_graph_trains_but_its_grad_cannot_be_differentiated():
    def script(run):
        for index in range(2):
            run.backward(index, create_graph=True)
            run.optimizer.step()
            run.optimizer.zero_grad(set_to_none=bool(index))

    compare(script)
    for stage in STAGES:
        run = Sharded(stage)
        run.backward(0, create_graph=True)
        with pytest.raises(RuntimeError, match=r"head\.weight .* torch\.autograd\.grad"):
            torch.autograd.grad(run.model.head.weight.grad.sum(), run.params)


@on_ranks(2)
def test_training_goes_on_after_a_backward_pass_that_failed():
    def fail(grad):
        raise ArithmeticError

    def script(run):
        run.train(1)
        with run.model.blocks[0].up.weight.register_hook(fail), pytest.raises(ArithmeticError):
            run.backward(7)
        run.train(2)

    compare(script)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(7, 20), nn.Linear(20, 3)
        self.experts = nn.ModuleList(nn.Linear(20, 20) for _ in range(8))

    def forward(self, x, chosen):
        x = self.stem(x)
        for index in chosen:
            x = self.experts[index](x).tanh()
        return self.head(x)


def adafactor(params):
    return torch.optim.Adafactor(params, weight_decay=0.1)


# For each micro-batch, each rank's experts. Nobody chooses the last.
ROUTES = [([0], [1]), ([2, 0], []), ([3], [3, 4]), ([5, 1, 6], [6, 1]), ([], []), ([0, 1, 2, 3, 4], [5])]


@pytest.mark.parametrize(("make_optimizer", "accumulate"), [(adamw, 1), (adafactor, 2)])
@on_ranks(2)
def test_ranks_choose_different_experts(make_optimizer, accumulate):
    def script(run):
        missing = []
        for index, route in enumerate(ROUTES):

            def work(rank, share, index=index, route=route):
                x, target = batch(rank, index)
                ((run.model(x, route[rank]) - target).square().mean() * share).backward()

            last = (index + 1) % accumulate == 0
            with contextlib.nullcontext() if last else run.no_sync():
                run.on_each_rank(work)
            if last:
                missing.append([param.grad is None for param in run.params])
                run.optimizer.step()
                run.optimizer.zero_grad()
        exactly(run.weights()["experts.7.weight"], Experts().experts[7].weight.detach())
        return missing, run.optimizer.state_dict()["state"]

    compare(script, Experts, make_optimizer)


class Spares(nn.Module):
    """Each layer shares its bucket with one that is never called."""

    def __init__(self, depth):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(7, 12)
        self.layers = nn.ModuleList(nn.Linear(12, 12, bias=False) for _ in range(2 * depth))
        self.head = nn.Linear(12, 3)

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers[::2]:
            x = x + layer(x).tanh() / 4
        return self.head(x)


def peak_of_buffers(run, loss=loss_of):
    """The most bytes of workspaces that have memory at one time, other than those of the gradients' sums."""
    seen, levels, make, acquire = [], [{}], Workspace.__init__, Workspace.acquire

    def noting(method):
        def call(workspace, *args):
            method(workspace, *args)
            seen.extend([workspace] * (workspace not in seen))
            levels.append({each: each.flat.untyped_storage().nbytes() for each in seen})

        return call

    with mock.patch.multiple(Workspace, __init__=noting(make), acquire=noting(acquire)):
        run.train(1, loss=loss)
    sums = {bucket._memory for bucket in engine_of(run.model).reducer.buckets}
    return max(sum(size for each, size in level.items() if each not in sums) for level in levels)


def two_heads():
    model = Net(depth=2)
    model.other_head = nn.Linear(3, 3)
    return model


def with_both_heads(model, data):
    return model.other_head(model(data[0])).square().mean()


@on_ranks(2)
def test_unused_parameters_do_not_pile_buffers_up():
    compare(lambda run: run.train(2), lambda: Spares(6))
    for stage in STAGES:
        shallow, deep = (peak_of_buffers(Sharded(stage, Spares(depth))) for depth in (6, 12))
        assert deep <= shallow and (deep > 0) == (stage > 1), stage  # stage 1 sums in place
        unused, used = Sharded(stage, two_heads()), Sharded(stage, two_heads())
        unused.train(1), used.train(1, loss=with_both_heads)  # the first step shows what is used, and in which order
        assert peak_of_buffers(unused) <= peak_of_buffers(used, with_both_heads), stage


@on_ranks(2)
def test_sparse_gradients():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(40, 12, sparse=True), nn.Linear(12, 3))

    def loss(model, data):
        return (model((data[0][:, 0].abs() * 10).long()) - data[1]).square().mean()

    compare(lambda run: run.train(loss=loss), model, lambda params: torch.optim.SGD(params, lr=0.1))
