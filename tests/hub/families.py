"""Tiny models of many families, and the folders in which the Hub would have them."""

import torch
import transformers as hf
from safetensors.torch import load_file

from lightning_shard.meta_init.materializer import Materializer

LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**LAYERS, "vocab_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
IMAGE = {**LAYERS, "image_size": 8, "patch_size": 4}
T5 = {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
SEQ2SEQ = {
    **{key: TEXT[key] for key in TEXT if key not in LAYERS},
    **{
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
    },
    "d_model": 16,
    "decoder_start_token_id": 1,
}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "moe_intermediate_size": 8}
WAVES = {
    "conv_dim": [8],
    "conv_stride": [2],
    "conv_kernel": [4],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}

# The class, and the settings of its config.
FAMILIES = {
    "llama": ("LlamaForCausalLM", {**DECODER, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 16, "n_positions": 8}),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT),
    "bert": ("BertForMaskedLM", TEXT),
    "t5": ("T5ForConditionalGeneration", T5),
    "flan_t5": ("T5ForConditionalGeneration", {**T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ),
    "mixtral": ("MixtralForCausalLM", {**EXPERTS, "num_local_experts": 12}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 8}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", {**EXPERTS, **LATENT, **ROUTED}),
    "gpt_oss": ("GptOssForCausalLM", {**EXPERTS, "num_local_experts": 4, "head_dim": 8}),
    "vit": ("ViTForImageClassification", IMAGE),
    "dinov2": ("Dinov2Model", {**IMAGE, "use_swiglu_ffn": True}),
    "resnet": ("ResNetForImageClassification", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 8}),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": {**DECODER, "head_dim": 8}, "vision_config": IMAGE, "mm_tokens_per_image": 4},
    ),
    "whisper": ("WhisperForConditionalGeneration", {**SEQ2SEQ, "num_mel_bins": 4, "max_source_positions": 8}),
    "wav2vec2": ("Wav2Vec2ForCTC", {**TEXT, **WAVES}),
}


def write(family, folder, **changes):
    """Saves a model whose every value differs from its initialisation, in the original format. Returns its class."""
    name, settings = FAMILIES[family]
    kind = getattr(hf, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**{**settings, **changes}))
    if family == "flan_t5":  # transformers ties every T5 that it builds, but these files have a head of their own.
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.shared.weight))
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.uniform_(0.01, 0.2)
    if model.can_generate():
        model.generation_config.update(eos_token_id=[2, 7], repetition_penalty=1.3)
    model.save_pretrained(folder, max_shard_size="8KB")
    return kind


def weights_in(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def tensors_of(model):
    """Every parameter and buffer, with the value that sharding would give it."""
    meta = Materializer(model)
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: (meta.value(tensor) if tensor.is_meta else tensor).detach().clone() for name, tensor in named}


def ties_of(model):
    """For each parameter, the first of its names."""
    first = {}
    return {
        name: first.setdefault(id(param), name)
        for name, param in sorted(model.named_parameters(remove_duplicate=False))
    }
