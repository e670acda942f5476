"""With offload: a gradient shard that lies on the host, and is summed on the device.

The host takes no part until it reads the shard. To accumulate, the sum so far goes up and the new sum comes down, each
on a stream of its own, while backward goes on. Its norms are taken on the device too, before it comes down.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lightning_shard.engine.comm import streams
from lightning_shard.kernels.norms import squared_norms

_IN_TRANSIT = 2  # buckets whose sums hold device memory. If the link is slower than backward, backward waits for it.


class HostShard:
    def __init__(
        self, values: Tensor, spans: list[slice], device: torch.device, in_transit: deque[Callable[[], None]]
    ) -> None:
        """`in_transit` is the model's. Each of its entries waits for some work, and lets that work's buffer go."""
        self._values = values
        self._device = device
        self._in_transit = in_transit
        self._spans = spans  # of its pieces
        self.norms: Tensor | None = None  # of those, on the device, until the host may have changed them
        self._latest: streams.Copy | None = None
        self._on_device: Tensor | None = None  # the same values, for as long as they are on their way down

    def to_device(self, with_values: bool) -> Tensor:
        """A buffer to sum in. Call `wait` before it is used, and `to_host` afterwards."""
        buffer = self._on_device
        self._on_device = None
        if buffer is None:
            buffer = torch.empty_like(self._values, device=self._device)
            if with_values:
                self._latest = streams.Copy("to device", buffer, self._values, after=self._latest)
        elif self._latest is not None:
            self._latest.wait()  # the copy to the host still reads the buffer
        return buffer

    def wait(self) -> None:
        """Holds up the stream, not the host."""
        if self._latest is not None and self._latest.lane == "to device":
            self._latest.wait()

    def to_host(self, buffer: Tensor) -> None:
        self.norms = squared_norms(list(map(buffer.__getitem__, self._spans)))
        self._latest = streams.Copy("to host", self._values, buffer)
        self._on_device = buffer
        self.note_in_transit(partial(self._let_go, self._latest, buffer))

    def note_in_transit(self, finish: Callable[[], None]) -> None:
        self._in_transit.append(finish)
        while len(self._in_transit) > _IN_TRANSIT:
            self._in_transit.popleft()()

    def synchronize(self) -> None:
        """Afterwards the host may read and write the shard."""
        if self._latest is not None:
            self._latest.synchronize()
        self._latest = self._on_device = self.norms = None

    def _let_go(self, copy: streams.Copy, buffer: Tensor) -> None:
        copy.wait()
        if self._latest is copy:
            self._on_device = None
