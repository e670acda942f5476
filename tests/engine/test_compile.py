"""`torch.compile`, mostly through Dynamo and AOTAutograd alone, since Inductor's code generation is slow."""

import itertools
import shutil

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

from lightning_shard import full_state_dict, shard_optimizer
from lightning_shard.engine.params.bucket import sharded_param_of
from tests import ranks
from tests.engine.side_by_side import naming
from tests.marks import slow_except
from tests.training import (
    FP32,
    STAGES,
    Module,
    Net,
    batch,
    batches,
    loader,
    loss_of,
    one_process,
    sgd,
    small,
    strategy,
    trainer,
)


class Recorder:
    """A backend that notes how many linear layers each graph has."""

    def __init__(self):
        torch._dynamo.reset()
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(
            sum("linear" in str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        )
        return aot_autograd(fw_compiler=lambda module, _: make_boxed_func(module.forward))(graph, inputs)


def losses(stage, level, backend=None):
    model = Net()
    model.stem.weight.requires_grad_(False)
    optimizer = shard_optimizer(model, sgd(model.parameters()), dtype="bf16", level=level, **small(stage))
    run = model if backend is None else torch.compile(model, backend=backend, fullgraph=stage < 3)
    found = []
    for step in range(4):
        with torch.autocast("cpu"), torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found.append(loss_of(run, batch(dist.get_rank(), step)))
        found[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(found).detach()


def check_losses(level):
    for stage in STAGES:
        backend = Recorder()
        assert_close(losses(stage, level, backend), losses(stage, level), rtol=2**-7, atol=0)
        if stage < 3:
            assert backend.graphs == [8]
        else:
            assert backend.graphs.count(2) == 1, f"all blocks share one unbroken graph: {backend.graphs}"


@pytest.mark.slow
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_compiled_losses_are_the_eager_ones(level):
    ranks.run(2, check_losses, level)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_head": 2, "n_layer": 3}
    model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False, **dropout))

    def loss(step):
        ids = torch.randint(32, (2, 6), generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
        return model(ids, labels=ids).loss

    return model, model.transformer.h, loss


def net():
    model = Net(depth=3)
    return model, model.blocks, lambda step: loss_of(model, batch(dist.get_rank(), step))


def train_checkpointed(stage, how, backend, in_place=False):
    model, blocks, loss = gpt2() if how == "transformers" else net()
    options = {"activation_checkpointing": [type(blocks[0])]} if how == "option" else {}
    if how == "transformers":
        model.gradient_checkpointing_enable()
    for index, block in enumerate(blocks):
        blocks[index] = checkpoint_wrapper(block) if how == "wrapper" else block
        if backend is not None and in_place:
            blocks[index].compile(backend=backend, fullgraph=True)
        elif backend is not None:
            blocks[index] = torch.compile(blocks[index], backend=backend, fullgraph=True)
    optimizer = shard_optimizer(model, sgd(model.parameters()), dtype="bf16", **small(stage), **options)
    found = []
    for step in range(3):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            with torch.autocast("cpu"):
                found.append(loss(step))
            assert stage < 3 or sharded_param_of(next(blocks[0].parameters())).bucket.weights is None
            found[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(found).detach()


def check_checkpointed(how, stages, forms):
    expected = train_checkpointed(2, how, None)
    for stage, in_place in itertools.product(stages, forms):
        with naming(f"stage {stage}, in place: {in_place}"):
            backend = Recorder()
            assert_close(train_checkpointed(stage, how, backend, in_place), expected, rtol=2**-7, atol=0)
            assert len(backend.graphs) == 1, "equal blocks share one graph"


@pytest.mark.parametrize("how", slow_except(["wrapper"], ["wrapper", "option", "transformers"]))
def test_compiled_and_checkpointed_blocks_share_one_whole_graph_at_stage_3(how):
    ranks.run(2, check_checkpointed, how, [3], [False, True])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wrapper", "option", "transformers"])
def test_so_they_do_at_the_lower_stages(how):
    ranks.run(2, check_checkpointed, how, [1, 2], [False, True], limit=240)


def check_trainer():
    expected = Module()
    trainer("ddp").fit(expected, loader(batches(3)))
    for stage in STAGES:
        module, backend = Module(), Recorder()
        fit = trainer(strategy(stage))
        fit.fit(torch.compile(module, backend=backend), loader(batches(3)))
        assert backend.graphs
        fit.save_checkpoint("compiled.ckpt")
        assert_close(Module.load_from_checkpoint("compiled.ckpt").state_dict(), expected.state_dict(), **FP32)
        dist.barrier()


@pytest.mark.slow
def test_a_compiled_module_trains_saves_and_loads_uncompiled():
    ranks.run(2, check_trainer)


class Layer(torch.nn.Linear):
    def forward(self, x):
        """After a graph break, torch 2.11 starts no new graph in a forward of its own layers."""
        return torch.nn.functional.linear(x, self.weight, self.bias)


def two_layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(Layer(7, 12), torch.nn.Tanh(), Layer(12, 3))


def check_inductor():
    """Inductor's code checks strides and reuses buffers, which a parameter that is a view of a bucket could upset."""
    expected = one_process(two_layers(), sgd, 2, 3)
    # Probing the CPU's vector instructions, and precompiling headers, would take most of the time.
    options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    with torch._inductor.config.patch(options):
        for stage in STAGES:
            torch._dynamo.reset()
            counters.clear()
            model = two_layers()
            optimizer = shard_optimizer(model, sgd(model.parameters()), **small(stage))
            compiled = torch.compile(model, fullgraph=stage < 3)
            for step in range(3):
                loss_of(compiled, batch(dist.get_rank(), step)).backward()
                optimizer.step()
                optimizer.zero_grad()
            assert counters["inductor"], f"nothing was compiled at stage {stage}"
            assert_close(full_state_dict(model), expected, **FP32)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")
def test_inductor_trains_as_one_process():
    ranks.run(2, check_inductor, limit=240, fresh=True)
