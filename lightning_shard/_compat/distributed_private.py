"""The private parts of `torch.distributed` that the engine's own process groups and the watchdog need."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import distributed_c10d

# How many collectives this rank has entered on a group. gloo counts `send` and `recv` too, and NCCL does not. It
# raises for a backend that keeps no count.
collectives_entered: Callable[[dist.ProcessGroup], int] = operator.methodcaller("_get_sequence_number_for_group")
# Each process group that has been made and not destroyed, in the order of making, with its name.
GROUP_NAMES: dict[dist.ProcessGroup, str] = distributed_c10d._pg_names  # type: ignore[assignment]


def default_timeout() -> timedelta | None:
    """What `init_process_group` was given. New groups do not inherit it."""
    group = distributed_c10d._get_default_group()
    try:
        return max(group._get_backend(device).options._timeout for device in group._device_types)
    except (AttributeError, RuntimeError, ValueError):  # a backend without options
        return None


@contextlib.contextmanager
def store_prefix(prefix: str) -> Iterator[None]:
    """Groups that are made in here keep their keys, such as the ranks' addresses, under this prefix."""
    groups, default = distributed_c10d._pg_map, distributed_c10d._get_default_group()
    backend, store = groups[default]
    groups[default] = backend, dist.PrefixStore(prefix, store)
    try:
        yield
    finally:
        groups[default] = backend, store
