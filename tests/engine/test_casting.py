"""Which tensors are half, and which stay as they are, at each level and outside autocast."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from tests.engine.side_by_side import HALF, Ordinary, Sharded, computed_with, exactly, naming, on_ranks, small_net
from tests.training import FP32, STAGES, Block, Net, adamw, batch, loss_of, sgd

SCALE = {"bf16": {}, "fp16": {"init_scale": 256.0}}


def half_names(model):
    return {name for name, param in model.named_parameters() if computed_with(param).dtype != torch.float32}


@pytest.mark.parametrize("dtype", HALF)
@on_ranks(2)
def test_o1_equals_autocast_on_fp32_weights(dtype):
    model, scale = small_net(), SCALE[dtype].get("init_scale", 1.0)
    optimizer = sgd(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        for rank in range(2):
            with torch.autocast("cpu", HALF[dtype]):
                loss = loss_of(model, batch(rank, step))
            (loss * scale).backward()
        for param in model.parameters():
            param.grad /= 2 * scale
        optimizer.step()
    for stage in STAGES:
        run = Sharded(stage, dtype=dtype, level="O1", fuse_grad_accumulation=False, **SCALE[dtype])
        run.train()
        assert not half_names(run.model)
        assert_close(run.weights(), model.state_dict(), **FP32)


@on_ranks(2)
def test_o1_and_o2_give_equal_losses():
    def losses(stage, level):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(7, 40), nn.ReLU(), nn.Linear(40, 40), nn.Linear(40, 3)).bfloat16().float()
        run = Sharded(stage, model, lambda params: torch.optim.AdamW(params, lr=1e-5), dtype="bf16", level=level)
        seen = []
        run.train(4, loss=lambda model, data: seen.append(loss_of(model, data)) or seen[-1])
        return seen, run.weights()

    for stage in STAGES:
        exactly(losses(stage, "O2"), losses(stage, "O1"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALF)
@on_ranks(2)
def test_every_combination_of_level_master_grad_and_promote_trains(dtype):
    start, eps = small_net().state_dict(), torch.finfo(HALF[dtype]).eps
    reference = Ordinary(model := small_net(), sgd(model.parameters()))
    reference.train(1)
    expected = reference.weights()
    for stage in STAGES:
        for options in (
            {"level": level, "master_grad": master_grad, "promote": promote}
            for level in ("O1", "O2")
            for master_grad in (True, False)
            for promote in (True, False)
        ):
            run = Sharded(stage, dtype=dtype, **options, **SCALE[dtype])
            run.train(1)
            assert run.model.head.weight.grad.dtype == (torch.float32 if options["master_grad"] else HALF[dtype])
            for name, weight in run.weights().items():
                change = (expected[name] - start[name]).norm()
                assert 0 < (weight - expected[name]).norm() < 4 * eps * change, (stage, options, name)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.blocks = nn.Embedding(1, 12), nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x + self.shift.weight))


@pytest.mark.parametrize("dtype", HALF)
@on_ranks(2)
def test_promote_decides_the_dtype_of_activations(dtype):
    for stage in STAGES:
        for promote, expected in ((True, torch.float32), (False, HALF[dtype])):
            run, seen = Sharded(stage, Shifted(), dtype=dtype, promote=promote), []
            for module in (run.model.blocks[0], run.model.blocks[1].norm):
                module.register_forward_hook(lambda module, args, out, seen=seen: seen.append(out.dtype))
            with run.autocast():
                seen.append(run.model(torch.ones(2, 12)).dtype)
            assert seen == [expected] * 3


class Router(nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return nn.functional.linear(x.float(), self.weight, self.bias)


class RotaryNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(12))


def mixed():
    model = Net(depth=2)
    model.norms = nn.Sequential(nn.BatchNorm1d(4), nn.GroupNorm(1, 4), nn.RMSNorm(4), nn.InstanceNorm1d(4, affine=True))
    model.own_norm, model.head = RotaryNorm(), Router(12, 3)
    return model


@on_ranks(2)
def test_only_matrices_of_stock_layers_that_are_not_named_get_a_half_copy():
    everything = {name for name, param in mixed().named_parameters() if param.ndim == 2 and "head" not in name}
    cases = [([], ()), (["Block"], ("blocks",)), (["tests.training.Block"], ("blocks",))]
    cases += [(["blocks.*.up"], ("blocks.0.up", "blocks.1.up")), ("stem", ("stem",)), ([Block], ("blocks",))]
    for stage in STAGES:
        for keep_fp32, kept in cases:
            run = Sharded(stage, mixed(), dtype="bf16", keep_fp32=keep_fp32)
            assert half_names(run.model) == {name for name in everything if not name.startswith(kept)}
        with pytest.raises(ValueError, match=r"keep_fp32 names 'Rooter'.*Router"):
            Sharded(stage, mixed(), dtype="bf16", keep_fp32=["Rooter"])


@on_ranks(2)
def test_modules_that_transformers_marks_stay_fp32():
    class Marked(Net):
        _keep_in_fp32_modules = ("down",)
        _keep_in_fp32_modules_strict = frozenset(["stem"])

    for stage in STAGES:
        run = Sharded(stage, nn.Sequential(Marked(depth=1)), dtype="fp16")
        assert half_names(run.model) == {"0.blocks.0.up.weight", "0.head.weight"}


@pytest.mark.parametrize("promote", [True, False])
@on_ranks(2)
def test_outside_autocast_the_model_computes_in_fp32(promote):
    def build():
        model = small_net()
        model.head = Router(12, 3)
        return model

    expected, data = build(), batch(0, 0)
    loss_of(expected, data).backward()
    for stage in STAGES:
        run = Sharded(stage, build(), dtype="bf16", promote=promote, reduce_dtype="fp32")
        with torch.inference_mode():
            assert_close(run.model(data[0]), expected(data[0]))
        loss_of(run.model, data).backward()
        assert_close(run.model.stem.weight.grad.clone(), expected.stem.weight.grad)
        assert run.model.stem.weight is run.params[0] and computed_with(run.params[0]).dtype == torch.bfloat16


@on_ranks(2)
def test_a_layer_that_leaves_autocast_computes_in_fp32():
    for stage in STAGES:
        runs = [Sharded(stage, mixed(), dtype="bf16", keep_fp32=kept, reduce_dtype="fp32") for kept in ([], ["Router"])]
        for run in runs:
            run.backward(0)
        exactly(*(run.model.head.weight.grad.clone() for run in runs))


def first(output):
    return output[0] if isinstance(output, tuple) else output


def layers():
    """Each with its inputs."""
    x, ids = torch.randn(2, 4, 8), torch.tensor([[0, 1, 2], [2, 2, 3]])
    return [
        (nn.Conv1d(4, 3, 2), x),
        (nn.ConvTranspose1d(4, 3, 2), x),
        (nn.Embedding(4, 8), ids),
        (nn.EmbeddingBag(4, 8), ids),
        (nn.EmbeddingBag(4, 8, mode="sum"), ids, None, torch.rand(2, 3)),
        (nn.Bilinear(8, 8, 2), x, x),
        (nn.PReLU(4), x),
        (nn.GRU(8, 4), x),
        (nn.RNN(8, 4), x),
        (nn.LSTM(8, 4, proj_size=2), x),
        (nn.LSTMCell(8, 4), x[0]),
        (nn.MultiheadAttention(8, 2, batch_first=True), x, x, x),
        (nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True), x),
        *((nn.Sequential(nn.Linear(8, 8), norm), x) for norm in (nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.RMSNorm(8))),
    ]


@on_ranks(2)
def test_the_layers_of_torch_work_inside_autocast_and_outside():
    for stage in STAGES:
        torch.manual_seed(0)
        for layer, *inputs in layers():
            with naming(f"stage {stage}, {layer}"):
                stock = copy.deepcopy(layer.bfloat16().float())
                run = Sharded(stage, layer, adamw, dtype="bf16")
                with torch.no_grad():
                    assert_close(first(layer.eval()(*inputs)), first(stock.eval()(*inputs)))
                with run.autocast():
                    ours, theirs = (first(model.train()(*inputs)).float() for model in (layer, stock))
                assert (ours - theirs).norm() <= torch.finfo(torch.bfloat16).eps * theirs.norm()
                (ours.square().mean() * (1 + dist.get_rank())).backward()
                run.optimizer.step()
                assert run.optimizer.grad_norm > 0 and run.optimizer.skipped_steps == 0
