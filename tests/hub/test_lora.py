"""An exported adapter, and the merged model, give the logits of the model that was trained."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.full import save_full
from lightning_shard.cli import main
from lightning_shard.hub import lora
from lightning_shard.hub.export import export_safetensors
from tests import ranks
from tests.checkpoint.models import last_in
from tests.training import Module, loader, strategy, trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOKENS = torch.arange(12).view(2, 6)


def llama(**changes):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return LlamaConfig(num_hidden_layers=2, **sizes, **changes)


def gpt2():
    return GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, n_positions=8, bos_token_id=0, eos_token_id=0)


def trained(config, settings, unfreeze=None):
    """The base model, and a module around a copy of it whose trainable weights have all changed."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_config(config).eval()
    base.config.save_pretrained("base")
    module = nn.ModuleDict({"net": get_peft_model(copy.deepcopy(base), settings)}).eval()
    if unfreeze:
        module.net.get_submodule(unfreeze).requires_grad_()
    for param in module.parameters():
        if param.requires_grad:
            param.data += 0.1 * torch.randn_like(param)
    return base, module


CASES = {
    "all linear layers": (llama(), {"target_modules": "all-linear"}, None),
    "scales": (
        llama(),
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"1.self_attn.v_proj": 3}},
        None,
    ),
    "dora and a new head": (llama(), {"use_dora": True, "modules_to_save": ["lm_head"]}, None),
    "a tied embedding": (llama(tie_word_embeddings=True), {"target_modules": ["embed_tokens", "q_proj"]}, None),
    "biases and a norm": (llama(attention_bias=True), {"bias": "all", "lora_bias": True}, "model.model.norm"),
    "transposed weights": (gpt2(), {"target_modules": ["c_attn", "c_proj"], "use_dora": True}, None),
    "some weights transposed": (gpt2(), {"target_modules": ["c_proj", "lm_head"]}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_the_adapter_and_the_merged_model_give_the_same_logits(tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    config, settings, unfreeze = CASES[case]
    base, module = trained(config, LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=12, **settings), unfreeze)
    save_full({"state_dict": module.state_dict(), **lora.record(module)}, "a.ckpt")
    expected = module.net(TOKENS).logits
    assert not torch.allclose(base(TOKENS).logits, expected, atol=1e-2)

    assert main(["export", "a.ckpt", "adapter"]) == 0
    assert torch.equal(PeftModel.from_pretrained(base, "adapter")(TOKENS).logits, expected)
    assert main(["export", "a.ckpt", "merged", "--strip-prefix", "net", "--config", "base"]) == 0
    merged, report = AutoModelForCausalLM.from_pretrained("merged", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(merged(TOKENS).logits, expected)


@pytest.mark.parametrize("vocabulary", [32, 40])
def test_frozen_embeddings_go_with_the_adapter_if_they_were_resized(tmp_path, monkeypatch, vocabulary):
    monkeypatch.chdir(tmp_path)
    AutoModelForCausalLM.from_config(llama()).save_pretrained("base")
    models = [AutoModelForCausalLM.from_pretrained("base") for _ in range(2)]
    for model in models:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)  # with other new rows each time
    tuned = get_peft_model(models[0], LoraConfig(r=4, init_lora_weights=False)).eval()
    save_full({"state_dict": tuned.state_dict(), **lora.record(tuned)}, "a.ckpt")
    export_safetensors("a.ckpt", "adapter")
    assert any("lm_head" in name for name in load_file("adapter/adapter_model.safetensors")) == (vocabulary > 32)
    assert torch.equal(PeftModel.from_pretrained(models[1], "adapter")(TOKENS).logits, tuned(TOKENS).logits)


class Tuned(Module):
    def training_step(self, tokens, index):
        return self.net(tokens, labels=tokens).loss


def _through_the_trainer():
    base, module = trained(llama(), LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    runner = trainer(strategy(3, checkpoint_format="sharded"), callbacks=[last_in(".")], enable_checkpointing=True)
    runner.fit(Tuned(module.net), loader([TOKENS + dist.get_rank()]))
    export_safetensors("last.ckpt", out := f"adapter-{dist.get_rank()}")
    assert torch.equal(PeftModel.from_pretrained(base, out)(TOKENS).logits, module.net(TOKENS).logits)


def test_a_trainers_checkpoint_has_all_that_the_adapter_needs():
    ranks.run(2, _through_the_trainer)


def test_settings_that_the_checkpoint_lacks_are_asked_for_and_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = LoraConfig(r=4, lora_alpha=12)
    base, module = trained(llama(), settings)
    save_full({"state_dict": {k: v for k, v in module.state_dict().items() if "lora_" in k}}, "a.ckpt")
    with pytest.raises(CheckpointError, match="pass --adapter-config"):
        export_safetensors("a.ckpt", "out")
    LoraConfig(r=8).save_pretrained("wrong")
    with pytest.raises(CheckpointError, match="has rank 4, but the adapter's config says 8"):
        export_safetensors("a.ckpt", "out", adapter_config="wrong")
    settings.save_pretrained("right")
    with pytest.raises(CheckpointError, match=r"no unquantised \S+q_proj\.weight"):
        export_safetensors("a.ckpt", "out", adapter_config="right", lora="merge")
    export_safetensors("a.ckpt", "out", adapter_config="right")
    assert torch.equal(PeftModel.from_pretrained(base, "out")(TOKENS).logits, module.net(TOKENS).logits)


def test_other_adapters_are_refused_unless_their_keys_are_to_be_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (_, two), (_, other) = trained(llama(), LoraConfig()), trained(llama(), IA3Config())
    two.net.add_adapter("second", LoraConfig())
    for module in (two, other):
        save_full({"state_dict": module.state_dict(), **lora.record(module)}, "a.ckpt")
        with pytest.raises(CheckpointError, match=r"exactly one LoRA adapter.*--lora keep"):
            export_safetensors("a.ckpt", "out")
        export_safetensors("a.ckpt", "out", lora="keep", overwrite=True)
        assert load_file("out/model.safetensors").keys() == module.state_dict().keys()
