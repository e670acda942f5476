"""The full format: one ordinary `torch.save` file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.files import Location, PathLike, on_local_disk, replacing, save_object
from lightning_shard.checkpoint.folder import check_replaceable
from lightning_shard.checkpoint.unpickling import Trust, load_object
from lightning_shard.checkpoint.version import check_version


def save_full(checkpoint: Mapping[str, Any], path: PathLike | Location) -> None:
    """Streams `checkpoint` to `path`, which keeps what it held until the new file is complete."""
    target = Location.of(path)
    check_replaceable(target)
    with replacing(target) as stream:
        save_object(checkpoint, stream)


def load_full(path: PathLike | Location, weights_only: Trust = None) -> dict[str, Any]:
    """The checkpoint with its tensors mapped: their bytes are read when they are used."""
    file = Location.of(path)
    if not file.exists():
        raise FileNotFoundError(f"Checkpoint file not found: {file}")
    with on_local_disk(file) as local:
        checkpoint = load_object(local, file, weights_only)
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"{file} is not a checkpoint: it holds a {type(checkpoint).__name__}, not a dict.")
    check_version(checkpoint, file)
    return checkpoint
