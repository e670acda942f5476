"""Work beside the model's stream. On the CPU, which has no streams, it is done at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from lightning_shard.kernels.host import is_accelerator

Lane = Literal["to host", "to device", "nodes", "replicas"]


class Copy:
    """A copy between the device and pinned host memory. It starts after the work queued so far, and after `after`.

    The device's tensor must be kept until `wait` or `synchronize`. Nothing but the host's own reads and writes needs
    `synchronize`: torch keeps pinned memory until its copies are done.
    """

    def __init__(self, lane: Lane, target: Tensor, source: Tensor, after: Copy | None = None) -> None:
        self.lane = lane
        self._device = (source if lane == "to host" else target).device
        self._event: torch.Event | None = None
        with beside(lane, self._device) as stream:
            if after is not None:
                after.wait()
            target.copy_(source, non_blocking=stream is not None)
            if stream is not None:
                self._event = stream.record_event()

    def wait(self) -> None:
        """Holds up the current stream, not the host."""
        if self._event is not None:
            torch.accelerator.current_stream(self._device).wait_event(self._event)

    def synchronize(self) -> None:
        if self._event is not None and not self._event.query():
            self._event.synchronize()


@contextlib.contextmanager
def beside(lane: Lane, device: torch.device) -> Iterator[torch.Stream | None]:
    """Work in this context follows all that is queued so far, and later work does not wait for it."""
    if not is_accelerator(device):
        yield None
        return
    stream = _stream(lane, device)
    stream.wait_stream(torch.accelerator.current_stream(device))
    with stream:
        yield stream


@functools.cache
def _stream(lane: Lane, device: torch.device) -> torch.Stream:
    return torch.Stream(device)
