"""`activation_offload`, mostly on the simulated device, whose checker fails a test on any race."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from lightning_shard import GroupShardedStrategy, full_state_dict, shard_optimizer
from lightning_shard.engine.comm.store import poll
from lightning_shard.engine.comm.streams import Copy
from lightning_shard.engine.hooks import activation_offload
from tests import ranks
from tests.accelerator.support import net_with_two_streams
from tests.engine.side_by_side import exactly
from tests.long_sequences import models
from tests.marks import slow_except
from tests.simulated_device.checker import checker
from tests.training import Block, Net, sgd, small


class Decoding(nn.Module):
    """It takes its inputs by keyword, in a tuple, twice and with odd strides, and draws random numbers."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(12, 12)

    def forward(self, *, pair, memory):
        assert pair[0] is pair[1] and not memory.is_contiguous()
        return nn.functional.dropout(self.linear(pair[0] * memory), 0.5) + pair[1]


class Decoder(Net):
    def __init__(self):
        super().__init__(depth=0)
        self.blocks.extend(Decoding() for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        memory = x.sin().t().contiguous().t()
        for block in self.blocks:
            x = block(pair=(x, x), memory=memory)
        return self.head(x)


def sharded(model, stage=2, **options):
    options = {"activation_checkpointing": [type(model.blocks[0])], "activation_offload": True, **options}
    return shard_optimizer(model, sgd(model.parameters()), **small(stage), **options)


def inputs(rows=4):
    return torch.randn(rows, 7, generator=torch.Generator().manual_seed(dist.get_rank())).cuda()


def compare_bits(make_model, stage):
    results = []
    for offload in (False, True):
        model = make_model()
        optimizer = sharded(model, stage, dtype="bf16", activation_offload=offload)
        torch.manual_seed(1)
        for _ in range(2):
            # Autocast's cache would hand a cast from one stream to the other, with no wait.
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                loss = model(inputs()).float().square().mean()
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(full_state_dict(model))
    exactly(*results)


CASES = [(model, stage) for model in (Decoder, net_with_two_streams) for stage in (1, 2, 3)]


@pytest.mark.parametrize(("make_model", "stage"), slow_except([(Decoder, 3)], CASES))
def test_results_are_bit_identical(make_model, stage):
    ranks.run_simulated(2, compare_bits, make_model, stage)


def compare_llamas():
    results = []
    for offload in (False, True):
        model = models.build("llama", attention_dropout=0.3)
        options = {"activation_checkpointing": ["LlamaDecoderLayer"], "activation_offload": offload}
        optimizer = shard_optimizer(model, models.sgd(model), stage=3, persist_below=0, **options)
        with mock.patch.object(activation_offload, "Copy", wraps=Copy) as copies:
            models.train(model, optimizer, [dist.get_rank()])
        assert copies.call_count == offload * 2 * 2 * 2  # steps, layers and directions
        results.append(full_state_dict(model))
    exactly(*results)


def test_a_transformers_model_on_the_cpu():
    ranks.run(2, compare_llamas)


class Collecting(Block):
    def forward(self, x, penalties):
        penalties.append(self.up(x).square().mean())
        return super().forward(x)


def collect_penalties():
    model = Net(depth=0)
    model.blocks.extend(Collecting() for _ in range(3))
    plain = copy.deepcopy(model)
    sharded(model)
    for each in (model, plain):
        x, penalties = each.stem(torch.ones(4, 7)), []
        for block in each.blocks:
            x = block(x, penalties)
        (x.mean() + sum(penalties)).backward()
    torch.testing.assert_close(*([param.grad.clone() for param in each.blocks.parameters()] for each in (model, plain)))


def test_blocks_may_add_to_a_list_that_they_are_given():
    ranks.run(1, collect_penalties)


def activation_peak(depth, offload):
    model = Net(depth=depth)
    optimizer = sharded(model, activation_offload=offload)
    x = inputs(rows=2048)
    for _ in range(2):
        level = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model(x).sum().backward()
        peak = torch.cuda.max_memory_allocated() - level
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return peak


def peaks():
    return [[activation_peak(depth, offload) for depth in (3, 9)] for offload in (False, True)]


def test_the_devices_activations_do_not_grow_with_the_blocks():
    (few, many), (few_offloaded, many_offloaded) = ranks.run_simulated(2, peaks)[0]
    one_input = 2048 * 12 * 4
    assert many - few > 5.9 * one_input
    assert abs(many_offloaded - few_offloaded) < 0.1 * one_input


def alive(kind):
    return sum(type(each) is kind for each in gc.get_objects())


def prefetched():
    return sum(type(each) is activation_offload._Upload and each.memory is not None for each in gc.get_objects())


def raise_once(*_):
    raise KeyError("on purpose")


def interrupted():
    model = Net()
    sharded(model)
    x = inputs(rows=2048)
    model(x).sum().backward()
    level = torch.cuda.memory_allocated()

    def assert_nothing_is_left():
        gc.collect()
        assert poll(lambda: alive(activation_offload._Stored) == 0, 10)
        assert torch.cuda.memory_allocated() - level < 0.1 * 2048 * 12 * 4

    output = model(x)
    assert alive(activation_offload._Stored) == 3
    del output
    assert_nothing_is_left()
    with model.blocks[1].down.register_forward_hook(raise_once), contextlib.suppress(KeyError):
        model(x)
    assert_nothing_is_left()

    # Backward ends after the last block, which has prefetched the input of the one before. The graph lives on.
    hidden = model.blocks[1](model.blocks[0](model.stem(x)))
    loss = model.blocks[2](hidden).sum()
    torch.autograd.grad(loss, hidden, retain_graph=True)
    assert prefetched() == 0
    uploads = []
    hidden.register_hook(lambda _: uploads.append(prefetched()))
    hidden.register_hook(raise_once)
    with contextlib.suppress(KeyError):
        torch.autograd.grad(loss, model.stem.bias)
    # The device's autograd thread lets go of the failed pass a moment after the caller has its error.
    assert uploads == [1] and poll(lambda: prefetched() == 0, 10)
    del hidden, loss
    assert_nothing_is_left()


def test_nothing_is_left_behind():
    ranks.run_simulated(2, interrupted)


def races_without_waits():
    model = Net()
    sharded(model)
    with mock.patch.object(Copy, "wait"):
        model(inputs()).sum().backward()
    return checker.take_faults()


@pytest.mark.slow
def test_the_checker_would_see_a_missing_wait():
    assert all(ranks.run_simulated(2, races_without_waits, fresh=True))


class Editing(Block):
    def forward(self, x):
        return super().forward(x.mul_(2))


def edit_an_input():
    model = Net(depth=0)
    model.blocks.append(Editing())
    sharded(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(torch.ones(2, 7)).sum().backward()


@pytest.mark.slow
def test_a_block_that_edits_its_input_is_refused_as_without_offload():
    ranks.run(1, edit_an_input, fresh=True)


def test_it_needs_checkpointed_blocks():
    with pytest.raises(ValueError, match="Name those in activation_checkpointing"):
        GroupShardedStrategy(activation_offload=True)


def compiled_weights(offload):
    model = Net()
    optimizer = sharded(model, activation_offload=offload)
    torch.compile(model, backend="aot_eager")(torch.full((2, 7), 1.0 + dist.get_rank())).sum().backward()
    optimizer.step()
    return dict(full_state_dict(model))


@pytest.mark.slow
def test_in_a_compiled_model():
    torch.testing.assert_close(*(ranks.run(2, compiled_weights, offload)[0] for offload in (False, True)))
