"""Reads a Hugging Face config.json, and refuses counts that no model has, which would take hours to build."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from lightning_shard.planner import limits

_LARGEST_FILE = 2**24
_DEEPEST = 8  # configs within configs
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers")
_LIMITS = {**dict.fromkeys(_DEPTHS, limits.LAYERS), "num_labels": limits.LABELS}
# Other counts of layers, for which 0 or -1 may mean "none" or "all".
_OTHER_DEPTHS = re.compile(r"(^|_)(layers|depths?)$")


def is_hub_name(source: str) -> bool:
    path = Path(source).expanduser()
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.json)", source)) and not path.parent.exists()


def read_config(source: str) -> dict[str, Any]:
    """The checked fields of a config file, or of the one in a folder."""
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "config.json"
    if not path.is_file():
        raise ValueError(f"There is no {path}. Give a config.json, its folder, or a parameter count such as 7B.")
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError(f"{path} is too large for a config. Give the config.json beside the weights.")
    try:
        fields = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and byte order marks
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply for a config.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from error
    if not isinstance(fields, dict) or not (fields.get("model_type") or fields.get("architectures")):
        raise ValueError(f"{path} has no 'model_type', so it is not a model's config. Give the model's config.json.")
    check_config(fields, path)
    return fields


def check_config(fields: dict[str, Any], label: object) -> None:
    try:
        kind, names = fields.get("model_type") or "", fields.get("architectures") or []
        if not isinstance(kind, str):
            raise ValueError(f'model_type={limits.shortened(kind)} is not a name such as "llama".')
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f'architectures={limits.shortened(names)} is not a list such as ["LlamaForCausalLM"].')
        _check_sizes(fields, ())
    except ValueError as error:
        raise ValueError(f"{label} describes no model: {error}") from None


def _check_sizes(fields: dict[str, Any], path: tuple[str, ...]) -> None:
    if len(path) > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} levels deep.")
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_sizes(value, (*path, key))
            continue
        # A model with several stages has a size for each. Null stands for the default.
        for size in value if isinstance(value, list) else [value]:
            if key in _LIMITS and size is not None and not isinstance(size, list):
                # An optional part, such as a vision tower, may be given no layers. Some models have no labels.
                least = 0 if path or key == "num_labels" else 1
                limits.require_within(".".join((*path, key)), size, _LIMITS[key], least)
            elif type(size) is int and size > limits.LAYERS and _OTHER_DEPTHS.search(key):
                limits.require_within(".".join((*path, key)), size, limits.LAYERS)
