"""Opens a checkpoint of either format."""

from __future__ import annotations

import contextlib
from typing import Any

from lightning_shard.checkpoint.checksums import EVERYTHING, Share
from lightning_shard.checkpoint.errors import Exchange, agreed
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.folder import METADATA
from lightning_shard.checkpoint.full import as_checkpoint, load_full
from lightning_shard.checkpoint.remote_full import load_remote
from lightning_shard.checkpoint.sharded_reader import load_sharded
from lightning_shard.checkpoint.unpickling import Trust


def load_checkpoint(path: PathLike | Location, weights_only: Trust = None, share: Share = EVERYTHING) -> dict[str, Any]:
    """The checkpoint at `path` as a dict whose weights are read when they are used. Needs no process group.

    It verifies all that is not a tensor, and either `share` of the tensors now, or those that are used when they are.
    """
    location = Location.of(path)
    if location.is_folder():
        return load_sharded(location, weights_only, share)
    if location.is_on_object_store and location.exists() and (checkpoint := load_remote(location, share)) is not None:
        return as_checkpoint(checkpoint, location)
    return load_full(location, weights_only, share)


def agreed_share(path: PathLike, rank: int, exchange: Exchange) -> Share:
    """Collective. Ranks that see the very same file verify it together. Each copy, as on a node's own disk, counts."""

    def identity() -> str | None:
        location = Location.of(path)
        if location.is_on_object_store:
            return str(location)
        with contextlib.suppress(FileNotFoundError):  # Loading will say what is missing.
            return (location / METADATA if location.is_folder() else location).identity()
        return None

    seen = agreed(exchange, identity)
    return Share(seen[:rank].count(seen[rank]), seen.count(seen[rank]))
