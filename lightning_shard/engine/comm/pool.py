"""Bucket-sized buffers that are needed only for a while.

Note [Buffer lifetime]
A buffer's memory is given up only once every transfer that reads or writes it has been awaited, and no tensor of the
user's shares it. After an exception the buffer is just forgotten, since a transfer may still use it.
"""

from __future__ import annotations

import torch
from torch import Tensor


class Workspace:
    """A buffer whose memory comes and goes, while the views that were made of it stay valid.

    Making a view for each parameter at every step would cost the host more than the step's arithmetic.
    """

    def __init__(self, numel: int, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.flat = torch.empty(numel, dtype=dtype, device=device)
        self._storage = self.flat.untyped_storage()
        self._nbytes = self.flat.nbytes

    def acquire(self) -> None:
        self._storage.resize_(self._nbytes)

    def release(self) -> bool:
        """Whether it could. Memory that NumPy has seen stays its size for good, so it can only be forgotten."""
        if resizable := self._storage.resizable():
            self._storage.resize_(0)
        return resizable


class Pool:
    """Where one device's buffers come from. It keeps none: torch's allocators and malloc reuse freed memory, and they
    can also lend it to activations.
    """

    def __init__(self, device: torch.device, pinned: bool = False) -> None:
        self.device = device
        self.pinned = pinned

    def allocate(self, numel: int, dtype: torch.dtype, may_pin: bool = True) -> Tensor:
        """Zeros. They may outlive an evaluation, so they are never inference tensors."""
        with torch.inference_mode(False):
            return torch.zeros(numel, dtype=dtype, device=self.device, pin_memory=self.pinned and may_pin)

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """As `allocate`, but not initialised."""
        if torch.is_inference_mode_enabled():  # the context costs four Python calls, and stage 3 comes here often
            with torch.inference_mode(False):
                return self.take(numel, dtype)
        return torch.empty(numel, dtype=dtype, device=self.device, pin_memory=self.pinned)
