"""Generating in mid-run, and handing weights to an inference engine, against a model that transformers alone holds."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf

from lightning_shard import (
    CheckpointError,
    RanksDiverged,
    StepStatistics,
    from_pretrained,
    full_state_dict,
    gathered,
    shard_optimizer,
    stream_weights,
    unsharded,
)
from lightning_shard.engine.engine import engine_of
from tests import ranks
from tests.checkpoint.support import assert_same
from tests.hub.families import FAMILIES, weights_in, write
from tests.hub.test_sharded import fit, sgd, tokens
from tests.marks import slow_except
from tests.training import Net, small, strategy

pytestmark = pytest.mark.filterwarnings("ignore:The config ties")


def llama():
    """Its matrices are large enough to get half copies."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=256, eos_token_id=None, **sizes))


def sent(statistics):
    return statistics.read("")["bytes_sent"]


def generate_between_steps(stage, device):
    rank, model, plain, statistics = dist.get_rank(), llama(), llama().to(device), StepStatistics()
    # On a CPU without bf16 instructions, fused layers sum their products in another order than torch does.
    fuse = False if device == "cpu" else "auto"
    optimizer = shard_optimizer(
        model, sgd(model), stage=stage, dtype="bf16", device=device, fuse_grad_accumulation=fuse
    )
    half_shard = sum(param.numel() for param in model.parameters()) * 2 / dist.get_world_size()
    # A large embedding's rows come from its half copy.
    plain.model.embed_tokens.register_forward_hook(lambda layer, ids, rows: rows.bfloat16().float())
    prompt = tokens(rank, 0).to(device)
    for step in range(3):  # by the third, the steps are replayed
        with torch.autocast(device, torch.bfloat16):
            loss = model(ids := tokens(rank, step).to(device), labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        plain.load_state_dict(full_state_dict(model))
        options = {"max_new_tokens": 1 + 2 * rank, "output_logits": True, "return_dict_in_generate": True}
        with torch.autocast(device, torch.bfloat16):
            expected = plain.generate(prompt, **options)

        sent(statistics)
        with unsharded(model):
            assert sent(statistics) == pytest.approx(half_shard * (stage == 3), rel=0.01)
            actual = model.generate(prompt, **options)
        assert sent(statistics) == 0
        assert_same(actual.logits, expected.logits)
        assert not any(unit.is_gathered for unit in engine_of(model).weights.gatherer.units)

    assert_same(dict(stream_weights(model, to_rank=None)), dict(plain.state_dict()))
    sent(statistics)
    streamed = dict(stream_weights(model, dtype="bf16", to_rank=1))
    assert sent(statistics) == pytest.approx(half_shard, rel=0.01)
    assert_same(streamed, dict(plain.bfloat16().state_dict()) if rank == 1 else {})
    assert all(value.device.type == device for value in streamed.values())


@pytest.mark.parametrize("stage", slow_except([3], [1, 2, 3]))
def test_ranks_generate_different_lengths_and_stream_with_one_gather_each(stage):
    ranks.run(2, generate_between_steps, stage, "cpu")


def edit_in_a_rollout():
    model, expected = llama(), llama().state_dict()
    shard_optimizer(model, sgd(model), stage=3, dtype="bf16")
    large, small = model.lm_head.weight, model.model.norm.weight
    for edit in (large.zero_, lambda: large.data[0].add_(1), lambda: model.load_state_dict(expected)):
        with pytest.raises(RuntimeError, match="cannot be edited inside `unsharded`"), unsharded(model):
            edit()
    with unsharded(model):
        assert_same(torch.from_numpy(large.detach().numpy()), expected["lm_head.weight"])
        assert_same(dict(full_state_dict(model)), dict(expected))
    for edit in (small.data.zero_, lambda: setattr(large, "data", torch.ones(large.shape))):
        with pytest.raises(RuntimeError, match="weight was edited inside `unsharded`"), unsharded(model):
            edit()


def test_an_edit_inside_unsharded_is_refused():
    ranks.run(2, edit_in_a_rollout)


def gather_one_by_one(stage, device):
    model, expected, statistics = Net(), Net().to(device), StepStatistics()
    shard_optimizer(model, sgd(model), device=device, **small(stage))
    sent(statistics)
    full_state_dict(model)
    one_gather = sent(statistics)
    for param, plain in zip(model.parameters(), expected.parameters(), strict=True):
        with gathered(param):
            assert torch.equal(param, plain)
    assert 0 < sent(statistics) <= one_gather

    for param, plain in zip(model.parameters(), expected.parameters(), strict=True):
        with gathered(param), torch.no_grad():
            param.data[-1] += 1 + dist.get_rank()
            plain[-1] += 1
        with gathered(param):
            param.data.add_(dist.get_rank())  # only rank 0's values count
    assert_same(dict(full_state_dict(model)), {name: value.cpu() for name, value in expected.state_dict().items()})


@pytest.mark.parametrize(("world", "stage"), slow_except([(2, 3)], [(2, 2), (2, 3), (3, 3)]))
def test_gathering_each_parameter_costs_one_gather_of_the_model(world, stage):
    ranks.run(world, gather_one_by_one, stage, "cpu")


@pytest.mark.parametrize("family", slow_except(["flan_t5", "dinov2", "llama"], list(FAMILIES)))
def test_the_stream_has_the_hubs_names(family, tmp_path):
    model = from_pretrained(write(family, tmp_path), tmp_path)
    assert_same(dict(stream_weights(model)), weights_in(tmp_path))


def _experts(hub, size):
    model = from_pretrained(hf.AutoModelForCausalLM, hub)
    if size == 1:
        shard_optimizer(model, sgd(model), **small(3))
        expected = weights_in(hub)
    else:
        model = fit(lambda: from_pretrained(hf.AutoModelForCausalLM, hub), strategy(3, tensor_parallel_size=size))
        plain = hf.AutoModelForCausalLM.from_pretrained(hub)
        plain.load_state_dict(full_state_dict(model))
        plain.save_pretrained(hub / "trained")
        dist.barrier()
        expected = weights_in(hub / "trained")
    assert_same(dict(stream_weights(model, to_rank=None)), expected)
    with pytest.raises(RanksDiverged):
        for _ in stream_weights(model):
            break
        full_state_dict(model)


@pytest.mark.parametrize("tensor_parallel_size", slow_except([1], [1, 2]))
def test_sharded_experts_are_streamed_one_by_one(tensor_parallel_size, tmp_path):
    write("mixtral", tmp_path)
    ranks.run(2, _experts, tmp_path, tensor_parallel_size)


def _lora(hub):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["norm"], init_lora_weights=False)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(hub), config)
    model.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(3)
    plain = copy.deepcopy(model)
    shard_optimizer(model, sgd(model), **small(3))

    def streamed(**options):
        with torch.autocast("cpu", torch.bfloat16):  # as in a training step
            return dict(stream_weights(model, to_rank=None, **options))

    torch.testing.assert_close(streamed(lora="adapter"), peft.get_peft_model_state_dict(plain), rtol=0, atol=0)
    torch.testing.assert_close(streamed(lora="keep"), dict(plain.state_dict()), rtol=0, atol=0)
    merged = plain.merge_and_unload().state_dict()
    torch.testing.assert_close(streamed(), {name: merged[name] for name in weights_in(hub)})
    assert {value.dtype for value in streamed(dtype="bf16").values()} == {torch.bfloat16}


def test_an_adapter_is_merged_unless_it_is_asked_for(tmp_path):
    write("llama", tmp_path)
    ranks.run(2, _lora, tmp_path)


def test_what_would_give_other_weights_than_the_model_computes_with_is_refused(tmp_path):
    base = write("llama", tmp_path).from_pretrained(tmp_path)
    other_method = peft.get_peft_model(copy.deepcopy(base), peft.IA3Config())
    with pytest.raises(CheckpointError, match="Pass lora='keep'"):
        stream_weights(other_method)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2))
    with model.disable_adapter(), pytest.raises(CheckpointError, match="merged or disabled"):
        stream_weights(model)
    model.merge_adapter()
    with pytest.raises(CheckpointError, match="merged or disabled"):
        stream_weights(model)
    model.add_adapter("other", peft.LoraConfig(r=2))
    with pytest.raises(CheckpointError, match="several adapters"):
        stream_weights(model, lora="adapter")


@pytest.mark.parametrize("options", [{"to_rank": 1}, {"to_rank": -1}, {"dtype": "int8"}, {"lora": True}], ids=str)
def test_senseless_arguments_are_refused_before_the_loop(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        stream_weights(Net(), **options)


def test_any_module_streams_copies_under_its_own_names():
    model = Net()
    for _, value in stream_weights(model):
        value.zero_()
    assert_same(dict(stream_weights(model)), dict(Net().state_dict()))
