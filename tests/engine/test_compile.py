"""`torch.compile`, through Dynamo and AOTAutograd. Code generation adds nothing that sharding could affect."""

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close

from lightning_shard import shard_optimizer
from tests import ranks
from tests.training import FP32, STAGES, Module, Net, batch, batches, loader, loss_of, sgd, small, strategy, trainer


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


@pytest.mark.parametrize("level", ["O1", "O2"])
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
