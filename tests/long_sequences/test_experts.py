"""`expert_parallel_size` against one process, with SGD: Adam would hide a gradient that is too large by a factor."""

import copy
import weakref
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.testing import assert_close

from lightning_shard import (
    DistributedFusedLamb,
    chunk_loss,
    describe,
    from_pretrained,
    full_state_dict,
    gathered,
    shard_optimizer,
)
from lightning_shard.engine.comm.profiling import meter
from lightning_shard.engine.hooks import experts
from lightning_shard.engine.params.gatherer import Gatherer
from tests import ranks
from tests.accelerator.support import assert_similar_update
from tests.engine.side_by_side import on_ranks
from tests.long_sequences.models import FP32, assert_same_weights, batch, build, loss_of, sgd, train
from tests.marks import slow_except

FAMILIES = ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss")


def shard(model, size=2, make_optimizer=sgd, **options):
    options = {"stage": 3, "persist_below": 0, "bucket_size": 2000, **options}
    return shard_optimizer(model, make_optimizer(model), expert_parallel_size=size, **options)


def compare(make_model, size=2, options=None, run=train, make_optimizer=sgd, **training):
    group = (options or {}).get("context_parallel_size", 1)
    reference, model = make_model().to(training.get("device", "cpu")), make_model()
    run(reference, make_optimizer(reference), range(dist.get_world_size() // group), **training)
    with mock.patch.object(experts, "_routed", wraps=experts._routed) as routed:
        run(model, shard(model, size, make_optimizer, **(options or {})), [dist.get_rank() // group], **training)
    assert routed.called
    assert_same_weights(model, reference)
    return model, reference


def with_router_bias(family, implementation=None):
    model = build(family, experts_implementation=implementation)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if "bias" in name:
            nn.init.normal_(tensor, std=0.1)
    return model


CASES = [(family, implementation) for family in FAMILIES for implementation in ("grouped_mm", "eager")]


@pytest.mark.parametrize(("family", "implementation"), slow_except([("gpt_oss", "grouped_mm")], CASES))
@on_ranks(2)
def test_families(family, implementation):
    compare(lambda: with_router_bias(family, implementation))


def one_sided():
    """All scores are tied, but for a bias that sends every token to the first rank's experts."""
    model = build("gpt_oss", experts_implementation="eager")
    for layer in model.model.layers:
        layer.mlp.router.weight.data.zero_()
        layer.mlp.router.bias.data.copy_(torch.tensor([9.0, 9.0, 0.0, 0.0]))
    return model


@on_ranks(2)
def test_a_rank_whose_experts_get_no_token_with_recomputation():
    compare(one_sided, options={"activation_checkpointing": ["GptOssDecoderLayer"]})


def accumulate_and_clip(model, optimizer, sources, steps=4):
    norms = []
    for step in range(steps):
        for part in range(2):
            with (
                optimizer.no_sync() if hasattr(optimizer, "no_sync") and step % 2 and not part else torch.enable_grad()
            ):
                for source in sources:
                    # A penalty on the weights themselves takes the usual way, into the same shards.
                    penalty = model.model.layers[0].mlp.experts.down_proj.square().sum() * (step == 2) if part else 0
                    ((loss_of(model, batch(source, 2 * step + part)) + penalty / 10) / len(sources)).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad(set_to_none=step < 2)
    assert min(norms) > 1


@on_ranks(2)
def test_accumulation_and_clipping():
    compare(lambda: build("mixtral"), run=accumulate_and_clip)


RECOMPUTED = {"activation_checkpointing": ["MixtralDecoderLayer"], "activation_offload": True}
ON_FOUR = {
    "one holder": (4, {}),
    "two holders": (2, {}),
    "two holders, recomputed, with offload": (2, {"offload": True, **RECOMPUTED}),
    "replicas": (2, {"shard_size": 2}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", ON_FOUR)
@on_ranks(4)
def test_on_four_ranks(case):
    compare(lambda: build("mixtral", experts_implementation="eager"), *ON_FOUR[case], run=accumulate_and_clip)


@pytest.mark.slow
@on_ranks(4)
def test_with_all_other_options():
    compare(lambda: chunk_loss(build("mixtral")), 4, {"context_parallel_size": 2, **RECOMPUTED})


@pytest.mark.slow
@on_ranks(2)
def test_lamb():
    compare(
        lambda: build("mixtral"), make_optimizer=lambda model: DistributedFusedLamb(model.parameters(), 0.01, eps=0.1)
    )


def on_the_device(options):
    compare(lambda: build("mixtral", experts_implementation="eager"), options=options, device="cuda")


@pytest.mark.slow
@pytest.mark.parametrize(("world", "options"), [(2, {}), (4, {"offload": True, **RECOMPUTED})])
def test_on_the_simulated_device(world, options):
    ranks.run_simulated(world, on_the_device, options)


@pytest.mark.parametrize("dtype", slow_except(["bf16"], ["bf16", "fp16"]))
@on_ranks(2)
def test_in_a_half_dtype_no_expert_is_gathered_or_kept(dtype):
    """Every token goes to every expert, so that rounding cannot change a route."""
    half = {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    model = build("qwen3_moe", num_experts_per_tok=4)
    start, reference = copy.deepcopy(model), copy.deepcopy(model)
    train(reference, sgd(reference), range(2), steps=1)
    with mock.patch("lightning_shard.engine.plan.half_copies.LARGE_TENSOR", 512):
        optimizer = shard(model, dtype=dtype, **({"init_scale": 256.0} if dtype == "fp16" else {}))
    fetched, fetch = [], experts.Stack.fetch

    def noting(stack, wanted):
        assert wanted == half
        fetched.append(weakref.ref((result := fetch(stack, wanted)).untyped_storage()))
        return result

    def loss(model, data):
        value = loss_of(model, data)
        assert len(fetched) == 4 and not any(reference() for reference in fetched)
        return value

    spy = mock.patch.object(Gatherer, "_note_gathered", autospec=True, side_effect=Gatherer._note_gathered)
    with spy as gathers, mock.patch.object(experts.Stack, "fetch", noting):
        train(model, optimizer, [dist.get_rank()], steps=1, half=half, loss=loss)
    assert gathers.called and not any("experts" in call.args[1].purpose for call in gathers.call_args_list)
    assert_similar_update(full_state_dict(model), reference.state_dict(), start, share=16 * 2**-8)


@pytest.mark.slow
@on_ranks(2)
def test_frozen_experts_edits_and_ranks_that_evaluate_unequally():
    def make_model():
        model = build("mixtral")
        model.model.layers[0].mlp.experts.requires_grad_(False)
        return model

    model, reference = compare(make_model)
    assert "experts are spread over 2 ranks" in str(describe(model))
    data = batch(dist.get_rank())
    for each in (model, reference):
        stack = each.model.layers[1].mlp.experts.down_proj
        stack.data = 3 * stack.detach()
    assert_close(loss_of(model, data), loss_of(reference, data), **FP32)
    with torch.no_grad():
        for _ in range(1 + dist.get_rank()):
            assert_close(loss_of(model, data), loss_of(reference, data), **FP32)
    with gathered(model):
        if dist.get_rank():
            assert_close(loss_of(model, data), loss_of(reference, data), **FP32)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_from_pretrained(family, tmp_path):
    with_router_bias(family).save_pretrained(tmp_path)
    ranks.run(2, load_and_compare, tmp_path)


def load_and_compare(folder):
    loaders = iter(
        [hf.AutoModelForCausalLM.from_pretrained, lambda path: from_pretrained(hf.AutoModelForCausalLM, path)]
    )
    compare(lambda: next(loaders)(folder).train())


def bytes_of_a_step(size, length):
    model = build("mixtral", num_local_experts=28)
    in_experts = sum(param.numel() for name, param in model.named_parameters() if "experts" in name)
    assert 0.89 < in_experts / model.num_parameters() < 0.91
    optimizer = shard(model, size)
    before = meter.bytes_within_nodes
    with mock.patch.object(meter, "users", 1):
        train(model, optimizer, [dist.get_rank()], steps=1, length=length, kind="plain")
    return meter.bytes_within_nodes - before


@pytest.mark.slow
def test_a_step_sends_a_quarter_of_stage_3s_bytes():
    gathering, spread, longer = (max(ranks.run(4, bytes_of_a_step, *case)) for case in [(1, 16), (4, 16), (4, 32)])
    assert spread < longer < 0.25 * gathering


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def refusal(family, changes, options):
    with pytest.raises(ValueError) as caught:
        shard(build(family, **changes), **options)
    return str(caught.value)


REFUSED = [
    ("llama", {}, {}, "needs a transformers model with experts"),
    ("mixtral", {}, {"stage": 2, "persist_below": 2**16}, "needs stage=3"),
    ("mixtral", {}, {"size": 4}, "does not divide the 2 ranks"),
    ("mixtral", {"num_local_experts": 3}, {}, "does not divide the 3 experts"),
    ("mixtral", {"num_local_experts": 2, "intermediate_size": 3}, {}, "cannot be cut between experts"),
    ("mixtral", {}, {"make_optimizer": adafactor}, "needs whole tensors, but expert parallelism"),
    ("mixtral", {}, {"replicated_classes": ["MixtralExperts"]}, "Remove one of them"),
]


@pytest.mark.parametrize(("family", "changes", "options", "message"), slow_except(REFUSED[:1], REFUSED))
def test_refusals(family, changes, options, message):
    assert any(message in each for each in ranks.run(2, refusal, family, changes, options))


@pytest.mark.slow
@on_ranks(2, fresh=True)
def test_a_ranks_own_gradient_of_the_experts_is_refused():
    model = build("mixtral")
    shard(model)
    with pytest.raises(RuntimeError, match="No rank has a gradient of its own"):
        torch.autograd.grad(loss_of(model, batch(0)), model.model.layers[1].mlp.experts.down_proj)


@on_ranks(2)
def test_hooks_and_adapters_on_the_experts_are_refused_at_set_up():
    model = build("mixtral")
    model.model.layers[1].mlp.experts.down_proj.register_hook(torch.neg)
    with pytest.raises(ValueError, match=r"No rank has a gradient of its own for \S+1.mlp.experts.down_proj"):
        shard(model)
    model = build("mixtral")
    experts = model.model.layers[1].mlp.experts
    experts.norm = torch.nn.Embedding(experts.num_experts, 4)  # a row for each expert, which no rank would cut
    with pytest.raises(ValueError, match="no plain stacks of experts"):
        shard(model)
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match="computes its weights"):
        shard(peft.get_peft_model(build("mixtral"), config))
