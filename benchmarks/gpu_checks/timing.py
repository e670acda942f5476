"""Wall-clock time of work that a device may still be doing when the call returns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch


def median_seconds(action: Callable[[], object], device: torch.device, rounds: int, calls: int = 1) -> float:
    """The time of one call, after a round that warms up. A round's `calls` are queued without waiting between them."""
    times = []
    for _ in range(1 + rounds):
        _wait(device)
        start = time.perf_counter()
        for _ in range(calls):
            action()
        _wait(device)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
