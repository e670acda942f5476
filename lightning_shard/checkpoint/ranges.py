"""Reads boxes of tensors that lie uncompressed in files. From a remote store it takes few, large requests.

A request to an object store costs tens of milliseconds whatever its size. So the boxes that were announced are fetched
together, a window at a time: neighbours in one request, and all requests at once. Local files are read straight into
place.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.files import Location, raw_bytes
from lightning_shard.checkpoint.index import Chunk, Entry, Span
from lightning_shard.values import Index, StoredValue

WINDOW_BYTES = 2**28
_REQUEST_BYTES = 2**25
_GAP_BYTES = 2**12  # Ranges that are no further apart share a request.
# `torch.save` writes a zip archive without compression, so a tensor's values lie in it as they do in memory.
_ZIP_HEADER = struct.Struct("<4s10xI8xHH")
_VALUES_RECORD = b"archive/data/0"
HEAD_BYTES = 4096

# It is given the spans that a fetch has touched, each with its bytes if it was fetched whole.
FetchCheck = Callable[[dict[Span, memoryview | None]], None]


class _Run(NamedTuple):
    """The bytes of a chunk's values from the first to the last element of a box."""

    span: Span
    overhead: int  # the bytes of the span that are not values
    start: int
    length: int


class RangeReader:
    """Makes the `StoredValue`s of the files in one folder. `check` is called after each fetch."""

    def __init__(self, folder: Location, check: FetchCheck | None = None) -> None:
        self._folder, self._check = folder, check
        self._announced: dict[_Run, None] = {}
        self._fetched: dict[_Run, memoryview] = {}

    def value(self, entry: Entry) -> StoredValue:
        read, fill, announce = partial(self.read, entry), partial(self._fill, entry), partial(self._announce, entry)
        return StoredValue(entry.shape, entry.dtype, read, fill, announce)

    def _announce(self, entry: Entry, corner: Index, size: Index) -> Callable[[], None]:
        runs = [] if self._folder.is_local else [run for run, *_ in _runs(entry, corner, size)]
        self._announced.update(dict.fromkeys(run for run in runs if run not in self._fetched))

        def withdraw() -> None:
            for run in runs:
                self._announced.pop(run, None)
                self._fetched.pop(run, None)

        return withdraw

    def read(self, entry: Entry, corner: Index, size: Index) -> Tensor:
        box = torch.empty(size, dtype=entry.dtype, device="cpu")
        self._fill(entry, corner, box)
        return box

    def _fill(self, entry: Entry, corner: Index, box: Tensor) -> None:
        runs = list(_runs(entry, corner, tuple(box.shape)))
        for position, (run, where, strides) in enumerate(runs):
            part = box[where]
            is_direct = part.is_cpu and part.dtype == entry.dtype and part.is_contiguous() and part.nbytes == run.length
            flat = part if is_direct else torch.empty(run.length, dtype=torch.uint8, device="cpu").view(entry.dtype)
            if self._folder.is_local:
                file, head = self._folder / run.span.file, read_span(self._folder, _head(run))
                _read_exactly(file, run.span.offset + self._values_offset(run, head) + run.start, raw_bytes(flat))
                if self._check is not None:
                    self._check({run.span: None})
            else:
                if run not in self._fetched:
                    self._fetch([later for later, *_ in runs[position:] if later not in self._fetched])
                raw_bytes(flat)[:] = self._fetched.pop(run)
            if not is_direct:
                part.copy_(flat.as_strided(part.shape, strides))

    def _fetch(self, needed: list[_Run]) -> None:
        """The first of `needed`, and as many of the others and of the announced runs as fit into a window."""
        window: list[_Run] = []
        size = 0
        for run in dict.fromkeys([*needed, *self._announced]):
            if window and size + run.length > WINDOW_BYTES:
                break
            window.append(run)
            size += run.length
            self._announced.pop(run, None)
        # Where the values begin is known only from the head, so the range allows for any place.
        bodies = [Span(run.span.file, run.span.offset + run.start, run.length + run.overhead) for run in window]
        data = read_spans(self._folder, [*bodies, *map(_head, window)])
        if self._check is not None:
            fetched = dict(zip(bodies, data, strict=False))
            self._check({run.span: fetched.get(run.span) for run in window})
        for run, body, head in zip(window, data, data[len(window) :], strict=False):
            offset = self._values_offset(run, bytes(head))
            self._fetched[run] = body[offset : offset + run.length]

    def _values_offset(self, run: _Run, head: bytes) -> int:
        """A span is bare values, a whole `torch.save` of them, or one record of a larger archive."""
        if not run.overhead:
            return 0
        header = values_header(head)
        if header is None or header.values_at > run.overhead:
            raise CheckpointError(
                f"{self._folder / run.span.file} is damaged at byte {run.span.offset:,}. Use an earlier checkpoint."
            )
        return header.values_at


class Header(NamedTuple):
    values_at: int
    crc: int  # zero if it follows the values


def values_header(head: bytes) -> Header | None:
    """The zip header of a tensor's values, from the first bytes of a `torch.save` of it, or of its record."""
    for header_at in (0, max(0, head.find(_VALUES_RECORD) - _ZIP_HEADER.size)):
        name_at = header_at + _ZIP_HEADER.size
        if len(head) >= name_at:
            magic, crc, name_length, padding = _ZIP_HEADER.unpack_from(head, header_at)
            if magic == b"PK\x03\x04" and b"/data/" in head[name_at : name_at + name_length]:
                return Header(name_at + name_length + padding, crc)
    return None


def _head(run: _Run) -> Span:
    return run.span._replace(length=min(run.overhead, HEAD_BYTES))


def _runs(entry: Entry, corner: Index, size: Index) -> Iterator[tuple[_Run, tuple[slice, ...], list[int]]]:
    """For each chunk that the box meets: what to read, where in the box it goes, and its strides."""
    for chunk in entry.chunks:
        starts = [max(ours, theirs) for ours, theirs in zip(corner, chunk.corner, strict=True)]
        ends = [min(a + m, b + n) for a, m, b, n in zip(corner, size, chunk.corner, chunk.size, strict=True)]
        if all(start < end for start, end in zip(starts, ends, strict=True)):
            strides = [math.prod(chunk.size[dim + 1 :]) for dim in range(len(size))]
            first, last = _position(chunk, strides, starts), _position(chunk, strides, [end - 1 for end in ends])
            width = entry.dtype.itemsize
            overhead = chunk.span.length - math.prod(chunk.size) * width
            where = tuple(slice(a - origin, b - origin) for a, b, origin in zip(starts, ends, corner, strict=True))
            yield _Run(chunk.span, overhead, first * width, (last + 1 - first) * width), where, strides


def _position(chunk: Chunk, strides: list[int], element: list[int]) -> int:
    return sum((at - origin) * stride for at, origin, stride in zip(element, chunk.corner, strides, strict=True))


def read_spans(folder: Location, spans: Sequence[Span]) -> list[memoryview]:
    """The bytes of each span. Spans that are close together are read in one request."""
    requests: list[Span] = []
    homes: dict[Span, int] = {}
    for span in sorted({span for span in spans if span.length}):
        last = requests[-1] if requests else Span("", 0, 0)
        gap = span.offset - last.offset - last.length
        if span.file == last.file and (gap < 0 or (gap <= _GAP_BYTES and last.length < _REQUEST_BYTES)):
            requests[-1] = last._replace(length=max(last.length, span.offset + span.length - last.offset))
        else:
            requests.append(span)
        homes[span] = len(requests) - 1
    answers = folder.read_ranges(requests)
    for request, answer in zip(requests, answers, strict=True):
        if len(answer) != request.length:
            raise _vanished(folder / request.file)

    def cut(span: Span) -> memoryview:
        start = span.offset - requests[homes[span]].offset
        return memoryview(answers[homes[span]])[start : start + span.length]

    return [cut(span) if span.length else memoryview(b"") for span in spans]


def read_span(folder: Location, span: Span) -> bytes:
    return bytes(read_spans(folder, [span])[0])


def _read_exactly(file: Location, offset: int, buffer: memoryview) -> None:
    try:
        with file.open() as stream:
            stream.seek(offset)
            complete = stream.readinto(buffer) == len(buffer)  # type: ignore[attr-defined]
    except FileNotFoundError:
        complete = False
    if not complete:
        raise _vanished(file)


def _vanished(file: Location) -> CheckpointError:
    return CheckpointError(f"{file} is missing or truncated. Was the checkpoint replaced while it was in use?")
