"""Turns the weights of a model with a LoRA adapter from peft into that adapter's files, or into the merged model.

A state dict does not say how an adapter is scaled, so `record` puts its settings into the checkpoint. Nothing here
imports peft.
"""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat.module_private import COMPILED_PREFIX
from lightning_shard._compat.transformers_private import is_model
from lightning_shard.checkpoint.errors import CheckpointError, some
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.limits import read_json
from lightning_shard.values import StoredValue, read_box

KEY = "peft_adapters"
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"

ROOT = "base_model.model."  # A PeftModel puts it in front of the model's keys.
_PARTS = "lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector|modules_to_save"
_OF_ADAPTER = re.compile(rf"(?P<layer>.*)\.(?P<part>{_PARTS})\.(?P<adapter>[^.]+)(?P<rest>\..*)?")
_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")
# With these settings a layer computes something other than its weight plus a scaled product.
_NOT_MERGEABLE = ("target_parameters", "layer_replication", "alora_invocation_tokens", "trainable_token_indices")


def record(module: nn.Module) -> dict[str, Any]:
    """What a checkpoint of `module` needs beside the weights, if it has adapters."""
    found: dict[str, Any] = {}
    transposed = []
    for path, owner in module.named_modules():
        # peft overwrites this setting of its config for each layer, so only the layers know it.
        if vars(owner).get("fan_in_fan_out"):
            transposed.append(path)
        configs = vars(owner).get("peft_config")
        if isinstance(configs, dict) and all(hasattr(config, "to_dict") for config in configs.values()):
            found[path.replace(COMPILED_PREFIX, "")] = {
                name: json.dumps(config.to_dict(), default=_as_json) for name, config in configs.items()
            }
    if not found:
        return {}
    resized = {id(param) for model in filter(is_model, module.modules()) for param in _resized_embeddings(model)}
    params = module.named_parameters(remove_duplicate=False)
    changed = [name for name, param in params if param.requires_grad or id(param) in resized]
    return {KEY: {"configs": found, "trained": changed, "transposed": transposed}}


def _resized_embeddings(model: Any) -> list[nn.Parameter]:
    """Their new rows are in no file of the base model, so they belong with the adapter even if they are frozen."""
    if "peft_config" not in vars(model) or not model.name_or_path:
        return []
    try:
        base = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
    except OSError:  # peft too then takes the size to be unchanged
        return []
    sizes = {getattr(config.get_text_config(), "vocab_size", None) for config in (base, model.config)}
    layers = (model.get_input_embeddings(), model.get_output_embeddings()) if len(sizes) > 1 else ()
    return [param for layer in layers if layer is not None for param in layer.parameters()]


def _as_json(value: object) -> object:
    return sorted(value) if isinstance(value, set) else str(value)


def has_adapters(names: Iterable[str]) -> bool:
    return any(_OF_ADAPTER.fullmatch(name) or (".base_layer." in name and ROOT in name) for name in names)


class Lora:
    """`weights` have had `prefix` taken from their keys. `config` names an adapter_config.json, or its folder.

    `option` spells the caller's choice between "merge", "adapter" and "keep", for the remedies in errors.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        prefix: str,
        recorded: Any,
        config: PathLike | None,
        label: object,
        option: str = "--lora {}",
    ) -> None:
        self.scales: dict[str, float] = {}  # by layer, in place of those that follow from the settings
        self._label = label
        self._adapter_remedy = f"Pass {option.format('adapter')}."
        keep_remedy = f"Pass {option.format('keep')} to get the keys as they are."
        found = [match for name in weights if (match := _OF_ADAPTER.fullmatch(name))]
        adapters = list(dict.fromkeys(match["adapter"] for match in found))
        if len(adapters) != 1 or all(match["part"] == "modules_to_save" for match in found):
            raise CheckpointError(
                f"{label} does not hold exactly one LoRA adapter ({some(adapters) or 'none'}). {keep_remedy}"
            )
        before, root, _ = found[0].string.partition(ROOT)
        root = before + root if root else ""
        if outside := [name for name in weights if not name.startswith(root)]:
            raise CheckpointError(
                f"{label} also holds {some(outside, 3)}, outside the model with the adapter. "
                f"Pass --strip-prefix {prefix + root}"
            )
        self._weights = {name.removeprefix(root): value for name, value in weights.items()}
        self._parts = {name: match for name in self._weights if (match := _OF_ADAPTER.fullmatch(name))}
        listed = {
            key: {name.replace(COMPILED_PREFIX, "").removeprefix(prefix + root) for name in recorded[key]}
            for key in ("trained", "transposed")
            if key in (recorded or ())
        }
        self._trained, self._transposed = listed.get("trained", ()), listed.get("transposed")
        self.settings = _settings(recorded, prefix + found[0].string, adapters[0], config, label, keep_remedy)
        if unknown := [name for name in self._weights if adapters[0] in name.split(".") and name not in self._parts]:
            raise CheckpointError(f"{label} holds {some(unknown, 3)}, which is not plain LoRA. {keep_remedy}")
        self._layers: dict[str, dict[str, Tensor]] = {}
        for name, match in self._parts.items():
            if match["part"] != "modules_to_save":
                self._layers.setdefault(match["layer"], {})[match["part"] + (match["rest"] or "")] = self._weights[name]
        for layer, parts in self._layers.items():
            self._check(layer, parts)

    def adapter(self) -> dict[str, Tensor]:
        """What peft saves, and any other weight that was trained: it loads those too."""
        chosen = {}
        for name, value in self._weights.items():
            if match := self._parts.get(name):
                part = "" if match["part"] == "modules_to_save" else f".{match['part']}"
                rest = "" if match["part"] == "lora_magnitude_vector" else match["rest"] or ""
                chosen[f"{ROOT}{match['layer']}{part}{rest}"] = value
            elif ".original_module." not in name and (name in self._trained or self._goes_with_adapter(name)):
                chosen[ROOT + name] = value
        return chosen

    def adapter_config(self) -> bytes:
        return json.dumps({**self.settings, "inference_mode": True}, indent=2).encode() + b"\n"

    def merged(self) -> tuple[dict[str, Tensor], bool]:
        """The model without an adapter, and whether weights that were tied in it now differ."""
        variants = [key for key in self.settings if key.startswith("use_") and key not in ("use_rslora", "use_dora")]
        variants += [
            key for key in self.settings if key.endswith("_config") and not key.startswith(("loftq", "eva", "corda"))
        ]
        if odd := [key for key in (*_NOT_MERGEABLE, *variants) if self.settings.get(key)]:
            raise CheckpointError(
                f"The adapter in {self._label} cannot be merged here, because of {some(odd)}. {self._adapter_remedy}"
            )
        base = {_WRAPPED.sub("", name): value for name, value in self._weights.items() if name not in self._parts}
        merged = dict(base)
        for name, match in self._parts.items():
            if match["part"] == "modules_to_save":
                merged[match["layer"] + (match["rest"] or "")] = self._weights[name]
        for layer, parts in self._layers.items():
            needed = {"weight": self._merged_weight} | ({"bias": self._merged_bias} if "lora_B.bias" in parts else {})
            for kind, merge in needed.items():
                if (old := base.get(f"{layer}.{kind}")) is None or not old.is_floating_point() or old.itemsize == 1:
                    raise CheckpointError(
                        f"{self._label} holds no unquantised {layer}.{kind} to merge into. {self._adapter_remedy}"
                    )
                merged[f"{layer}.{kind}"] = _computed(old, partial(merge, layer, old))
        uses = Counter(map(id, base.values()))
        return merged, any(uses[id(value)] > 1 and merged[name] is not value for name, value in base.items())

    def _goes_with_adapter(self, name: str) -> bool:
        layer, wrapped, _ = name.rpartition(".base_layer.")
        if name.rpartition(".")[2] == "bias":
            return self.settings.get("bias") == "all" or (self.settings.get("bias") == "lora_only" and bool(wrapped))
        return "lora_embedding_A" in self._layers.get(layer, ())  # An embedding is often adapted after it was resized.

    def _factors(self, layer: str) -> tuple[Tensor, Tensor]:
        parts = self._layers[layer]
        names = (
            ("lora_embedding_A", "lora_embedding_B")
            if "lora_embedding_A" in parts
            else ("lora_A.weight", "lora_B.weight")
        )
        if missing := [name for name in names if name not in parts]:
            raise CheckpointError(f"{self._label} lacks {missing[0]} of {layer}.")
        return parts[names[0]], parts[names[1]]

    def _check(self, layer: str, parts: dict[str, Tensor]) -> None:
        rank, due = self._factors(layer)[0].shape[0], self._setting("r", "rank_pattern", layer)
        if rank != due and not self.settings.get("target_parameters"):
            raise CheckpointError(f"{layer} in {self._label} has rank {rank}, but the adapter's config says {due}.")
        if ("lora_magnitude_vector.weight" in parts) != bool(self.settings.get("use_dora")):
            raise CheckpointError(f"{layer} in {self._label} does not agree with use_dora in the adapter's config.")

    def _setting(self, key: str, exceptions: str, layer: str) -> Any:
        patterns = self.settings.get(exceptions) or {}
        return next(
            (value for end, value in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", layer)), self.settings[key]
        )

    def _scale(self, layer: str) -> float:
        if layer in self.scales:
            return self.scales[layer]
        rank = self._factors(layer)[0].shape[0]
        return self._setting("lora_alpha", "alpha_pattern", layer) / (
            math.sqrt(rank) if self.settings.get("use_rslora") else rank
        )

    def _merged_weight(self, layer: str, base: Tensor) -> Tensor:
        down, up = (_exact(factor).flatten(1) for factor in self._factors(layer))
        change = self._scale(layer) * (up @ down)
        # Embeddings and GPT-2's Conv1D hold their weights the other way round.
        is_square = change.shape[0] == change.shape[1]
        is_listed = self.settings.get("fan_in_fan_out") if self._transposed is None else layer in self._transposed
        is_turned = "lora_embedding_A" in self._layers[layer] or (
            base.ndim == 2 and (bool(is_listed) if is_square else base.shape != change.shape)
        )
        weight = _exact(base).t() if is_turned else _exact(base).flatten(1)
        if weight.shape != change.shape:
            raise CheckpointError(
                f"The adapter of {layer} in {self._label} does not fit its weight. {self._adapter_remedy}"
            )
        weight = weight + change
        if (magnitude := self._layers[layer].get("lora_magnitude_vector.weight")) is not None:
            weight = weight * (_exact(magnitude).flatten() / weight.norm(dim=1))[:, None]
        return weight.t() if is_turned else weight.view(base.shape)

    def _merged_bias(self, layer: str, base: Tensor) -> Tensor:
        return _exact(base) + self._scale(layer) * _exact(self._layers[layer]["lora_B.bias"])


def _exact(value: Tensor) -> Tensor:
    return value.to(torch.promote_types(value.dtype, torch.float32), copy=True)


def _computed(like: Tensor, compute: Any) -> StoredValue:
    return StoredValue(like.shape, like.dtype, lambda corner, size: read_box(compute().to(like.dtype), corner, size))


def _settings(
    recorded: Any, key: str, adapter: str, config: PathLike | None, label: object, remedy: str
) -> dict[str, Any]:
    """`key` is one of the adapter's, and tells which of several models is meant."""
    if config is not None:
        file = Path(config).expanduser()
        file = file / CONFIG if file.is_dir() else file
        if not file.is_file():
            raise FileNotFoundError(f"{file} does not exist. --adapter-config takes an {CONFIG} or its folder.")
        settings, label = read_json(Location.of(file)), file
    else:
        owners = (recorded or {}).get("configs", {})
        texts = [
            configs[adapter]
            for path, configs in owners.items()
            if adapter in configs and key.startswith(path and f"{path}.")
        ]
        if not texts:
            raise CheckpointError(
                f"{label} holds a LoRA adapter, but not its settings. Write them with "
                f"LoraConfig(...).save_pretrained(FOLDER), and pass --adapter-config FOLDER. Or: {remedy}"
            )
        settings = json.loads(texts[-1])
    if not isinstance(settings, dict) or settings.get("peft_type") != "LORA":
        raise CheckpointError(f"{label} does not describe a LoRA adapter: its peft_type is not LORA. {remedy}")
    for name, kinds in (("r", [int]), ("lora_alpha", [int, float]), ("lora_dropout", [int, float])):
        value: Any = settings.get(name, 0 if name == "lora_dropout" else None)
        if type(value) not in kinds or not math.isfinite(value):
            raise CheckpointError(f"{label} gives {value!r} for the adapter's {name}, which peft would refuse.")
    return settings
