"""Lets `torch.compile` trace a sharded weight, through torch's protocol for tensor subclasses.

The compiler sees one inner tensor: the copy that the model computes with. Compiled code fetches that attribute before
each call, which is when a transfer is awaited. In the graph, a cast is that copy, an exact read is a call of the
operator `lightning_shard::read`, and a write breaks the graph.
"""

from __future__ import annotations

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_shard._compat import subclass_private
from lightning_shard.engine.tensor.sharded_tensor import ShardedTensor
from lightning_shard.engine.tensor.values import Values, view_in, with_own_storage

ORIGIN = "_lightning_shard_origin"
_NO_ORIGIN = (None, 0)


class CopiedValues(Values):
    """Values of which this rank has a whole copy to compute with, or can get one. It may be rounded."""

    gives_plain_views = False
    moves = False  # the copy is at another address in each pass

    def copy(self) -> Tensor:
        """It begins its own storage, since a compiled graph takes offsets for constants and serves many weights."""
        raise NotImplementedError


class Buffer(Protocol):
    """The copies of several tensors, end to end."""

    def values_at(self, offset: int) -> Values: ...


def set_origin(tensor: Tensor, buffer: Buffer, offset: int) -> None:
    """Notes that the tensor's storage holds the buffer's elements from `offset` on. It keeps no model alive."""
    setattr(tensor.untyped_storage(), ORIGIN, (weakref.ref(buffer), offset))


def origin_of(tensor: Tensor) -> tuple[Any, int] | None:
    """The buffer of a plain tensor whose storage has such a note, and the place of its first element there."""
    reference, offset = getattr(tensor.untyped_storage(), ORIGIN, _NO_ORIGIN)
    buffer = reference and reference()
    return None if buffer is None else (buffer, offset + int(tensor.storage_offset()))


def forget_origin(tensor: Tensor) -> None:
    setattr(tensor.untyped_storage(), ORIGIN, _NO_ORIGIN)


class ShardedWeight(ShardedTensor):
    """A sharded parameter, or a view of one."""

    @property
    def _lightning_shard_copy(self) -> Tensor:
        values = self._lightning_shard_values
        if isinstance(values, _Traced):
            return values.copy()
        with subclass_private.outside_transforms():
            if isinstance(values, CopiedValues) and values.memory is None:
                return values.copy()
            # The compiler must not find the same storage in this tensor and in its inner one.
            if values.memory_for_compiler is None:
                values.memory_for_compiler = with_own_storage(values.read())
            return values.memory_for_compiler

    @_lightning_shard_copy.setter
    def _lightning_shard_copy(self, copy: Tensor) -> None:
        self._lightning_shard_values = _Traced(copy, self.dtype, moves=False)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        moves = isinstance(values := self._lightning_shard_values, CopiedValues) and values.moves
        return ["_lightning_shard_copy"], (self.dtype, self.storage_offset(), moves)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> ShardedWeight:
        copy, (dtype, offset, moves) = inner["_lightning_shard_copy"], context
        if moves and not copy.is_cpu and subclass_private.in_compiler() and subclass_private.records_cuda_graphs():
            raise RuntimeError(
                "At stage 3 weights are gathered to new addresses in each pass, which a CUDA graph cannot capture. "
                'Compile with mode="default" or "max-autotune-no-cudagraphs", or use stage 2.'
            )
        tensor = subclass_private.without_memory(ShardedWeight, shape, strides, dtype, copy.device, offset)
        # A view that outlives a graph break comes back here with the real copy.
        found = _values_behind(copy) if type(copy) is Tensor and not copy.is_meta else None
        tensor._lightning_shard_values = found or _Traced(copy, dtype, moves)
        return tensor


class _Traced(CopiedValues):
    def __init__(self, copy: Tensor, dtype: torch.dtype, moves: bool) -> None:
        super().__init__("a traced weight", None)
        self.moves = moves
        self._copy = copy
        self._dtype = dtype

    def copy(self) -> Tensor:
        return self._copy

    def read(self) -> Tensor:
        return self._copy if self._copy.dtype == self._dtype else _read(self._copy)

    def cast(self, view: Tensor, dtype: torch.dtype) -> Tensor | None:
        if dtype != self._copy.dtype or view.dtype != self._dtype:
            return None
        return view_in(self._copy, view).clone()  # the compiler drops this, unless the result is edited or returned

    def begin_write(self, overwrites: bool) -> Tensor:
        if type(self._copy) is Tensor and not self._copy.is_meta:  # real memory that the user has assigned
            return self._copy
        raise subclass_private.CannotTrace(torch.ops.aten.copy_.default)


def _values_behind(copy: Tensor) -> Values | None:
    origin = origin_of(copy)
    return None if origin is None else origin[0].values_at(origin[1])


@torch.library.custom_op("lightning_shard::read", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _read(copy: Tensor) -> Tensor:
    """The exact values of which this is the half copy."""
    values = _values_behind(copy)
    if values is None:
        raise RuntimeError(
            "Compiled code reads the exact values of a weight whose half copy it has moved, as `save_on_cpu` does. "
            "Name the weight's module in keep_fp32."
        )
    return values.read().clone()


@_read.register_fake
def _read_fake(copy: Tensor) -> Tensor:
    return torch.empty_like(copy, dtype=torch.float32)
