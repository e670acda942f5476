"""Lets views that were taken of a weight before it was sharded, such as `weight.data[:4]`, go on following it."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterator, Sequence

import torch
from torch import Tensor

from lightning_shard._compat import subclass_private, torch_private
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.tensor.compiling import ShardedWeight
from lightning_shard.engine.tensor.sharded_tensor import VALUES
from lightning_shard.engine.tensor.values import Export


class EarlyViews:
    def __init__(self, sharded_params: Sequence[ShardedParam], device: torch.device) -> None:
        """Before the parameters leave their memory. One that moves to another device leaves its views under DDP too."""
        self._given = {
            sharded: Export(torch_private.GET_DATA(param).as_strided((sharded.numel,), (1,)))
            for sharded in sharded_params
            if (param := sharded.param).device.type == device.type != "meta" and not sharded.is_dtensor
            if sharded.numel and param.stride() == sharded.strides
        }

    def redirect(self) -> dict[ShardedParam, Export]:
        """Returns the given memory. What is still held afterwards, as by a NumPy array, must count as an export."""
        held: dict[torch.UntypedStorage, list[tuple[ShardedParam, int]]] = {}
        for sharded, export in self._given.items():
            # NumPy or a file may rely on a tensor to keep memory that is not resizable.
            if (storage := export.storage()) is not None and storage.resizable():
                held.setdefault(storage, []).append((sharded, export.offset))
        for tensor in plain_tensors_on(held) if held else ():
            for sharded, start in held[tensor.untyped_storage()]:
                if _redirect(tensor, sharded, int(tensor.storage_offset()) - start):
                    break
        return self._given


def plain_tensors_on(storages: Container[torch.UntypedStorage]) -> Iterator[Tensor]:
    """Nothing lists a storage's tensors, so they are looked for among all objects."""
    tensors = [each for each in gc.get_objects() if type(each) is Tensor]
    while tensors:
        tensor = tensors.pop()
        is_plain = (
            torch_private.has_storage(tensor) and not tensor.is_nested and not (tensor.requires_grad and tensor.is_leaf)
        )
        if is_plain and tensor.untyped_storage() in storages:
            yield tensor


def _redirect(view: Tensor, sharded: ShardedParam, offset: int) -> bool:
    last = offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    if view.dtype != sharded.given_dtype or not view.numel() or not 0 <= offset <= last < sharded.numel:
        return False
    new: Tensor
    with torch.inference_mode(False):
        if view.requires_grad:  # such as `weight.t()`, through which gradients reach the weight
            with torch.enable_grad():
                new = sharded.param.as_strided(view.shape, view.stride(), offset)
            vars(view).update(vars(new))
        elif sharded.is_wrapped:
            device = sharded.bucket.mesh.device
            new = subclass_private.without_memory(ShardedWeight, view.shape, view.stride(), view.dtype, device, offset)
            vars(view)[VALUES] = sharded.stored
        else:
            new = sharded.place.as_strided(view.shape, view.stride(), offset).data
        subclass_private.become(view, new, type(new))
    return True
