"""DistributedFusedLamb through the engine, with a different gradient on each rank."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_shard import DistributedFusedLamb, GroupShardedStrategy, full_state_dict, shard_optimizer
from lightning_shard.engine.plan import half_copies
from tests import ranks
from tests.engine.side_by_side import compare, on_ranks
from tests.marks import slow_except
from tests.optim.lamb_reference import GOLDEN, PlainLamb, assert_golden, clipped, golden_options, golden_parameters

SHAPES = {"matrix": (37, 11), "vector": (301,), "scalar": (), "rare": (5, 3)}


class Weighted(nn.Module):
    """Its loss has the gradients that it is given."""

    def __init__(self, params):
        super().__init__()
        for name, param in params.items():
            self.register_parameter(name, param)

    def forward(self, grads):
        return sum((getattr(self, name).float() * grad).sum() for name, grad in grads.items())


def make_model():
    torch.manual_seed(0)
    return Weighted({name: nn.Parameter(torch.rand(shape) * 0.8 - 0.4) for name, shape in SHAPES.items()})


def grads_of(rank, index):
    """Sixteenths, which half dtypes hold exactly. One parameter is used only in every other batch."""
    generator = torch.Generator().manual_seed(100 * index + rank)
    grads = {
        name: torch.randint(-16, 17, shape, generator=generator) * (1 + rank) / 16 for name, shape in SHAPES.items()
    }
    return {name: grad for name, grad in grads.items() if name != "rare" or index % 2 == 0}


def mean(rows):
    columns = [[grad for grad in column if grad is not None] for column in zip(*rows, strict=True)]
    return [sum(column).double() / len(rows) if column else None for column in columns]


def rank_mean(rank, indices):
    return mean([[grads_of(rank, index).get(name) for name in SHAPES] for index in indices])


def mean_of_all(indices):
    return mean([rank_mean(rank, indices) for rank in range(dist.get_world_size())])


def shard(model, optimizer, stage, **options):
    released = {"persist_below": 0} if stage == 3 else {}
    return shard_optimizer(model, optimizer, stage=stage, **released, **options)


def train_step(model, optimizer, indices):
    for index in indices:
        optimizer.scale(model(grads_of(dist.get_rank(), index)) / len(indices)).backward()
    optimizer.step()
    optimizer.zero_grad()


def masters_of(model):
    weights = full_state_dict(model)
    return [weights[name] for name in SHAPES]


def follow_golden(stage, case, copies):
    """Whether a tensor straddled ranks.

    PaddlePaddle's tensors are shorter than the layout's alignment, so each is repeated. That leaves the trust ratios
    as they were, and multiplies the global norm by the root of `copies`.
    """
    rank, world = dist.get_rank(), dist.get_world_size()
    params = {name: nn.Parameter(torch.stack([p.detach()] * copies)) for name, p in golden_parameters().items()}
    model = Weighted(params)
    limit = case["max_grad_norm"] and case["max_grad_norm"] * copies**0.5
    lamb = DistributedFusedLamb(params.values(), **golden_options(params, {"max_grad_norm": limit}))
    optimizer = shard(model, lamb, stage)
    for grads, expected in zip(GOLDEN["grads"], case["params_after_step"], strict=True):
        mine = {}
        for name, param in params.items():  # Each element of the mean comes from one rank alone.
            grad = torch.tensor(grads[name] * copies) * world * (torch.arange(param.numel()) % world == rank)
            mine[name] = grad.view(param.shape)
        model(mine).backward()
        with mock.patch.object(optimizer, "update_pieces", wraps=optimizer.update_pieces) as update:
            optimizer.step()
        optimizer.zero_grad()
        assert_golden(full_state_dict(model), {name: row * copies for name, row in expected.items()})
    return any(0 < piece.master.numel() < piece.param.numel() for piece in update.call_args.args[0])


def follow_golden_at_every_stage():
    follow_golden(2, GOLDEN["cases"][1], copies=1)
    return [follow_golden(stage, case, copies=25) for stage in (1, 2, 3) for case in GOLDEN["cases"]]


@pytest.mark.parametrize("world", slow_except([3], [1, 2, 3]))
def test_matches_paddle_at_every_stage(world):
    straddled = ranks.run(world, follow_golden_at_every_stage)
    assert [any(on_ranks) for on_ranks in zip(*straddled, strict=True)] == [world > 1] * 6


def follow_reference(cases):
    mock.patch.object(half_copies, "LARGE_TENSOR", 0).start()
    for stage, options, lamb_options in cases:
        model = make_model()
        half = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(options.get("dtype"))
        rounds = half and not lamb_options.get("use_master_param_norm", True)
        local_clip = not lamb_options.get("clip_after_allreduce", True)
        limit = lamb_options.get("max_grad_norm")
        params = list(model.parameters())
        reference = PlainLamb(
            params, max_grad_norm=None if local_clip else limit, norm_dtype=half if rounds else torch.float64
        )
        reference.weight_decay = [0.01, 0, 0.3, 0.3]
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02, "weight_decay": 0.3}]
        lamb = DistributedFusedLamb(groups, lr=0.01, exclude_from_weight_decay_fn=lambda p: p.ndim == 1, **lamb_options)
        optimizer = shard(model, lamb, stage, bucket_size=256, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step, indices in enumerate([[0, 1], [3], [4, 5, 6, 7], [8]]):
            train_step(model, optimizer, indices)
            scheduler.step()
            reference.lr = [lr * 0.5**step for lr in (0.01, 0.01, 0.02, 0.02)]
            own = [rank_mean(rank, indices) for rank in range(dist.get_world_size())]
            reference.step(mean([clipped(grads, limit) for grads in own] if local_clip else own))
        reference.assert_matches(masters_of(model))


def test_groups_schedulers_accumulation_and_each_option():
    fp16 = {"dtype": "fp16", "init_scale": 64.0}
    cases = [
        (1, {}, {"max_grad_norm": 1.0, "clip_after_allreduce": False}),
        (1, fp16, {"max_grad_norm": 1.0, "clip_after_allreduce": False}),
        (1, {"dtype": "bf16", "master_grad": False}, {}),
        (2, {"dtype": "bf16"}, {"use_master_param_norm": False}),
        (2, fp16, {"max_grad_norm": 1e-3}),
        (2, {"dtype": "bf16", "offload": True}, {"use_master_param_norm": False, "max_grad_norm": 1.0}),
        (3, {"dtype": "bf16"}, {"max_grad_norm": 1.0}),
        (3, fp16, {"use_master_param_norm": False}),
    ]
    ranks.run(2, follow_reference, cases)


def test_shards_inside_a_group_and_replicas_across():
    clip = {"max_grad_norm": 1.0}
    cases = [(1, {"shard_size": 2}, {**clip, "clip_after_allreduce": False})]
    ranks.run(4, follow_reference, cases + [(stage, {"shard_size": 2}, clip) for stage in (2, 3)])


def train_with_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor_parallel"))
    for stage in (1, 3):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 16))
        whole, reference = copy.deepcopy(model).double(), PlainLamb(model.parameters(), lr=0.01, max_grad_norm=0.1)
        parallelize_module(model, mesh["tensor_parallel"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        optimizer = shard(model, DistributedFusedLamb(model.parameters(), lr=0.01, max_grad_norm=0.1), stage, mesh=mesh)
        for inputs in torch.rand(2, 2, 4, 16):
            model(inputs[mesh["shard"].get_local_rank()]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            nn.utils.vector_to_parameters(torch.cat([p.flatten() for p in reference.params]), whole.parameters())
            reference.step(torch.autograd.grad(whole(inputs.double()).sum() / 2, list(whole.parameters())))
        # Here the gradients have fp32's errors too.
        reference.assert_matches(full_state_dict(model).values(), atol=1e-6)


@pytest.mark.slow
def test_tensor_parallel_norms_span_the_whole_tensor():
    ranks.run(4, train_with_tensor_parallelism)


def clip_locally(stage):
    model = make_model()
    shard(model, DistributedFusedLamb(model.parameters(), max_grad_norm=1.0, clip_after_allreduce=False), stage)


@pytest.mark.parametrize("stage", [2, 3])
def test_clipping_before_the_reduction_is_refused_at_set_up(stage):
    assert all("stage=1" in message for message in ranks.errors(2, clip_locally, stage))


class OwnLamb(DistributedFusedLamb):
    pass


def train_a_subclass(**options):
    model = make_model()
    reference = PlainLamb(model.parameters(), lr=0.01)
    optimizer = shard(model, OwnLamb(model.parameters(), lr=0.01, **options), stage=2, dtype="bf16")
    for index in range(3):
        train_step(model, optimizer, [index])
        reference.step(mean_of_all([index]))
    reference.assert_matches(masters_of(model))


def test_a_subclass_trains_on_whole_tensors_or_is_refused():
    ranks.run(2, train_a_subclass)
    for options in ({"max_grad_norm": 1e6}, {"use_master_param_norm": False}):
        assert all("DistributedFusedLamb itself" in error for error in ranks.errors(2, train_a_subclass, **options))


def skip_a_step():
    for stage in (1, 2, 3):
        model = make_model()
        reference = PlainLamb(model.parameters(), lr=0.01)
        optimizer = shard(model, DistributedFusedLamb(model.parameters(), lr=0.01), stage)
        for index in (0, 2, 4):
            grads = grads_of(dist.get_rank(), index)
            if index != 2:
                reference.step(mean_of_all([index]))
            elif dist.get_rank() == 1:
                grads["vector"][0] = torch.inf
            model(grads).backward()
            optimizer.step()
            optimizer.zero_grad()
            reference.assert_matches(masters_of(model))
        assert [float(state["step"]) for state in optimizer.state_dict()["state"].values()] == [2] * len(SHAPES)


def test_inf_on_one_rank_changes_nothing_on_any():
    ranks.run(2, skip_a_step)


def resume(stage, saved, history):
    """Two more steps. `history` has the rank count of each step so far, for the reference."""
    model = make_model()
    reference = PlainLamb(model.parameters(), lr=0.01)
    optimizer = DistributedFusedLamb(model.parameters(), lr=0.01)
    if saved:
        model.load_state_dict(saved[0])
    optimizer = shard(model, optimizer, stage)
    if saved:
        optimizer.load_state_dict(saved[1])
    for index, world in enumerate([*history, *[dist.get_world_size()] * 2]):
        reference.step(mean([rank_mean(rank, [index]) for rank in range(world)]))
        if index >= len(history):
            train_step(model, optimizer, [index])
    reference.assert_matches(masters_of(model))
    return copy.deepcopy((dict(full_state_dict(model)), optimizer.state_dict()))


def test_state_dict_does_not_depend_on_the_ranks_or_the_stage():
    saved = ranks.run(2, resume, 2, None, [])[0]
    assert [state["exp_avg"].shape for state in saved[1]["state"].values()] == list(SHAPES.values())
    weights, state = ranks.run(3, resume, 3, saved, [2, 2])[0]
    model = make_model()
    reference = PlainLamb(model.parameters(), lr=0.01)
    model.load_state_dict(weights)
    optimizer = DistributedFusedLamb(model.parameters())
    optimizer.load_state_dict(state)
    model(grads_of(0, 4)).backward()
    optimizer.step()
    for index, world in enumerate([2, 2, 3, 3, 1]):
        reference.step(mean([rank_mean(rank, [index]) for rank in range(world)]))
    reference.assert_matches(model.parameters())


def count_collectives():
    counts = []
    for tensors in (2, 40):
        model = Weighted({f"p{index}": nn.Parameter(torch.ones(9)) for index in range(tensors)})
        optimizer = shard(model, DistributedFusedLamb(model.parameters(), max_grad_norm=1.0), stage=2)
        model({name: torch.ones(9) for name, _ in model.named_parameters()}).backward()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            optimizer.step()
        counts.append(sum(event.name.startswith("c10d::") for event in profile.events()))
    return counts


def test_collectives_do_not_grow_with_the_tensors():
    for few, many in ranks.run(2, count_collectives):
        assert 0 < few == many


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model()

    def training_step(self, batch, index):
        return self.model(grads_of(self.global_rank, index))

    def configure_optimizers(self):
        return DistributedFusedLamb(self.parameters(), lr=0.01, max_grad_norm=1.0)


def fit():
    for strategy in ("ddp_find_unused_parameters_true", *(GroupShardedStrategy(stage, "bf16") for stage in (1, 2, 3))):
        module = Module()
        reference = PlainLamb(module.parameters(), lr=0.01, max_grad_norm=1.0)
        options = {"accelerator": "cpu", "devices": 2, "plugins": [LightningEnvironment()], "barebones": True}
        Trainer(strategy=strategy, max_epochs=1, accumulate_grad_batches=2, **options).fit(module, [0] * 6)
        for first in (0, 2, 4):
            reference.step(mean_of_all([first, first + 1]))
        reference.assert_matches(module.parameters())


def test_through_a_trainer():
    ranks.run(2, fit)


def _with_a_parameter_listed_twice():
    for stage in (None, 1, 2, 3):
        model, params = make_model(), list(make_model().parameters())
        reference = PlainLamb(params, lr=0.01, max_grad_norm=0.5)
        with pytest.warns(UserWarning, match="duplicate parameters"):
            optimizer = DistributedFusedLamb([*model.parameters(), model.matrix], lr=0.01, max_grad_norm=0.5)
        if stage:
            shard(model, optimizer, stage)
        for index in (0, 2):
            grads = mean_of_all([index])
            reference.step(grads)
            if stage:
                train_step(model, optimizer, [index])
            else:
                for param, grad in zip(model.parameters(), grads, strict=True):
                    param.grad = grad.float()
                optimizer.step()
        torch.testing.assert_close(masters_of(model), [value.float() for value in reference.params])


def test_a_parameter_that_is_listed_twice_counts_once():
    ranks.run(2, _with_a_parameter_listed_twice)


@on_ranks(2)
def test_clipping_leaves_the_gradients_as_they_are():
    def script(run):
        run.backward(0)
        run.optimizer.step()
        seen = [param.grad.clone() for param in run.params]
        run.backward(1)
        run.optimizer.step()
        return seen

    compare(script, make_optimizer=lambda params: DistributedFusedLamb(params, eps=1e-3, max_grad_norm=0.01))
