"""`stream_weights`: hands a model's current weights to an inference engine, without a file between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_shard._compat import transformers_private
from lightning_shard.checkpoint.errors import CheckpointError, some
from lightning_shard.checkpoint.parameter_names import plain
from lightning_shard.engine.plan.settings import require_choice
from lightning_shard.hub import lora as lora_files
from lightning_shard.hub.export import LoraMode
from lightning_shard.hub.model_weights import (
    ModelWeights,
    adapter_weights,
    cast_lazily,
    chosen_dtype,
    hub_model_within,
    with_hub_names,
)
from lightning_shard.values import whole


def stream_weights(
    model: nn.Module, *, dtype: str | torch.dtype | None = None, to_rank: int | None = 0, lora: LoraMode = "merge"
) -> Iterator[tuple[str, Tensor]]:
    """Yields each whole weight with its name on the Hub, or with its own name if the model is not transformers'.

    All ranks must run the loop to its end. They gather one bucket at a time. Each tensor is a contiguous copy on the
    model's device.

    Args:
        dtype: "fp32", "bf16" or "fp16". By default the weights keep the dtypes that they were given in.
        to_rank: The rank that gets the weights, while the loop's body never runs on the others. None for all ranks.
        lora: For a peft model, "merge" gives the base model with the adapter merged in, "adapter" gives what peft
            saves, and "keep" gives all weights under peft's own names.
    """
    require_choice("lora", lora, ("merge", "adapter", "keep"))
    dtype = chosen_dtype(dtype)
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if to_rank is not None and (type(to_rank) is not int or not 0 <= to_rank < size):
        raise ValueError(f"to_rank={to_rank!r} is not allowed. Pass a rank from 0 to {size - 1}, or None for all.")
    device = next(model.parameters(), torch.empty(0)).device
    device = torch.device("cpu") if device.type == "meta" else device
    weights = _lazy_weights(hub_model_within(model) or model, device, dtype, lora)
    return _read_all(weights, device, to_rank in (None, rank))


def _read_all(weights: Mapping[str, Tensor], device: torch.device, is_wanted: bool) -> Iterator[tuple[str, Tensor]]:
    """Every rank reads every weight, so all come to the same gathers, and raise the same errors."""
    for name, lazy in weights.items():
        with torch.no_grad(), torch.autocast(device.type, enabled=False):  # a merge multiplies in fp32
            value = whole(lazy)
        if is_wanted:
            yield name, value.to(device, copy=True, memory_format=torch.contiguous_format)


def _lazy_weights(model: Any, device: torch.device, dtype: torch.dtype | None, lora: LoraMode) -> dict[str, Tensor]:
    adapters = list(getattr(model, "peft_config", ()))
    if len(adapters) > 1 and lora != "keep":
        raise CheckpointError(f"The model has several adapters ({some(adapters)}). Pass lora='keep', or delete some.")
    is_merging = bool(adapters) and lora == "merge"
    # bf16 has the range of fp32, so no overflow is missed if the shards are cast before they travel.
    casts_first = dtype == torch.bfloat16 and not is_merging and not transformers_private.kept_in_fp32(model, dtype)
    source = ModelWeights(model, "devices", device, dtype if casts_first else None)
    weights = source.lazy(source.gather)
    if is_merging:
        weights = _merged(model, weights, adapters[0])
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
    weights = cast_lazily(model, weights, dtype)
    if adapters and not is_merging:
        return adapter_weights(model, weights, adapters[0]) if lora == "adapter" else weights
    return with_hub_names(model, weights) if transformers_private.is_model(model) else weights


def _merged(model: nn.Module, weights: Mapping[str, Tensor], adapter: str) -> dict[str, Tensor]:
    """What the model computes with now. peft can switch a layer's adapter off, merge it, or scale it anew."""
    layers = {
        plain(name).removeprefix(lora_files.ROOT): layer
        for name, layer in model.named_modules()
        if isinstance(getattr(layer, "scaling", None), dict)
    }
    if odd := [name for name, layer in layers.items() if layer.merged or layer.disable_adapters]:
        raise CheckpointError(f"The adapter of {odd[0]} is merged or disabled. Undo that first, or pass lora='keep'.")
    recorded = lora_files.record(model).get(lora_files.KEY)
    merger = lora_files.Lora(weights, "", recorded, None, type(model).__name__, option="lora={!r}")
    merger.scales = {name: layer.scaling[adapter] for name, layer in layers.items()}  # type: ignore[index, misc]
    return merger.merged()[0]
