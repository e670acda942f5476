"""Compares what `torch.save` wrote with the checksums in its zip archive. Neither torch nor a mapping does.

A checksum covers a whole record, and a rank may need only a part of that. So the records are verified in a pass of
their own, before anything is loaded, and the ranks that see the same files share that pass out. That reads a rank's
share twice, which is cheap on a disk, whose cache then holds it. From an object store, `verifying_fetches` spares the
second download where it can.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import posixpath
import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import torch
from torch import Tensor

from lightning_shard.checkpoint import limits, ranges
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.files import Location, raw_bytes
from lightning_shard.checkpoint.index import Entry, Span
from lightning_shard.progress import progress

try:
    from zlib_ng.zlib_ng import crc32
except ImportError:  # It is required only on the processors for which it has a build. The standard one is slower.
    from zlib import crc32  # type: ignore[assignment, unused-ignore]

_BLOCK_BYTES = 2**19  # small enough to stay in the processor's cache between reading and summing
# A zip writer that streams puts the checksum behind the values, after a signature.
_DESCRIPTOR = struct.Struct("<4sI")


class Record(NamedTuple):
    """`span` holds a zip header and then `size` bytes of values. Without a `crc`, the span holds that too."""

    span: Span
    size: int
    crc: int | None = None


class Share(NamedTuple):
    """Of `parts` ranks that verify a checkpoint together, this one is number `part`."""

    part: int
    parts: int

    def of(self, records: Iterable[Record]) -> list[Record]:
        """A stretch of the files in rank order: on the same set-up, about what this rank will load next."""
        ordered = sorted(set(records), key=lambda record: (len(record.span.file), record.span))
        total = sum(record.span.length for record in ordered)
        own = []
        start = 0
        for record in ordered:
            if (start + record.span.length // 2) * self.parts // total == self.part:
                own.append(record)
            start += record.span.length
        return own


EVERYTHING = Share(0, 1)


def records_of(entries: Iterable[Entry]) -> list[Record]:
    """The records of tensors in a sharded checkpoint."""
    return [
        Record(chunk.span, math.prod(chunk.size) * entry.dtype.itemsize) for entry in entries for chunk in entry.chunks
    ]


def verify(folder: Location, records: Sequence[Record], label: object = None) -> None:
    """Reads the records, in files of `folder`. An error names the file, or `label` if that is a copy."""
    blocks = _blocks(folder, records)
    with progress("Verifying", sum(record.span.length for record in records)) as bar:
        for record in records:
            _require_intact(record, blocks, label or folder / record.span.file)
            bar.update(record.span.length)


def verifying_fetches(folder: Location, records: Iterable[Record]) -> ranges.FetchCheck:
    """Verifies a record as it is fetched. If only a part of it is, the whole is fetched too, once."""
    by_span = {record.span: record for record in records}
    verified: set[Span] = set()

    def check(touched: dict[Span, memoryview | None]) -> None:
        for span, data in touched.items():
            if data is not None:
                blocks = (data[start : start + _BLOCK_BYTES] for start in range(0, span.length, _BLOCK_BYTES))
                _require_intact(by_span[span], blocks, folder / span.file)
                verified.add(span)
        verify(folder, [by_span[span] for span in touched if span not in verified])
        verified.update(touched)

    return check


def _require_intact(record: Record, blocks: Iterator[memoryview], label: object) -> None:
    if not _is_intact(record, blocks):
        raise CheckpointError(
            f"{label} is damaged: the tensor at byte {record.span.offset:,} does not match its checksum. "
            "Use an earlier checkpoint."
        )


def _blocks(folder: Location, records: Sequence[Record]) -> Iterator[memoryview]:
    """The spans, each in blocks of its own. A block is valid until the next is taken."""
    blocks = (
        Span(file, offset + start, min(_BLOCK_BYTES, length - start))
        for (file, offset, length), *_ in records
        for start in range(0, length, _BLOCK_BYTES)
    )
    return _read_from_disk(folder, blocks) if folder.is_local else _fetch_in_windows(folder, blocks)


def _read_from_disk(folder: Location, blocks: Iterable[Span]) -> Iterator[memoryview]:
    buffer = memoryview(bytearray(_BLOCK_BYTES))
    for name, of_file in itertools.groupby(blocks, key=lambda block: block.file):
        with (folder / name).open() as stream:
            for block in of_file:
                stream.seek(block.offset)
                yield buffer[: stream.readinto(buffer[: block.length])]  # type: ignore[attr-defined]


def _fetch_in_windows(folder: Location, blocks: Iterable[Span]) -> Iterator[memoryview]:
    window: list[Span] = []
    size = 0
    for block in blocks:
        window.append(block)
        size += block.length
        if size >= ranges.WINDOW_BYTES:
            yield from ranges.read_spans(folder, window)
            window = []
            size = 0
    yield from ranges.read_spans(folder, window)


def _is_intact(record: Record, blocks: Iterator[memoryview]) -> bool:
    """Takes the record's blocks from `blocks`."""
    first = next(blocks)
    header = ranges.values_header(bytes(first[: min(ranges.HEAD_BYTES, record.span.length - record.size)]))
    if header is None:
        return False
    end = header.values_at + record.size
    crc = 0
    tail = b""
    for start in range(0, record.span.length, _BLOCK_BYTES):
        block = next(blocks) if start else first
        crc = crc32(block[max(0, header.values_at - start) : max(0, end - start)], crc)
        tail += block[max(0, end - start) : max(0, end + _DESCRIPTOR.size - start)]
    if record.crc is not None:
        return crc == record.crc
    return crc == header.crc if header.crc else tail == _DESCRIPTOR.pack(b"PK\x07\x08", crc)


class Archive:
    """What one `torch.save` wrote. Opening it verifies everything but the tensors' values."""

    def __init__(self, stream: IO[bytes], label: object) -> None:
        self._label = label
        with self._unzipping():
            archive = zipfile.ZipFile(stream)
        members = sorted(archive.infolist(), key=lambda member: member.header_offset)
        # With `torch.serialization.set_crc32_options(False)`, all are zero.
        self.has_checksums = any(member.CRC for member in members)
        self.members: dict[str, bytes] = {}  # those that were verified, such as "data.pkl"
        self._values: list[tuple[zipfile.ZipInfo, int]] = []  # each with the offset at which it ends
        ends = [*(member.header_offset for member in members[1:]), archive.start_dir]
        for member, end in zip(members, ends, strict=False):
            if member.compress_type != zipfile.ZIP_STORED:  # A mapping would take compressed bytes for the values.
                raise CheckpointError(
                    f"{label} is damaged, or torch.save did not write it as it is: {member.filename} is compressed."
                )
            if not 0 <= member.header_offset < end - member.file_size:
                raise CheckpointError(f"{label} is damaged: {member.filename} does not fit into its place.")
            if member.filename.split("/")[1:-1][-1:] == ["data"]:
                self._values.append((member, end))
            elif member.file_size > limits.PICKLE_BYTES:
                raise CheckpointError(f"{label} is damaged: {member.filename} claims {member.file_size:,} bytes.")
            elif self.has_checksums:
                with self._unzipping():
                    self.members[posixpath.basename(member.filename)] = archive.read(member)
        self._known = {(member.file_size, member.CRC) for member, _ in self._values}

    def records(self, file: str) -> dict[str, Record]:
        """Those of the tensors' values that have a checksum, by their keys, if the archive is the whole of `file`."""
        records = {}
        for member, end in self._values if self.has_checksums else ():
            span = Span(file, member.header_offset, end - member.header_offset)
            records[posixpath.basename(member.filename)] = Record(span, member.file_size, member.CRC)
        return records

    def verify(self, name: str, tensor: Tensor) -> None:
        """Checks the very memory of a tensor that was loaded from the archive."""
        data = raw_bytes(torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()))
        if self.has_checksums and len(data) and (len(data), crc32(data)) not in self._known:
            raise CheckpointError(f"{self._label} is damaged: {name} does not match its checksum.")

    @classmethod
    def of_bytes(cls, data: bytes, label: object) -> Archive:
        """An archive in memory, verified with its values."""
        archive = cls(io.BytesIO(data), label)
        with archive._unzipping():
            if archive.has_checksums and (name := zipfile.ZipFile(io.BytesIO(data)).testzip()):
                raise ValueError(f"{name} does not match its checksum")
        return archive

    @contextlib.contextmanager
    def _unzipping(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # zipfile raises many kinds for a damaged header, and an OSError for a bad offset.
            raise CheckpointError(f"{self._label} is damaged: {error or type(error).__name__}.") from error
