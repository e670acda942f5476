"""Gathering and releasing, and what models do with parameters that are not there."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from lightning_shard import full_state_dict, gathered, shard_optimizer
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.engine import engine_of
from lightning_shard.engine.params.bucket import sharded_param_of
from tests import nccl_like, ranks
from tests.engine.side_by_side import computed_with
from tests.training import FP32, STAGES, Block, Net, batch, loss_of, one_process, sgd, small


def is_released(param):
    return sharded_param_of(param).bucket.weights is None


def resident_elements(model):
    return sum(bucket.layout.size for bucket in engine_of(model).weights.buckets if bucket.weights is not None)


def compare(
    build, loss=lambda model, rank, step: loss_of(model, batch(rank, step)), after_step=None, stages=(3,), **options
):
    """Trains sharded, and in one process that goes every rank's way."""
    rank, world = dist.get_rank(), dist.get_world_size()
    reference = build()
    optimizer = sgd(reference.parameters())
    for step in range(3):
        for each in range(world):
            (loss(reference, each, step) / world).backward()
        optimizer.step()
        optimizer.zero_grad()
        if after_step is not None:
            after_step(reference)
    for stage in stages:
        model = build()
        optimizer = shard_optimizer(model, sgd(model.parameters()), **{**small(stage), **options})
        for step in range(3):
            loss(model, rank, step).backward()
            optimizer.step()
            optimizer.zero_grad()
            if after_step is not None:
                after_step(model)
        assert_close(full_state_dict(model), reference.state_dict(), **FP32)
        assert stage < 3 or all(map(is_released, model.parameters()))


def check_residency():
    gathers, stock = [], collectives.all_gather
    with mock.patch.object(
        collectives, "all_gather", lambda *args: gathers.append(args[1].flat.numel() // 4) or stock(*args)
    ):
        count_gathers(gathers)


def count_gathers(gathers):
    counts = {}
    for reshard in (True, False):
        model = Net(depth=8)
        optimizer = shard_optimizer(model, sgd(model.parameters()), **small(3), reshard_after_forward=reshard)
        block_size = sum(b.layout.size for b in engine_of(model).weights.buckets) / 8
        seen = []

        def look(*_, model=model, seen=seen):
            seen.append(resident_elements(model))

        for block in model.blocks:
            block.up.register_forward_hook(look)
            block.up.register_full_backward_hook(look)
        for step in range(2):
            seen.clear(), gathers.clear()
            loss = loss_of(model, batch(dist.get_rank(), step))
            assert resident_elements(model) <= 2 * block_size or not reshard
            loss.backward()
            optimizer.step()
            assert resident_elements(model) == 0
        counts[reshard] = sum(gathers) / (8 * block_size)
        assert max(seen) <= 2 * block_size if reshard else max(seen) > 7 * block_size
        assert seen[1] > 1.5 * block_size, "the next block is fetched ahead"
    assert counts[False] == 1 and 1.8 < counts[True] <= 2


def test_units_are_prefetched_and_released():
    ranks.run(2, check_residency)


def check_prefetch_past_small_units():
    def model():
        torch.manual_seed(0)
        layers = [layer for _ in range(4) for layer in (nn.Linear(32, 32), nn.LayerNorm(32))]
        return nn.Sequential(nn.Linear(7, 32), *layers, nn.Linear(32, 3))

    def look(*_):
        seen.append([sharded_param_of(layer.weight).bucket.weights is not None for layer in net[1:-1:2]])

    net, seen = model(), []
    optimizer = shard_optimizer(net, sgd(net.parameters()), **small(3))
    for layer in net[1:-1:2]:
        layer.register_forward_hook(look)
    for step in range(4):
        seen.clear()
        loss_of(net, batch(dist.get_rank(), step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert seen == [[other in (own, own + 1) for other in range(4)] for own in range(4)]
    assert_close(full_state_dict(net), one_process(model(), sgd, 2, 4), **FP32)


def test_a_small_unit_does_not_keep_the_next_large_one_from_being_prefetched():
    ranks.run(2, check_prefetch_past_small_units)


def check_one_collective_a_unit():
    model = Net(depth=3)
    optimizer = shard_optimizer(model, sgd(model.parameters()), **small(3), reshard_after_forward=False)
    units = engine_of(model).weights.gatherer.units
    assert max(len(unit.buckets) for unit in units) > 1
    for step in range(3):
        for record in nccl_like.records.values():
            record.clear()
        loss_of(model, batch(dist.get_rank(), step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        kinds = [kind for record in nccl_like.records.values() for kind, *_ in record]
        assert kinds.count("all_gather") == len(units)
    assert_close(full_state_dict(model), one_process(Net(depth=3), sgd, 2, 3), **FP32)


def test_a_unit_of_several_buckets_is_gathered_in_one_collective():
    ranks.run(2, check_one_collective_a_unit, backend=nccl_like.NAME)


def check_choice_of_units():
    def units(**options):
        model = Net()
        model.blocks[2].up.weight.requires_grad_(False)
        shard_optimizer(model, sgd(model.parameters()), **{**small(3), **options})
        assert all(is_released(param) == (sharded_param_of(param).unit is not None) for param in model.parameters())
        return {name: sharded_param_of(param).unit for name, param in model.named_parameters()}

    found = units()
    assert found["blocks.2.up.weight"] == found["blocks.2.norm.bias"] != found["blocks.1.up.weight"]
    assert len(set(found.values())) == 5 and None not in found.values()
    assert len(set(units(unit_classes=[nn.Linear]).values())) == 11
    assert {name for name, unit in units(persist_below=300).items() if unit is not None} == {
        f"blocks.{index}.{layer}.weight" for index in range(3) for layer in ("up", "down")
    }
    assert all((unit is None) == ("norm" in name) for name, unit in units(replicated_classes=["LayerNorm"]).items())
    with pytest.raises(ValueError, match=r"unit_classes names 'Blok'.*Block"):
        units(unit_classes=["Blok"])


def test_options_choose_the_units():
    ranks.run(2, check_choice_of_units)


class Recomputed(Net):
    def __init__(self, where, reentrant):
        super().__init__()
        self.where, self.reentrant = where, reentrant
        self.blocks[1].up.weight.requires_grad_(False)
        if where == "inside":
            for block in self.blocks:
                block.forward = lambda x, b=block: checkpoint(Block.forward, b, x, use_reentrant=reentrant)

    def forward(self, x):
        x = self.stem(x)
        for block in (*self.blocks, self.blocks[1]):
            x = checkpoint(block, x, use_reentrant=self.reentrant) if self.where == "outside" else block(x)
        return self.head(x)


def check_recomputation():
    for where in ("outside", "inside"):
        for reentrant in (True, False):
            compare(lambda w=where, r=reentrant: Recomputed(w, r), stages=STAGES)
    for selector in (Block, "blocks.*.up"):
        compare(lambda: Recomputed(None, None), stages=STAGES, activation_checkpointing=[selector])

    def with_batch_norm():
        model = Net()
        model.blocks[0].norm = nn.BatchNorm1d(12)
        return model

    model, calls = with_batch_norm(), []
    shard_optimizer(model, sgd(model.parameters()), **small(3), activation_checkpointing=[Block])
    model.blocks[0].up.register_forward_hook(lambda *_: calls.append(1))
    loss_of(model, batch(0, 0)).backward()
    assert len(calls) == 2 and model.blocks[0].norm.num_batches_tracked == 1


@pytest.mark.slow
def test_recomputation_of_a_block_that_is_called_twice_and_partly_frozen():
    ranks.run(2, check_recomputation)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


def use_outside_forward(model, rank, step):
    x, y = batch(rank, step)
    hidden = model.blocks[0].down(model.blocks[1].up(model.stem(x)))
    hidden = Scale.apply(model.blocks[2](hidden), model.blocks[0].norm.weight)
    penalty = sum(param.square().sum() for param in model.parameters()) + model.stem.weight.T[0, 1]
    loss = F.mse_loss(F.linear(hidden, model.head.weight), y) + 1e-3 * penalty
    (grad,) = torch.autograd.grad(loss, [model.blocks[1].up.weight], create_graph=True)
    return loss + grad.square().sum()


def edit_in_many_ways(model):
    with torch.no_grad():
        for param in model.parameters():
            param.clamp_(-0.9, 0.9)
        model.head.bias += 0.01
    model.stem.weight.data[0].mul_(0.5)
    model.stem.bias.data = model.stem.bias.data * 0.9
    aliases = list(model.state_dict().values())
    for alias in aliases:
        alias.mul_(0.99)
    backup = model.head.weight.data
    model.head.weight.data = torch.zeros_like(backup)
    assert_close(model(torch.ones(1, 7))[0], model.head.bias.detach())
    model.head.weight.data = backup


def check_touches():
    compare(Net, use_outside_forward, stages=STAGES)
    compare(Net, after_step=edit_in_many_ways, stages=STAGES)
    compare(Net, after_step=edit_in_many_ways, stages=(2, 3), offload=True)


@pytest.mark.slow
def test_parameters_can_be_read_and_edited_outside_their_forward():
    ranks.run(2, check_touches)


def check_aliases():
    model = Net()
    optimizer = shard_optimizer(model, sgd(model.parameters()), **small(3))
    aliases = model.state_dict() if dist.get_rank() == 0 else {}
    for step in range(2):
        loss_of(model, batch(dist.get_rank(), step)).backward()
        optimizer.step()
    whole = full_state_dict(model)
    assert_close(aliases, whole if aliases else {}, rtol=0, atol=0)
    x = torch.ones(2, 7)
    expected = model(x)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert engine_of(clone) is None and {type(param) for param in clone.parameters()} == {nn.Parameter}
        assert_close(clone(x), expected)
    weight = model.head.weight
    assert (weight.shape, weight.stride(), weight.is_contiguous()) == ((3, 12), (12, 1), True)
    assert "head.weight" in repr(weight) and weight.tolist() == whole["head.weight"].tolist()


@pytest.mark.slow
def test_aliases_follow_the_weights_and_copies_are_ordinary():
    ranks.run(2, check_aliases)


def edit_on_one_rank():
    model = Net()
    optimizer = shard_optimizer(model, sgd(model.parameters()), **small(3))
    if dist.get_rank() == 0:
        model.head.weight.data.zero_()
    loss_of(model, batch(0, 0)).backward()
    optimizer.step()


def test_an_edit_on_one_rank_names_the_parameter_and_gathered():
    for message in ranks.errors(2, edit_on_one_rank, limit=60):
        assert "head.weight" in message and "gathered" in message


def check_gathered():
    for stage in STAGES:
        model = Net()
        shard_optimizer(model, sgd(model.parameters()), **small(stage), dtype="bf16")
        expected = Net().state_dict()
        with gathered(model):
            assert_close(model.state_dict(), expected, rtol=0, atol=0)
            if dist.get_rank() == 0:
                assert_close(model(torch.ones(1, 7)), Net()(torch.ones(1, 7)))
                model.head.weight.data.add_(1e-6)
            dist.barrier()
        with gathered(model.stem.bias), torch.no_grad():
            model.stem.bias.fill_(1 / 3 + dist.get_rank())
        expected["head.weight"].add_(1e-6)
        expected["stem.bias"].fill_(1 / 3)
        assert_close(full_state_dict(model), expected, rtol=0, atol=0)
        assert is_released(model.stem.bias) == (stage == 3)
        assert torch.equal(computed_with(model.stem.bias), expected["stem.bias"])
        assert torch.equal(computed_with(model.head.weight), expected["head.weight"].bfloat16())


def test_gathered_gives_exact_weights_and_keeps_rank_0s_edits():
    ranks.run(2, check_gathered)


def own_way(model, rank, step):
    x, y = batch(rank, step)
    x = model.stem(x)
    for index in ([0, 1, 2], [2, 0], [1, 1, 2, 0])[(rank + step) % 3]:
        x = model.blocks[index](x)
    with torch.no_grad():  # as in decoding, for a number of tokens that differs
        for _ in range(2 + 3 * rank):
            model(batch(rank, step)[0])
    return F.mse_loss(model.head(x), y)


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3])
def test_ranks_may_take_different_ways_through_equal_units(world):
    ranks.run(world, compare, Net, own_way, stages=STAGES)


class Returning(Block):
    def forward(self, x, how):
        y = super().forward(x)
        if how == "object":
            return type("Result", (), {"value": y})
        if how == "nothing":
            self.kept = y
            return None
        return (y[:, :], self.norm.bias) if how == "view" else y.detach()


def odd_returns(model, rank, step):
    x, y = batch(rank, step)
    x = model.blocks[0](model.stem(x), "object").value
    view, bias = model.blocks[1](x, "view")
    model.blocks[2](view.mul_(0.5) + bias, "nothing")
    x = model.blocks[2].kept + model.blocks[0](x, "detached")
    return F.mse_loss(model.head(x), y)


def check_returns():
    def build():
        model = Net()
        model.blocks = nn.ModuleList(Returning() for _ in range(3))
        return model

    compare(build, odd_returns, stages=STAGES)


def test_a_unit_may_return_anything():
    ranks.run(2, check_returns)


class Stock(nn.Module):
    """Layers that do unusual things with their weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.position = nn.Parameter(torch.randn(4, 8))
        self.extras = nn.ParameterList([torch.randn(8), torch.randn(())])
        self.stem = nn.utils.parametrizations.weight_norm(nn.Linear(7, 8))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
        self.lstm = nn.LSTM(8, 8)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)

    def forward(self, x):
        x = self.encoder(self.stem(x) + self.position + self.extras[0] * self.extras[1])
        return self.conv(self.lstm(x)[0].view(4, 2, 2, 2)).flatten(1)


def test_attention_lstm_parametrisations_and_channels_last():
    ranks.run(2, compare, Stock, stages=STAGES)


def check_stale_graph():
    for stage in STAGES:
        model = Net()
        optimizer = shard_optimizer(model, sgd(model.parameters()), **small(stage))
        loss = loss_of(model, batch(0, 0))
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_backward_through_weights_that_a_step_has_changed_raises():
    ranks.run(2, check_stale_graph)
