"""Parameters that are tied, odd, frozen, different on each rank, or edited by hand."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from lightning_shard import gathered
from lightning_shard.engine.params.bucket import sharded_param_of
from tests.engine.side_by_side import Ordinary, Sharded, compare, computed_with, exactly, naming, on_ranks, small_net
from tests.marks import slow_except
from tests.training import FP32, STAGES, Block, Net, adamw, batch, loss_of, master_weight_loop, sgd


class Tied(nn.Module):
    """The embedding with the head, and a matrix of the first block with the last one's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(3, 12), nn.Linear(12, 3, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head.weight, self.blocks[2].up.weight = self.embedding.weight, self.blocks[0].up.weight
        self.embedding.weight.data /= 4

    def forward(self, x):
        x = self.embedding(x[:, :3].argmax(1))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@pytest.mark.parametrize("make_optimizer", [sgd, torch.optim.Adafactor])
@on_ranks(2)
def test_tied_weights_stay_tied_and_their_gradients_add_up(make_optimizer):
    def script(run):
        grads = run.train(3, lambda run: run.model.head.weight.grad.clone())
        assert run.model.head.weight is run.model.embedding.weight
        exactly(run.weights()["head.weight"], run.weights()["embedding.weight"])
        return grads

    compare(script, Tied, make_optimizer)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.empty, self.no_rows = nn.Parameter(torch.empty(0)), nn.Parameter(torch.empty(0, 7))
        self.scalar, self.single = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(1))
        self.transposed = nn.Parameter(torch.randn(12, 7).t() / 4)
        self.codes = nn.Parameter(torch.randint(-99, 99, (12, 12), dtype=torch.int8), requires_grad=False)
        self.mask = nn.Parameter(torch.rand(12) > 0.2, requires_grad=False)
        self.double_precision = nn.Parameter(torch.randn(12, dtype=torch.float64))
        self.conv = nn.Conv2d(3, 3, 2, padding="same").to(memory_format=torch.channels_last)
        self.normed = parametrizations.weight_norm(nn.Linear(12, 12))
        self.hooked = nn.utils.weight_norm(nn.Linear(12, 12))
        self.spectral = parametrizations.spectral_norm(nn.Linear(12, 3)).eval()

    def forward(self, x):
        x = x @ self.transposed * self.scalar + self.single + self.empty.sum() + (x @ self.no_rows.t()).sum()
        x = (x @ (self.codes / 300) * self.mask + self.double_precision).float()
        x = self.conv(x.view(-1, 3, 2, 2)).reshape(-1, 12)
        return self.spectral(self.hooked(self.normed(x)))


def adafactor_where_it_can(params):
    return torch.optim.Adafactor([param for param in params if param.numel()], lr=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("make_optimizer", [sgd, adafactor_where_it_can])
@on_ranks(3)
def test_odd_parameters(make_optimizer):
    def script(run):
        seen = run.train(2, lambda run: [None if p.grad is None else p.grad.clone() for p in run.params])
        return seen, [(p.shape.numel(), p.stride()) for p in run.params if p.numel()]

    compare(script, Odd, make_optimizer)


@on_ranks(2)
def test_odd_parameters_in_bf16():
    reference = Ordinary(model := Odd(), sgd(model.parameters()))
    reference.train()
    for stage in STAGES:
        run = Sharded(stage, Odd(), dtype="bf16")
        run.train()
        assert (run.model.codes.dtype, run.model.double_precision.dtype) == (torch.int8, torch.float64)
        for (name, weight), start in zip(run.weights().items(), Odd().state_dict().values(), strict=True):
            expected = model.state_dict()[name]
            assert weight.dtype == expected.dtype
            change = (expected.double() - start.double()).norm()
            # Each of some ten layers rounds its input and its weights, forward and backward.
            assert (weight.double() - expected.double()).norm() <= 10 * torch.finfo(torch.bfloat16).eps * change, name


@on_ranks(2)
def test_all_ranks_start_from_the_exact_weights_and_buffers_of_the_first():
    def build(seed):
        model = small_net(seed)
        model.stem.requires_grad_(False)
        model.register_buffer("table", torch.randn(5, 3).t())
        model.register_buffer("order", torch.randperm(9), persistent=False)
        return model

    for stage in STAGES:
        for dtype in ("fp32", "bf16", "fp16"):
            run, first = Sharded(stage, build(dist.get_rank()), dtype=dtype), build(0)
            exactly(run.weights(), first.state_dict())
            exactly(run.model.order, first.order)
            exactly(computed_with(run.model.head.weight), first.head.weight.detach().to(run.half))


def clamp(model):
    for param in model.parameters():
        param.clamp_(-0.125, 0.125)


def assign_data(model):
    model.head.weight.data = torch.full((3, 12), 0.25, dtype=model.head.weight.dtype)


def from_a_vector(model):
    size = sum(param.numel() for param in model.head.parameters())
    nn.utils.vector_to_parameters(torch.arange(size) / 70, model.head.parameters())


EDITS = {
    "clamp": clamp,
    "copy": lambda model: model.stem.weight.data.copy_(torch.arange(7) / 32),
    "one element": lambda model: model.blocks[0].up.weight.data[20, 3].fill_(2),
    "initialise": lambda model: nn.init.zeros_(model.blocks[0].down.bias),
    "load": lambda model: model.load_state_dict(small_net(seed=5).state_dict()),
    "assign": assign_data,
    "vector": from_a_vector,
}


@pytest.mark.parametrize("make_optimizer", slow_except([sgd], [sgd, adamw, torch.optim.Adafactor]))
@on_ranks(2)
def test_edits_survive_a_step_and_leave_other_masters_unrounded(make_optimizer):
    for stage in STAGES:
        run, expected = Sharded(stage, make_optimizer=make_optimizer, dtype="bf16"), small_net()
        run.train(1)
        run.optimizer.param_groups[0]["lr"] = 0.0
        for name, edit in EDITS.items():
            expected.load_state_dict(run.weights())
            with torch.no_grad():
                edit(run.model), edit(expected)
            run.train(1)
            with naming(f"stage {stage}, {name}"):
                for key, weight in run.weights().items():
                    wanted, param = expected.state_dict()[key], run.model.get_parameter(key)
                    exactly(weight, wanted)
                    exactly(computed_with(param), wanted.to(computed_with(param).dtype))


@on_ranks(2)
def test_training_goes_on_from_edited_weights():
    def script(run):
        seen = []
        for edit in EDITS.values():
            with torch.no_grad():
                edit(run.model)
            run.train(1)
            seen.append(copy.deepcopy(run.weights()))
        return seen

    compare(script)


class Adapted(nn.Module):
    """LoRA on a frozen layer."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a, self.b = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def with_lora():
    model = small_net().requires_grad_(False)
    for block in model.blocks:
        block.up = Adapted(block.up)
    return model


@on_ranks(2)
def test_a_frozen_base_has_no_training_state_and_is_saved_as_given():
    compare(make_model=with_lora, make_optimizer=adamw)
    given = with_lora()
    for stage in STAGES:
        run = Sharded(stage, with_lora(), adamw, dtype="bf16")
        run.train()
        weights = run.weights()
        for name, param in run.model.named_parameters():
            assert torch.equal(weights[name], given.get_parameter(name)) != param.requires_grad
            if not param.requires_grad:
                bucket = sharded_param_of(param).bucket
                assert param.grad is None and param.main_grad is None and param not in run.optimizer.state
                assert not bucket.key.trainable and bucket.state_pool is bucket.context.host_pool


@on_ranks(2)
def test_a_model_given_in_bf16_gets_fp32_masters():
    expected = master_weight_loop(small_net().bfloat16().float(), sgd, 2, 3, torch.bfloat16, exact=())
    for stage in STAGES:
        run = Sharded(stage, small_net().bfloat16(), dtype="bf16", fuse_grad_accumulation=False)
        run.train()
        assert_close(run.weights(), expected, **FP32)


class Pair(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.student, self.teacher = Net(depth=0), Net(seed=1, depth=0).requires_grad_(not frozen)

    def forward(self, x):
        with torch.no_grad():
            taught = self.teacher(x)
        return self.student(x) - taught


AVERAGES = {
    "in place": lambda t, s: t.mul_(0.999).add_(s, alpha=0.001),
    "data": lambda t, s: t.data.lerp_(s.data.to(t.dtype), 0.001),
    "assigned": lambda t, s: setattr(t, "data", 0.999 * t.data + 0.001 * s.data),
}


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "in the optimizer"])
@on_ranks(2)
def test_exact_changes_of_a_teacher_are_no_error(frozen):
    for stage in STAGES:
        run = Sharded(stage, Pair(frozen), dtype="bf16")
        for _ in range(5):
            run.train(1)
            run.model.teacher.load_state_dict(run.model.student.state_dict())
        for _ in range(5):
            run.train(1)
            before = copy.deepcopy(run.weights())
            with gathered(run.model), torch.no_grad():
                AVERAGES["in place"](run.model.teacher.head.weight, run.model.student.head.weight)
        AVERAGES["in place"](before["teacher.head.weight"], before["student.head.weight"])
        exactly(run.weights(), before)


@on_ranks(2)
def test_a_layer_that_is_trained_only_later_may_then_be_clamped_at_every_step():
    for stage in STAGES:
        run = Sharded(stage, dtype="bf16")
        run.train(2, loss=lambda model, data: model.stem(data[0]).float().square().mean())
        for _ in range(5):
            run.train(1)
            run.model.head.weight.data.clamp_(-0.125, 0.125)
        assert run.weights()["head.weight"].abs().max().bfloat16() == 0.125
        assert loss_of(run.model, batch(0, 0)).isfinite()
