"""`torch.compile`, mostly through Dynamo and AOTAutograd alone, since Inductor's code generation is slow."""

import shutil

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close

from lightning_shard import full_state_dict, shard_optimizer
from tests import ranks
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


@pytest.mark.parametrize("level", slow_except(["O2"], ["O1", "O2"]))
def test_compiled_losses_are_the_eager_ones(level):
    ranks.run(2, check_losses, level)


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
