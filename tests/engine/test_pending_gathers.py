"""At stages 1 and 2 new weights are still on their way when a step returns. Nothing may read the old ones."""

import contextlib
import copy
import ctypes
import io
import os
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from lightning_shard import full_state_dict
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.engine import engine_of
from tests import ranks
from tests.engine.side_by_side import Sharded, exactly, naming, on_ranks
from tests.marks import HAS_TORCHSCRIPT
from tests.plugin.habits import on
from tests.training import Module, Net, batch, batches, loader, strategy, trainer
from tests.transports import spying


@contextlib.contextmanager
def late_weights():
    """The other ranks' shards reach their place only when they are awaited, as on a very slow link."""
    all_gather = collectives.all_gather

    def late(mesh, shards, name=""):
        copy = collectives.Shards(shards.flat.clone(), shards.bounds, mesh.shard)
        transfer = all_gather(mesh, copy, name)
        transfer.afterwards.append(lambda: shards.flat.copy_(copy.flat))
        return transfer

    with mock.patch.object(collectives, "all_gather", late):
        yield


def pending(model):
    return len(engine_of(model).weights.pending.transfers)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def squared(x):
    return (x * x).sum()


class Listed(list):
    pass


X = batch(0, 9)[0]
READS = {
    "forward": lambda model, weight: model(X),
    "forward without the call": lambda model, weight: model.blocks[2].down.forward(torch.ones(25)),
    "clone": lambda model, weight: weight.clone(),
    "data": lambda model, weight: weight.data + 0,
    "a list": lambda model, weight: torch.stack(torch._foreach_norm(list(model.parameters()))),
    "a subclass of list": lambda model, weight: torch.cat(Listed([weight, weight])),
    "numpy": lambda model, weight: torch.tensor(weight.detach().numpy()),
    "as the source of a copy": lambda model, weight: torch.empty(weight.shape).copy_(weight),
    "as_tensor": lambda model, weight: torch.as_tensor(weight, dtype=torch.float64),
    "torch.func": lambda model, weight: torch.func.grad(squared)(weight),
    "functional_call": lambda model, weight: torch.func.grad(
        lambda params: torch.func.functional_call(model, params, X).sum()
    )(dict(model.named_parameters())),
    "TorchScript": lambda model, weight: torch.jit.script(squared)(weight),
    "the model in TorchScript": lambda model, weight: torch.jit.script(model)(X),
    "state_dict": lambda model, weight: {name: value + 0 for name, value in model.state_dict().items()},
    "deepcopy": lambda model, weight: copy.deepcopy(model)(X),
    "pickle": lambda model, weight: through_a_file(model)(X),
    "a parameter of its class": lambda model, weight: type(weight)(weight.detach().float()) + 0,
    "a parameter made of it": lambda model, weight: nn.Parameter(weight) + 0,
    "an edit": lambda model, weight: weight.data.mul_(0.5) + 0,
    "loading": lambda model, weight: (model.load_state_dict(Net(5).state_dict()), model(X))[1],
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("stage", "dtype"), [(1, "fp32"), (2, "bf16")])
@on_ranks(2)
def test_no_read_sees_a_stale_weight(stage, dtype):
    with late_weights():
        runs = [Sharded(stage, Net(), dtype=dtype, overlap=overlap) for overlap in (True, False)]
        for name, read in READS.items():
            if "TorchScript" in name and not HAS_TORCHSCRIPT:
                continue
            seen = []
            for run in runs:
                run.train(2)
                with naming(name):
                    assert bool(pending(run.model)) == run.options["overlap"]
                    seen.append(copy.copy(read(run.model, run.model.blocks[2].down.weight)))
            with naming(name):
                exactly(*seen)


@on_ranks(2)
def test_a_layer_waits_for_its_own_weights_only():
    run, left = Sharded(2, Net(depth=6)), []
    run.train(2)
    run.optimizer.zero_grad(), run.model.zero_grad()
    before = pending(run.model)
    for block in run.model.blocks:
        block.register_forward_pre_hook(lambda *_: left.append(pending(run.model)))
    run.model(X)
    assert before > left[0] > left[2] > left[4] > pending(run.model) == 0


@on_ranks(2)
def test_buffers_do_not_queue_behind_the_weights():
    model = Net()
    model.register_buffer("table", torch.ones(3))
    run = Sharded(2, model)
    sent_on = set()
    with (
        mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast,
        spying(["send"], lambda _, group: sent_on.add(group)),
    ):
        run.train(2)
    assert pending(model) and sent_on and broadcast.call_args.kwargs["group"] not in sent_on


class ByPointer(Net):
    """As a Triton kernel would, it reads a layer's weight by its address, without calling the layer."""

    def forward(self, x):
        address = self.head.weight.data_ptr()
        self.seen = list((ctypes.c_float * 36).from_address(address))
        return self.blocks[0](self.stem(x)) @ self.head.weight.T


@on_ranks(2)
def test_views_and_addresses_give_the_new_weights():
    with late_weights():
        run = Sharded(2, Net())
        alias = run.model.blocks[1].up.weight.data[3:]
        run.train(3)
        assert pending(run.model)
        exactly(alias.clone(), run.weights()["blocks.1.up.weight"][3:])
        run = Sharded(2, ByPointer())
        run.train(3)
        run.model(X)
        exactly(torch.tensor(run.model.seen), run.weights()["head.weight"].flatten())


@on_ranks(2)
def test_training_goes_on_after_the_weights_were_sent_to_another_process():
    with late_weights():
        for dtype, share in (
            ("bf16", lambda m: ForkingPickler.dumps(m.state_dict())),
            ("fp32", nn.Module.share_memory),
        ):
            run, reference = Sharded(2, dtype=dtype), Sharded(2, dtype=dtype)
            run.train(2), reference.train(2)
            share(run.model)
            with pytest.warns(UserWarning, match="does not see later steps"):
                run.train(3), reference.train(3)
            assert pending(run.model)
            exactly(run.weights(), reference.weights())


@pytest.mark.slow
@on_ranks(2, fresh=True)
def test_compiled_code_gets_new_weights_without_a_graph_break():
    with late_weights():
        run, reference = Sharded(2, Net()), Sharded(2, Net(), overlap=False)
        for block in run.model.blocks:
            block.compile(backend="eager", fullgraph=True)
        run.train(3), reference.train(3)
        assert pending(run.model)
        exactly(run.weights(), reference.weights())
        run, reference = Sharded(2, Net()), Sharded(2, Net(), overlap=False)
        whole = torch.compile(run.model, backend="eager", fullgraph=True)
        for _ in range(10):
            run.train(2), reference.train(2)
            exactly(whole(X), reference.model(X))


@on_ranks(2, fresh=True)
def test_weights_that_a_failure_has_cut_off_are_gathered_again():
    def interrupt(module):
        if module.global_step == 3:
            for transfer in engine_of(module).weights.pending.transfers.values():
                transfer.works = [mock.Mock(wait=mock.Mock(side_effect=RuntimeError("closed"))), *transfer.works]
            raise ValueError("enough")

    with late_weights(), pytest.raises(ValueError, match="enough"):
        trainer(strategy(2), callbacks=[on(on_train_batch_end=interrupt)]).fit(module := Module(), loader(batches(5)))
    assert pending(module)
    output, reference = module(X), Net()
    reference.load_state_dict(full_state_dict(module.net))
    assert_close(output, reference(X))


def leave_at_once():
    run = Sharded(2, Net(width=700, depth=2), bucket_size=10**6)
    run.train(2)
    assert pending(run.model)
    if dist.get_rank():
        dist.destroy_process_group()
        return None
    dist.destroy_process_group()
    if not (child := os.fork()):
        os._exit(pending(run.model))
    return os.waitpid(child, 0)[1], run.model(X).detach()


def test_a_rank_may_end_right_after_its_last_step():
    (left_in_child, output), _ = ranks.run(2, leave_at_once, fresh=True)
    assert left_in_child == 0 and output.isfinite().all()
