"""Writes a model, sharded or not, as a folder that transformers or peft loads."""

from __future__ import annotations

import copy
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import transformers_private
from lightning_shard._compat.module_private import own_buffers
from lightning_shard._compat.torch_private import own_parameters
from lightning_shard.checkpoint.errors import CheckpointError, Exchange, agreed, exchange_for
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.matching import saved_tensors
from lightning_shard.checkpoint.parameter_names import plain
from lightning_shard.engine.comm.control import connect
from lightning_shard.engine.engine import engine_of
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.params.state_dict import collect
from lightning_shard.engine.plan.components import is_quantised
from lightning_shard.engine.plan.settings import DTYPES
from lightning_shard.hub import lora, safetensors_files
from lightning_shard.hub.deferred import Deferred
from lightning_shard.hub.model_config import CONFIG, fitted_config
from lightning_shard.meta_init.materializer import Materializer
from lightning_shard.values import Index, StoredValue, read_box

_BUCKETS_KEPT = 3  # A layer's weights are written in the order of their names, which is not that of the buckets.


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
    if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
        raise ValueError(f"dtype must be None or one of {', '.join(DTYPES)}, not {dtype!r}.")
    if type(max_file_bytes) is not int or max_file_bytes < 1:
        raise ValueError(f"max_file_bytes must be a positive number of bytes, not {max_file_bytes!r}.")
    engine = engine_of(model)
    control = connect() if engine is None else engine.mesh.control
    exchange = exchange_for(control, "save_pretrained")
    hub_model = _model_within(model)
    weights = _Weights(hub_model, DTYPES[dtype] if isinstance(dtype, str) else dtype, exchange)
    has_adapters = bool(getattr(hub_model, "peft_config", None))
    texts: dict[str, bytes] = {}

    def write() -> None:
        if control.network.rank and control.network.current:
            weights.serve()
            return
        try:
            if has_adapters:
                _write_adapters(hub_model, weights.deferred(), Location.of(folder))
            else:
                _write_model(hub_model, weights.deferred(), texts, Location.of(folder), max_file_bytes)
        finally:
            exchange(None)

    if not has_adapters:
        agreed(exchange, lambda: texts.update(_files_beside_weights(hub_model)))
    agreed(exchange, write)


def _model_within(module: nn.Module) -> Any:
    """The model inside wrappers that have no parameters of their own, such as Fabric's and `torch.compile`'s."""
    peft_model = getattr(sys.modules.get("peft"), "PeftModel", ())
    count = len(list(module.parameters()))
    for inner in module.modules():
        if transformers_private.is_model(inner) or isinstance(inner, peft_model):
            if len(list(inner.parameters())) == count:
                return inner
            break
    raise TypeError(
        f"save_pretrained takes a model of transformers or peft, and {type(module).__name__} has parameters outside "
        "one. Pass that model itself. For other modules, save a checkpoint and use `lightning-shard export`."
    )


class _Weights:
    """Rank 0 asks for one bucket after another, while the other ranks `serve`. So only rank 0 knows the files."""

    def __init__(self, model: Any, dtype: torch.dtype | None, exchange: Exchange) -> None:
        self._model = model
        self._dtype = dtype
        self._exchange = exchange
        self._tensors = {plain(name): tensor for name, tensor in saved_tensors(model).items()}
        groups: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            sharded = sharded_param_of(tensor)
            groups[id(tensor if sharded is None else sharded.bucket)].append(name)
        self._groups = {name: group for group in map(tuple, groups.values()) for name in group}

    def deferred(self) -> dict[str, Tensor]:
        """On rank 0. Tied weights are one object."""
        fetch = lru_cache(_BUCKETS_KEPT)(lambda group: self._gather(self._exchange(group)[0]))
        unsharded_meta = Materializer(self._model)
        in_fp32 = transformers_private.kept_in_fp32(self._model, self._dtype)

        def read(name: str, dtype: torch.dtype | None, corner: Index, size: Index) -> Tensor:
            tensor = self._tensors[name]
            if is_quantised(tensor):
                raise CheckpointError(f"{name} is quantised. Of a quantised model, only a peft adapter can be saved.")
            value = unsharded_meta.value(tensor) if tensor.is_meta else fetch(self._groups[name])[name]
            return safetensors_files.cast(read_box(value, corner, size).cpu(), dtype, name)

        values: dict[int, Tensor] = {}
        for name, tensor in self._tensors.items():
            sharded = sharded_param_of(tensor)
            given = torch.empty(
                tensor.shape, dtype=tensor.dtype if sharded is None else sharded.given_dtype, device="meta"
            )
            dtype = None if any(re.search(pattern, name) for pattern in in_fp32) else self._dtype
            outline = safetensors_files.cast_outline(given, dtype)
            values.setdefault(id(tensor), Deferred.of(outline, partial(read, name, outline.dtype)))
        return {name: values[id(tensor)] for name, tensor in self._tensors.items()}

    def serve(self) -> None:
        while (group := self._exchange(None)[0]) is not None:
            self._gather(group)

    def _gather(self, group: tuple[str, ...]) -> dict[str, Tensor]:
        """Collective. Only rank 0 gets the values."""
        holder = nn.Module()
        for position, name in enumerate(group):
            tensor = self._tensors[name]
            table = own_parameters(holder) if isinstance(tensor, nn.Parameter) else own_buffers(holder)
            table[str(position)] = tensor
        state = collect(holder, "rank 0")
        return {name: state[str(position)] for position, name in enumerate(group)}


def _files_beside_weights(model: Any) -> dict[str, bytes]:
    """The config, the generation config and any code, as the model itself writes them. It may wait for all ranks."""
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch, state_dict={})
        files = [file for file in Path(scratch).iterdir() if file.is_file() and file.suffix != ".safetensors"]
        return {file.name: file.read_bytes() for file in files}


def _write_model(
    model: Any, weights: dict[str, Tensor], texts: dict[str, bytes], folder: Location, max_file_bytes: int
) -> None:
    for target, source in model.all_tied_weights_keys.items():
        if target in weights and weights[target] is weights.get(source):
            del weights[target]
    weights = transformers_private.as_on_the_hub(model, weights)
    texts = {**texts, CONFIG: fitted_config(texts[CONFIG], weights)}
    groups = safetensors_files.split(weights, max_file_bytes, folder)
    safetensors_files.write_folder(folder, groups, partial(_whole, weights), texts)
    for file in safetensors_files.stale_files(folder, groups):
        file.remove()


def _write_adapters(model: Any, weights: Mapping[str, Tensor], folder: Location) -> None:
    """As peft lays them out: each adapter but "default" in a folder of its name."""
    import peft

    is_wrapped = isinstance(model, peft.PeftModel)
    base = model.get_base_model() if is_wrapped else model
    for adapter, config in model.peft_config.items():
        chosen = peft.get_peft_model_state_dict(model, dict(weights), adapter)
        if not is_wrapped:  # by transformers' `add_adapter`
            chosen = {lora.ROOT + name: value for name, value in chosen.items()}
        config = copy.deepcopy(config)
        config.inference_mode = True
        base_class = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        with tempfile.TemporaryDirectory() as scratch:
            config.save_pretrained(scratch, auto_mapping_dict=None if config.task_type else base_class)
            texts = {lora.CONFIG: Path(scratch, lora.CONFIG).read_bytes()}
        home = folder if adapter == "default" else folder / adapter
        safetensors_files.write_folder(home, {lora.WEIGHTS: chosen}, partial(_whole, chosen), texts)


def _whole(weights: Mapping[str, Tensor], name: str) -> Tensor:
    value = weights[name]
    return value.whole() if isinstance(value, StoredValue) else value.detach().cpu()
