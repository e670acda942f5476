"""What a sharded tensor asks of whatever stores its elements."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from lightning_shard._compat.torch_private import STORAGE_OFFSET


class Values:
    """The elements of one tensor, flat and in the order of its memory. The tensor and all its views share one.

    This class keeps them in `memory`. A subclass keeps them in shards, and has `memory` only while the user holds a
    whole copy, which then counts in place of the shards.
    """

    can_export = True
    alias_of: Values | None = None  # `memory` is a copy of these, where `.data =` would have shared theirs
    gives_plain_views = True  # a subclass's views must follow the shards, and so are sharded tensors too

    def __init__(self, name: str, owner: object, memory: Tensor | None = None) -> None:
        """`name` is for messages. Values that stand for the same tensor, one after the other, have one `owner`."""
        self.name = name
        self.owner = owner
        self.memory = memory
        self.memory_for_compiler: Tensor | None = None  # the same, once it has asked: its guards go by identity

    def covers(self, view: Tensor) -> bool:
        """Whether the view is known to be the whole tensor, in its own layout."""
        return False

    def read(self) -> Tensor:
        """The exact elements. They must not be changed, and may be out of date after the next write."""
        assert self.memory is not None
        return self.memory

    def cast(self, view: Tensor, dtype: torch.dtype) -> Tensor | None:
        """`view.to(dtype)`, if that can be had without the exact elements."""
        return None

    def begin_write(self, overwrites: bool) -> Tensor:
        """What a write is to change. If it `overwrites` every element, the old values may be left out."""
        return self.read()

    def end_write(self, flat: Tensor) -> None:
        """Keeps what `begin_write` gave, now that it has been changed."""

    def assign(self, tensor: Tensor, value: Tensor) -> bool:
        """Returns whether it has carried out `tensor.data = value`. If not, the tensor is pointed at the value."""
        return False

    def export(self) -> Tensor:
        """Memory for code that goes round torch's operators. What is written to it counts."""
        return self.read()


class Export:
    """Memory that the user has been given. It is not kept alive here."""

    def __init__(self, memory: Tensor) -> None:
        self.storage = weakref.ref(memory.untyped_storage())
        self._dtype = memory.dtype
        self.offset = STORAGE_OFFSET(memory)
        self._layout = memory.shape, memory.stride()

    def if_held(self) -> Tensor | None:
        """The memory, if anybody still has it, as a NumPy array or a view does."""
        if (storage := self.storage()) is None:
            return None
        with torch.inference_mode(False):
            return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, self.offset, *self._layout)


def view_in(flat: Tensor, like: Tensor) -> Tensor:
    """The elements of `flat` that `like`, a view of the tensor that they belong to, stands for."""
    return flat.as_strided(like.shape, like.stride(), STORAGE_OFFSET(flat) + STORAGE_OFFSET(like))


def all_of_storage(tensor: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def with_own_storage(flat: Tensor) -> Tensor:
    """The same memory. Whoever saves it, or looks for tied tensors, sees no more of a larger buffer than this part."""
    if flat.is_meta or not flat.numel():
        return flat
    start = STORAGE_OFFSET(flat) * flat.itemsize
    with torch.inference_mode(False):
        return flat.new_empty(0).set_(flat.untyped_storage()[start : start + flat.nbytes]).data
