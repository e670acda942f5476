"""Writes the sharded format: each rank streams its own boxes into one file."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch import Tensor

from lightning_shard.checkpoint import folder, index
from lightning_shard.checkpoint.errors import CheckpointError, Exchange, agreed, alone, printable, some
from lightning_shard.checkpoint.files import Location, PathLike, durable, new_token, save_object, writing
from lightning_shard.checkpoint.index import Chunk, Contents, Entry, Span
from lightning_shard.checkpoint.tree import KeyPath, dotted, replace_in, tie_key
from lightning_shard.checkpoint.version import stamped
from lightning_shard.engine.params.delivery import stand_in
from lightning_shard.engine.plan.components import components_of, is_flattenable, rebuilt
from lightning_shard.progress import progress
from lightning_shard.values import ShardedValue, StoredValue

# In the outline, (MARK, name, whether it was sharded) stands where a tensor belongs.
MARK = "lightning_shard.tensor"
# (COMPONENTS, outline, marks) stands for a quantised tensor subclass: one with zeros for its sharded components, and
# the marks of those by name.
COMPONENTS = "lightning_shard.components"
# Whole tensors under these keys are listed in the index too, so that torch's tools find a complete state dict.
# Beside an average of the weights in "state_dict", Lightning keeps the trained ones in "current_model_state".
TENSOR_SECTIONS = ("state_dict", "optimizer_states", "current_model_state")
# Elsewhere, only those above this many bytes: the outline is built in memory.
_OUTLINE_LIMIT = 2**16


@dataclass
class Part:
    """What one rank writes. The boxes are views of live memory until `snapshot` is called."""

    rank: int
    values: dict[str, ShardedValue]
    nesting: dict[str, tuple[str | int, ...]]
    outline: bytes
    whole: set[str] = field(default_factory=set)  # the values that were not sharded

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any], rank: int) -> Part:
        """Of whatever is not a `ShardedValue`, rank 0's counts."""
        part = cls(rank, {}, {}, b"")
        outline = replace_in(stamped(checkpoint), part._lift)
        if rank == 0:
            stream = io.BytesIO()
            save_object(outline, stream)
            part.outline = stream.getvalue()
        return part

    def _lift(self, path: KeyPath, value: Any) -> Any:
        if is_flattenable(value):
            return self._lift_components(path, value)
        is_sharded = isinstance(value, ShardedValue)
        if not is_sharded and not (is_plain(value) and (path[0] in TENSOR_SECTIONS or value.nbytes > _OUTLINE_LIMIT)):
            return value
        name, keys = dotted(path), [str(key) for key in path]
        while name in self.nesting or name == index.OUTLINE:  # {"a.b": x, "a": {"b": y}}
            name, keys[-1] = name + "'", keys[-1] + "'"
        self.nesting[name] = (keys[0], path[1], *keys[2:]) if _in_optimizer_list(path) else tuple(keys)
        self.values[name] = value if is_sharded else held_by_rank_zero(value, self.rank)
        if not is_sharded:
            self.whole.add(name)
        return MARK, name, is_sharded

    def _lift_components(self, path: KeyPath, weight: Tensor) -> Any:
        marks = {
            part.name: self._lift((*path[:-1], f"{path[-1]}.{part.name}"), part.tensor)
            for part in components_of(weight)
            if isinstance(part.tensor, ShardedValue)
        }
        if not marks:
            return weight
        outline = rebuilt(weight, lambda name, part: stand_in(part.shape, part.dtype) if name in marks else part)
        return COMPONENTS, outline, marks

    def snapshot(self, earlier: Part | None = None) -> None:
        """Copies the boxes to the host. A box that `earlier` holds with the same bits is shared with it."""
        copies: dict[Hashable, Tensor] = {}
        for name, value in self.values.items():
            known = dict(earlier.values[name].boxes) if earlier is not None and name in earlier.values else {}
            boxes = []
            for corner, box in value.boxes:
                if tie_key(box) not in copies:
                    copies[tie_key(box)] = _host_copy(box, known.get(corner))
                boxes.append((corner, copies[tie_key(box)]))
            self.values[name] = ShardedValue(value.shape, value.dtype, boxes)


def is_plain(value: Any) -> bool:
    return (
        type(value) is Tensor
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested)
    )


def held_by_rank_zero(tensor: Tensor, rank: int) -> ShardedValue:
    return ShardedValue(tensor.shape, tensor.dtype, [] if rank else [((0,) * tensor.ndim, tensor.detach())])


def _in_optimizer_list(path: KeyPath) -> bool:
    return path[0] == "optimizer_states" and len(path) > 2 and type(path[1]) is int


def _host_copy(box: Tensor, earlier: Tensor | None) -> Tensor:
    host = box.detach().resolve_conj().resolve_neg().cpu().contiguous()
    if earlier is not None and (earlier.shape, earlier.dtype) == (host.shape, host.dtype):
        bits = {2: torch.int16, 4: torch.int32}.get(host.element_size(), torch.uint8)
        if torch.equal(*(tensor.as_strided((host.numel(),), (1,)).view(bits) for tensor in (earlier, host))):
            return earlier
    return host.clone() if host.data_ptr() == box.data_ptr() else host


def save_sharded(
    checkpoint: Mapping[str, Any],
    path: PathLike,
    rank: int = 0,
    exchange: Exchange = alone,
    gather: Exchange | None = None,
) -> None:
    """Collective. Writes to the path that rank 0 names. On an error all ranks raise and `path` is as it was.

    `gather` is like `exchange`, but only rank 0 needs its result. It carries each rank's part of the index.
    """
    write_parts(agreed_part(checkpoint, rank, exchange), path, exchange, gather)


def agreed_part(checkpoint: Mapping[str, Any], rank: int, exchange: Exchange) -> Part:
    parts = []
    agreed(exchange, lambda: parts.append(Part.of(checkpoint, rank)))
    return parts[0]


def write_parts(part: Part, path: PathLike, exchange: Exchange, gather: Exchange | None = None) -> None:
    """Collective: the second half of `save_sharded`, which touches nothing but `part` and the disk."""
    leads = part.rank == 0

    def begin() -> tuple[str, str, str, str] | None:
        if not leads:
            return None
        target = Location.of(path)
        with writing(target):
            return os.fspath(path), target.path, folder.begin(target).path, new_token()

    begun = agreed(exchange, begin)[0]
    assert begun is not None
    url, target_path, stage_path, token = begun
    fs = Location.of(url).fs
    target, stage = Location(fs, target_path), Location(fs, stage_path)

    own = []

    def write() -> None:
        with writing(target):
            if not leads:
                folder.join(stage, target)
            own.append(_write_file(part, stage / folder.data_file(part.rank, token), target))

    def commit() -> None:
        if leads:
            contents = _merge(written, target)
            with writing(target):
                folder.commit(stage, target, index.encode(contents, part.nesting), contents.file_sizes())

    try:
        agreed(exchange, write)
        written = (gather or exchange)(own.pop())
    except BaseException:
        if leads:  # Another rank cannot know whether rank 0 went on to commit.
            with contextlib.suppress(OSError):
                folder.abandon(stage, target, token)
        raise
    try:
        agreed(exchange, commit)
    except BaseException:
        if leads and stage != target:  # Files written in place may already be the checkpoint.
            stage.discard()
        raise


def _write_file(part: Part, file: Location, target: Location) -> tuple[dict[str, Entry], Span | None]:
    """This rank's chunks, and on rank 0 the place of the outline."""
    entries: dict[str, Entry] = {}
    spans: dict[Hashable, Span] = {}
    if part.rank and not any(box.numel() for value in part.values.values() for _, box in value.boxes):
        return entries, None
    size = sum({tie_key(box): box.numel() * v.itemsize for v in part.values.values() for _, box in v.boxes}.values())
    with durable(file, size) as stream, progress(f"Saving {printable(target.name)}", size) as bar:
        stream.write(part.outline)
        end = len(part.outline)
        # Every rank will read the values that were whole, such as each parameter's step. Together they are one request.
        for name, value in sorted(part.values.items(), key=lambda item: item[0] not in part.whole):
            chunks = []
            for corner, box in value.boxes:
                if not box.numel():
                    continue
                if (identity := tie_key(box)) not in spans:
                    spans[identity] = Span(file.name, end, save_object(_on_its_own(box, value.dtype), stream))
                    if file.is_local:
                        _start_writeback(stream, spans[identity])
                    end += spans[identity].length
                    bar.update(box.numel() * value.itemsize)
                chunks.append(Chunk(tuple(corner), tuple(box.shape), spans[identity]))
            if chunks or part.rank == 0:
                entries[name] = Entry(tuple(value.shape), value.dtype, chunks)
    return {name: entries[name] for name in part.values if name in entries}, Span(file.name, 0, len(part.outline))


def _on_its_own(box: Tensor, dtype: torch.dtype) -> Tensor:
    """`box` on the host, contiguous, over a storage that holds nothing else: `torch.save` writes whole storages."""
    box = box.whole() if isinstance(box, StoredValue) else box
    box = box.detach().resolve_conj().resolve_neg().to("cpu", dtype).contiguous()
    start = int(box.storage_offset()) * box.element_size()
    storage = box.untyped_storage()[start : start + box.nbytes]
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(box.shape)


def _start_writeback(stream: IO[bytes], span: Span) -> None:
    """Lets the disk work while the next box is prepared, so that the closing fsync finds little left to do."""
    if span.length >= 2**20 and hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(stream.fileno(), span.offset, span.length, os.POSIX_FADV_DONTNEED)


def _merge(written: list[tuple[dict[str, Entry], Span | None]], target: Location) -> Contents:
    """Joins the ranks' chunks under the names that rank 0 kept."""
    first, outline = written[0]
    assert outline is not None
    chunks: dict[str, list[Chunk]] = {name: [] for name in first}
    tensors = {name: Entry(entry.shape, entry.dtype, chunks[name]) for name, entry in first.items()}
    for entries, _ in written:
        for name, entry in entries.items():
            if name in tensors and (entry.shape, entry.dtype) == (tensors[name].shape, tensors[name].dtype):
                chunks[name].extend(entry.chunks)
    contents = Contents(tensors, outline)
    if uncovered := contents.uncovered():
        raise CheckpointError(
            f"Cannot save {target}: the ranks' parts of {some(uncovered)} do not add up. With "
            "checkpoint_format='sharded', a hook that renames or casts entries must do so on every rank."
        )
    return contents
