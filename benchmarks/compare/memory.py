"""A rank's peak memory, in bytes above its level when the meter was made."""

from __future__ import annotations

import ctypes
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_freed_memory_at_once() -> None:
    """What `MALLOC_MMAP_THRESHOLD_=131072` does, for a process that was forked and so reads no environment."""
    for option in (_M_MMAP_THRESHOLD, _M_TRIM_THRESHOLD):
        if not ctypes.CDLL(None).mallopt(option, 131072):
            raise RuntimeError("Measuring live bytes needs glibc's malloc. Pass --no-live.")


class HostMeter:
    """Resident set size. With `live`, the allocator keeps no freed tensor."""

    def __init__(self, live: bool) -> None:
        if live:
            return_freed_memory_at_once()
        self.reset_peak()
        self.level = self._status("VmRSS")

    def peak(self) -> int:
        return self._status("VmHWM") - self.level

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    @staticmethod
    def _status(field: str) -> int:
        return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


class DeviceMeter:
    """What torch's CUDA allocator has reserved or, with `live`, has handed out."""

    def __init__(self, live: bool) -> None:
        self.peak = torch.cuda.max_memory_allocated if live else torch.cuda.max_memory_reserved
        self.reset_peak = torch.cuda.reset_peak_memory_stats
