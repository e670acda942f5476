"""Stage 3: in place of a weight, autograd saves a note of where it lies, and backward gathers it again.

Backward thus needs no hook on a unit's outputs, whatever they are, and gathers only the units that it really reads.
"""

from __future__ import annotations

import bisect
import contextlib
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.tensor import DTensor

from lightning_shard._compat import guard_private, torch_private
from lightning_shard._compat.torch_private import VERSION, has_storage, hidden_from_selective_checkpointing, storage_id
from lightning_shard.engine.params.bucket import Bucket, ParamState, ShardedParam, sharded_param_of

_OFFSET = attrgetter("offset")
_NO_HOOKS = contextlib.nullcontext()


class _SavedWeight:
    """A view of a bucket's gathered weights, without the memory."""

    def __init__(self, bucket: Bucket, local: Tensor, placement: Any) -> None:
        start = int(local.storage_offset())
        self.sharded = bucket.sharded_params[bisect.bisect_right(bucket.layout.slots, start, key=_OFFSET) - 1]
        self._view = local.shape, local.stride(), start - self.sharded.slot.offset
        self._placement = placement  # of a tensor-parallel weight
        with torch_private.without_subclass_overrides():
            self._version = VERSION(self.sharded.param)

    def restore(self) -> Tensor:
        sharded: ShardedParam = self.sharded
        with torch_private.without_subclass_overrides():
            if VERSION(sharded.param) != self._version:
                raise _modified(sharded.name, sharded.param, self._version)
        if sharded.state is ParamState.UNMANAGED:
            raise RuntimeError(f"This graph was built while {sharded.name} was sharded. Run the forward pass again.")
        shape, strides, offset = self._view
        # With `.data` it has a version of its own, which the next all-gather into this memory does not raise.
        local = sharded.source.for_backward(sharded).as_strided(shape, strides, sharded.slot.offset + offset).data
        return local if self._placement is None else torch_private.placed(local, self._placement)


class WeightSaver:
    def __init__(self, gathered: dict[int, Bucket]) -> None:
        """`gathered` holds the buckets that are gathered at any moment, by the storage of their weights."""
        self._gathered = gathered

    def hooks(self) -> contextlib.AbstractContextManager[Any]:
        """The context for a unit's forward."""
        outer = torch_private.saved_tensor_hooks()
        if not torch.is_grad_enabled() or torch_private.in_function_transform() or (outer and outer[0] == self._pack):
            return _NO_HOOKS
        if outer is None or outer[1] is _unpack:
            return saved_tensors_hooks(self._pack, _unpack)
        # Activation checkpointing, for one, must see every tensor. An alias keeps the memory that a parameter gives up.
        pack, unpack = outer
        ours = hidden_from_selective_checkpointing(lambda tensor: pack(_alias_if_parameter(tensor)), outer)
        return saved_tensors_hooks(ours, unpack)

    @hidden_from_selective_checkpointing
    @torch_private.never_compiled
    def _pack(self, tensor: Tensor) -> _SavedWeight | tuple[Tensor, int]:
        local, placement = tensor, None
        if type(tensor) is nn.Parameter:
            local = tensor = tensor.detach()
        elif type(tensor) is not Tensor:
            with guard_private.outside_transforms(), torch_private.without_subclass_overrides():
                local = tensor = tensor.detach()
            if type(tensor) is DTensor:
                local, placement = torch_private.local_tensor(tensor), torch_private.placement_of(tensor)
        bucket = self._gathered.get(storage_id(local)) if has_storage(local) else None
        if bucket is not None and type(local) is Tensor and local.dtype == bucket.key.dtype and not local.is_nested:
            return _SavedWeight(bucket, local, placement)
        # An output that held its own node would never be freed.
        return tensor.detach() if tensor.requires_grad else tensor, VERSION(tensor)


def _alias_if_parameter(tensor: Tensor) -> Tensor:
    if sharded_param_of(tensor) is None:
        return tensor
    with torch_private.without_subclass_overrides():
        return tensor.detach()


@torch_private.never_compiled
def _unpack(saved: _SavedWeight | tuple[Tensor, int]) -> Tensor:
    if type(saved) is _SavedWeight:
        return saved.restore()
    tensor, version = saved  # type: ignore[misc]
    if VERSION(tensor) != version:
        raise _modified(f"a tensor of shape {tuple(tensor.shape)}", tensor, version)
    return tensor


def _modified(what: str, tensor: Tensor, version: int) -> RuntimeError:
    """Autograd leaves its check of versions to whoever sets saved-tensor hooks."""
    return RuntimeError(
        f"one of the variables needed for gradient computation has been modified by an inplace operation: {what} "
        f"is at version {torch_private.version_of(tensor)}; expected version {version} instead."
    )
