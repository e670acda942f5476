"""Local paths and fsspec URLs behind one type, with writes that are complete or absent."""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import torch
from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_shard._compat.checkpoint_private import local_path
from lightning_shard.errors import CheckpointError
from lightning_shard.progress import progress

PathLike = str | os.PathLike[str]

# On these, an upload shows under its name only once it is committed, and a rename is a copy.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs"}
_MOST_PARTS = 8000  # S3 allows 10,000 in an upload. The rest is room for an estimate that is too low.
_PART_BYTES = 50 * 2**20


@dataclass(frozen=True)
class Location:
    """A file or folder on some file system."""

    fs: AbstractFileSystem
    path: str

    @classmethod
    def of(cls, path: PathLike | Location) -> Location:
        if isinstance(path, Location):
            return path
        path = os.fspath(path)
        # fsspec reads "::" in a plain path as a chain of file systems.
        return cls(*url_to_fs(path)) if "://" in path else cls(LocalFileSystem(), local_path(path))

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> Location:
        return Location(self.fs, posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return Location(self.fs, posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    @property
    def is_on_object_store(self) -> bool:
        protocol = self.fs.protocol
        return not _OBJECT_STORES.isdisjoint([protocol] if isinstance(protocol, str) else protocol)

    @property
    def _current(self) -> AbstractFileSystem:
        """fsspec answers from listings that anyone in this process has made, and other ranks have written since."""
        self.fs.invalidate_cache()
        return self.fs

    def exists(self) -> bool:
        return os.path.exists(self.path) if self.is_local else self._current.exists(self.path)

    def is_folder(self) -> bool:
        if self.is_on_object_store:  # There a file and a folder can have one name. The file is the one that counts.
            with contextlib.suppress(FileNotFoundError):
                return self._current.info(self.path)["type"] == "directory"
            return False
        # To tell whether a web address is a folder, fsspec would download it and look for links.
        return not self.path.startswith(("http://", "https://")) and self._current.isdir(self.path)

    def require_regular(self) -> None:
        """Reading a pipe or a device might never end."""
        if self.is_local and self.exists() and not os.path.isfile(self.path):
            raise CheckpointError(f"{self} is not a regular file.")

    def size(self) -> int:
        return os.path.getsize(self.path) if self.is_local else self._current.size(self.path)

    def identity(self) -> str:
        """It changes when the file is replaced."""
        facts = self._current.info(self.path)
        return str([facts.get(key) for key in ("size", "ETag", "etag", "generation", "mtime", "ino", "created")])

    def watch(self) -> Callable[..., None]:
        """A function that raises if the file has been replaced since now."""
        identity = self.identity()

        def require_unchanged(*_: object) -> None:
            if self.identity() != identity:
                raise CheckpointError(f"{self} was replaced while it was in use.")

        return require_unchanged

    def names(self) -> list[str]:
        """What the folder holds now, whoever wrote it."""
        if self.is_local:
            return sorted(os.listdir(self.path))
        return sorted(posixpath.basename(path.rstrip("/")) for path in self._current.ls(self.path, detail=False))

    def file_sizes(self) -> dict[str, int]:
        """Of the files in the folder, from one listing."""
        if self.is_local:
            with os.scandir(self.path) as entries:
                return {entry.name: entry.stat().st_size for entry in entries if entry.is_file()}
        found = self._current.ls(self.path, detail=True)
        return {posixpath.basename(each["name"]): each["size"] for each in found if each["type"] != "directory"}

    def make_folder(self) -> None:
        self.fs.makedirs(self.path, exist_ok=True)

    def open(self, mode: str = "rb") -> IO[bytes]:
        return open(self.path, mode) if self.is_local else self._current.open(self.path, mode)

    def read(self) -> bytes:
        return self._current.cat_file(self.path)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """For each (name, offset, length) in this folder, what bytes there are. A store is asked for all at once."""
        if not ranges:
            return []
        paths, starts = [(self / name).path for name, _, _ in ranges], [offset for _, offset, _ in ranges]
        answers = self.fs.cat_ranges(paths, starts, [offset + length for _, offset, length in ranges])
        for answer in answers:
            if isinstance(answer, Exception) and not isinstance(answer, FileNotFoundError):
                raise answer
        return [b"" if isinstance(answer, Exception) else answer for answer in answers]

    def rename(self, target: Location) -> None:
        """Takes the place of `target`: in one step, unless this is a remote folder."""
        if self.is_local:
            os.replace(self.path, target.path)
        else:
            self.fs.mv(self.path, target.path, recursive=self.is_folder())

    def flush_folder(self) -> None:
        """Makes renames in this folder survive a power cut, where the file system offers that."""
        if self.is_local:
            with contextlib.suppress(OSError):
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove(self) -> None:
        """Removes a file, a folder or a link, but never what a link points to."""
        with contextlib.suppress(FileNotFoundError):
            if not self.is_local:
                self._current.rm(self.path, recursive=True)
            elif self.is_link or not self.is_folder():
                os.remove(self.path)
            else:
                shutil.rmtree(self.path)

    def empty(self) -> None:
        """Removes what the folder holds, and spares a file of the same name on an object store."""
        with contextlib.suppress(FileNotFoundError):
            for name in self.names():
                (self / name).remove()

    def discard(self) -> None:
        """`remove` for clearing up, when an error would hide a more important one."""
        with contextlib.suppress(OSError):
            self.remove()


def new_token() -> str:
    return secrets.token_hex(4)


def partial_beside(target: Location) -> Location:
    """A fresh name under which to build `target`. What an interrupted write of `target` left there is removed.

    The name holds nothing of the target's, since Lightning finds "last" and "hpc" checkpoints by parts of names.
    """
    stem = f".partial-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]}-"
    target.parent.make_folder()
    with contextlib.suppress(FileNotFoundError):  # An object store has no empty folders.
        for name in target.parent.names():
            if name.startswith(stem):
                (target.parent / name).discard()
    return target.parent / (stem + new_token())


@contextlib.contextmanager
def writing(target: Location) -> Iterator[None]:
    """Makes a file system's error name the checkpoint, not a temporary file."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write {target}: {error.strerror or error}"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from error


@contextlib.contextmanager
def _uncommitted(file: Location, size: int) -> Iterator[Any]:
    """An upload to an object store, which the caller may `commit` after the block."""
    blocks = max(_PART_BYTES, -(-size // (_MOST_PARTS * 2**20)) * 2**20)
    upload = file.fs.open(file.path, "wb", block_size=blocks, autocommit=False)
    try:
        yield upload
        upload.close()
    except BaseException:
        _abort(upload)
        raise


def _abort(upload: Any) -> None:
    with contextlib.suppress(Exception):  # The store may be what failed.
        upload.discard()
    upload.closed = True  # or collecting it would upload the rest


@contextlib.contextmanager
def durable(file: Location, size: int = 0) -> Iterator[IO[bytes]]:
    """A stream whose bytes are on the disk when the block ends. `size` is about how many there will be."""
    if file.is_on_object_store:
        with _uncommitted(file, size) as upload:
            yield upload
        upload.commit()
        return
    with file.open("wb") as stream:
        yield stream
        if file.is_local:
            stream.flush()
            os.fsync(stream.fileno())


class Drafts:
    """Files that take their names only when the `with` block ends. Until then, or on an error, nothing changes."""

    def __init__(self) -> None:
        self._publishers: list[Callable[[], None]] = []
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Drafts:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        with self._undo:
            if kind is None:
                for publish in self._publishers:
                    publish()
                self._undo.pop_all()

    @contextlib.contextmanager
    def file(self, target: Location, size: int = 0) -> Iterator[IO[bytes]]:
        if target.is_on_object_store:
            target.parent.make_folder()
            with _uncommitted(target, size) as upload:
                yield upload
            self._undo.callback(_abort, upload)
            self._publishers += [upload.commit, target.empty] if target.is_folder() else [upload.commit]
        else:
            partial = partial_beside(target)
            self._undo.callback(partial.discard)
            with durable(partial, size) as stream:
                yield stream
            self._publishers.append(lambda: put_in_place(partial, target))


@contextlib.contextmanager
def replacing(target: Location, size: int = 0) -> Iterator[IO[bytes]]:
    """A stream that becomes the file `target` when the block ends."""
    with writing(target), Drafts() as drafts, drafts.file(target, size) as stream:
        yield stream


def put_in_place(partial: Location, target: Location) -> None:
    """Renames a finished file or folder. No rename swaps one kind for the other, so then the old one steps aside."""
    occupied = target.is_link or target.exists()
    if occupied and any(end.is_folder() and not end.is_link for end in (partial, target)):
        # Under this name "last" still finds it. It has no digits, which would count in the name of a requeued job's.
        stem, suffix = posixpath.splitext(target.name)
        previous = target.parent / f"{stem}.previous-{''.join(secrets.choice('abcdefgh') for _ in range(8))}{suffix}"
        target.rename(previous)
        partial.rename(target)
        with contextlib.suppress(OSError):
            remove_at_once(previous)
    else:
        partial.rename(target)
    target.parent.flush_folder()


def remove_at_once(checkpoint: Location) -> None:
    """A folder is deleted file by file. On a disk it first loses its name, so that nobody finds half of it."""
    if checkpoint.is_local and checkpoint.is_folder() and not checkpoint.is_link:
        hidden = partial_beside(checkpoint)
        checkpoint.rename(hidden)
        checkpoint = hidden
    checkpoint.remove()


def link(name: Location, target: Location) -> None:
    """Makes `name` a relative link to `target`, in place of whatever it was. A disk without links gets a copy."""
    partial = partial_beside(name)
    try:
        os.symlink(os.path.relpath(target.path, name.parent.path), partial.path)
    except OSError:
        (shutil.copytree if target.is_folder() else shutil.copy)(target.path, partial.path)
    put_in_place(partial, name)


@contextlib.contextmanager
def on_local_disk(file: Location) -> Iterator[str]:
    """The path of `file`, or of a temporary copy if it is remote. A mapping of the copy outlives the block."""
    if file.is_local:
        file.require_regular()
        yield file.path
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = os.path.join(folder, "checkpoint")
        with file.open() as source, open(path, "wb") as copy, progress("Downloading", file.size() or 0) as bar:
            while block := source.read(2**24):
                bar.update(copy.write(block))
        yield path


class _Sink:
    """Holds back a stream's first error. Raised inside torch's zip writer, it comes out as "unexpected pos"."""

    def __init__(self, stream: IO[bytes], done: Callable[[int], object]) -> None:
        self.stream, self.done = stream, done
        self.written = 0
        self.error: BaseException | None = None

    def write(self, data: memoryview) -> int:
        if self.error is None:
            try:
                self.stream.write(data)
                self.done(len(data))
            except BaseException as error:
                self.error = error
        self.written += len(data)
        return len(data)

    def flush(self) -> None:
        """Left to the stream's owner: on an object store a flush may upload a part."""


def save_object(value: Any, stream: IO[bytes], done: Callable[[int], object] = int) -> int:
    """`torch.save` straight into `stream`, raising the stream's own errors. Returns the number of bytes."""
    sink = _Sink(stream, done)
    torch.save(value, sink)  # type: ignore[arg-type]
    if sink.error is not None:
        raise sink.error
    return sink.written


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous host tensor of any dtype."""
    return memoryview(tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)
