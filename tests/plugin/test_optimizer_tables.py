"""Optimizers lay their state out in many ways. A checkpoint has every rank's part of it."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.engine.side_by_side import on_ranks
from tests.plugin.habits import AS_DDP, Whole, fit, on, weights
from tests.training import strategy


class Counting(torch.optim.SGD):
    """Its state has an entry for the whole optimizer, as MADGRAD's has."""

    def step(self, closure):
        loss = super().step(closure)
        self.state["count"] = self.state.get("count", torch.zeros(1)) + 1
        return loss


class ByPlace(torch.optim.SGD):
    """It saves its state by group and position, as wrappers do."""

    def state_dict(self):
        places = enumerate(self.param_groups[0]["params"])
        own = {(0, index): self.state[param] for index, param in places if param in self.state}
        return {"own": own, "inner": {**super().state_dict(), "state": {}}}

    def load_state_dict(self, saved):
        super().load_state_dict({**saved["inner"], "state": {index: own for (_, index), own in saved["own"].items()}})


@pytest.mark.parametrize("kind", [Counting, ByPlace])
@pytest.mark.parametrize("checkpoint_format", ["full", "sharded"])
@on_ranks(2)
def test_a_run_resumes_with_all_of_the_state(kind, checkpoint_format):
    def run(chosen, **options):
        return fit(chosen, Whole(make_optimizer=lambda params: kind(params, 0.05, momentum=0.9)), **options)

    def save_alone(module):
        if module.global_rank == 1:
            alone.append(module.trainer.optimizers[0].state_dict())
        dist.barrier()

    alone, expected = [], weights(run("ddp", max_epochs=2))
    runner = run(strategy(2, checkpoint_format=checkpoint_format), callbacks=[on(on_train_end=save_alone)])
    runner.save_checkpoint("a.ckpt")
    whole = run("ddp").optimizers[0].state_dict()
    table = "state" if kind is Counting else "own"
    for each in (*alone, runner.optimizers[0].state_dict()):
        assert_close(each[table], whole[table], **AS_DDP)
    assert_close(weights(run(strategy(3), max_epochs=2, ckpt_path="a.ckpt")), expected, **AS_DDP)
