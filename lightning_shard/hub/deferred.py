"""A tensor that is not read yet, and on which operators only compose a reader.

For example, `torch.stack(experts).transpose(1, 2)` reads nothing. A box of its result is later read from those experts
that the box meets, and from no others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import dispatch_private
from lightning_shard._compat.torch_private import tree_leaves, tree_map_only
from lightning_shard.values import BoxReader, Index, StoredValue, read_box

aten = torch.ops.aten
_COPIES = (aten.detach.default, aten.alias.default, aten.clone.default, dispatch_private.TO_COPY)


class Deferred(StoredValue):
    """Casts, slices, transposes and joins read only what a box needs. Other operators read their inputs whole."""

    stored_dtypes: set[torch.dtype]  # of its inputs, before any cast

    @classmethod
    def of(cls, like: Tensor, reader: BoxReader | None = None) -> Deferred:
        value: Any = cls(like.shape, like.dtype, reader or partial(_read, like))
        value.stored_dtypes = {like.dtype}
        return value

    def as_stored_value(self) -> StoredValue:
        """The same values, which any operator reads at once."""
        return StoredValue(self.shape, self.dtype, self._reader)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        stored_dtypes = {dtype for each in inputs for dtype in each.stored_dtypes}
        first = inputs[0]

        def result(shape: Sequence[int], dtype: torch.dtype, reader: BoxReader) -> Deferred:
            value: Any = cls(shape, dtype, lambda corner, size: reader(corner, size).to(dtype))
            value.stored_dtypes = stored_dtypes
            return value

        def computed() -> Any:
            real_args, real_kwargs = tree_map_only(cls, lambda value: value.whole().contiguous(), (args, kwargs))
            return func(*real_args, **real_kwargs)

        if func in _COPIES:
            return result(first.shape, kwargs.get("dtype") or first.dtype, first._reader)
        if dispatch_private.is_mutable(func):
            if any(
                isinstance(leaf, cls) for leaf in tree_leaves(dispatch_private.written_arguments(func, args, kwargs))
            ):
                raise NotImplementedError(f"{func} would edit a weight that has not been read.")
            return computed()
        meta_args, meta_kwargs = tree_map_only(Tensor, _outline, (args, kwargs))
        try:
            outlines = func(*meta_args, **meta_kwargs)
        except RuntimeError:  # Its result depends on the values, or it is about to raise its own error.
            return computed()

        def reader_for(outline: Tensor, position: int) -> BoxReader:
            if func in (aten.cat.default, aten.stack.default):
                dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % outline.ndim
                parts = args[0] if func is aten.cat.default else [part.unsqueeze(dim) for part in args[0]]
                return partial(_read_joined, [part for part in parts if part.numel()], dim, outline.dtype)
            if func.is_view and (reader := _window_reader(first, outline)):
                return reader
            return lambda corner, size: read_box(tree_leaves(computed())[position], corner, size)

        results = [
            result(leaf.shape, leaf.dtype, reader_for(leaf, position)) if isinstance(leaf, Tensor) else leaf
            for position, leaf in enumerate(tree_leaves(outlines))
        ]
        return type(outlines)(results) if isinstance(outlines, list | tuple) else results[0]


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _read(source: Tensor, corner: Index, size: Index) -> Tensor:
    """As `read_box`, but it moves no progress bar: only the last result's reads count."""
    return source._reader(corner, size) if isinstance(source, StoredValue) else read_box(source, corner, size)


def _read_joined(parts: Sequence[Tensor], dim: int, dtype: torch.dtype, corner: Index, size: Index) -> Tensor:
    box = torch.empty(size, dtype=dtype, device="cpu")
    part_start = 0
    for part in parts:
        start = max(corner[dim], part_start)
        length = min(corner[dim] + size[dim], part_start + part.shape[dim]) - start
        if length > 0:
            part_corner = (*corner[:dim], start - part_start, *corner[dim + 1 :])
            part_size = (*size[:dim], length, *size[dim + 1 :])
            box.narrow(dim, start - corner[dim], length).copy_(_read(part, part_corner, part_size))
        part_start += part.shape[dim]
    return box


def _window_reader(source: Tensor, view: Tensor) -> BoxReader | None:
    """For a view that is a box of `source`, with its axes in any order. `view` was taken of a contiguous outline.

    The view's offset gives the box's corner, and each of its strides tells which axis of the source it runs along.
    """
    if view.dtype != source.dtype or not view.numel():
        return None
    strides = [math.prod(source.shape[axis + 1 :]) for axis in range(source.ndim)]
    origin = [
        int(view.storage_offset()) // stride % extent for stride, extent in zip(strides, source.shape, strict=True)
    ]
    axis_by_stride = {stride: axis for axis, stride in enumerate(strides) if source.shape[axis] > 1}
    axes: dict[int, int] = {}  # from the view's to the source's
    for dim in (dim for dim in range(view.ndim) if view.shape[dim] > 1):
        axis = axis_by_stride.pop(view.stride(dim), None)
        if axis is None or origin[axis] + view.shape[dim] > source.shape[axis]:
            return None
        axes[dim] = axis
    order = [*axes.values(), *(axis for axis in range(source.ndim) if axis not in axes.values())]

    def read(corner: Index, size: Index) -> Tensor:
        if 0 in size:
            return torch.empty(size, dtype=source.dtype, device="cpu")
        source_corner = list(origin)
        source_size = [1] * source.ndim
        for dim, axis in axes.items():
            source_corner[axis] += corner[dim]
            source_size[axis] = size[dim]
        return _read(source, tuple(source_corner), tuple(source_size)).permute(order).reshape(size)

    return read
