"""Ways to a parameter that do not ask its class, and code that must not see how stage 3 fetches it."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import func
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from tests.engine.side_by_side import Sharded, compare, exactly, naming, on_ranks, small_net
from tests.training import STAGES, Net, batch, loss_of

SCRIPTED = torch.jit.CompilationUnit("def squares(weight):\n    return (weight * weight).sum()\n").squares


class Chunked(torch.autograd.Function):
    """Takes the weight's gradient in its forward, as chunked losses do."""

    @staticmethod
    def forward(ctx, x, weight):
        slope, value = func.grad_and_value(lambda w: (x @ w.t()).float().square().mean())(weight)
        ctx.save_for_backward(slope)
        return value

    @staticmethod
    def backward(ctx, scale):
        return None, ctx.saved_tensors[0] * scale


def inner_gradient(model, data):
    grads = func.grad(lambda w: func.functional_call(model, w, data[0]).square().mean())(dict(model.named_parameters()))
    return sum(grad.float().square().sum() for grad in grads.values()) / 10


def selectively_recomputed(model, data):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.addmm.default])

    return checkpoint(loss_of, model, data, use_reentrant=False, context_fn=contexts)


def selectively_recomputed_inside(model, data):
    """The checkpoint opens inside a unit's forward, as in a block that recomputes a part of itself."""
    block = model.head

    def forward(x):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(type(block).forward, block, x, use_reentrant=False, context_fn=contexts)

    with mock.patch.object(block, "forward", forward):
        return loss_of(model, data)


def counted(model, data):
    with FlopCounterMode(display=False):
        return loss_of(model, data)


LOSSES = {
    "chunked": lambda model, data: Chunked.apply(data[0], model.stem.weight),
    "jvp": lambda model, data: sum(func.jvp(model, (data[0],), (data[0].flip(0),))).square().mean(),
    "jacrev": lambda model, data: func.vmap(func.jacrev(model))(data[0]).square().mean() + loss_of(model, data),
    "vmap over a weight": lambda model, data: func.vmap(torch.linalg.vector_norm)(model.head.weight).sum(),
    "inner gradient": inner_gradient,
    "selective checkpoint": selectively_recomputed,
    "selective checkpoint inside a unit": selectively_recomputed_inside,
    "TorchScript": lambda model, data: SCRIPTED(model.head.weight) + loss_of(model, data),
    "as_tensor": lambda model, data: torch.as_tensor(model.head.weight, dtype=torch.float64).square().sum().float(),
    "FLOP counter": counted,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOSSES)
@on_ranks(2)
def test_losses_equal_one_process(name):
    compare(lambda run: run.train(2, loss=LOSSES[name]))


@on_ranks(2)
def test_in_bf16_stage_3_gives_what_stage_2_does():
    for name, loss in LOSSES.items():
        # The stages cut their buckets differently, and an element's owner does not round its own term for the wire.
        runs = [Sharded(stage, Net(depth=0), dtype="bf16", reduce_dtype="fp32") for stage in (2, 3)]
        with naming(name):
            for run in runs:
                run.train(1, loss=loss)
            exactly(runs[1].weights(), runs[0].weights())
            assert runs[0].optimizer.grad_norm > 0


@pytest.mark.filterwarnings("ignore:To copy construct")
@on_ranks(2)
def test_copies_that_torch_makes_by_itself():
    roads = [
        torch.tensor,
        torch.ones(1).new_tensor,
        torch.nn.Parameter,
        lambda w: w.as_subclass(torch.Tensor),
    ]
    roads += [lambda weight: torch.asarray(weight, copy=True, requires_grad=False), torch.autograd.Variable]
    roads += [lambda weight: torch.from_dlpack(torch.utils.dlpack.to_dlpack(weight.detach().clone()))]
    roads += [lambda weight: torch.from_dlpack(weight.detach())]
    weight, expected = Sharded(3).model.head.weight, small_net().head.weight.detach()
    for road in roads:
        with naming(str(road)):
            exactly(road(weight).detach(), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@on_ranks(2)
def test_a_read_on_one_rank_and_then_edits_on_all(dtype):
    def script(run, reads):
        for _ in range(3):
            run.train(1)
            if reads and dist.get_rank() == 0:
                run.model.head.weight.norm()
            run.model.stem.weight.data.mul_(0.9)
            run.model.blocks[0].up.weight.data.clamp_(-0.2, 0.2)
        return run.weights()

    for stage in STAGES:
        exactly(script(Sharded(stage, dtype=dtype), True), script(Sharded(stage, dtype=dtype), False))


@on_ranks(2)
def test_training_goes_on_after_numpy_has_seen_weights_and_gradients():
    def script(run):
        seen, stem = [], run.model.stem
        stem.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.detach().numpy().copy()))
        stem.weight.register_post_accumulate_grad_hook(lambda param: seen.insert(0, param.grad.numpy().copy()))
        for _ in range(2):
            run.train(1)
            with torch.no_grad():
                run.model.head.weight.view(-1).numpy()
        return torch.from_numpy(seen[-1])

    compare(script)


@on_ranks(2)
def test_running_statistics_that_are_frozen_half_parameters_move():
    data = batch(0, 0)[0]
    for stage in STAGES:
        model = small_net()
        model.mean, model.variance = (torch.nn.Parameter(torch.ones(7), requires_grad=False) for _ in range(2))
        run = Sharded(stage, model, dtype="bf16")
        torch.nn.functional.batch_norm(data, model.mean, model.variance, training=True)
        torch.testing.assert_close(run.weights()["mean"], 0.9 + 0.1 * data.mean(0))
