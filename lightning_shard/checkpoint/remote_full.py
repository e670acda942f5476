"""Opens a full checkpoint on an object store without downloading it, so that each rank fetches only its part."""

from __future__ import annotations

import collections
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard._compat.checkpoint_private import REBUILD_TENSOR, STORAGE_DTYPES
from lightning_shard._compat.module_private import EXTRA_STATE_KEY
from lightning_shard.checkpoint.checksums import Archive, Record, Share, verify
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.files import Location
from lightning_shard.checkpoint.index import Chunk, Entry, Span
from lightning_shard.checkpoint.ranges import RangeReader
from lightning_shard.checkpoint.sharded_reader import read_all_but
from lightning_shard.checkpoint.sharded_writer import TENSOR_SECTIONS
from lightning_shard.checkpoint.tree import KeyPath, nodes_of
from lightning_shard.checkpoint.unpickling import RestrictedUnpickler, is_archive
from lightning_shard.values import Index, StoredValue

_BLOCK_BYTES = 2**16


class _Storage(NamedTuple):
    span: Span
    size: int
    dtype: torch.dtype


def load_remote(file: Location, share: Share) -> dict[str, Any] | None:
    """None unless it is a Trainer's checkpoint of tensors and plain containers. `torch.load` then judges a copy."""
    require_unchanged = file.watch()
    try:
        checkpoint, records = _unpickle(file, RangeReader(file.parent, require_unchanged))
        scalars = {path for path, value in nodes_of(checkpoint, StoredValue) if not value.ndim}
    except (OSError, CheckpointError):
        raise
    except Exception:
        return None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        return None
    verify(file.parent, share.of(records))
    require_unchanged()
    return read_all_but(checkpoint, lambda path: path not in scalars and _is_weight_or_moment(path))


def _is_weight_or_moment(path: KeyPath) -> bool:
    if path[0] == "optimizer_states":
        return True
    return path[0] in TENSOR_SECTIONS and len(path) == 2 and not str(path[1]).endswith(EXTRA_STATE_KEY)


def _unpickle(file: Location, reader: RangeReader) -> tuple[Any, list[Record]]:
    with file.fs.open(file.path, "rb", block_size=_BLOCK_BYTES) as stream:
        if not is_archive(stream, file):
            raise ValueError("it has torch's old format")
        archive = Archive(stream, file)
    if archive.members.get("byteorder") != sys.byteorder.encode():
        raise ValueError("the values do not lie in the file as they do in memory")
    records = archive.records(file.name)
    made: dict[Entry, Tensor] = {}

    class Unpickler(RestrictedUnpickler):
        def persistent_load(self, saved: tuple[Any, ...]) -> _Storage:
            record = records[saved[2]]
            return _Storage(record.span, record.size, saved[1])

    def tensor(
        storage: _Storage, offset: int, shape: Index, strides: Index, needs_grad: bool, _: Any, *rest: Any
    ) -> Any:
        outline = torch.empty(shape, dtype=storage.dtype, device="meta")
        if needs_grad or any(rest):
            raise ValueError("a tensor has more to it than its values")
        if offset or outline.stride() != strides or outline.nbytes != storage.size:
            count = (storage.size // storage.dtype.itemsize,)
            flat = reader.value(Entry(count, storage.dtype, [Chunk((0,), count, storage.span)]))
            return flat.whole().as_strided(shape, strides, offset)
        entry = Entry(shape, storage.dtype, (Chunk((0,) * len(shape), shape, storage.span),))
        return made.setdefault(entry, reader.value(entry))  # Ties stay one object.

    names = {
        ("collections", "OrderedDict"): collections.OrderedDict,
        ("collections", "Counter"): lambda counts: collections.Counter(counts),
        REBUILD_TENSOR: tensor,
        **STORAGE_DTYPES,
    }
    return Unpickler(archive.members["data.pkl"], names).load(), [*records.values()]
