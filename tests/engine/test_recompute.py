"""`activation_checkpointing` saves memory in any mode, and changes nothing else."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_shard import full_state_dict, shard_optimizer
from tests.engine.side_by_side import naming, on_ranks
from tests.engine.test_transformers import build, tokens
from tests.training import FP32, Block, Net, batch, loss_of, sgd, small


class Stateful(nn.Module):
    """Its output depends on state that it changes, in each of the ways that modules do."""

    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12))
        self.norm = nn.BatchNorm1d(12, affine=False)
        self.register_buffer("in_place", torch.ones(()))
        self.register_buffer("reassigned", torch.ones(12))
        self.register_buffer("codebook", torch.ones(2**12, 12))
        self.register_buffer("table", None)
        self.table_length = 0
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.in_place += 0.25
        self.reassigned = 0.5 * self.reassigned + x.detach().mean(0)
        if self.calls > 2:
            self.codebook.data.mul_(0.9)
        if self.table_length < len(x) + self.calls:
            self.table_length = len(x) + self.calls
            self.table = torch.linspace(0, 1, self.table_length)[:, None]
        scale = self.in_place * self.codebook[0] + self.reassigned + self.table[: len(x)]
        return x + self.norm(torch.tanh(self.layer(x) * scale / self.calls))


class Twice(Net):
    def __init__(self):
        super().__init__(depth=0)
        self.shared = Stateful()
        self.blocks.extend([self.shared, self.shared])


def train(model, optimizer, loss=lambda model, step: loss_of(model, batch(0, step)), passes=1):
    for step in range(3):
        value = loss(model, step)
        for _ in range(passes):
            value.backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(1)
def test_the_recomputation_sees_the_state_of_its_forward_pass_and_leaves_no_trace():
    reference = Twice()
    train(reference, sgd(reference.parameters()), passes=2)
    for stage in (2, 3):
        model = Twice()
        optimizer = shard_optimizer(model, sgd(model.parameters()), **small(stage), activation_checkpointing=[Stateful])
        count, runs = model.shared.in_place, []
        model.shared.layer.register_forward_hook(lambda *_, runs=runs: runs.append(1))
        train(model, optimizer, passes=2)
        assert len(runs) == 3 * 2 * 3
        assert model.shared.calls == 6 and model.shared.in_place is count
        assert_close(full_state_dict(model), reference.state_dict(), rtol=1e-5, atol=1e-6)


@on_ranks(1)
def test_a_large_constant_buffer_is_not_copied():
    model, addresses = Net(depth=1), []
    block = model.blocks[0]
    block.register_buffer("mask", torch.ones(256, 256))
    block.up.register_forward_hook(lambda *_: addresses.append(torch._C._data_address(block.mask)))
    train(model, shard_optimizer(model, sgd(model.parameters()), activation_checkpointing=[Block]))
    assert len(addresses) == 6 and len(set(addresses)) == 1


def continued(model, step):
    """The loss of tokens that follow others, which are in the cache."""
    first, second = tokens(0, step), tokens(1, step)
    cache = model(first, use_cache=True).past_key_values
    loss = model(second, labels=second, past_key_values=cache, use_cache=True).loss
    model.caches.append(cache)
    return loss


def saved_bytes(model):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
        model(tokens(0, 0), use_cache=False)
    return sum(sizes)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("training", [False, True])
@on_ranks(1)
def test_transformers_layers_are_recomputed_in_any_mode_and_fill_their_cache_once(family, training):
    reference = build(family).train(training)
    reference.caches = []
    train(reference, sgd(reference.parameters()), continued)
    for stage in (3, 2):
        model = build(family).train(training)
        model.caches = []
        layers = list(model._no_split_modules)
        optimizer = shard_optimizer(model, sgd(model.parameters()), **small(stage), activation_checkpointing=layers)
        train(model, optimizer, continued)
        assert [cache.get_seq_length() for cache in model.caches] == [12] * 3
        assert_close(full_state_dict(model), reference.state_dict(), rtol=1e-5, atol=FP32["atol"])
    if family == "llama":  # GPT-2 gives its layers the cache by position, where the switch does not look
        assert model.train()(tokens(0, 0)).past_key_values.get_seq_length() == 0  # nobody has asked for it
    assert saved_bytes(model.eval()) == saved_bytes(model.train()) < saved_bytes(reference) / 2


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.ones(()))

    def forward(self, x):
        self.count = self.count + 1  # which the compiler refuses inside a checkpoint, so that it runs uncompiled
        return super().forward(x * self.count)


@on_ranks(1)
def test_a_compiled_block_is_recomputed():
    for stage, block, fullgraph in ((1, Block, True), (2, Block, True), (2, Counting, False)):
        torch.compiler.reset()
        checkpoints = []

        def backend(graph, inputs, checkpoints=checkpoints):
            checkpoints.extend(node for node in graph.graph.nodes if "activation_checkpoint" in str(node.target))
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        reference, model = Net(depth=0), Net(depth=0)
        reference.blocks.append(block())
        model.blocks.append(block())
        model.load_state_dict(reference.state_dict())
        model.blocks[0] = torch.compile(model.blocks[0], backend=backend, fullgraph=fullgraph)
        with naming(f"stage {stage}, {block.__name__}"):
            train(reference, sgd(reference.parameters()))
            train(model, shard_optimizer(model, sgd(model.parameters()), stage=stage, activation_checkpointing=[block]))
            assert checkpoints or not fullgraph
            assert_close(list(full_state_dict(model).values()), list(reference.state_dict().values()), **FP32)


class Switchable(Block):
    def __init__(self):
        super().__init__()
        self.active, self.scales, self.log = ["first"], {"first": 1.0, "second": -2.0}, []

    def forward(self, x):
        self.log.append(len(x))
        return super().forward(x * self.scales[self.active[0]])


def changed_between_forwards(model, step):
    """Each pass finds the block in another state, and backward finds it in none of them."""
    data, block = batch(0, step), model.blocks[0]
    halved = {name: param / 2 for name, param in model.named_parameters()}
    loss = torch.func.functional_call(model, halved, data[0]).square().mean()
    with block.up.register_forward_hook(lambda layer, args, output: output + 1):
        loss = loss + loss_of(model, data)
    block.active[0] = "second"
    loss = loss + loss_of(model, data)
    block.active = ["first"]
    return loss


@on_ranks(1)
def test_recomputation_sees_the_weights_hooks_and_lists_of_its_own_pass():
    def make():
        model = Net(depth=1)
        model.blocks[0] = Switchable()
        return model

    reference = make()
    train(reference, sgd(reference.parameters()), changed_between_forwards)
    for stage in (2, 3):
        model = make()
        optimizer = shard_optimizer(model, sgd(model.parameters()), **small(stage), activation_checkpointing=[Block])
        train(model, optimizer, changed_between_forwards)
        assert model.blocks[0].log == reference.blocks[0].log
        assert_close(full_state_dict(model), reference.state_dict(), rtol=1e-5, atol=1e-6)
