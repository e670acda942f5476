"""Opens a checkpoint for `inspect` and `export`, which take any file: within limits, and with its checksums."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import IO, Any

from torch import Tensor

from lightning_shard.checkpoint import limits
from lightning_shard.checkpoint.checksums import EVERYTHING, Archive, records_of, verify
from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.checkpoint.files import Location, on_local_disk
from lightning_shard.checkpoint.full import as_checkpoint
from lightning_shard.checkpoint.index import Entry
from lightning_shard.checkpoint.ranges import RangeReader, read_span
from lightning_shard.checkpoint.sharded_reader import assemble, read_contents
from lightning_shard.checkpoint.tree import KeyPath, dotted, nodes_of
from lightning_shard.checkpoint.unpickling import Trust, is_archive, load_object
from lightning_shard.values import Index, StoredValue

REMAP_BYTES = 2**29
_PICKLES_OF_THE_OLD_FORMAT = 5


class VerifiedFile:
    """A full checkpoint. All but the tensors' values is verified when it is opened."""

    def __init__(self, file: Location, local: str, stream: IO[bytes], weights_only: Trust, remap_bytes: int) -> None:
        self._file, self._remap_bytes, self._read = file, remap_bytes, 0
        self._load = partial(load_object, local, file, weights_only)
        self._copy = Location.of(local)
        self._archive = Archive(stream, file) if is_archive(stream, file) else None
        self.has_checksums = self._archive is not None and self._archive.has_checksums
        if self._archive is not None:
            _check_pickle(self._archive, file)
        else:
            stream.seek(0)
            for _ in range(_PICKLES_OF_THE_OLD_FORMAT):
                limits.check_pickle(stream, file)
        loaded = self._load()
        limits.check_nesting(loaded, file)
        self.checkpoint = as_checkpoint(loaded, file)
        limits.check_tensors(self.checkpoint, file.size(), file)
        self._mapped = self._tensors = dict(nodes_of(self.checkpoint, Tensor))
        self._verified: set[int] = set()

    def read(self, path: KeyPath) -> Tensor:
        """The dense tensor at `path` of `checkpoint`."""
        # The pages read stay in the process for as long as their mapping lives. So `checkpoint`'s is never read.
        if self._archive is not None and (self._mapped is self._tensors or self._read > self._remap_bytes):
            self._mapped, self._read = dict(nodes_of(self._load(), Tensor)), 0
        tensor, storage = self._mapped[path], self._tensors[path].untyped_storage().data_ptr()
        if self._archive is not None and storage not in self._verified:
            self._archive.verify(dotted(path), tensor)
            self._verified.add(storage)
        self._read += tensor.nbytes
        return tensor.detach().resolve_conj().resolve_neg()

    def verify_all(self) -> None:
        if self._archive is not None:
            verify(self._copy.parent, [*self._archive.records(self._copy.name).values()], self._file)


class VerifiedFolder:
    """A sharded checkpoint, whose stored values verify what they read."""

    def __init__(self, folder: Location, weights_only: Trust) -> None:
        self._folder = folder
        self._reader = RangeReader(folder)
        self._contents = contents = read_contents(folder, wary=True)
        data = read_span(folder, contents.outline)
        label = folder / contents.outline.file
        archive = Archive.of_bytes(data, label)
        self.has_checksums = archive.has_checksums
        _check_pickle(archive, label)
        outline = load_object(data, label, weights_only)
        limits.check_nesting(outline, folder)
        self.checkpoint, _ = assemble(outline, folder, contents, self._value)
        limits.check_tensors(self.checkpoint, sum(contents.file_sizes().values()), folder)
        self._tensors = dict(nodes_of(self.checkpoint, Tensor))

    def read(self, path: KeyPath) -> Tensor:
        tensor = self._tensors[path]
        return tensor.whole() if isinstance(tensor, StoredValue) else tensor.detach().resolve_conj().resolve_neg()

    def verify_all(self) -> None:
        self._verify(self._contents.tensors.values())

    def _verify(self, entries: Iterable[Entry]) -> None:
        if self.has_checksums:
            verify(self._folder, EVERYTHING.of(records_of(entries)))

    def _value(self, entry: Entry) -> StoredValue:
        def read(corner: Index, size: Index) -> Tensor:
            self._verify([entry])
            return self._reader.read(entry, corner, size)

        return StoredValue(entry.shape, entry.dtype, read)


def _check_pickle(archive: Archive, label: object) -> None:
    if "data.pkl" in archive.members:
        limits.check_pickle(io.BytesIO(archive.members["data.pkl"]), label)


Verified = VerifiedFile | VerifiedFolder


@contextlib.contextmanager
def opened(source: Location, weights_only: Trust, remap_bytes: int = REMAP_BYTES) -> Iterator[Verified]:
    """Any error of the block that says nothing to a user is put down to the file."""
    with limits.reading(source):
        if source.is_folder():
            yield VerifiedFolder(source, weights_only)
        else:
            with on_local_disk(source) as local, open(local, "rb") as stream:
                yield VerifiedFile(source, local, stream, weights_only, remap_bytes)


def weights_of(checkpoint: Mapping[str, Any], label: object) -> Mapping[Any, Any]:
    """The state dict of a checkpoint. A file of `torch.save(model.state_dict())` is one itself."""
    weights = checkpoint.get("state_dict", checkpoint)
    if not isinstance(weights, Mapping):
        raise CheckpointError(f"{label} holds no weights: its state_dict is a {type(weights).__name__}.")
    return weights
