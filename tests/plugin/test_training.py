"""The strategy under a Trainer, against `strategy="ddp"`."""

import pytest
import torch
from torch.testing import assert_close

from tests import ranks
from tests.marks import slow_except
from tests.training import FP32, STAGES, Module, Net, adamw, batches, loader, sgd, strategy, trainer


def fit(chosen, make_optimizer, **options):
    module = Module(Net(), make_optimizer)
    trainer(chosen, **options).fit(module, loader(batches(7)))
    return module


def check_equals_ddp():
    cases = [(sgd, {}), (adamw, {}), (sgd, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.3})]
    cases += [(sgd, {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"})]
    for make_optimizer, options in cases:
        expected = fit("ddp", make_optimizer, **options).state_dict()
        for stage in STAGES:
            assert_close(fit(strategy(stage), make_optimizer, **options).state_dict(), expected, **FP32)


@pytest.mark.parametrize("world", slow_except([2], [1, 2, 3]))
def test_fp32_equals_ddp(world):
    ranks.run(world, check_equals_ddp)


def check_module_is_ordinary_again():
    fresh = Module()
    for stage in STAGES:
        module = fit(strategy(stage, dtype="bf16", activation_checkpointing=["Block"]), adamw)
        for ours, theirs in zip(module.net.modules(), fresh.net.modules(), strict=True):
            assert vars(ours).keys() == vars(theirs).keys()
            assert not (ours._forward_hooks or ours._forward_pre_hooks or ours._load_state_dict_pre_hooks)
        for param in module.parameters():
            assert type(param) is torch.nn.Parameter and param.dtype == torch.float32 and not vars(param)
            assert param.untyped_storage().nbytes() == param.nbytes
        assert not torch.equal(module.net.head.weight, module.net.head.weight.bfloat16().float())
        module.double()(torch.ones(1, 7, dtype=torch.float64)).sum().backward()
        assert module.net.head.weight.grad.dtype == torch.float64


def test_the_module_is_an_ordinary_one_after_fit():
    ranks.run(2, check_module_is_ordinary_again)
