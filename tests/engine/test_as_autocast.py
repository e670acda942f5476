"""The model computes what it does under DDP with mixed precision: the reference is fp32 weights under autocast."""

import ctypes

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_shard.engine.engine import engine_of
from lightning_shard.engine.plan.half_copies import LARGE_EMBEDDING, LARGE_TENSOR
from tests.engine.side_by_side import Sharded, computed_with, exactly, naming, on_ranks, small_net
from tests.training import FP32, STAGES, batch

WIDE = LARGE_TENSOR // 8


class Layer(nn.Module):
    """A layer of the user's, with one weight."""

    def __init__(self, shape, compute, scale=1.0, trained=True):
        super().__init__()
        self.weight, self.compute = nn.Parameter(scale * torch.randn(shape), trained), compute

    def forward(self, x):
        return self.compute(x, self.weight)


class Around(nn.Module):
    """A parent that does something with a stock layer."""

    def __init__(self, layer, compute):
        super().__init__()
        self.layer, self.compute = layer, compute

    def forward(self, x):
        return self.compute(x, self.layer)


def without_autocast(x, weight):
    with torch.autocast("cpu", enabled=False):
        return F.linear(x.float(), weight)[:, :8]


def unrolled(x, layer):
    for _ in range(60):
        x = x + layer(x).tanh() / 16
    return x


def binarised_cast(x, weight):
    cast = weight.to(torch.bfloat16)
    cast.data.sign_()
    return F.linear(x, cast)[:, :8]


def binarised_view_of_cast(x, weight):
    cast = weight.to(torch.bfloat16)
    cast.t().chunk(2)[0].data.sign_()
    return F.linear(x, cast)[:, :8]


def compiled_after_cast(x, weight):
    return torch.compile(F.linear, backend="aot_eager", fullgraph=True)(x, weight.to(torch.bfloat16))[:, :8]


class Tagged(torch.Tensor):
    pass


def cast_beside_a_subclass(x, weight):
    return F.linear(x.as_subclass(Tagged), weight.to(torch.bfloat16))[:, :8].as_subclass(torch.Tensor)


def cast_zeroed_by_address(x, weight):
    cast = weight.to(torch.bfloat16)
    ctypes.memset(cast.data_ptr(), 0, 32)
    return F.linear(x, cast)[:, :8]


class ByAddress(torch.autograd.Function):
    """Takes the weight's address in C++, as an extension does, in forward and in backward."""

    @staticmethod
    def values(weight):
        address = torch._C.TensorBase.data_ptr(weight)
        return torch.tensor((ctypes.c_float * 8).from_address(address)[:])

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * ByAddress.values(weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        dweight = torch.zeros_like(weight)
        dweight[0] = (grad * x).sum(0)
        return grad * ByAddress.values(weight), dweight


LAYERS = {
    "Fourier features": lambda: Layer(8, lambda x, w: (x * w * 6.3).sin(), scale=16, trained=False),
    "a decay near 1": lambda: Layer(8, lambda x, w: x * (1 - w.abs() / 1000) ** 1000),
    "a table with repeats": lambda: Layer((2, 8), lambda x, w: x * w[torch.arange(4096) % 2].mean(0)),
    "a large table with repeats": lambda: Layer((WIDE, 8), lambda x, w: x + w[torch.arange(4096) % 2].mean(0)),
    "a large product": lambda: Layer((WIDE, 8), lambda x, w: F.linear(x, w)[:, :8]),
    "experts": lambda: Layer((WIDE // 8, 8, 8), lambda x, w: F.linear(x, w[3]) + x @ w[5].T),
    "a large router without autocast": lambda: Layer((WIDE, 8), without_autocast),
    "an edited cast": lambda: Layer((WIDE, 8), binarised_cast),
    "an edited view of a cast": lambda: Layer((WIDE, 8), binarised_view_of_cast),
    "a cast edited by a kernel": lambda: Layer((WIDE, 8), cast_zeroed_by_address),
    "a cast given to compiled code": lambda: Layer((WIDE, 8), compiled_after_cast),
    "a cast beside a subclass": lambda: Layer((WIDE, 8), cast_beside_a_subclass),
    "a custom kernel": lambda: Layer((WIDE, 8), ByAddress.apply),
    "a stock layer without autocast": lambda: Around(
        nn.Linear(8, 8, False), lambda x, m: without_autocast(x, m.weight)
    ),
    "a tied head": lambda: Around(nn.Linear(8, 8), lambda x, m: F.linear(m(x), m.weight.T)),
    "timesteps in the weight's dtype": lambda: Around(
        nn.Linear(8, 8), lambda x, m: m(x) * (torch.arange(992, 1000).to(m.weight.dtype) - 995)
    ),
    "an unrolled layer": lambda: Around(nn.Linear(8, 8), unrolled),
    "an unrolled cell": lambda: Around(nn.GRUCell(8, 8), unrolled),
    "a convolution": lambda: Around(nn.Conv1d(4, 4, 3, padding=1), lambda x, m: m(x)),
    "attention": lambda: Around(nn.MultiheadAttention(8, 2), lambda x, m: m(x, x, x)[0]),
    "an activation edited through data": lambda: Around(
        nn.Linear(8, 8), lambda x, m: m(h := x.float() * 2) + m((h.data.sign_(), h)[1])
    ),
}


def model_with(name, recomputed=False):
    torch.manual_seed(0)
    layer = LAYERS[name]()
    if recomputed:
        layer = Around(layer, lambda x, inner: checkpoint(inner, x, use_reentrant=False))
    return nn.Sequential(nn.Linear(7, 8), layer, nn.Linear(8, 3))


def slow_sgd(params):
    return torch.optim.SGD([param for param in params if param.requires_grad], lr=1e-4)


def loss_under_autocast(model, data):
    with torch.autocast("cpu", cache_enabled=False):  # as Lightning has it
        return F.mse_loss(model(data[0]).float(), data[1])


def require_results_of_autocast(build, prepare=lambda model: model):
    reference, expected = build(), []
    optimizer = slow_sgd(reference.parameters())
    for step in range(2):
        optimizer.zero_grad()
        losses = [loss_under_autocast(reference, batch(rank, step)) for rank in range(2)]
        for loss in losses:
            (loss / 2).backward()
        grads = [param.grad.clone() for param in reference.parameters() if param.requires_grad]
        expected.append((losses[dist.get_rank()].detach(), grads))
        optimizer.step()
    for stage in STAGES:
        run = Sharded(stage, build(), slow_sgd, dtype="bf16", fuse_grad_accumulation=False, reduce_dtype="fp32")
        model = prepare(run.model)
        for step in range(2):
            run.optimizer.zero_grad()
            loss = loss_under_autocast(model, batch(dist.get_rank(), step))
            loss.backward()
            grads = [param.grad.clone() for param in run.params if param.requires_grad]
            with naming(f"stage {stage}, step {step}"):
                assert_close((loss.detach(), grads), expected[step], rtol=1e-5, atol=1e-6)
            run.optimizer.step()
        assert_close(run.weights(), reference.state_dict(), **FP32)


@pytest.mark.parametrize("name", LAYERS)
@on_ranks(2)
def test_losses_and_gradients_are_those_of_autocast(name):
    require_results_of_autocast(lambda: model_with(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a custom kernel", "experts"])
@on_ranks(2)
def test_also_when_the_layer_is_recomputed(name):
    require_results_of_autocast(lambda: model_with(name, recomputed=True))


@pytest.mark.slow
@on_ranks(2, fresh=True)
def test_compiled_code_reads_exact_values_too():
    def compiled(model):
        torch._dynamo.reset()
        return torch.compile(model, backend="aot_eager", fullgraph=engine_of(model).settings.stage < 3)

    def build():
        torch.manual_seed(0)
        layer = Around(nn.Linear(8, 8), lambda x, m: F.linear(m(x), m.weight.T) + (m.weight * 100).sin()[0])
        return nn.Sequential(nn.Linear(7, 8), layer, nn.Linear(8, 3))

    require_results_of_autocast(build, compiled)


@on_ranks(2)
def test_autograd_keeps_no_cast_of_a_layers_own_weight():
    for stage in STAGES:
        run, held = Sharded(stage, model_with("a large product"), slow_sgd, dtype="bf16"), []
        run.train(1)

        def compute(x, weight, held=held):
            cast = weight.to(torch.bfloat16)
            with torch._C.DisableTorchFunctionSubclass():  # a cast that has handed out its memory is kept
                storage = cast.untyped_storage()
            held.append(torch.multiprocessing.reductions.StorageWeakRef(storage))
            return (x @ cast.t())[:, :8]

        run.model[1].compute = compute
        loss = loss_under_autocast(run.model, batch(0, 0))
        assert held[0].expired()
        loss.backward()


@pytest.mark.parametrize("repeats", [100, 4 * LARGE_EMBEDDING // 8])
@on_ranks(2)
def test_a_large_embedding_gives_its_own_dtype_and_sums_repeated_rows_in_fp32(repeats):
    for stage in STAGES:
        run = Sharded(stage, nn.Embedding(LARGE_EMBEDDING // 8, 8), slow_sgd, dtype="bf16", reduce_dtype="fp32")
        assert computed_with(run.model.weight).dtype == torch.bfloat16
        with run.autocast():
            rows = run.model(torch.arange(3 * repeats) % 2)
        assert rows.dtype == torch.float32
        exactly(rows[:2].detach(), run.weights()["weight"][:2].bfloat16().float())
        (rows.sum() * 257).backward()
        exactly(run.model.weight.grad[:3, 0], torch.tensor([1.0, 1.0, 0.0]) * 257 * 3 * repeats / 2)


@on_ranks(2)
def test_a_tensor_parallel_weight_is_read_and_written_exactly():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("shard", "tensor_parallel"))
    for stage in STAGES:
        model, expected = small_net(), small_net().blocks[0].up.weight.detach()
        parallelize_module(model.blocks[0].up, mesh["tensor_parallel"], ColwiseParallel())
        run = Sharded(stage, model, dtype="bf16", mesh=mesh)
        weight = model.blocks[0].up.weight
        with torch.no_grad():
            for _ in range(5):
                weight.sub_(2e-5 * weight.sign())
                expected.sub_(2e-5 * expected.sign())
        exactly(weight.detach().clone().full_tensor(), expected)
        exactly(run.weights()["blocks.0.up.weight"], expected)


@on_ranks(2)
def test_no_tensor_is_pointed_at_memory_that_is_not_there():
    run, kept = Sharded(2, dtype="bf16"), torch.empty(0)
    run.train(1)
    weight = run.model.head.weight
    for sharded in (weight.data, weight.grad.data, run.optimizer.state[weight]["momentum_buffer"]):
        with pytest.raises(RuntimeError, match=r"no memory that `\.data =` could point at.*clone"):
            kept.data = sharded
        with pytest.raises(RuntimeError, match=r"data pointer|asks for the address"):
            torch.utils.dlpack.to_dlpack(sharded)
        kept.data = sharded.clone()
        exactly(kept, sharded + 0)
    exactly(torch.empty(0).set_(weight.untyped_storage()), run.weights()["head.weight"].flatten())
