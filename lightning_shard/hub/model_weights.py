"""A live model's weights, sharded or not, as lazy tensors under the Hub's names. Reading one gathers its bucket."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import transformers_private
from lightning_shard._compat.module_private import own_buffers
from lightning_shard._compat.torch_private import own_parameters
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.matching import saved_tensors
from lightning_shard.checkpoint.parameter_names import plain
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.params.delivery import Form
from lightning_shard.engine.params.state_dict import collect
from lightning_shard.engine.plan.components import is_quantised
from lightning_shard.engine.plan.settings import DTYPES
from lightning_shard.hub import lora, safetensors_files
from lightning_shard.hub.deferred import Deferred
from lightning_shard.meta_init.materializer import Materializer
from lightning_shard.values import Index, StoredValue, read_box

_BUCKETS_KEPT = 3  # A layer's weights are read in the order of their names, which is not that of the buckets.

Group = tuple[str, ...]  # the names of the tensors that are gathered together


def chosen_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
        raise ValueError(f"dtype must be None or one of {', '.join(DTYPES)}, not {dtype!r}.")
    return DTYPES[dtype] if isinstance(dtype, str) else dtype


def hub_model_within(module: nn.Module) -> Any:
    """The model of transformers or peft, inside wrappers such as Fabric's and `torch.compile`'s, or None."""
    peft_model = getattr(sys.modules.get("peft"), "PeftModel", ())
    for name, inner in module.named_modules():
        if transformers_private.is_model(inner) or isinstance(inner, peft_model):
            if len(list(inner.parameters())) < len(list(module.parameters())):
                raise TypeError(
                    f"{type(module).__name__} has parameters outside its {type(inner).__name__}, which have no names "
                    f"on the Hub. Pass that model itself (.{name})."
                )
            return inner
    return None


class ModelWeights:
    """`form` says which ranks get the values, on `device`. They travel in the `wire` dtype, if one is given."""

    def __init__(self, model: nn.Module, form: Form, device: torch.device, wire: torch.dtype | None = None) -> None:
        self._model = model
        self._form = form
        self._wire = wire
        self._device = device
        self._tensors = {plain(name): tensor for name, tensor in saved_tensors(model).items()}
        groups: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self._tensors.items():
            sharded = sharded_param_of(tensor)
            groups[id(tensor if sharded is None else sharded.bucket)].append(name)
        self._groups = {name: group for group in map(tuple, groups.values()) for name in group}

    def lazy(self, gather: Callable[[Group], dict[str, Tensor]]) -> dict[str, Tensor]:
        """Tied weights are one object. Each shows its given dtype, but a read gives the masters: see `cast_lazily`."""
        fetch = lru_cache(_BUCKETS_KEPT)(gather)
        unsharded_meta = Materializer(self._model)

        def read(name: str, corner: Index, size: Index) -> Tensor:
            tensor = self._tensors[name]
            if is_quantised(tensor):
                raise CheckpointError(f"{name} is quantised. A quantised model gives only its peft adapter.")
            value = unsharded_meta.value(tensor) if tensor.is_meta else fetch(self._groups[name])[name]
            return read_box(value, corner, size).to(self._device)

        values: dict[int, Tensor] = {}
        for name, tensor in self._tensors.items():
            values.setdefault(id(tensor), StoredValue(tensor.shape, tensor.dtype, partial(read, name)))
        return {name: values[id(tensor)] for name, tensor in self._tensors.items()}

    def gather(self, group: Group) -> dict[str, Tensor]:
        """Collective."""
        holder = nn.Module()
        for position, name in enumerate(group):
            tensor = self._tensors[name]
            table = own_parameters(holder) if isinstance(tensor, nn.Parameter) else own_buffers(holder)
            table[str(position)] = tensor
        state = collect(holder, self._form, dtype=self._wire)
        return {name: state[str(position)] for position, name in enumerate(group)}


def cast_lazily(model: Any, weights: Mapping[str, Tensor], dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Those that the model keeps in fp32 stay as they are. Ties are kept."""
    in_fp32 = transformers_private.kept_in_fp32(model, dtype)

    def read(name: str, dtype: torch.dtype, corner: Index, size: Index) -> Tensor:
        return safetensors_files.cast(read_box(weights[name], corner, size), dtype, name)

    values: dict[int, Tensor] = {}
    for name, value in weights.items():
        stays = any(re.search(pattern, name) for pattern in in_fp32)
        outline = safetensors_files.cast_outline(value, None if stays else dtype)
        values.setdefault(id(value), Deferred.of(outline, partial(read, name, outline.dtype)))
    return {name: values[id(value)] for name, value in weights.items()}


def with_hub_names(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As in the files that the model came from, which hold a tied weight once."""
    kept = dict(weights)
    for target, source in model.all_tied_weights_keys.items():
        if target in kept and kept[target] is kept.get(source):
            del kept[target]
    return transformers_private.as_on_the_hub(model, kept)


def adapter_weights(model: Any, weights: Mapping[str, Tensor], adapter: str) -> dict[str, Tensor]:
    """What peft would save of the adapter, under the names in its file."""
    import peft

    chosen = peft.get_peft_model_state_dict(model, dict(weights), adapter)
    # A model that got its adapter from transformers' `add_adapter` has no wrapper.
    root = "" if isinstance(model, peft.PeftModel) else lora.ROOT
    return {root + name: value for name, value in chosen.items()}
