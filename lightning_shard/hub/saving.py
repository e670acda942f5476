"""Writes a model, sharded or not, as a folder that transformers or peft loads."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard.checkpoint.errors import CheckpointError, agreed, exchange_for
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.engine.comm.control import connect
from lightning_shard.engine.engine import engine_of
from lightning_shard.hub import lora, safetensors_files
from lightning_shard.hub.model_config import CONFIG, fitted_config
from lightning_shard.hub.model_weights import (
    ModelWeights,
    adapter_weights,
    cast_lazily,
    chosen_dtype,
    hub_model_within,
    with_hub_names,
)
from lightning_shard.values import whole


def save_pretrained(
    model: nn.Module,
    folder: PathLike,
    *,
    dtype: str | torch.dtype | None = None,
    max_file_bytes: int = safetensors_files.MAX_FILE_BYTES,
) -> None:
    """Writes a transformers model's folder with the Hub's key names, or a peft model's adapters. Call it on all ranks.

    Rank 0 writes the master weights, a bucket at a time. Until all are written, the folder holds what it held.

    Args:
        dtype: "fp32", "bf16" or "fp16". By default the weights keep the dtypes that they were given in.
    """
    dtype = chosen_dtype(dtype)
    if type(max_file_bytes) is not int or max_file_bytes < 1:
        raise ValueError(f"max_file_bytes must be a positive number of bytes, not {max_file_bytes!r}.")
    engine = engine_of(model)
    control = connect() if engine is None else engine.mesh.control
    exchange = exchange_for(control, "save_pretrained")
    if (hub_model := hub_model_within(model)) is None:
        raise TypeError(
            f"save_pretrained takes a model of transformers or peft, not a {type(model).__name__}. For other modules, "
            "save a checkpoint and use `lightning-shard export`."
        )
    source = ModelWeights(hub_model, "rank 0", torch.device("cpu"))
    has_adapters = bool(getattr(hub_model, "peft_config", None))
    texts: dict[str, bytes] = {}

    def write() -> None:
        """Rank 0 asks for one bucket after another, and the other ranks serve it. So only rank 0 knows the files."""
        if control.network.rank and control.network.current:
            while (group := exchange(None)[0]) is not None:
                source.gather(group)
            return
        try:
            weights = cast_lazily(hub_model, source.lazy(lambda group: source.gather(exchange(group)[0])), dtype)
            if has_adapters:
                _write_adapters(hub_model, weights, Location.of(folder))
            else:
                _write_model(hub_model, weights, texts, Location.of(folder), max_file_bytes)
        finally:
            exchange(None)

    if not has_adapters:
        agreed(exchange, lambda: texts.update(_files_beside_weights(hub_model)))
    agreed(exchange, write)


def _files_beside_weights(model: Any) -> dict[str, bytes]:
    """The config, the generation config and any code, as the model itself writes them. It may wait for all ranks."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch, state_dict={})
        files = [file for file in Path(scratch).iterdir() if file.is_file() and file.suffix != ".safetensors"]
        return {file.name: file.read_bytes() for file in files}


def _write_model(
    model: Any, weights: dict[str, Tensor], texts: dict[str, bytes], folder: Location, max_file_bytes: int
) -> None:
    if (folder / lora.CONFIG).exists():
        raise CheckpointError(f"{folder} holds an adapter, which from_pretrained would add to the model. Name another.")
    weights = with_hub_names(model, weights)
    texts = {**texts, CONFIG: fitted_config(texts[CONFIG], weights)}
    groups = safetensors_files.split(weights, max_file_bytes, folder)
    safetensors_files.write_folder(folder, groups, partial(_whole, weights), texts)
    for file in safetensors_files.stale_files(folder, groups):
        file.remove()


def _write_adapters(model: Any, weights: Mapping[str, Tensor], folder: Location) -> None:
    """As peft lays them out: each adapter but "default" in a folder of its name."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    for adapter, config in model.peft_config.items():
        chosen = adapter_weights(model, weights, adapter)
        config = copy.deepcopy(config)
        config.inference_mode = True
        base_class = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        with tempfile.TemporaryDirectory() as scratch:
            config.save_pretrained(scratch, auto_mapping_dict=None if config.task_type else base_class)
            texts = {lora.CONFIG: Path(scratch, lora.CONFIG).read_bytes()}
        home = folder if adapter == "default" else folder / adapter
        safetensors_files.write_folder(home, {lora.WEIGHTS: chosen}, partial(_whole, chosen), texts)


def _whole(weights: Mapping[str, Tensor], name: str) -> Tensor:
    return whole(weights[name]).detach().cpu()
