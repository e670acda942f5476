"""How much host memory is free."""

from __future__ import annotations

from pathlib import Path

import psutil


def available_host_bytes() -> int:
    """Within the container's limit, if there is one."""
    available = psutil.virtual_memory().available
    group = Path("/sys/fs/cgroup")
    try:
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        in_use = int((group / "memory.current").read_text()) - int(statistics["file"])  # the file cache gives way
        return min(available, int((group / "memory.max").read_text()) - in_use)
    except (OSError, KeyError, ValueError):
        return available
