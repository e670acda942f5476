"""In place of a weight that was gathered or cast, autograd saves a note of where it lies, and backward gets it again.

At stage 3, backward thus needs no hook on a unit's outputs, whatever they are, and gathers only what it really reads.
The hooks cost two Python calls for each saved tensor, so they are in force only around a layer that has such a weight.
Compiled code saves a whole block's tensors at once, so there they are in force for the block: see hooks/unit_scope.py.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.tensor import DTensor

from lightning_shard._compat import subclass_private, torch_private
from lightning_shard._compat.subclass_private import outside_transforms
from lightning_shard._compat.torch_private import VERSION, has_storage, hidden_from_selective_checkpointing
from lightning_shard.engine.params.bucket import Bucket, ShardedParam, sharded_param_of
from lightning_shard.engine.params.parameter import Cast
from lightning_shard.engine.tensor.compiling import ORIGIN, ShardedWeight, origin_of
from lightning_shard.engine.tensor.sharded_tensor import elements_of

_NO_HOOKS = contextlib.nullcontext()


class _SavedCopy:
    """A view of a parameter's copy, without the memory."""

    def __init__(self, bucket: Bucket, start: int, local: Tensor, placement: Any) -> None:
        self._sharded: ShardedParam = bucket.param_at(start)
        bucket.is_in_a_graph = True
        self._view = local.shape, local.stride(), start - self._sharded.slot.offset
        self._has_own_storage = local.storage_offset() != start  # compiled code relies on that
        self._placement = placement  # of a tensor-parallel weight
        with torch_private.without_subclass_overrides():
            self._version = VERSION(self._sharded.param)

    def restore(self) -> Tensor:
        sharded = self._sharded
        with torch_private.without_subclass_overrides():
            if VERSION(sharded.param) != self._version:
                raise _modified(sharded.name, sharded.param, self._version)
        if sharded_param_of(sharded.param) is not sharded:
            raise RuntimeError(f"This graph was built while {sharded.name} was sharded. Run the forward pass again.")
        shape, strides, offset = self._view
        with outside_transforms():
            flat = sharded.source.await_copy(sharded)
            if self._has_own_storage:
                local = sharded.bucket.copy_of(sharded).as_strided(shape, strides, offset)
            else:
                local = flat.as_strided(shape, strides, sharded.slot.offset + offset)
        return local if self._placement is None else torch_private.placed(local, self._placement)


class _SavedExactly:
    """A sharded tensor, without any memory that it was lent. Backward gets a plain one, as a custom kernel needs."""

    def __init__(self, tensor: ShardedWeight) -> None:
        self._values = tensor._lightning_shard_values
        layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.storage_offset()
        self._like = subclass_private.with_version_of(tensor, subclass_private.without_memory(ShardedWeight, *layout))
        self._version = VERSION(self._like)

    def restore(self) -> Tensor:
        if VERSION(self._like) != self._version:
            raise _modified(self._values.name, self._like, self._version)
        with outside_transforms():
            return elements_of(self._values, self._values.read(), self._like)


def saving_notes() -> contextlib.AbstractContextManager[Any]:
    """The context for a forward pass."""
    outer = torch_private.saved_tensor_hooks()
    if not torch.is_grad_enabled() or torch_private.in_function_transform() or (outer and outer[0] is _pack):
        return _NO_HOOKS
    if outer is None:
        return saved_tensors_hooks(_pack, _unpack)
    # Activation checkpointing, for one, must see every tensor. A view keeps the memory that a parameter was lent.
    pack, unpack = outer
    ours = hidden_from_selective_checkpointing(lambda tensor: pack(_view_if_sharded(tensor)), outer)
    return saved_tensors_hooks(ours, unpack)


def saves_notes() -> bool:
    """Whether the hooks in force are these, and not a checkpoint's or the user's."""
    hooks = torch_private.saved_tensor_hooks()
    return hooks is not None and hooks[0] is _pack


@hidden_from_selective_checkpointing
@torch_private.never_compiled
def _pack(tensor: Tensor) -> _SavedCopy | _SavedExactly | tuple[Tensor, int]:
    local, placement = tensor, None
    if type(tensor) is nn.Parameter:
        local = tensor = tensor.detach()
    elif type(tensor) is not Tensor:
        with outside_transforms(), torch_private.without_subclass_overrides():
            if isinstance(tensor, ShardedWeight):
                return _SavedExactly(tensor)
            local = tensor = tensor.detach()
        if type(tensor) is DTensor:
            local, placement = torch_private.local_tensor(tensor), torch_private.placement_of(tensor)
    if type(local) in (Tensor, Cast) and has_storage(local) and hasattr(local.untyped_storage(), ORIGIN):
        origin = None if local.is_nested else origin_of(local)
        # The engine's own writes raise no version here, so one above 0 is the model's edit of a cast.
        if origin is not None and local.dtype == origin[0].key.dtype and not VERSION(local):
            return _SavedCopy(*origin, local, placement)
    # An output that held its own node would never be freed.
    return tensor.detach() if tensor.requires_grad else tensor, VERSION(tensor)


def _view_if_sharded(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, ShardedWeight):
        return tensor
    with outside_transforms(), torch_private.without_subclass_overrides():
        return tensor.detach()


@torch_private.never_compiled
def _unpack(saved: _SavedCopy | _SavedExactly | tuple[Tensor, int]) -> Tensor:
    if not isinstance(saved, tuple):
        return saved.restore()
    tensor, version = saved
    if VERSION(tensor) != version:
        raise _modified(f"a tensor of shape {tuple(tensor.shape)}", tensor, version)
    return tensor


NOTE_HOOKS = _pack, _unpack


def _modified(what: str, tensor: Tensor, version: int) -> RuntimeError:
    """Autograd leaves its check of versions to whoever sets saved-tensor hooks."""
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what} "
        f"is at version {torch_private.version_of(tensor)}; expected version {version} instead."
    )
