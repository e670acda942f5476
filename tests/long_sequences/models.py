"""Tiny language models, their batches, and training in one process."""

import torch
import transformers as hf
from torch.testing import assert_close

from lightning_shard import full_state_dict
from tests import ranks
from tests.hub.families import LATENT, ROUTED

ranks.preload("transformers.models.llama.modeling_llama", "peft")

VOCABULARY = 150  # three ranges of columns, the last one short
TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
DENSE = {**TEXT, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**DENSE, "num_key_value_heads": 2, "head_dim": 4}
EXPERTS = {**GROUPED, "num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
FAMILIES = {
    "llama": ("LlamaForCausalLM", GROUPED),
    "tied": ("LlamaForCausalLM", {**GROUPED, "tie_word_embeddings": True}),
    "one key head": ("Qwen3ForCausalLM", {**GROUPED, "num_key_value_heads": 1}),
    "window": ("MistralForCausalLM", {**GROUPED, "sliding_window": 3}),
    "soft cap": (
        "Gemma2ForCausalLM",
        {**GROUPED, "final_logit_softcapping": 1.5, "sliding_window": 3, "attn_implementation": "eager"},
    ),
    "scaled": ("GraniteForCausalLM", {**GROUPED, "logits_scaling": 3.0}),
    "bias": ("PhiForCausalLM", DENSE),
    "gpt2": ("GPT2LMHeadModel", {**TEXT, **NO_DROPOUT, "n_layer": 2, "n_embd": 16, "n_head": 4}),
    "mixtral": ("MixtralForCausalLM", {**EXPERTS, "num_local_experts": 8}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 8}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {**DENSE, **LATENT, **ROUTED, "num_key_value_heads": 4, "num_experts_per_tok": 2},
    ),
    "gpt_oss": ("GptOssForCausalLM", {**EXPERTS, "num_local_experts": 4, "sliding_window": 3}),
}
ADAPTERS = {
    "lora": {"target_modules": "all-linear"},
    "lora on the head": {"target_modules": ["q_proj", "lm_head"]},
    "lora and a trained head": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}
# Sums of some hundred fp32 terms in another order. A wrong scale or a lost token shows at 1e-2.
FP32 = {"rtol": 1e-4, "atol": 5e-6}


def build(family, **changes):
    torch.manual_seed(0)
    if family in ADAPTERS:
        import peft

        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **ADAPTERS[family])
        return peft.get_peft_model(build("llama", **changes), config)
    name, settings = FAMILIES[family]
    kind = getattr(hf, name)
    return kind(kind.config_class(**{**settings, **changes})).train()


def batch(source, step=0, length=11, kind="padded"):
    """A prompt's labels are ignored, so the parts of a sequence have unequal numbers of targets."""
    ids = torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(100 * step + source))
    labels = ids.clone()
    labels[0, : length // 2 + source] = -100
    given = {"input_ids": ids, "labels": labels}
    if kind == "padded":
        mask = torch.ones_like(ids)
        mask[0, :2] = mask[1, -3:] = 0
        return {**given, "labels": labels.masked_fill(mask == 0, -100), "attention_mask": mask}
    if kind == "packed":
        positions = torch.cat([torch.arange(4), torch.arange(length - 4)]).expand(2, -1)
        return {**given, "position_ids": positions, "use_cache": False}
    return given


def loss_of(model, data):
    return model(**data).loss


def sgd(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.1, momentum=0.5)


def train(model, optimizer, sources, steps=2, loss=loss_of, half=None, device="cpu", **options):
    """On the mean loss of the sources' batches. Returns the losses, by step and source."""
    losses = []
    for step in range(steps):
        for source in sources:
            data = {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch(source, step, **options).items()}
            with torch.autocast(device, half, enabled=half is not None):
                value = loss(model, data)
            (getattr(optimizer, "scale", lambda value: value)(value) / len(sources)).backward()
            losses.append(value.detach().cpu())
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).view(steps, -1)


def assert_same_weights(sharded, reference):
    assert_close(dict(full_state_dict(sharded)), dict(reference.state_dict()), check_device=False, **FP32)
