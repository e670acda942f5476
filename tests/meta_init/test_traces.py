"""What a recording leaves in the process, and what it costs a model that it does not concern."""

import gc
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules import module as torch_module

from lightning_shard.meta_init import history, tracking
from lightning_shard.meta_init.materializer import Materializer, recording, set_source
from tests import ranks
from tests.meta_init.models import FAMILIES, recorded


def global_state():
    hooks = {name: len(table) for name, table in vars(torch_module).items() if name.endswith("_registration_hooks")}
    assert len(hooks) == 3
    return hooks, torch.get_rng_state, torch.set_rng_state, transformers.PreTrainedModel.init_weights


def check_nothing_is_left():
    """Without the cycle collector, so that nothing passes by luck. It needs a process with no other meta model."""
    gc.collect()
    gc.disable()
    try:
        before = global_state()
        with recording():
            real = FAMILIES["llama"]()
            assert global_state() != before
        assert global_state() == before
        real.save_pretrained("llama")
        with recording():
            real = transformers.LlamaForCausalLM.from_pretrained("llama")
        assert global_state() == before
        with pytest.raises(KeyError), recording():
            raise KeyError
        assert global_state() == before

        first, second = recorded(FAMILIES["llama"]), recorded(lambda: nn.Linear(2, 2))
        waiting = global_state()
        assert sum(waiting[0].values()) == sum(before[0].values()) + 1 and waiting[1:] == before[1:]
        Materializer(first).close()
        assert global_state() == waiting
        del second
        assert global_state() == before

        unrecorded = nn.Linear(2, 2, bias=False, device="meta")
        set_source(unrecorded.weight, torch.ones(2, 2))
        assert global_state() == waiting
        Materializer(unrecorded).close()
        assert global_state() == before
    finally:
        gc.enable()


def test_no_global_hook_outlasts_the_last_waiting_tensor():
    ranks.run(1, check_nothing_is_left, fresh=True)


def check_freed_inside_another_hook():
    gc.collect()
    before, models = global_state(), [recorded(lambda: nn.Linear(2, 2))]
    with (
        torch_module.register_module_parameter_registration_hook(lambda *_: models.clear()),
        torch_module.register_module_parameter_registration_hook(lambda *_: None),
    ):
        nn.Linear(2, 2)
    assert not history.kept_alive
    tracking.parameter_hook()
    assert global_state() == before


def test_the_last_tensor_may_be_freed_while_torch_runs_its_hooks():
    ranks.run(1, check_freed_inside_another_hook, fresh=True)


def test_an_operator_on_real_tensors_costs_few_python_calls():
    gc.collect()
    history.forget_borrowed()
    tensor, calls = torch.empty(3), []
    with recording():
        tensor.uniform_()
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename) if event == "call" else None)
        tensor.uniform_()
        sys.setprofile(None)
    assert sum("meta_init" in file for file in calls) == 3
    assert not any("pytree" in file for file in calls)
