"""Keeps the engine's buffers safe in a model that runs some layers on other streams.

Note [Model streams]
The engine works on whichever stream calls it, and a backward node runs on the stream of its forward. So a bucket may be
filled on one stream and sent from another, and memory that one stream frees may still be read on another. Autograd
orders neither, as it does not know of those buffers. So before and after it works on them, the engine calls `order`.
With one stream that does nothing. With several, they overlap only between one such call and the next.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from lightning_shard._compat.stream_private import current_stream_id
from lightning_shard.kernels.host import is_accelerator


class ModelStreams:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.current_id = _stream_id_getter(device)
        self._seen: dict[int, torch.Stream] = {}
        self.only_id: int | None = None if is_accelerator(device) else 0

    def order(self) -> None:
        """Work from now on, on any stream that has been seen, follows all that has been queued on the current one."""
        if self.current_id() == self.only_id:
            return
        current = self._seen[self.current_id()] = torch.accelerator.current_stream(self._device)
        others = [stream for stream in self._seen.values() if stream is not current]
        for stream in others:
            current.wait_stream(stream)
        for stream in others:
            stream.wait_stream(current)
        self.only_id = None if others else self.current_id()

    def end_pass(self) -> None:
        """A stream that was used once, as for a warm-up, must not slow every later step."""
        if self.current_id() == self.only_id:
            return
        self.order()
        self.only_id = self.current_id()
        self._seen = {self.only_id: self._seen[self.only_id]}


def _stream_id_getter(device: torch.device) -> Callable[[], int]:
    """It is asked once for each parameter, so on the CPU and on CUDA it is no Python function."""
    if not is_accelerator(device):
        return int
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    if device.type == "cuda":
        return partial(current_stream_id(), index)
    return lambda: torch.accelerator.current_stream(index).stream_id
