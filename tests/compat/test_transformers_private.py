"""Each test fails if transformers moves one of the private names that the library uses, or changes its meaning."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights

from lightning_shard import record_init
from lightning_shard._compat import transformers_private as private


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes))


def test_no_split_class_names_are_those_of_the_blocks():
    model = llama()
    assert private.no_split_class_names(model) == {type(model.model.layers[0]).__name__}
    assert private.no_split_class_names(nn.Linear(1, 1)) == frozenset()


@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    [
        ("T5EncoderModel", {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}, torch.float16),
        (
            "Glm4MoeModel",
            {
                "hidden_size": 8,
                "num_hidden_layers": 1,
                "first_k_dense_replace": 0,
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "moe_intermediate_size": 4,
                "n_routed_experts": 8,
            },
            torch.bfloat16,
        ),
    ],
)
def test_fp32_module_names_are_what_transformers_itself_loads_in_fp32(tmp_path, name, sizes, dtype):
    """T5 uses the list that holds for fp16 alone, and GLM the strict one."""
    cls = getattr(transformers, name)
    cls(cls.config_class(vocab_size=11, **sizes)).save_pretrained(tmp_path)
    model = cls.from_pretrained(tmp_path, dtype=dtype)
    in_fp32 = {key for key, value in model.state_dict().items() if value.dtype == torch.float32}
    pattern = re.compile(rf"(^|\.)({'|'.join(private.fp32_module_names(model))})(\.|$)")
    assert in_fp32 and in_fp32 == set(filter(pattern.search, model.state_dict()))
    assert private.fp32_module_names(nn.Linear(1, 1)) == []


def test_checkpointing_attributes_send_a_layer_through_the_function():
    model, calls = llama().train(), []

    def counted(*args, **kwargs):
        calls.append(1)
        return checkpoint(*args, use_reentrant=False, **kwargs)

    layer = model.model.layers[0]
    vars(layer).update(private.checkpointing_attributes(layer, counted))
    layer.mlp.register_forward_pre_hook(lambda *_: calls.append(2))
    model(torch.arange(4)[None]).logits.sum().backward()
    assert calls == [1, 2, 2]
    assert [private.checkpointing_attributes(other, counted) for other in (model, model.model, layer.mlp)] == [None] * 3


@pytest.mark.parametrize("kind", ["missing", "unexpected"])
def test_the_keys_that_count_are_those_that_transformers_reports(tmp_path, kind):
    attribute = {"missing": "_keys_to_ignore_on_load_missing", "unexpected": "_keys_to_ignore_on_load_unexpected"}[kind]
    model = llama()
    weights = model.state_dict() | {"spare": torch.ones(1)}
    del weights["lm_head.weight"]
    model.save_pretrained(tmp_path, state_dict=dict(weights))
    for patterns in ([], ["spare", "lm_head"]):
        cls = type("Excusing", (type(model),), {attribute: patterns})
        loaded, report = cls.from_pretrained(tmp_path, output_loading_info=True)
        ours = private.missing_and_unexpected(loaded, private.convert_and_load(loaded, weights))
        assert ours == (set(report["missing_keys"]), set(report["unexpected_keys"]))
        assert bool(report[f"{kind}_keys"]) != bool(patterns)


def test_kernels_are_chosen_for_the_cpu_only_while_the_model_is_on_the_meta_device():
    model = llama().to("meta")
    private.choose_cpu_kernels_while_on_meta(model)
    model.set_use_kernels(True)
    assert model._kernels_device and model.train().use_kernels
    assert not model.to_empty(device="cpu")._kernels_device


def test_build_from_config():
    model = private.build_from_config(transformers.LlamaModel, llama().config, torch.float64)
    assert type(model) is transformers.LlamaModel and model.dtype == torch.float64


def test_models_are_recognised():
    model = llama()
    assert private.model_base() is transformers.PreTrainedModel
    assert private.is_model(model) and not private.is_model(model.model.layers[0])
    private.require_known_initialisation(model)


def test_the_mark_makes_initialisation_skip_a_module():
    model = llama()
    for module in model.modules():
        assert vars(module).pop(private.INITIALISED_MARK) is True
    vars(model.lm_head)[private.INITIALISED_MARK] = True
    for weight in (model.lm_head.weight, model.model.embed_tokens.weight):
        weight.data.zero_()
    model.initialize_weights()
    assert not model.lm_head.weight.any() and model.model.embed_tokens.weight.any()


def test_from_pretrained_and_the_switch_are_noticed(tmp_path, monkeypatch):
    with no_init_weights():
        assert private.is_switched_off(transformers.PreTrainedModel.init_weights)
    assert not private.is_switched_off(transformers.PreTrainedModel.init_weights)
    seen = []
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "init_weights", lambda self: seen.append(private.in_from_pretrained())
    )
    llama().save_pretrained(tmp_path)
    transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert seen == [False, True]


@pytest.mark.parametrize(
    ("move", "cause"),
    [
        (lambda patch: patch.setattr(private, "model_base", lambda: None), "is not in transformers.modeling_utils"),
        (lambda patch: patch.delattr(transformers.PreTrainedModel, "from_pretrained"), "has no from_pretrained"),
    ],
)
def test_a_moved_name_stops_a_meta_model_but_not_a_real_one(monkeypatch, move, cause):
    move(monkeypatch)
    with record_init():
        llama()
        with pytest.raises(RuntimeError, match=f"{cause}.*Build the model on the CPU"), torch.device("meta"):
            llama()


def test_transformers_is_not_imported_with_the_module():
    imports = re.findall(r"^(?:from|import) (\w+)", Path(private.__file__).read_text(), re.MULTILINE)
    assert "torch" in imports and "transformers" not in imports
