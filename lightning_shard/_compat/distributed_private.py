"""The private parts of `torch.distributed` that the engine's own process groups and the watchdog need."""

from __future__ import annotations

import contextlib
import operator
import pickle
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

# How many collectives this rank has entered on a group. gloo counts `send` and `recv` too, and NCCL does not. It
# raises for a backend that keeps no count.
collectives_entered: Callable[[dist.ProcessGroup], int] = operator.methodcaller("_get_sequence_number_for_group")
# Each process group that has been made and not destroyed, in the order of making, with its name.
GROUP_NAMES: dict[dist.ProcessGroup, str] = distributed_c10d._pg_names  # type: ignore[assignment]
# The innermost frame of each thread, by its id.
thread_frames: Callable[[], dict[int, FrameType]] = sys._current_frames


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


class Recorded(NamedTuple):
    collectives: int  # up to and including this one, without `send` and `recv`
    operations: int  # with them
    finished: bool


def gloo_records() -> tuple[dict[str, list[Recorded]], bool]:
    """The latest collectives of each gloo group, by its name, and whether any older ones have been forgotten.

    They come from torch's flight recorder. If that is turned off, no rank seems to have entered any.
    """
    records: dict[str, list[Recorded]] = {}
    entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(True, False, False)).get("entries", [])  # type: ignore[attr-defined]
    for entry in entries:
        if entry["is_p2p"]:  # torch 2.16 records these too, and counts `op_id` from 0
            continue
        operations = max(entry["op_id"], entry["collective_seq_id"] + entry["p2p_seq_id"])
        record = Recorded(entry["collective_seq_id"], operations, entry["retired"])
        records.setdefault(entry["process_group"][0], []).append(record)
    return records, bool(entries and entries[0]["record_id"])


class Call(NamedTuple):
    name: str
    group: dist.ProcessGroup
    peer: int | None  # the global rank, for `send` and `recv`
    nbytes: int


def call_under_way(frame: FrameType | None) -> Call | None:
    """The function of `torch.distributed` that a thread with this innermost frame is in, if it acts on a group."""
    while frame is not None and frame.f_globals is not vars(distributed_c10d):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name.startswith("_") or "group" not in (arguments := frame.f_locals):
        return None
    name, group = frame.f_code.co_name, arguments["group"] or distributed_c10d._get_default_group()
    if not name.startswith(("send", "recv", "isend", "irecv")):
        return Call(name, group, None, 0)
    side = "dst" if "send" in name else "src"
    peer, within = arguments.get(side), arguments.get(f"group_{side}")
    if "tensor" not in arguments or (peer is None and within is None):
        return None
    return Call(name, group, dist.get_global_rank(group, within) if peer is None else peer, arguments["tensor"].nbytes)  # type: ignore[arg-type]
