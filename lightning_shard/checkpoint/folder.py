"""The files of a sharded checkpoint, and the order of steps that keeps the previous one whole through any crash.

Data files carry the token of their save in their names, so two saves never share one. `.metadata` lists the files
that count, and replacing it is the one step that turns the old checkpoint into the new.
"""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable

from lightning_shard.checkpoint.errors import CheckpointError, Exchange, agreed, some
from lightning_shard.checkpoint.files import (
    Location,
    PathLike,
    new_token,
    partial_beside,
    put_in_place,
    replacing,
    writing,
)
from lightning_shard.checkpoint.limits import read_json
from lightning_shard.checkpoint.version import check_stamp, stamp

METADATA = ".metadata"
MARKER = "lightning_shard.json"
DATA_SUFFIX = ".distcp"
LIGHTNING_META = "meta.pt"  # In a folder of Lightning's own strategies: all but the weights and the optimizers.

# How long a network file system may take to show what another host wrote. NFS keeps a file's size for up to a minute.
_SECONDS_FOR_A_NAME, _SECONDS_FOR_A_SIZE = 6, 70


def data_file(rank: int, token: str) -> str:
    return f"__{rank}_{token}{DATA_SUFFIX}"


def check_replaceable(target: Location) -> None:
    """Refuses to put a checkpoint in the place of a folder that holds something else."""
    if target.is_folder() and not target.is_link and (names := target.names()) and MARKER not in names:
        raise CheckpointError(
            f"Cannot save a checkpoint as {target}: that is a folder with other things in it ({some(names, 3)}). "
            "Name the checkpoint itself, such as last.ckpt in that folder."
        )


def foreign_writer(folder: Location) -> str | None:
    """Which of Lightning's own sharding strategies has written the folder, if any."""
    names = folder.names()
    if LIGHTNING_META in names and METADATA in names:
        return "ModelParallelStrategy or FSDPStrategy"
    inner = folder / "checkpoint"
    if inner.name in names and inner.is_folder() and any(name.endswith("_states.pt") for name in inner.names()):
        return "DeepSpeed"
    return None


def refuse_foreign(folder: Location) -> None:
    if writer := foreign_writer(folder):
        raise CheckpointError(
            f"{folder} is a checkpoint of {writer}. To go on with its run, convert it: "
            f"lightning-shard convert {folder} converted.ckpt"
        )


def read_version(folder: Location) -> int:
    names = folder.names()
    if MARKER not in names:
        refuse_foreign(folder)
        if inside := [name for name in names if name.endswith(".ckpt")]:
            raise CheckpointError(f"{folder} is a folder of checkpoints. Name one of them: {some(inside)}.")
        raise CheckpointError(f"{folder} is not a sharded checkpoint of lightning-shard: it has no {MARKER}.")
    return check_stamp(read_json(folder / MARKER, "is damaged"), folder)


def faults(folder: Location, sizes: dict[str, int]) -> list[str]:
    """What is wrong with the data files that should have these sizes."""
    present = folder.file_sizes()
    found = []
    for name, size in sizes.items():
        if name not in present:
            found.append(f"{name} is missing")
        elif present[name] < size:
            found.append(f"{name} is truncated ({present[name]:,} of {size:,} bytes)")
    return found


def begin(target: Location) -> Location:
    """Makes the folder into which the ranks write."""
    check_replaceable(target)
    # On a local disk the name appears only with the finished checkpoint, so "last" never finds half of one.
    # An object store cannot rename a folder without copying it.
    in_place = target.is_on_object_store or (not target.is_local and (target.is_folder() or not target.exists()))
    stage = target if in_place else partial_beside(target)
    stage.make_folder()
    if not (stage / MARKER).exists():
        _write_marker(stage)
    return stage


def join(stage: Location, target: Location) -> None:
    """On every other rank, before it writes: refuses a folder that is not the one that rank 0 has begun."""
    try:
        _require_seen(stage / MARKER, target)
    except CheckpointError:
        if stage != target:
            stage.discard()
        raise


def require_shared(path: PathLike, rank: int, exchange: Exchange) -> None:
    """Collective. Finds out now whether the ranks could save into the folder `path`."""
    folder = Location.of(path)
    probe = folder / exchange(f".probe-{new_token()}")[0]

    def write() -> None:
        if rank == 0:
            with writing(folder):
                folder.make_folder()
                probe.open("wb").close()

    def look() -> None:
        if rank:
            with writing(folder):
                _require_seen(probe, folder)

    try:
        agreed(exchange, write)
        agreed(exchange, look)
    finally:
        if rank == 0:
            probe.discard()


def _require_seen(file: Location, target: Location) -> None:
    def faults() -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            if file.name in file.parent.names():
                return []
        return [file.name]

    file.parent.make_folder()  # NFS would otherwise remember for a while that there was no such folder.
    if _awaited(faults, _SECONDS_FOR_A_NAME):
        raise CheckpointError(
            f"Cannot save to {target}: not every rank sees what rank 0 writes there. "
            "checkpoint_format='sharded' needs a folder that all ranks share; 'full' does not."
        )


def commit(stage: Location, target: Location, metadata: bytes, sizes: dict[str, int]) -> None:
    """Makes the data files in `stage` the checkpoint at `target`."""
    _await_files(stage, target, sizes)
    overwrites = stage == target or (target.is_folder() and not target.is_link and (target / MARKER).exists())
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
    if target.is_on_object_store and not target.is_folder():  # A full checkpoint of this name has counted until now.
        target.fs.rm_file(target.path)
    _write_marker(target)
    for name in target.names():
        if name.endswith(DATA_SUFFIX) and name not in sizes:
            (target / name).discard()
    if stage != target:
        stage.discard()


def abandon(stage: Location, target: Location, token: str) -> None:
    """Gives back the space of a save that failed before its commit."""
    if stage != target:
        stage.discard()
    elif (target / METADATA).exists():
        for name in target.names():
            if name.endswith(token + DATA_SUFFIX):
                (target / name).discard()
    elif target.is_on_object_store:
        target.empty()
    else:
        target.discard()


def _write_marker(folder: Location) -> None:
    with replacing(folder / MARKER) as stream:
        stream.write(json.dumps(stamp()).encode() + b"\n")


def _await_files(stage: Location, target: Location, sizes: dict[str, int]) -> None:
    if found := _awaited(lambda: faults(stage, sizes), _SECONDS_FOR_A_SIZE):
        raise CheckpointError(
            f"Cannot save {target}: rank 0 does not see what the other ranks wrote: {some(found, 3)}. "
            "checkpoint_format='sharded' needs a folder that all ranks share; 'full' does not."
        )


def _awaited(faults: Callable[[], list[str]], seconds: float) -> list[str]:
    """The faults that are left after waiting for them to go."""
    pause = 0.1
    while (found := faults()) and seconds > 0:
        time.sleep(pause)
        seconds, pause = seconds - pause, min(2 * pause, 2)
    return found
