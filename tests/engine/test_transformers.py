"""Llama and GPT-2 from transformers, with no configuration."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from lightning_shard import full_state_dict, shard_optimizer
from lightning_shard.engine.params.bucket import sharded_param_of
from tests import ranks
from tests.training import FP32, sgd


def build(family):
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        config = transformers.GPT2Config(
            n_embd=16, n_layer=3, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes
        )
    else:
        config = transformers.LlamaConfig(
            hidden_size=16, intermediate_size=24, num_hidden_layers=3, num_attention_heads=2, **sizes
        )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def tokens(rank, step):
    return torch.randint(1, 50, (2, 6), generator=torch.Generator().manual_seed(10 * step + rank))


def generate(model, rank):
    return model.eval().generate(
        tokens(rank, 9), min_new_tokens=2 + 3 * rank, max_new_tokens=2 + 3 * rank, do_sample=False
    )


def check(family):
    rank, reference = dist.get_rank(), build(family)
    optimizer = sgd(reference.parameters())
    for step in range(3):
        for each in range(2):
            (reference(tokens(each, step), labels=tokens(each, step)).loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    start = build(family).state_dict()
    cases = [(None, {}), (True, {}), (False, {}), (None, {"dtype": "bf16"})]
    cases += [(None, {"activation_checkpointing": list(reference._no_split_modules)})]
    for reentrant, options in cases:
        model = build(family)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        optimizer = shard_optimizer(model, sgd(model.parameters()), stage=3, persist_below=0, **options)
        for step in range(3):
            with torch.autocast("cpu", enabled="dtype" in options):
                loss = model(tokens(rank, step), labels=tokens(rank, step)).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert all(sharded_param_of(param).bucket.weights is None for param in model.parameters())
        assert len({sharded_param_of(param).unit for param in model.parameters()}) == 6  # three are the blocks
        weights = full_state_dict(model)
        if "dtype" in options:
            for name, expected in reference.state_dict().items():
                assert (weights[name] - expected).norm() <= 8 * 2**-7 * (expected - start[name]).norm(), name
            assert generate(model, rank).shape == (2, 8 + 3 * rank)
        else:
            assert_close(weights, reference.state_dict(), rtol=1e-5, atol=FP32["atol"])
            assert torch.equal(generate(model, rank), generate(reference, rank))
        full_state_dict(model)  # the rank that ends first serves the other here


@pytest.mark.slow
def test_llama_and_gpt2_train_and_generate_at_stage_3():
    ranks.run(2, check_both)


def check_both():
    check("llama")
    check("gpt2")
