"""Turns a checkpoint into a full one or into safetensors, in one process: `lightning-shard export`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_shard._compat.module_private import (
    COMPILED_PREFIX,
    EXTRA_STATE_KEY,
    module_versions,
    set_module_versions,
)
from lightning_shard.checkpoint.errors import CheckpointError, some
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.full import save_full
from lightning_shard.checkpoint.tree import KeyPath, dotted, nodes_of, replace_in, tie_key
from lightning_shard.checkpoint.unpickling import Skipped, Trust, is_skipped, refuse_skipped
from lightning_shard.checkpoint.verified import REMAP_BYTES, Verified, opened, weights_of
from lightning_shard.checkpoint.version import KEY as VERSION_KEY
from lightning_shard.checkpoint.version import stamped
from lightning_shard.engine.plan.components import is_flattenable, is_key_of_scales
from lightning_shard.hub import lora as peft
from lightning_shard.hub.model_config import BuildModel, ModelConfig
from lightning_shard.hub.safetensors_files import (
    INDEX,
    MAX_FILE_BYTES,
    cast,
    cast_outline,
    require_storable,
    split,
    stale_files,
    write_folder,
)
from lightning_shard.values import Index, StoredValue, announced, read_box, whole

_KEPT_WITH_WEIGHTS = ("epoch", "global_step", "pytorch-lightning_version", "hparams_name", "hyper_parameters", peft.KEY)
# Where a checkpoint with an average of the weights in "state_dict" has the trained ones, and the rest of the average.
_TRAINED, _AVERAGING = "current_model_state", "averaging_state"

Which = Literal["ema", "trained"]
LoraMode = Literal["adapter", "merge", "keep"]


@dataclass
class Exported:
    files: list[Location] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def export_full(
    path: PathLike,
    out: PathLike,
    *,
    dtype: torch.dtype | None = None,
    strip_prefix: str = "",
    only_weights: bool = False,
    overwrite: bool = False,
    weights_only: Trust = "skip",
    weights: Which | None = None,
) -> Exported:
    """Writes one Lightning file. `only_weights` leaves out all that `load_from_checkpoint` does not need.

    Of an average and the trained weights, `weights` keeps one. Without it, both stay where they are.
    """
    source, target = _ends(path, out)
    _refuse_to_overwrite([target], overwrite)
    exported = Exported([target])
    with opened(source, weights_only) as verified:
        checkpoint = dict(verified.checkpoint)
        if _entries_with_tensors(checkpoint) and not (dtype or strip_prefix or only_weights or weights):
            checkpoint.pop(VERSION_KEY, None)  # It keeps the user's own layout, as Fabric's full files do.
            _save_verified(checkpoint, verified, None, source, target)
            return exported
        _, chosen, strip_prefix = _chosen_weights(verified, weights, strip_prefix, source, exported)
        names = _new_names(chosen, strip_prefix, source)
        exported.left_out += [key for key in chosen if key not in names]
        if "state_dict" not in checkpoint:
            checkpoint = {}
        elif only_weights:
            checkpoint = {key: checkpoint[key] for key in _KEPT_WITH_WEIGHTS if key in checkpoint}
            if any(is_skipped(node) for _, node in nodes_of(checkpoint.get("hyper_parameters"), object)):
                del checkpoint["hyper_parameters"]
                exported.left_out.append("hyper_parameters")
        elif weights is not None:
            checkpoint = {key: value for key, value in checkpoint.items() if key not in (_TRAINED, _AVERAGING)}
        elif isinstance(trained := checkpoint.get(_TRAINED), Mapping):
            checkpoint[_TRAINED] = _renamed(trained, _new_names(trained, strip_prefix, source), strip_prefix)
            exported.notes[0] = f"state_dict holds the averaged (EMA) weights, and {_TRAINED} the trained ones"
        _refuse_to_cast_quantised(chosen, dtype, source)
        checkpoint["state_dict"] = _renamed(chosen, names, strip_prefix)
        if strip_prefix:  # The paths in it would be stale.
            checkpoint.pop(peft.KEY, None)
        _save_verified(stamped(checkpoint), verified, dtype, source, target)
    return exported


def _save_verified(
    checkpoint: dict[str, Any], verified: Verified, dtype: torch.dtype | None, source: Location, target: Location
) -> None:
    if not source.is_folder():  # A folder's values verify what they read.
        verified.verify_all()
    refuse_skipped(checkpoint, source, ", or --only-weights to leave out all but the weights")
    loaded: dict[Hashable, Tensor] = {}

    def load(keys: KeyPath, node: Any) -> Any:
        if not isinstance(node, Tensor):
            return node
        if keys[0] != "state_dict":
            return whole(node)
        if tie_key(node) not in loaded:
            loaded[tie_key(node)] = cast(whole(node), dtype, dotted(keys[1:]))
        return loaded[tie_key(node)]

    stored = [(value, (0,) * value.ndim, value.shape) for _, value in nodes_of(checkpoint, StoredValue)]
    with announced(stored, "Reading"):
        checkpoint = replace_in(checkpoint, load)
    save_full(checkpoint, target)


def export_safetensors(
    path: PathLike,
    out: PathLike,
    *,
    dtype: torch.dtype | None = None,
    strip_prefix: str = "",
    max_file_bytes: int | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    weights_only: Trust = "skip",
    weights: Which | None = None,
    lora: LoraMode | None = None,
    adapter_config: PathLike | None = None,
    build_model: BuildModel | None = None,
) -> Exported:
    """Writes the weights into the folder `out`, or as one file if its name ends in .safetensors.

    A tied weight is written under each of its names, so the files load whether or not the reader ties them. With
    `build_model`, the keys and shapes must be those of the model that it makes of `config`.
    """
    source, target = _ends(path, out)
    is_one_file = target.name.endswith(".safetensors")
    folder = target.parent if is_one_file else target
    if is_one_file and max_file_bytes:
        raise CheckpointError(f"{target} is one file. To have several, name a folder.")
    if target.exists() and target.is_folder() == is_one_file:
        raise CheckpointError(f"{target} exists and is {'a folder' if is_one_file else 'not a folder'}.")
    model_config = ModelConfig(config) if config else None
    exported = Exported()

    with opened(source, weights_only, min(max_file_bytes or REMAP_BYTES, REMAP_BYTES)) as verified:
        tensors = _dense_weights(verified, weights, strip_prefix, source, exported)
        if lora is None and (adapter_config or peft.has_adapters(tensors)):
            lora = "merge" if config else "keep" if is_one_file and not adapter_config else "adapter"
        texts, untie = {}, False
        if lora in ("adapter", "merge"):
            prefix = _as_prefix(strip_prefix).replace(COMPILED_PREFIX, "")
            adapter = peft.Lora(tensors, prefix, verified.checkpoint.get(peft.KEY), adapter_config, source)
            if lora == "merge":
                tensors, untie = adapter.merged()
            elif is_one_file or max_file_bytes or config:
                raise CheckpointError(
                    "An adapter is a folder with two files. Name a folder, without --config and --max-file-size."
                )
            else:
                tensors, texts = adapter.adapter(), {peft.CONFIG: adapter.adapter_config()}
        elif adapter_config:
            raise CheckpointError("--adapter-config has no use with --lora keep.")
        if lora is not None:
            exported.notes.append(_LORA_NOTES[lora])

        _refuse_to_cast_quantised(tensors, dtype, source)
        outlines = {name: cast_outline(tensor, dtype) for name, tensor in tensors.items()}
        require_storable(outlines, source)
        if model_config is not None:
            if build_model is not None and (reason := model_config.check(outlines, build_model, source)):
                exported.notes.append(f"the keys were not compared with the config: {reason}")
            texts = {
                name: text
                for name, text in model_config.files(outlines, untie).items()
                if not (folder / name).exists() or (folder / name).read() != text
            }
        if is_one_file or lora == "adapter":
            groups = {target.name if is_one_file else peft.WEIGHTS: outlines}
        else:
            groups = split(outlines, max_file_bytes or MAX_FILE_BYTES, folder)

        exported.files = [folder / name for name in (*groups, *texts, *([INDEX] if len(groups) > 1 else []))]
        stale = [] if is_one_file else stale_files(folder, groups, also={peft.WEIGHTS, peft.CONFIG} - texts.keys())
        _refuse_to_overwrite([*exported.files, *stale], overwrite)
        write_folder(folder, groups, lambda name: cast(whole(tensors[name]), dtype, name), texts)
        for file in stale:
            file.remove()
    return exported


_LORA_NOTES = {
    "adapter": "exported the LoRA adapter, for PeftModel.from_pretrained; --lora merge gives the whole model",
    "merge": "merged the LoRA adapter into the weights; --lora adapter gives the adapter alone",
    "keep": "kept peft's keys as they are, which from_pretrained does not load; see --lora",
}


def _entries_with_tensors(checkpoint: Mapping[Any, Any]) -> list[str]:
    """Fabric's checkpoints, and those of plain loops, have state dicts under keys of the user's."""
    if "state_dict" in checkpoint:
        return []
    entries = {str(key): value for key, value in checkpoint.items() if isinstance(value, Mapping)}
    return [key for key, value in entries.items() if not key.endswith(EXTRA_STATE_KEY) and nodes_of(value, Tensor)]


def _chosen_weights(
    verified: Verified, which: Which | None, prefix: str, source: Location, exported: Exported
) -> tuple[KeyPath, Mapping[Any, Any], str]:
    """Where a state dict is, that dict, and what is left of `prefix`. Notes what the user should know about it."""
    checkpoint = verified.checkpoint
    place: KeyPath = ("state_dict",) if "state_dict" in checkpoint else ()
    weights = weights_of(checkpoint, source)
    if entries := _entries_with_tensors(checkpoint):
        entry, _, prefix = prefix.partition(".")
        if entry not in entries:
            raise CheckpointError(f"{source} has no state_dict. Name its weights with --strip-prefix: {some(entries)}.")
        place, weights = (entry,), checkpoint[entry]
    if "state_dict" in checkpoint and isinstance(checkpoint.get(_TRAINED), Mapping):
        if which == "trained":
            place, weights = (_TRAINED,), checkpoint[_TRAINED]
            exported.notes.append("exported the trained weights; --weights ema gives their average")
        else:
            exported.notes.append("exported the averaged (EMA) weights; --weights trained gives the others")
    elif which == "ema":
        raise CheckpointError(
            f"{source} holds one set of weights, and no average beside it. If it was saved after fit, the average has "
            "already taken their place: leave --weights out."
        )
    if not verified.has_checksums:
        exported.notes.append(f"{source} has no checksums, so it was not verified")
    return place, weights, prefix


def _dense_weights(
    verified: Verified, which: Which | None, prefix: str, source: Location, exported: Exported
) -> dict[str, Tensor]:
    """The weights under their new names, each read and verified when it is used. Tied ones are one object."""
    place, weights, prefix = _chosen_weights(verified, which, prefix, source, exported)
    names = {key: name.replace(COMPILED_PREFIX, "") for key, name in _new_names(weights, prefix, source).items()}
    for key in list(names):
        value = weights[key]
        if isinstance(value, Skipped) and value.origin.startswith("torch."):
            raise CheckpointError(f"{key} in {source} is a special kind of tensor. Pass --trust to read it.")
        if not isinstance(value, Tensor):
            del names[key]
        elif value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            raise CheckpointError(
                f"safetensors cannot hold {key} of {source}, which is not dense. Export a full checkpoint."
            )
    if not names:
        raise CheckpointError(f"{source} holds no weights.")
    _require_distinct(names, source)
    exported.left_out += [key for key in weights if key not in names]

    def read(key: Any, corner: Index, size: Index) -> Tensor:
        if is_flattenable(weights[key]):  # only now, since the export of an adapter leaves the base out
            raise CheckpointError(
                f"{key} in {source} is a {type(weights[key]).__name__}, which safetensors cannot hold and no adapter "
                "can be merged into. Export a full checkpoint, or pass --lora adapter."
            )
        return read_box(verified.read((*place, key)), corner, size)

    ties = {
        tie_key(weights[key]): StoredValue(weights[key].shape, weights[key].dtype, partial(read, key)) for key in names
    }
    return {name: ties[tie_key(weights[key])] for key, name in names.items()}


def _ends(path: PathLike, out: PathLike) -> tuple[Location, Location]:
    source, target = Location.of(path), Location.of(out)
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist.")
    real_source, real_target = (
        Path(end.path).resolve() if end.is_local else Path(str(end)) for end in (source, target)
    )
    if real_target.is_relative_to(real_source):
        raise CheckpointError(f"Exporting to {target} would change the checkpoint itself. Name another place.")
    return source, target


def _refuse_to_overwrite(files: list[Location], overwrite: bool) -> None:
    if not overwrite and (taken := [str(file) for file in files if file.is_link or file.exists()]):
        raise FileExistsError(f"Nothing was written, because of {some(taken, 3)}. Pass --overwrite to replace.")


def _as_prefix(prefix: str) -> str:
    return prefix.removesuffix(".") + "." if prefix else ""


def _new_names(weights: Mapping[str, Any], prefix: str, source: Location) -> dict[str, str]:
    """The new name of each key under `prefix`."""
    prefix = _as_prefix(prefix)
    if odd := [type(key).__name__ for key in weights if not isinstance(key, str | int)]:
        raise CheckpointError(f"{source} has a {odd[0]} for a key of its weights.")
    names = {key: str(key).removeprefix(prefix) for key in weights if str(key).startswith(prefix)}
    if prefix and not names:
        starts = dict.fromkeys(str(key).partition(".")[0] for key in weights)
        raise CheckpointError(f"No key in {source} starts with {prefix!r}. They start with: {some(starts, 10)}.")
    _require_distinct(names, source)
    return names


def _require_distinct(names: Mapping[Any, str], source: Location) -> None:
    keys: dict[str, Any] = {}
    for key, name in names.items():
        if keys.setdefault(name, key) != key:
            raise CheckpointError(f"The keys {keys[name]!r} and {key!r} of {source} would both be written as {name!r}.")


def _renamed(weights: Mapping[str, Any], names: dict[str, str], prefix: str) -> dict[str, Any]:
    renamed = OrderedDict((name, weights[key]) for key, name in names.items())
    if (versions := module_versions(weights)) is not None:
        prefix = _as_prefix(prefix)
        kept = {path[len(prefix) :]: version for path, version in versions.items() if f"{path}.".startswith(prefix)}
        set_module_versions(renamed, kept)
    return renamed


def _refuse_to_cast_quantised(weights: Mapping[Any, Any], dtype: torch.dtype | None, source: Location) -> None:
    for key, value in weights.items() if dtype is not None else ():
        if is_flattenable(value) or is_key_of_scales(str(key)):
            raise CheckpointError(
                f"{source} holds quantised weights ({key}), which a cast would damage. Leave out --dtype."
            )
