"""A model that came in bf16 is given back in bf16, but a checkpoint that is saved after `fit` holds its masters."""

import pytest
import torch
from torch.testing import assert_close

from lightning_shard import full_state_dict
from tests.engine.side_by_side import on_ranks
from tests.plugin.habits import EXACT, Whole, fit, held_out
from tests.training import strategy


class InBf16(Whole):
    def __init__(self):
        super().__init__()
        self.net.head.bias.requires_grad_(False)
        self.bfloat16()

    def on_train_end(self):
        self.masters = full_state_dict(self)


def run(epochs, form, stage, ckpt_path=None):
    chosen = strategy(stage, dtype="bf16", checkpoint_format=form)
    return fit(chosen, InBf16(), validation=0, max_epochs=epochs, ckpt_path=ckpt_path)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "stage"), [("full", 2), ("sharded", 3)])
@on_ranks(2)
def test_a_run_resumes_from_it_as_if_it_had_never_stopped(form, stage):
    runner = run(1, form, stage)
    assert {param.dtype for param in runner.lightning_module.parameters()} == {torch.bfloat16}
    runner.save_checkpoint("after.ckpt")
    resumed, unbroken = run(2, form, stage, "after.ckpt"), run(2, form, stage)
    assert_close(resumed.lightning_module.masters, unbroken.lightning_module.masters, **EXACT)


@on_ranks(2)
def test_the_masters_outlast_an_evaluation_and_a_changed_weight_is_saved_as_it_is():
    runner = run(1, "full", 2)
    module = runner.lightning_module
    runner.test(module, held_out(), verbose=False)
    module.net.stem.weight.data[0, 0] = 3
    runner.save_checkpoint("edited.ckpt")
    expected = {**module.masters, "net.stem.weight": module.net.stem.weight.detach().float()}
    assert_close(torch.load("edited.ckpt")["state_dict"], expected, **EXACT)
