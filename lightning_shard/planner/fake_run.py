"""Runs a model on fake tensors, which have shapes and no memory, and follows the bytes that they would hold.

Token ids, positions and masks keep their values, as models choose their path by them: transformers builds no attention
mask if it finds that nothing is padded. Whatever comes from a weight, or is large, is fake.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard._compat import dispatch_private, fake_private
from lightning_shard._compat.fake_private import FakeTensor, FakeTensorMode
from lightning_shard._compat.torch_private import has_storage, storage_id, tree_leaves, tree_map_only

_MOST_INTEGERS, _MOST_FLOATS = 2**22, 2**16  # in a tensor that keeps its values
_CPU = torch.device("cpu")
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def keeps_values(numel: int, dtype: torch.dtype) -> bool:
    return numel <= (_MOST_FLOATS if dtype.is_floating_point or dtype.is_complex else _MOST_INTEGERS)


class LoopTooLong(Exception):
    """A layer runs so many operations that following all layers would take minutes."""


class _Outline(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    base: int | None  # the input of which it is a view

    @classmethod
    def of(cls, tensor: Tensor, storages: list[int]) -> _Outline:
        base = storages.index(storage_id(tensor)) if storage_id(tensor) in storages else None
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, base)


class FakeRun(dispatch_private.TorchDispatchMode):
    """`live` is the bytes of the tensors that operations inside it have made, and `highest` the most so far."""

    def __init__(self, condition: bool = False, on_cuda: bool = False) -> None:
        """`condition` is what `if tensor:` finds, where the tensor has no values."""
        super().__init__()
        self.live = self.highest = 0
        self.operations_left = math.inf
        self._condition = condition
        self._on_cuda = on_cuda
        self.on_read: dict[int, Callable[[], None]] = {}  # by storage
        self._fakes = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._counted: dict[int, weakref.ref[Any]] = {}
        self._overwritten: set[int] = set()  # real storages to which fake values have been written
        # A model repeats its calls in each layer, and torch's own cache takes three times as long as this one.
        self._outlines: dict[Hashable, _Outline] = {}

    def fake(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._made(_Outline(like.shape, like.stride(), 0, dtype or like.dtype, None), [])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is fake_private.DEVICE:
            return _CPU
        self.operations_left -= 1
        if self.operations_left < 0:
            raise LoopTooLong
        kwargs, inputs = kwargs or {}, list[Tensor]()
        if "device" in kwargs:  # as from `self.device`, which is "meta" for a LightningModule that was built there
            kwargs["device"] = _CPU
        call = op, _signature((args, *kwargs.items()), inputs)
        storages = [storage_id(tensor) for tensor in inputs]
        for storage in () if op.is_view else storages:
            if storage in self.on_read:
                self.on_read[storage]()
        is_known = self._overwritten.isdisjoint(storages) and not any(isinstance(x, FakeTensor) for x in inputs)
        result: Any
        if not is_known and call in self._outlines:
            result = self._made(self._outlines[call], inputs)
        elif op.is_view or op.namespace == "profiler" or (is_known and self._is_small(op, args, kwargs)):
            result = op(*args, **kwargs)
        else:
            result = self._without_values(op, args, kwargs)
        if op is fake_private.LSTM_LAYER:
            size = _lstm_workspace_bytes(args[0], result[0], self._on_cuda)
            result = (*result[:3], self._made(_Outline((size,), (1,), 0, torch.uint8, None), []))
        is_new = isinstance(result, FakeTensor) and call not in self._outlines
        if is_new and has_storage(result) and not dispatch_private.is_mutable(op):
            self._outlines[call] = _Outline.of(result, storages)
        for tensor in _tensors_in(result):
            if storage_id(tensor) not in storages:
                self._count(tensor)
        return result

    def _made(self, outline: _Outline, inputs: list[Tensor]) -> Tensor:
        shape, strides, offset, dtype, base = outline
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        if base is not None:
            meta.set_(inputs[base].untyped_storage(), offset, shape, strides)
        return fake_private.fake_on_cpu(self._fakes, meta)

    def _is_small(self, op: Any, args: Any, kwargs: Any) -> bool:
        if torch.Tag.nondeterministic_seeded in op.tags:
            return False  # or one run would skip a layer that the next does not
        if dispatch_private.is_mutable(op) or not _READS_VALUES.isdisjoint(op.tags):
            return True
        with self._fakes:
            return all(keeps_values(x.numel(), x.dtype) for x in _tensors_in(op(*args, **kwargs)))

    def _without_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is fake_private.ITEM and args[0].dtype == torch.bool:
            return self._condition
        if op is fake_private.ITEM and args[0].is_floating_point():
            return 1.0  # a loss that is logged, or a random number that would skip a layer if it were small
        with self._fakes:
            try:
                result = op(*args, **kwargs)
            except fake_private.NEEDS_VALUES:
                raise
            except RuntimeError:
                if dispatch_private.is_mutable(op):
                    raise
                result = _in_any_dtype(op, args, kwargs)
        if dispatch_private.is_mutable(op):
            written = _tensors_in(dispatch_private.written_arguments(op, args, kwargs))
            self._overwritten.update(storage_id(x) for x in written if not isinstance(x, FakeTensor))
            if isinstance(result, Tensor) and len(written) == 1:
                return written[0]
        return result

    def _count(self, tensor: Tensor) -> None:
        key, storage = storage_id(tensor), tensor.untyped_storage()
        if key in self._counted:
            return
        size = storage.nbytes()

        def freed(_: Any) -> None:
            self.live -= size
            self._overwritten.discard(key)
            del self._counted[key]

        self.live += size
        self.highest = max(self.highest, self.live)
        self._counted[key] = weakref.ref(storage, freed)


def _lstm_workspace_bytes(inputs: Tensor, outputs: Tensor, on_cuda: bool) -> int:
    """What an LSTM's kernel keeps for backward."""
    if on_cuda:  # the four gates and the cell, which is the least that cuDNN can keep
        return 5 * outputs.nbytes
    # oneDNN also keeps its states, and room for their fp32 gradients. Some rows are as wide as the layer's input.
    widest = max(inputs.numel(), outputs.numel())
    return outputs.numel() * (7 * outputs.itemsize + 8) + widest * (2 * outputs.itemsize + 16)


def _in_any_dtype(op: Any, args: Any, kwargs: Any) -> Any:
    """The engine widens a half weight that meets fp32, and some fake kernels take fewer dtypes than the real ones."""

    def cast(values: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)

    dtypes = [tensor.dtype for tensor in _tensors_in((args, kwargs)) if tensor.is_floating_point()]
    result = op(*cast(args, torch.bfloat16), **cast(kwargs, torch.bfloat16))
    return cast(result, max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32))


def _signature(values: Iterable[Any], tensors: list[Tensor]) -> Hashable:
    """All that the shape of an operation's result depends on. The tensors among the values are added to the list."""
    parts: list[Any] = []
    for value in values:
        if isinstance(value, Tensor) and has_storage(value):
            tensors.append(value)
            parts.append((type(value), value.shape, value.stride(), value.storage_offset(), value.dtype))
        else:
            parts.append(_signature(value, tensors) if isinstance(value, list | tuple) else (type(value), value))
    return tuple(parts)


def _tensors_in(values: Any) -> list[Tensor]:
    leaves = [values] if isinstance(values, Tensor) else tree_leaves(values)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and has_storage(leaf)]
