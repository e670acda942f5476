"""The files of a sharded checkpoint, and the order of steps that keeps the previous one whole through any crash.

Data files carry the token of their save in their names, so two saves never share one. `.metadata` lists the files
that count, and replacing it is the one step that turns the old checkpoint into the new.
"""

from __future__ import annotations

import json
import time

from lightning_shard.checkpoint.errors import CheckpointError, some
from lightning_shard.checkpoint.files import Location, partial_beside, put_in_place, replacing
from lightning_shard.checkpoint.version import check_stamp, stamp

METADATA = ".metadata"
MARKER = "lightning_shard.json"
DATA_SUFFIX = ".distcp"


def data_file(rank: int, token: str) -> str:
    return f"__{rank}_{token}{DATA_SUFFIX}"


def check_replaceable(target: Location) -> None:
    """Refuses to put a checkpoint in the place of a folder that holds something else."""
    if target.is_folder() and not target.is_link and (names := target.names()) and MARKER not in names:
        raise CheckpointError(
            f"Cannot save a checkpoint as {target}: that is a folder with other things in it ({some(names, 3)}). "
            "Name the checkpoint itself, such as last.ckpt in that folder."
        )


def read_version(folder: Location) -> int:
    names = folder.names()
    if MARKER not in names:
        if inside := [name for name in names if name.endswith(".ckpt")]:
            raise CheckpointError(f"{folder} is a folder of checkpoints. Name one of them: {some(inside)}.")
        raise CheckpointError(f"{folder} is not a sharded checkpoint of lightning-shard: it has no {MARKER}.")
    try:
        found = json.loads((folder / MARKER).read())
    except ValueError as error:
        raise CheckpointError(f"{folder / MARKER} is damaged: {error}") from error
    return check_stamp(found, folder)


def faults(folder: Location, sizes: dict[str, int]) -> list[str]:
    """What is wrong with the data files that should have these sizes."""
    present = set(folder.names())
    found = []
    for name, size in sizes.items():
        if name not in present:
            found.append(f"{name} is missing")
        elif (actual := (folder / name).size()) < size:
            found.append(f"{name} is truncated ({actual:,} of {size:,} bytes)")
    return found


def begin(target: Location) -> Location:
    """Makes the folder into which the ranks write."""
    check_replaceable(target)
    # On a local disk the name appears only with the finished checkpoint, so "last" never finds half of one.
    # An object store cannot rename a folder without copying it.
    in_place = not target.is_local and (target.is_folder() or not target.exists())
    stage = target if in_place else partial_beside(target)
    stage.make_folder()
    if not (stage / MARKER).exists():
        _write_marker(stage)
    return stage


def commit(stage: Location, target: Location, metadata: bytes, sizes: dict[str, int]) -> None:
    """Makes the data files in `stage` the checkpoint at `target`."""
    _await_files(stage, target, sizes)
    overwrites = target.is_folder() and not target.is_link and (target / MARKER).exists()
    home = target if overwrites else stage
    if home != stage:
        for name in sizes:
            (stage / name).rename(home / name)
    home.flush_folder()
    with replacing(home / METADATA) as stream:
        stream.write(metadata)
    if not overwrites:
        put_in_place(stage, target)
        return
    _write_marker(target)
    for name in target.names():
        if name.endswith(DATA_SUFFIX) and name not in sizes:
            (target / name).discard()
    if stage != target:
        stage.discard()


def abandon(stage: Location, target: Location, token: str) -> None:
    """Gives back the space of a save that failed before its commit."""
    if stage != target or not (target / METADATA).exists():
        stage.discard()
        return
    for name in target.names():
        if name.endswith(token + DATA_SUFFIX):
            (target / name).discard()


def _write_marker(folder: Location) -> None:
    with replacing(folder / MARKER) as stream:
        stream.write(json.dumps(stamp()).encode() + b"\n")


def _await_files(stage: Location, target: Location, sizes: dict[str, int]) -> None:
    # A network file system may take a moment to show what other hosts wrote.
    for pause in (0, 0.1, 0.4, 1.5, 3):
        time.sleep(pause)
        if not (found := faults(stage, sizes)):
            return
    raise CheckpointError(
        f"Cannot save {target}: rank 0 does not see what the other ranks wrote: {some(found, 3)}. "
        "checkpoint_format='sharded' needs a folder that all ranks share; 'full' does not."
    )
