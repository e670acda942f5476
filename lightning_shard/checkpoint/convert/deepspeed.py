"""The folders of `DeepSpeedStrategy` with ZeRO 1 to 3. Nothing here imports DeepSpeed.

Each rank has saved flat buffers of fp32 masters, and optimizer state of the same layout. At stages 1 and 2, the
parameters of a group are laid end to end, and that row is cut among the ranks. At stage 3 each parameter is cut among
them, and a rank lays its pieces end to end.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.files import Location
from lightning_shard.checkpoint.full import load_full
from lightning_shard.checkpoint.unpickling import Trust
from lightning_shard.values import Index, StoredValue, read_box

_TAG = "checkpoint"  # the folder in which Lightning has DeepSpeed save
_RANKS_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_(optim|model)_states\.pt")
_MODEL_FILE = "mp_rank_00_model_states.pt"  # before stage 3, one for all ranks


class _Place(NamedTuple):
    """Where a parameter lies: in which of the ranks' flat buffers, and in which elements on each rank."""

    name: str
    shape: torch.Size
    buffer: int
    pieces: list[slice]


def read(folder: Location, weights_only: Trust) -> dict[str, Any]:
    """The checkpoint, whose weights and moments are put together when they are used."""
    models, shards = _load_files(folder / _TAG, weights_only)
    model = models[0]
    is_stage_3 = "fp32_flat_groups" in shards[0]
    masters = [shard["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"] for shard in shards]
    states = [shard["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"] for shard in shards]
    shapes = model["param_shapes"]  # for each flat buffer. At stage 3, a large group has several.
    saved_groups = states[0]["param_groups"] if isinstance(states[0], dict) else ()
    if [buffer for group in saved_groups for buffer in group["params"]] != list(range(len(shapes))):
        raise _unsupported(folder, "optimizer state in another layout than its masters, as an elastic checkpoint has")
    if is_stage_3:
        places = list(_places_at_stage_3(shapes, masters, folder))
    else:
        places = list(_places_before_stage_3(shapes, masters, shards[0].get("param_alignment_paddings")))

    weights = dict(model["module"])
    table = {}
    for place in places:
        master = _joined(place, [buffers[place.buffer] for buffers in masters], folder)
        # Before stage 3 the model's own copy is there too, which proves that the layout was understood.
        if not is_stage_3 and not torch.equal(master.whole().to(weights[place.name].dtype), weights[place.name]):
            raise CheckpointError(f"The masters of {place.name} in {folder} are not those of its saved weight.")
        weights[place.name] = master
        parts = [state["state"].get(place.buffer, {}) for state in states]
        table[place.name] = {key: _state_of(place, [part[key] for part in parts], folder) for key in parts[0]}
    for name, shape in (model.get("frozen_param_shapes") or {}).items() if is_stage_3 else ():
        fragments = [each["frozen_param_fragments"][name] for each in models]
        weights[name] = _joined(_Place(name, shape, 0, [slice(None)] * len(fragments)), fragments, folder)
    for alias, name in model["shared_params"].items():
        if name in weights:
            weights[alias] = weights[name]

    groups = [
        {**group, "params": [name for buffer in group["params"] for name in shapes[buffer]]} for group in saved_groups
    ]
    # DeepSpeed writes its own entries first, and then Lightning's, of which the epoch is the first.
    keys = list(model)
    lightnings = {key: model[key] for key in keys[keys.index("epoch") :]} if "epoch" in model else {}
    return {**lightnings, "state_dict": weights, "optimizer_states": [{"state": table, "param_groups": groups}]}


def _load_files(folder: Location, weights_only: Trust) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The states of the model and of the optimizer, in rank order."""
    files: dict[str, dict[int, str]] = {"model": {}, "optim": {}}
    for name in folder.names():
        if match := _RANKS_FILE.fullmatch(name):
            files[match[2]][int(match[1])] = name
        elif name == _MODEL_FILE:
            files["model"][0] = name
        elif name.endswith("_states.pt"):
            raise _unsupported(folder, f"model, pipeline or expert parallelism ({name})")
    if not files["model"] or not files["optim"]:
        raise CheckpointError(f"{folder} lacks the files of the model or of a ZeRO optimizer.")
    models = [load_full(folder / name, weights_only) for _, name in sorted(files["model"].items())]
    shards = [
        load_full(folder / name, weights_only)["optimizer_state_dict"] for _, name in sorted(files["optim"].items())
    ]
    count = shards[0]["partition_count"]
    count = max(count) if isinstance(count, list) else count
    for kind in ("optim", "model") if "fp32_flat_groups" in shards[0] else ("optim",):
        if sorted(files[kind]) != list(range(count)):
            raise CheckpointError(f"{folder} has {count} shards, but {kind}_states of the ranks {sorted(files[kind])}.")
    return models, shards


def _places_before_stage_3(
    groups: Sequence[dict[str, torch.Size]], masters: list[list[Tensor]], paddings: list[list[int]] | None
) -> Iterator[_Place]:
    for group, shapes in enumerate(groups):
        start = 0
        for position, (name, shape) in enumerate(shapes.items()):
            pieces = []
            rank_start = 0
            for buffers in masters:
                pieces.append(slice(max(0, start - rank_start), max(0, start + shape.numel() - rank_start)))
                rank_start += len(buffers[group])
            yield _Place(name, shape, group, pieces)
            start += shape.numel() + (paddings[group][position] if paddings else 0)


def _places_at_stage_3(
    groups: Sequence[dict[str, torch.Size]], masters: list[list[Tensor]], folder: Location
) -> Iterator[_Place]:
    for buffer, shapes in enumerate(groups):
        start = 0
        for name, shape in shapes.items():
            length = math.ceil(shape.numel() / len(masters))
            yield _Place(name, shape, buffer, [slice(start, start + length)] * len(masters))
            start += length
        if any(len(buffers[buffer]) != start for buffers in masters):
            raise _unsupported(folder, "buffers that do not add up to its parameters, as after offloading to NVMe")


def _state_of(place: _Place, values: list[Any], folder: Location) -> Any:
    """From one entry of a flat buffer's state on each rank. Each parameter gets a step count of its own."""
    is_flat = isinstance(values[0], Tensor) and values[0].ndim
    return _joined(place, values, folder) if is_flat else copy.deepcopy(values[0])


def _joined(place: _Place, buffers: list[Tensor], folder: Location) -> StoredValue:
    pieces = [buffer.detach().flatten()[piece] for buffer, piece in zip(buffers, place.pieces, strict=True)]
    if sum(map(len, pieces)) < place.shape.numel():
        raise CheckpointError(f"{folder} holds only a part of {place.name}, or of its optimizer state.")
    return StoredValue(place.shape, pieces[0].dtype, partial(_read, pieces, place.shape))


def _read(pieces: list[Tensor], shape: torch.Size, corner: Index, size: Index) -> Tensor:
    return read_box(torch.cat(pieces)[: shape.numel()].view(shape), corner, size)


def _unsupported(folder: Location, what: str) -> CheckpointError:
    return CheckpointError(f"{folder} cannot be converted: it has {what}.")
