"""Brings a run over from another of Lightning's sharding strategies, and back: `lightning-shard convert`.

The other strategies know a parameter's optimizer state by its name, or by its place in a flat buffer. Neither tells its
place in the user's optimizer. So a converted checkpoint keeps the names, and `parameter_names.by_position` resolves
them when the run resumes.
"""

from __future__ import annotations

from typing import Any

from lightning_shard.checkpoint import limits
from lightning_shard.checkpoint.convert import dcp, deepspeed
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.folder import foreign_writer
from lightning_shard.checkpoint.sharded_writer import held_by_rank_zero, save_sharded
from lightning_shard.checkpoint.tree import replace_in
from lightning_shard.checkpoint.unpickling import Trust, refuse_skipped
from lightning_shard.checkpoint.verified import opened
from lightning_shard.values import StoredValue


def to_ours(path: PathLike, out: PathLike, weights_only: Trust = "skip") -> None:
    """Writes a sharded checkpoint, one tensor at a time."""
    source = _source(path, out)
    writer = foreign_writer(source) if source.is_folder() else None
    if writer is None:
        raise CheckpointError(
            f"{source} is no folder of ModelParallelStrategy, FSDPStrategy or DeepSpeedStrategy. A checkpoint in one "
            "file, or one of ours, needs no converting: pass it as ckpt_path."
        )

    def to_write(_: object, node: Any) -> Any:
        return held_by_rank_zero(node, 0) if isinstance(node, StoredValue) else node

    with limits.reading(source):
        checkpoint = (deepspeed if writer == "DeepSpeed" else dcp).read(source, weights_only)
        if "pytorch-lightning_version" not in checkpoint or "state_dict" not in checkpoint:
            raise CheckpointError(f"{source} was not saved by a Trainer, and only those can be converted.")
        limits.check_nesting(checkpoint, source)
        refuse_skipped(checkpoint, source)
        save_sharded(replace_in(checkpoint, to_write), out)


def to_dcp(path: PathLike, out: PathLike, weights_only: Trust = "skip") -> None:
    """Writes the folder that `ModelParallelStrategy` resumes from."""
    source = _source(path, out)
    with opened(source, weights_only) as verified:
        refuse_skipped(verified.checkpoint, source)
        if not source.is_folder():  # A folder's values verify what they read.
            verified.verify_all()
        dcp.write(verified.checkpoint, Location.of(out), source)


def _source(path: PathLike, out: PathLike) -> Location:
    source = Location.of(path)
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist.")
    if (target := Location.of(out)).is_link or target.exists():
        raise FileExistsError(f"Nothing was written, because {target} exists. Name another place.")
    return source
