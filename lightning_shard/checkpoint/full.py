"""The full format: one ordinary `torch.save` file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_shard.checkpoint.checksums import EVERYTHING, Archive, Share, verify
from lightning_shard.checkpoint.errors import CheckpointError, printable
from lightning_shard.checkpoint.files import Location, PathLike, on_local_disk, replacing, save_object
from lightning_shard.checkpoint.folder import check_replaceable
from lightning_shard.checkpoint.limits import reading
from lightning_shard.checkpoint.tree import tie_key
from lightning_shard.checkpoint.unpickling import Trust, is_archive, load_object
from lightning_shard.checkpoint.version import check_version
from lightning_shard.progress import progress


def save_full(checkpoint: Mapping[str, Any], path: PathLike | Location) -> None:
    """Streams `checkpoint` to `path`, which keeps what it held until the new file is complete."""
    target = Location.of(path)
    check_replaceable(target)
    size = _tensor_bytes(checkpoint)
    with replacing(target, size) as stream, progress(f"Saving {printable(target.name)}", size) as bar:
        save_object(checkpoint, stream, lambda count: bar.update(min(count, size - bar.n)))


def _tensor_bytes(checkpoint: Mapping[str, Any]) -> int:
    """An estimate of the file's size. A full checkpoint may be cyclic, so no container is entered twice."""
    waiting: list[Any] = [checkpoint]
    seen, sizes = set(), {}
    while waiting:
        node = waiting.pop()
        if isinstance(node, Tensor) and not is_lazy(node) and node.layout == torch.strided:
            sizes[tie_key(node)] = node.numel() * node.element_size()
        elif isinstance(node, dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            waiting += node.values() if isinstance(node, dict) else node
    return sum(sizes.values())


def load_full(path: PathLike | Location, weights_only: Trust = None, share: Share = EVERYTHING) -> dict[str, Any]:
    """The checkpoint with its tensors mapped: their bytes are read when they are used."""
    file = Location.of(path)
    if not file.exists():
        raise FileNotFoundError(f"Checkpoint file not found: {file}")
    with on_local_disk(file) as local, open(local, "rb") as stream, reading(file):
        if is_archive(stream, file):
            copy = Location.of(local)
            verify(copy.parent, share.of(Archive(stream, file).records(copy.name).values()), file)
        return as_checkpoint(load_object(local, file, weights_only), file)


def as_checkpoint(loaded: object, file: Location) -> dict[str, Any]:
    if not isinstance(loaded, dict):
        raise CheckpointError(f"{file} is not a checkpoint: it holds a {type(loaded).__name__}, not a dict.")
    check_version(loaded, file)
    return loaded
