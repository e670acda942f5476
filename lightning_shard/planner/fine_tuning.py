"""Makes a transformers model without weights into what is trained, and gives it a batch."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard.planner.stand_ins import QuantisedLinear

_ONE_LABEL_A_SAMPLE = ("ForSequenceClassification", "ForImageClassification")
_ONE_LABEL_A_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification", "ForConditionalGeneration")


def use_fused_attention(model: Any) -> None:
    """As `from_pretrained` does, where the model has it."""
    with contextlib.suppress(ValueError, ImportError):
        model.set_attn_implementation("sdpa")


def bits_in_config(config: Any) -> int | None:
    """Of a model that bitsandbytes has quantised."""
    given = getattr(config, "quantization_config", None)
    fields = given if isinstance(given, dict) else {}
    return 4 if fields.get("load_in_4bit") else 8 if fields.get("load_in_8bit") else None


def with_lora(model: nn.Module, rank: int, dtype: torch.dtype, bits: int | None) -> nn.Module:
    """peft's adapters on all linear layers but the head, over a base in `dtype`, or with those layers in `bits`."""
    try:
        import peft
    except ImportError as error:
        raise ImportError("--lora-rank needs `pip install peft`.") from error
    for param in model.parameters():
        param.data = param.data.to(dtype)
    with torch.device("meta"):
        adapted = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))  # type: ignore[arg-type]
    layers: list[Any] = [layer for layer in adapted.modules() if isinstance(layer, peft.tuners.lora.Linear)]
    if bits is not None:
        for layer in layers:
            layer.base_layer = QuantisedLinear(layer.in_features, layer.out_features, bits, layer.base_layer.bias)
    return adapted


def example_batch(model: Any, size: int, length: int | None) -> dict[str, Tensor]:
    """Without padding, and with labels if the model computes its loss from them."""
    name, config, kind = type(model).__name__, model.config, model.main_input_name
    if kind == "input_ids":
        if length is None:
            raise ValueError(f"{name} reads tokens, so --batch-size needs --sequence-length too.")
        batch = {kind: torch.zeros((), dtype=torch.long).expand(size, length)}
        if config.is_encoder_decoder:
            batch["decoder_input_ids"] = batch[kind]
    elif kind == "pixel_values" and (side := getattr(config, "image_size", None)):
        if length is not None:
            raise ValueError(f"{name} reads images of its config's size, so --sequence-length does not apply.")
        sides = side if isinstance(side, list | tuple) else (side, side)
        batch = {kind: torch.empty(size, getattr(config, "num_channels", 3), *sides, device="meta")}
    else:
        raise ValueError(
            f"{name} reads {kind}, and the command makes only batches of tokens or images. Build the model on the meta "
            "device, and call lightning_shard.plan(model, example_input=batch)."
        )
    if "labels" in inspect.signature(model.forward).parameters:
        if name.endswith(_ONE_LABEL_A_SAMPLE):
            batch["labels"] = torch.zeros((), dtype=torch.long).expand(size)
        elif name.endswith(_ONE_LABEL_A_TOKEN) and kind == "input_ids":
            batch["labels"] = batch[kind]
    return batch
