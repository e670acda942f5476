"""The folders of `ModelParallelStrategy` and `FSDPStrategy`: torch's format, and beside it a file with the rest."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed.checkpoint as torch_dcp
from torch import Tensor

from lightning_shard.checkpoint import index, limits, parameter_names
from lightning_shard.checkpoint.checksums import Archive
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.files import Location, partial_beside, put_in_place
from lightning_shard.checkpoint.folder import LIGHTNING_META, METADATA
from lightning_shard.checkpoint.full import load_full, save_full
from lightning_shard.checkpoint.index import Entry, Span
from lightning_shard.checkpoint.ranges import read_span
from lightning_shard.checkpoint.unpickling import Trust, load_object
from lightning_shard.checkpoint.version import KEY as VERSION_KEY
from lightning_shard.values import Index, StoredValue, read_box


def read(folder: Location, weights_only: Trust) -> dict[str, Any]:
    """The checkpoint, whose weights and moments are read and verified when they are used."""
    file = folder / METADATA
    tensors, objects, nesting = index.decode_foreign(limits.read_whole(file, limits.PICKLE_BYTES), file)
    tree: dict[Any, Any] = {}
    for name, (*parents, key) in nesting.items():
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        if name in objects:
            node[key] = _load(folder, objects[name], weights_only)
        else:
            value = StoredValue(tensors[name].shape, tensors[name].dtype, partial(_read, folder, tensors[name]))
            node[key] = value if value.ndim else value.whole()
    tree = _with_lists(tree)
    checkpoint = load_full(folder / LIGHTNING_META, weights_only)
    if weights := tree.pop("state_dict", None) or tree.pop("model", None):
        checkpoint["state_dict"] = weights
    optimizers = [tree[key] for number in range(len(tree)) if (key := f"optimizer_{number}") in tree]
    if optimizers:
        checkpoint["optimizer_states"] = [{"state": {}, **state} for state in optimizers]
    return checkpoint


def _with_lists(node: Any) -> Any:
    """In the keys that lead to a value, torch turns those of dicts into text. A number is a place in a list."""
    if type(node) is not dict:
        return node
    if node and set(node) == set(range(len(node))):
        return [_with_lists(node[position]) for position in range(len(node))]
    return {key: _with_lists(child) for key, child in node.items()}


def _load(folder: Location, span: Span, weights_only: Trust) -> Any:
    data = read_span(folder, span)
    Archive.of_bytes(data, folder / span.file)
    return load_object(data, folder / span.file, weights_only)


def _read(folder: Location, entry: Entry, corner: Index, size: Index) -> Tensor:
    """Through `torch.load`, since torch's writer keeps a chunk's strides, which our own reader does not expect."""
    whole = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    for chunk in entry.chunks:
        box = _load(folder, chunk.span, True)
        if not isinstance(box, Tensor) or (box.shape, box.dtype) != (chunk.size, entry.dtype):
            raise CheckpointError(f"{folder / chunk.span.file} does not hold what {METADATA} says.")
        read_box(whole, chunk.corner, chunk.size).copy_(box.detach())
    return read_box(whole, corner, size)


def write(checkpoint: Mapping[str, Any], target: Location, label: object) -> None:
    if "state_dict" not in checkpoint:
        raise CheckpointError(f"{label} was not saved by a Trainer, and only those can be converted.")
    if not target.is_local:
        raise CheckpointError(f"ModelParallelStrategy reads from a disk, and {target} is not on one.")
    distributed = {"state_dict": {parameter_names.plain(key): value for key, value in checkpoint["state_dict"].items()}}
    for number, state in enumerate(parameter_names.by_name(checkpoint, label)):
        distributed[f"optimizer_{number}"] = state
    left_out = ("state_dict", "optimizer_states", parameter_names.KEY, VERSION_KEY)
    stage = partial_beside(target)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of there being no process group
            writer = torch_dcp.FileSystemWriter(stage.path, per_thread_copy_ahead=0)
            torch_dcp.save(distributed, storage_writer=writer, no_dist=True)
        save_full({key: value for key, value in checkpoint.items() if key not in left_out}, stage / LIGHTNING_META)
        put_in_place(stage, target)
    except torch_dcp.CheckpointException as error:  # It is no `Exception`, and wraps the cause.
        raise next(iter(error.failures.values()))[0] from None
    finally:
        stage.discard()
