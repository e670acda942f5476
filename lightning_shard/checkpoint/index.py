"""The `.metadata` file of a sharded checkpoint: which bytes of which file hold each box of each tensor.

Its form is that of `torch.distributed.checkpoint`. Nothing else in the package knows that form.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import pickle
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp

from lightning_shard._compat.checkpoint_private import LAYOUT_NAME, MEMORY_FORMAT_NAME, STORAGE_INFO_NAME, StorageInfo
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.limits import check_pickle
from lightning_shard.checkpoint.unpickling import RestrictedUnpickler
from lightning_shard.values import Index

OUTLINE = "lightning_shard_outline"
# This and the pickle's CRC-32 follow the pickle, where other readers do not look. Version 0.1.0 wrote neither.
_CHECKSUM = b"\ncrc32 "


class Span(NamedTuple):
    """The bytes of one `torch.save` in a data file."""

    file: str
    offset: int
    length: int


class Chunk(NamedTuple):
    """A box on disk."""

    corner: Index
    size: Index
    span: Span


class Entry(NamedTuple):
    shape: Index
    dtype: torch.dtype
    chunks: Sequence[Chunk]


# By name: the tensors, the places of the other values, and the keys that lead to each in the saved dict.
_Parsed = tuple[dict[str, Entry], dict[str, Span], dict[str, tuple[str | int, ...]]]


@dataclass
class Contents:
    """The tensors of a checkpoint by name, and its outline: everything else, with marks where the tensors belong."""

    tensors: dict[str, Entry]
    outline: Span

    def spans(self) -> set[Span]:
        return {self.outline, *(chunk.span for entry in self.tensors.values() for chunk in entry.chunks)}

    def file_sizes(self) -> dict[str, int]:
        """The least size of each data file."""
        sizes: dict[str, int] = {}
        for span in sorted(self.spans()):
            sizes[span.file] = span.offset + span.length
        return sizes

    def uncovered(self) -> list[str]:
        """The tensors whose chunks do not add up to them."""
        return [name for name, entry in self.tensors.items() if not _is_covered(entry)]

    def misplaced(self) -> list[str]:
        """The tensors that share bytes with another without being tied to it, as a damaged index can make them."""
        owners: dict[Span, str] = {}
        found = []
        for name, entry in self.tensors.items():
            others = {owners.setdefault(chunk.span, name) for chunk in entry.chunks} - {name}
            if any(self.tensors[other] != entry for other in others) or len({c.span for c in entry.chunks}) < len(
                entry.chunks
            ):
                found.append(name)
        for span, after in itertools.pairwise(sorted(self.spans())):
            if span.file == after.file and span.offset + span.length > after.offset:
                found.append(owners.get(after, OUTLINE))
        return found


def _is_covered(entry: Entry) -> bool:
    inside = all(
        0 <= start <= start + length <= extent
        for chunk in entry.chunks
        for start, length, extent in zip(chunk.corner, chunk.size, entry.shape, strict=True)
    )
    whole = _volume((0,) * len(entry.shape), entry.shape)
    return inside and sum(_volume(chunk.corner, chunk.size) for chunk in entry.chunks) == whole


def _volume(corner: Index, size: Index) -> int:
    """Measured along axes that are stretched at random, so that an overlap cannot make up for a hole."""
    ends = enumerate(zip(corner, size, strict=True))
    return math.prod(_stretched(axis, start + length) - _stretched(axis, start) for axis, (start, length) in ends)


def _stretched(axis: int, position: int) -> int:
    return hash((position, axis)) ** 2  # The hash alone is close to linear.


def encode(contents: Contents, nesting: dict[str, tuple[str | int, ...]]) -> bytes:
    """`nesting` gives the keys that lead to each tensor, from which torch's tools rebuild a nested dict."""
    items: dict[str, Any] = {OUTLINE: dcp.BytesStorageMetadata()}
    places = {dcp.MetadataIndex(OUTLINE): StorageInfo(*contents.outline)}
    for name, entry in contents.tensors.items():
        boxes = [dcp.ChunkStorageMetadata(torch.Size(chunk.corner), torch.Size(chunk.size)) for chunk in entry.chunks]
        items[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(entry.dtype), torch.Size(entry.shape), boxes)
        for position, chunk in enumerate(entry.chunks):
            places[dcp.MetadataIndex(name, chunk.corner, position)] = StorageInfo(*chunk.span)
    metadata = dcp.Metadata(items, {OUTLINE: (OUTLINE,), **nesting}, places, version="1.0.0")
    data = pickle.dumps(metadata, protocol=4)
    return data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    return b"%s%08x" % (_CHECKSUM, zlib.crc32(data))


class _Record:
    """Takes the place of each of torch's metadata classes, so that reading does not depend on torch's release."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _allowed_names() -> dict[tuple[str, str], Any]:
    class Record(_Record):
        """Made anew for each file, as a pickle can set attributes on what it looks up."""

    records = (
        "Metadata",
        "MetadataIndex",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "StorageMeta",
    )
    return {
        **{(dcp.__name__, name): Record for name in records},
        STORAGE_INFO_NAME: Record,
        MEMORY_FORMAT_NAME: int,
        ("builtins", "getattr"): lambda *_: None,  # How early releases of Python 3.11 pickle that enum.
        LAYOUT_NAME: str,
        **dict.fromkeys([("pathlib", "PosixPath"), ("pathlib._local", "PosixPath")], lambda *_: None),
        ("torch", "Size"): tuple,
    }


def decode(data: bytes, label: object, wary: bool = False) -> Contents:
    """With `wary`, even an index that matches its checksum is searched for what could not be loaded."""
    body, trailer = data[: -len(_checksum(b""))], data[-len(_checksum(b"")) :]
    if not trailer.startswith(_CHECKSUM):
        body, wary = data, True
    elif trailer != _checksum(body):
        raise CheckpointError(f"{label} is damaged: it does not match its checksum.")
    if wary:
        check_pickle(io.BytesIO(body), label)
    with _parsing(label):
        tensors, objects, _ = _parse(body)
        contents = Contents(tensors, objects[OUTLINE])
        if wary and (misplaced := contents.misplaced()):
            raise ValueError(f"it misplaces {misplaced[0]}")
    return contents


def decode_foreign(data: bytes, label: object) -> _Parsed:
    """An index that torch has written."""
    check_pickle(io.BytesIO(data), label)
    with _parsing(label):
        return _parse(data)


@contextlib.contextmanager
def _parsing(label: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{label} is truncated or damaged: {error}") from error


def _parse(data: bytes) -> _Parsed:
    metadata = RestrictedUnpickler(data, _allowed_names()).load().state
    spans = {
        (key.state["fqn"], key.state.get("offset")): _span(**place.state)
        for key, place in metadata["storage_data"].items()
    }
    tensors = {}
    objects = {}
    for name, item in metadata["state_dict_metadata"].items():
        if item.state is None:
            objects[name] = spans[name, None]
            continue
        boxes = [(box.state["offsets"], box.state["sizes"]) for box in item.state["chunks"]]
        chunks = [Chunk(corner, size, spans[name, corner]) for corner, size in boxes]
        tensors[name] = _checked(name, Entry(item.state["size"], item.state["properties"].state[0], chunks))
        if not _is_covered(tensors[name]):
            raise ValueError(f"parts of {name} are not listed")
    return tensors, objects, metadata["planner_data"]


def _checked(name: object, entry: Entry) -> Entry:
    if not isinstance(name, str) or not isinstance(entry.dtype, torch.dtype):
        raise ValueError("a tensor has no name or no dtype")
    for shape in (entry.shape, *(part for chunk in entry.chunks for part in (chunk.corner, chunk.size))):
        if type(shape) is not tuple or not all(map(_is_count, shape)):
            raise ValueError(f"{name} has no valid shape")
    if any(math.prod(chunk.size) * entry.dtype.itemsize >= chunk.span.length for chunk in entry.chunks):
        raise ValueError(f"{name} of shape {list(entry.shape)} does not fit into the bytes listed for it")
    return entry


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _span(relative_path: str, offset: int, length: int) -> Span:
    if not (isinstance(relative_path, str) and _is_count(offset) and _is_count(length)):
        raise ValueError("it lists a place that is no range of a file")
    if "/" in relative_path or "\\" in relative_path:
        raise ValueError(f"it points outside its folder, to {relative_path}")
    return Span(relative_path, offset, length)
