"""The files that `from_pretrained` reads beside the weights, and whether the weights are those of that model."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_shard.checkpoint.errors import CheckpointError, some
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.limits import read_json
from lightning_shard.hub.conversion import match
from lightning_shard.hub.safetensors_files import is_plain_float

CONFIG = "config.json"
_COMPANION_SUFFIXES = (".json", ".txt", ".model", ".jinja")
# With this beside it, from_pretrained would look for an adapter and its base, and ignore the weights.
_NO_COMPANION = "adapter_config.json"

BuildModel = Callable[[str], nn.Module]  # from the path of a config, on the meta device


class ModelConfig:
    """A config.json, or the folder of a model."""

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path).expanduser()
        self._file = self._path / CONFIG if self._path.is_dir() else self._path
        if not self._file.is_file():
            raise FileNotFoundError(
                f"{self._file} does not exist. --config takes a {CONFIG} or the folder that holds one."
            )
        self._settings = read_json(Location.of(self._file))
        if not isinstance(self._settings, dict):
            raise CheckpointError(f"{self._file} is not a model's config: it holds a {type(self._settings).__name__}.")

    def check(self, weights: Mapping[str, Tensor], build: BuildModel, label: object) -> str | None:
        """Raises unless the weights are this model's. Returns the reason if that cannot be told."""
        if importlib.util.find_spec("transformers") is None:
            return "transformers is not installed"
        import transformers

        kind = self._settings.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING or "auto_map" in self._settings:
            return "transformers does not define its model"
        if self._settings.get("quantization_config"):
            return "it describes quantised weights"
        try:
            model = build(str(self._file))
        except ValueError as error:
            cause = f"{type(error.__cause__).__name__}: {error.__cause__}" if error.__cause__ else error
            raise CheckpointError(f"{self._file} describes no model: {cause}") from error
        found = match(model, weights, label)
        faults = [f"it lacks {some(found.missing, 3)}"] if found.missing else []
        faults += [f"the model has no place for {some(found.unused, 3)}"] if found.unused else []
        faults += [some(found.misfits, 3)] if found.misfits else []
        if faults:
            raise CheckpointError(
                f"{label} does not fit the {type(model).__name__} of {self._file}: {'; '.join(faults)}. "
                "Check --strip-prefix, and the sizes and 'architectures' in the config."
            )
        return None

    def files(self, weights: Mapping[str, Tensor], untie: bool) -> dict[str, bytes]:
        """The config, and from a model's folder the tokenizer's files too."""
        texts = {
            other.name: other.read_bytes()
            for other in (sorted(self._path.iterdir()) if self._path.is_dir() else ())
            if other.suffix in _COMPANION_SUFFIXES and other.is_file()
            if not other.name.endswith(".index.json") and other.name != _NO_COMPANION
        }
        return texts | {CONFIG: fitted_config(self._file.read_bytes(), weights, untie)}


def fitted_config(given: bytes, weights: Mapping[str, Tensor], untie: bool = False) -> bytes:
    """The text of a config with the weights' dtype: from_pretrained would round them to the dtype that it names."""
    settings = json.loads(given)
    changes: dict[str, Any] = {"tie_word_embeddings": False} if untie else {}
    settings.update(changes)
    if floats := [weight for weight in weights.values() if is_plain_float(weight.dtype)]:
        dtype = str(max(floats, key=Tensor.numel).dtype).removeprefix("torch.")
        changes.update(dtype=dtype, torch_dtype=dtype)
    for section in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        section.update({key: value for key, value in changes.items() if key in section})
    # transformers reads UTF-8 alone, and would choke on a byte-order mark.
    keep = given.isascii() and b"\0" not in given and settings == json.loads(given)
    return given if keep else json.dumps(settings, indent=2).encode() + b"\n"
