"""Reads the sharded format, in one process and without a process group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_shard.checkpoint import folder as layout
from lightning_shard.checkpoint import index, limits
from lightning_shard.checkpoint.checksums import EVERYTHING, Archive, Share, records_of, verify, verifying_fetches
from lightning_shard.checkpoint.errors import CheckpointError, some
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.index import Contents, Entry
from lightning_shard.checkpoint.ranges import RangeReader, read_span
from lightning_shard.checkpoint.sharded_writer import COMPONENTS, MARK, TENSOR_SECTIONS
from lightning_shard.checkpoint.tree import KeyPath, nodes_of, replace_in
from lightning_shard.checkpoint.unpickling import Trust, load_object
from lightning_shard.engine.plan.components import is_flattenable, rebuilt
from lightning_shard.values import StoredValue, announced


def read_contents(folder: Location, wary: bool = False) -> Contents:
    layout.read_version(folder)
    file = folder / layout.METADATA
    if not file.exists():
        raise CheckpointError(
            f"{folder} is incomplete: it has no {layout.METADATA}. Either its save did not finish, or it was "
            "copied without its hidden files."
        )
    contents = index.decode(limits.read_whole(file, limits.PICKLE_BYTES), file, wary)
    if faults := layout.faults(folder, contents.file_sizes()):
        raise CheckpointError(f"{folder} is incomplete: {some(faults)}. Use an earlier checkpoint.")
    return contents


def load_sharded(path: PathLike | Location, weights_only: Trust = None, share: Share = EVERYTHING) -> dict[str, Any]:
    """The checkpoint, with a `StoredValue` for each sharded weight and optimizer state.

    Every other tensor is read at once: hooks and callbacks keep those, and the folder may be replaced later.
    """
    folder = Location.of(path)
    contents = read_contents(folder)
    data = read_span(folder, contents.outline)
    label = folder / contents.outline.file
    reader = RangeReader(folder)
    if Archive.of_bytes(data, label).has_checksums:
        records = records_of(contents.tensors.values())
        # Unless more ranks read than have written, a rank needs about whole records.
        if not folder.is_local and share.parts <= len(contents.file_sizes()):
            reader = RangeReader(folder, verifying_fetches(folder, records))
        else:
            verify(folder, share.of(records))
    outline = load_object(data, label, weights_only)
    checkpoint, whole = assemble(outline, folder, contents, reader.value)
    # Fabric's checkpoints have no "state_dict": their weights and optimizer state lie under keys of the user's.
    sections = TENSOR_SECTIONS if "state_dict" in checkpoint else checkpoint
    return read_all_but(checkpoint, lambda path: path[0] in sections and path not in whole)


def assemble(
    outline: Any, folder: Location, contents: Contents, value_of: Callable[[Entry], StoredValue]
) -> tuple[dict[str, Any], set[KeyPath]]:
    """Puts the tensors back into the outline, unread. Also returns the paths of those that were not sharded."""
    if not isinstance(outline, dict):
        raise CheckpointError(f"{folder / contents.outline.file} is damaged: it does not begin with a dict.")
    stored: dict[Any, StoredValue] = {}
    whole = set()

    def fill(path: KeyPath, node: Any) -> Any:
        if not (type(node) is tuple and len(node) == 3 and isinstance(node[0], str) and node[0] in (MARK, COMPONENTS)):
            return node
        if node[0] == COMPONENTS:
            _, weight, marks = node
            values = replace_in(marks, fill, path)
            return rebuilt(weight, values.get) if is_flattenable(weight) else weight  # its class may have been skipped
        _, name, was_sharded = node
        if name not in contents.tensors:
            raise CheckpointError(f"{folder / layout.METADATA} is damaged: it does not list {name}.")
        if not was_sharded:
            whole.add(path)
        entry = contents.tensors[name]
        return stored.setdefault((entry.shape, entry.dtype, *entry.chunks), value_of(entry))  # Ties stay one object.

    return replace_in(outline, fill), whole


def read_all_but(checkpoint: dict[str, Any], stays: Callable[[KeyPath], bool]) -> dict[str, Any]:
    """Reads the stored values together, except at the paths where they may stay on disk."""
    wanted = {path: value for path, value in nodes_of(checkpoint, StoredValue) if not stays(path)}
    distinct = {id(value): value for value in wanted.values()}
    with announced([(value, (0,) * value.ndim, value.shape) for value in distinct.values()], "Loading a checkpoint"):
        read: dict[int, Tensor] = {key: value.whole() for key, value in distinct.items()}
    return replace_in(checkpoint, lambda path, node: read[id(node)] if path in wanted else node)
