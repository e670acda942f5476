"""Moves small values between the host and the device without stalling either."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


@functools.cache
def is_accelerator(device: torch.device) -> bool:
    """Whether the device has streams, events and pinned memory, which `torch.accelerator` reaches on any vendor's."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and device.type == accelerator.type


def upload(values: Sequence[Any] | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`values` on the device, without making the host wait. torch keeps the pinned block until the copy is done."""
    table = torch.as_tensor(values, dtype=dtype, device="cpu")
    return table.pin_memory().to(device, non_blocking=True) if is_accelerator(device) else table.to(device)


def current_stream(device: torch.device) -> int | None:
    """An upload is only known to have arrived on the stream that made it, so caches of uploads are keyed by this."""
    return torch.accelerator.current_stream(device).stream_id if is_accelerator(device) else None


class Flag:
    """A scalar that kernels read on the device. The host's copy waits for no work that was queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._value: bool | None = None
        has_streams = is_accelerator(tensor.device)
        self._copy = tensor.to("cpu", non_blocking=has_streams)
        self._arrival = torch.accelerator.current_stream(tensor.device).record_event() if has_streams else None

    def read(self) -> bool:
        """The first call waits for the host's copy."""
        if self._value is None:
            if self._arrival is not None:
                self._arrival.synchronize()
            self._value = self._copy.item() != 0
        return self._value
