"""What goes wrong only when the host is not the device."""

import copy
from functools import partial

import pytest
import torch

from lightning_shard import shard_optimizer
from tests import ranks
from tests.accelerator import support
from tests.training import Module, Net, batches, loader, loss_of, sgd, small, strategy, trainer


def offload_with(make_optimizer):
    model = Net()
    with pytest.raises(ValueError, match="offload=True") as refusal:
        shard_optimizer(model, make_optimizer(model.parameters()), stage=2, offload=True)
    assert all(type(param) is torch.nn.Parameter and param.is_cpu for param in model.parameters())
    return str(refusal.value)


def with_lr_on_the_device(params):
    return torch.optim.AdamW(params, lr=torch.tensor(0.1, device="cuda"), foreach=False)


@pytest.mark.parametrize(
    ("make_optimizer", "cause"),
    [
        (partial(torch.optim.AdamW, capturable=True), "capturable=True"),
        (partial(torch.optim.RMSprop, capturable=True), "capturable=True"),
        (with_lr_on_the_device, "lr on cuda:0"),
    ],
)
def test_offload_refuses_an_optimizer_that_needs_the_device(make_optimizer, cause):
    assert cause in ranks.run_simulated(1, offload_with, make_optimizer)[0]


class WithTeacher(Module):
    def __init__(self, moves_it):
        super().__init__()
        self.moves_it = moves_it
        self.teachers = []

    def configure_optimizers(self):
        self.teachers.append(copy.deepcopy(self.net).to(self.device if self.moves_it else None))
        return super().configure_optimizers()

    def training_step(self, data, index):
        loss_of(self.teachers[0], data)
        raise RuntimeError("another error")


def error_of_a_fit(moves_it):
    with pytest.raises(RuntimeError) as raised:
        trainer(strategy(2), accelerator="cuda").fit(WithTeacher(moves_it), loader(batches(1)))
    return str(raised.value)


def test_a_copy_from_configure_optimizers_is_on_the_host_until_it_is_moved():
    assert "on the same device" in ranks.run_simulated(1, error_of_a_fit, moves_it=False)[0]
    assert ranks.run_simulated(1, error_of_a_fit, moves_it=True)[0] == "another error"


def compile_for_cuda_graphs(stage):
    """Inductor cannot run here, so its option is set as it sets it: around the backend."""

    def backend(graph, inputs):
        with torch._inductor.config.patch(torch._inductor.list_mode_options("reduce-overhead")):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    model = Net()
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    shard_optimizer(model, sgd(model.parameters()), dtype="bf16", **small(stage))
    return support.loss_of(model, 0, 0, torch.bfloat16).isfinite().item()


def cuda_graphs_at_each_stage():
    assert compile_for_cuda_graphs(2)
    with pytest.raises(RuntimeError, match="which a CUDA graph cannot capture"):
        compile_for_cuda_graphs(3)


def test_cuda_graphs_are_refused_at_stage_3():
    ranks.run_simulated(1, cuda_graphs_at_each_stage, fresh=True)
