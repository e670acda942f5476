"""Models that come with aliases, ignored weights or adapters."""

import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.testing import assert_close

from tests.engine.side_by_side import Ordinary, Sharded, compare, exactly, on_ranks, small_net
from tests.training import FP32, STAGES, sgd


@pytest.mark.parametrize("frozen", [False, True])
@on_ranks(2)
def test_a_view_from_before_sharding_follows_its_weight(frozen):
    def script(run):
        for _ in range(2):
            run.train(1)
            for view in run.model.views:
                view.mul_(0.5)
        return [view.clone() for view in run.model.views], run.model.snapshot

    def build():
        model = small_net()
        model.head.requires_grad_(not frozen)
        model.views = [model.head.weight.data[1:, ::2], model.head.bias.detach()[:2]]
        model.snapshot = model.head.weight.detach().clone()
        return model

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compare(script, build)
        run = Sharded(2, build(), dtype="bf16")
        exactly(script(run)[0][0], run.weights()["head.weight"][1:, ::2])


@on_ranks(2)
def test_an_array_from_before_sharding_follows_its_weight():
    def script(run):
        for _ in range(3):
            run.train(1)
            for array in run.model.arrays:
                array *= 0.5
        return [torch.tensor(array) for array in run.model.arrays], run.model.view.clone()

    def build():
        model = small_net()
        model.arrays = [param.detach().numpy() for param in model.head.parameters()]
        model.view = model.head.bias.data[1:]
        return model

    compare(script, build)


@pytest.mark.parametrize("name", ["weight", "bias"])
@on_ranks(2)
def test_a_tie_through_data_is_refused_and_a_swap_is_not(name):
    def pair(run):
        return [getattr(layer, name) for layer in run.model.twins]

    def build():
        model = small_net()
        model.twins = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        return model

    def swap(run):
        first, second = pair(run)
        first.data, second.data = second.data, first.data
        run.train(1)

    compare(swap, build)
    for stage in STAGES:
        run = Sharded(stage, build(), dtype="bf16")
        first, second = pair(run)
        second.data = first.data
        with pytest.raises(RuntimeError, match=f"twins.0.{name} and twins.1.{name} were made to share"):
            run.train(1)


@on_ranks(2)
def test_a_load_hook_that_is_added_after_sharding_sees_the_loaded_values():
    def halve(module, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"] / 2

    def script(run):
        run.model.head.register_load_state_dict_pre_hook(halve)
        run.model.load_state_dict(small_net(seed=1).state_dict())

    compare(script)


@on_ranks(2)
def test_a_frozen_weight_that_ddp_ignores_keeps_each_ranks_own_values():
    for stage in STAGES:
        model = small_net()
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["stem.weight"])
        with pytest.raises(ValueError, match=r"marked for DDP to ignore.*Freeze it"):
            Sharded(stage, model)
        own = model.stem.weight.requires_grad_(False).add_(dist.get_rank()).clone()
        run = Sharded(stage, model, dtype="bf16")
        run.train(2)
        assert type(model.stem.weight) is nn.Parameter
        exactly(model.stem.weight.data, own)
        assert not torch.equal(run.weights()["stem.bias"], small_net().stem.bias)


def experts_with_lora():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    return peft.get_peft_model(transformers.MixtralForCausalLM(config), lora)


def next_token_loss(model, data):
    tokens = (data[0].abs() * 10).long() % 32
    return model(input_ids=tokens, labels=tokens).loss


@pytest.mark.slow
@on_ranks(2)
def test_lora_on_stacked_experts_trains():
    given, model = experts_with_lora().state_dict(), experts_with_lora()
    reference = Ordinary(model, sgd(model.parameters()))
    reference.train(5, loss=next_token_loss)
    expected = reference.weights()
    for stage in STAGES:
        full, half = (Sharded(stage, experts_with_lora(), dtype=dtype) for dtype in ("fp32", "bf16"))
        full.train(5, loss=next_token_loss), half.train(5, loss=next_token_loss)
        assert_close(full.weights(), expected, **FP32)
        for name, weight in half.weights().items():  # a frozen weight has not moved, and so must be exact
            assert (weight - expected[name]).norm() <= 0.05 * (expected[name] - given[name]).norm(), name
