"""Tensors that stand for a whole value which no rank holds: one spread over the ranks, and one still on disk."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import dispatch_private
from lightning_shard._compat.torch_private import make_wrapper_subclass, no_torch_function, tree_map_only
from lightning_shard.progress import progress

Index = tuple[int, ...]
BoxReader = Callable[[Index, Index], Tensor]
BoxFiller = Callable[[Index, Tensor], None]
BoxAnnouncer = Callable[[Index, Index], Callable[[], None]]
Box = tuple[Tensor, Index, Sequence[int]]  # a value, and the corner and size of a box in it
aten = torch.ops.aten
_count_elements: ContextVar[Callable[[int], object]] = ContextVar("count_elements", default=int)


class ShardedValue(Tensor):
    """A whole tensor of which this rank holds `boxes`: pairs of a corner in the whole and the values there.

    Over all ranks every element lies in exactly one box. Aliases (tied weights) share one `boxes` list.
    Boxes may have another dtype than the value: they are cast one at a time, as they are written.
    """

    boxes: list[tuple[Index, Tensor]]
    __torch_function__ = no_torch_function

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, boxes: list[tuple[Index, Tensor]]) -> ShardedValue:
        value = make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=torch.device("cpu"))
        value.boxes = boxes
        return value

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedValue(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise RuntimeError(
            "With checkpoint_format='sharded' a rank holds only its part of a weight, which cannot be pickled. "
            "Keep it in the checkpoint's own dicts, lists and tuples, or use checkpoint_format='full'."
        )

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        value = args[0]
        if func in (aten.detach.default, aten.alias.default):
            return cls(value.shape, value.dtype, value.boxes)
        if func in (aten.clone.default, dispatch_private.TO_COPY):
            dtype = (kwargs or {}).get("dtype") or value.dtype
            return cls(value.shape, dtype, [(corner, box.to(dtype, copy=True)) for corner, box in value.boxes])
        raise RuntimeError(
            f"{func} needs a whole tensor, but with checkpoint_format='sharded' a rank holds only its part. "
            "Hooks may drop, rename, copy and cast entries; for anything else use checkpoint_format='full'."
        )


class StoredValue(Tensor):
    """A tensor in a file. `read(corner, size)` loads one box to the host; any torch op loads all of it.

    After an op that may edit it (an in-place op or a view), the loaded tensor takes the file's place.
    A `filler` reads a box straight into the caller's memory, which saves a copy. An `announcer` is told of a box
    that will be read soon, and returns a function that takes this back.
    """

    _reader: BoxReader
    _filler: BoxFiller | None
    _announcer: BoxAnnouncer | None
    _loaded: list[Tensor]
    __torch_function__ = no_torch_function

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        reader: BoxReader,
        filler: BoxFiller | None = None,
        announcer: BoxAnnouncer | None = None,
    ) -> StoredValue:
        value = make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=torch.device("cpu"))
        value._reader, value._filler, value._announcer = reader, filler, announcer
        value._loaded = []
        return value

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredValue(shape={tuple(self.shape)}, dtype={self.dtype})"

    def read(self, corner: Index, size: Index) -> Tensor:
        box = read_box(self._loaded[0], corner, size) if self._loaded else self._reader(corner, size)
        count_as_read(box)
        return box

    def cast(self, dtype: torch.dtype) -> StoredValue:
        """Unlike `to`, it reads nothing."""
        if dtype == self.dtype:
            return self
        if self._loaded:
            edited = self._loaded[0]
            return StoredValue(self.shape, dtype, lambda corner, size: read_box(edited, corner, size).to(dtype))
        read, is_exact = (
            self._reader,
            self.is_floating_point() and dtype.is_floating_point and dtype.itemsize > self.itemsize,
        )
        filler = self._filler if is_exact else None
        return StoredValue(
            self.shape, dtype, lambda corner, size: read(corner, size).to(dtype), filler, self._announcer
        )

    @property
    def is_as_stored(self) -> bool:
        """False once an op may have edited it."""
        return not self._loaded

    def whole(self) -> Tensor:
        return self.read((0,) * self.ndim, tuple(self.shape))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.whole().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if isinstance(first, cls):
            if func in (aten.detach.default, aten.alias.default):
                alias = cls(first.shape, first.dtype, first._reader, first._filler, first._announcer)
                alias._loaded = first._loaded
                return alias
            if dispatch_private.edits_or_views_first_argument(func) and not first._loaded:
                first._loaded.append(first.whole().clone())
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def read_box(source: Tensor, corner: Index, size: Index) -> Tensor:
    """One box of `source`. Of a stored or memory-mapped tensor, only that box is read."""
    if isinstance(source, StoredValue):
        return source.read(corner, size)
    return source[tuple(slice(start, start + length) for start, length in zip(corner, size, strict=True))]


def whole(source: Tensor) -> Tensor:
    return source.whole() if isinstance(source, StoredValue) else source


def fill_box(source: Tensor, corner: Index, into: Tensor) -> None:
    """Copies the box of `source` that begins at `corner` and has the shape of `into`."""
    if not isinstance(source, StoredValue):
        count_as_read(into.copy_(read_box(source, corner, tuple(into.shape))))
    elif source._filler is not None and not source._loaded:
        source._filler(corner, into)
        count_as_read(into)
    else:
        into.copy_(source.read(corner, tuple(into.shape)))


@contextlib.contextmanager
def announced(boxes: Sequence[Box], what: str) -> Iterator[None]:
    """Says which boxes the block will read, in about that order. Remote ones then come in few requests.

    It is only a hint: the block may read others, or leave some out. If it takes long, rank 0 shows its progress.
    """
    elements = sum(math.prod(size) for _, _, size in boxes)
    total = sum(math.prod(size) * value.element_size() for value, _, size in boxes)
    with progress(what, total) as bar, contextlib.ExitStack() as undo:
        for value, corner, size in boxes:
            if isinstance(value, StoredValue) and value._announcer is not None and not value._loaded:
                undo.callback(value._announcer(corner, tuple(size)))
        count = _count_elements.set(lambda done: bar.update(min(done * total // max(elements, 1), total - bar.n)))
        undo.callback(_count_elements.reset, count)
        yield
        bar.update(total - bar.n)


def count_as_read(box: Tensor) -> None:
    """Moves the progress bar of `announced`."""
    _count_elements.get()(box.numel())
