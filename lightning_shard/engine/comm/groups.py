"""Makes and breaks the engine's own process groups."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_shard._compat.distributed_private import store_prefix
from lightning_shard.engine.comm import interface
from lightning_shard.engine.comm.store import Notes

Partition = tuple[tuple[int, ...], ...]
OWN_GROUP = "lightning_shard"  # the `group_desc` of every group of ours
# Up to so many ranks, a host group connects every pair. Beyond, that takes too many sockets, and too many reads of the
# store, which grow with the square.
FULL_MESH_RANKS = 64
_SPARE_FILES = 1024
_CONNECT_TAG, _UNUSED_TAG = 2**20 - 1, 2**20


def backend_for(device_type: str, group: dist.ProcessGroup | None = None) -> str | None:
    """That of the default group, or of `group`, however it was named: "nccl", "cpu:gloo,cuda:nccl", or not at all."""
    return _backends(group).get(device_type)


def is_gloo(group: dist.ProcessGroup | None) -> bool:
    return set(_backends(group).values()) == {"gloo"}


def _backends(group: dist.ProcessGroup | None) -> dict[str, str]:
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


def make_group(
    partition: Partition, backend: str | None, timeout: timedelta | None, notes: Notes, may_split: bool = False
) -> dist.ProcessGroup:
    """A group of each part. Returns this rank's. Collective."""
    parts = list(map(list, partition))
    with store_prefix(notes.prefix), batch_scheduled_threads() if is_gloo(None) else contextlib.nullcontext():
        if may_split and len(parts) > 1 and _can_split():
            # With a bound device, `new_group` would have all ranks split the default communicator once for each part.
            group = dist.split_group(split_ranks=parts, timeout=timeout, group_desc=OWN_GROUP)
        else:
            group, _ = dist.new_subgroups_by_enumeration(parts, timeout, backend, group_desc=OWN_GROUP)
    assert isinstance(group, dist.ProcessGroup)
    return group


def _can_split() -> bool:
    world = dist.group.WORLD
    return world is not None and world.bound_device_id is not None and dist.get_backend() == "nccl"


def make_host_group(timeout: timedelta | None, notes: Notes, address: str | None) -> dist.ProcessGroup:
    """All ranks, on gloo. `address` is this rank's for other nodes, if there are any. Collective."""
    size = dist.get_world_size()
    chooses = interface.VARIABLE not in os.environ and backend_for("cpu") != "gloo"  # or gloo is connected already
    variables = {interface.VARIABLE: interface.interface_with(address) if chooses and address else None}
    if size > FULL_MESH_RANKS:
        variables["TORCH_GLOO_LAZY_INIT"] = "1"
        _allow_open_files(_SPARE_FILES + 3 * size)  # rank 0 has the store, and up to two host groups
    with _environment(variables):
        try:
            group = make_group((tuple(range(size)),), "gloo", timeout, notes)
            if size > FULL_MESH_RANKS:
                _connect(group)
        except RuntimeError as error:
            tried = os.environ.get(interface.VARIABLE)
            raise RuntimeError(
                f"The ranks cannot connect to each other over TCP, which they need beside NCCL. Rank {dist.get_rank()} "
                f"tried {f'the interface {tried}' if tried else 'the address of its host name'}. On each node, set "
                f"{interface.VARIABLE} to the name of one interface that reaches all others. gloo said: {error}"
            ) from error
    notes.barrier()  # a rank that went on, and failed at once, would close connections that another is still making
    return group


def find_nodes(host_group: dist.ProcessGroup) -> list[int]:
    """The number of each rank's node. Two launchers on one host make two nodes. Collective."""
    own = socket.gethostname(), os.environ.get("GROUP_RANK", os.environ.get("NODE_RANK"))
    everyone: list[Any] = [None] * host_group.size()
    with torch.inference_mode(False):
        dist.all_gather_object(everyone, own, host_group)
    numbers = {node: number for number, node in enumerate(dict.fromkeys(everyone))}
    return [numbers[node] for node in everyone]


def peers_of(rank: int, size: int) -> list[int]:
    """Whom a rank of a host group is connected to. Rounds, rings and trees all take steps of a power of two."""
    if size <= FULL_MESH_RANKS or not rank:
        return [peer for peer in range(size) if peer != rank]
    steps = [sign << power for power in range((size - 1).bit_length()) for sign in (1, -1)]
    return sorted({0, *((rank + step) % size for step in steps)} - {rank})


def _connect(group: dist.ProcessGroup) -> None:
    """gloo would connect a pair when it is first used, but nothing can wake a rank that waits for that."""
    works = []
    for peer in peers_of(group.rank(), group.size()):
        works.append(group.send([torch.zeros(1, device="cpu")], peer, _CONNECT_TAG))
        works.append(group.recv([torch.zeros(1, device="cpu")], peer, _CONNECT_TAG))
    for work in works:
        work.wait()


def _allow_open_files(count: int) -> None:
    with contextlib.suppress(ImportError, OSError, ValueError):
        import resource  # Windows has none

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < count:
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


@contextlib.contextmanager
def _environment(variables: dict[str, str | None]) -> Iterator[None]:
    """`new_group` takes no options for gloo. What the user has set stays as it is."""
    added = {name: value for name, value in variables.items() if value is not None and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextlib.contextmanager
def batch_scheduled_threads() -> Iterator[None]:
    """On Linux, threads that are started in here do not preempt others when they wake.

    gloo's socket thread otherwise preempts the sender while that holds the connection's lock, and then spins on the
    lock for a whole time slice: milliseconds for each small message when all cores are busy, as they are when
    ranks train on the CPU.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def has_lost_a_peer(group: dist.ProcessGroup) -> bool:
    """For a host group. gloo refuses at once to receive from a rank whose connection has closed."""
    try:
        for peer in peers_of(group.rank(), group.size())[:FULL_MESH_RANKS]:
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
    except RuntimeError:
        return True
    return False


def close_connections(group: dist.ProcessGroup) -> None:
    """gloo has no abort, but closes all of a group's connections when a wait times out."""
    for peer in peers_of(group.rank(), group.size()):
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def abort(groups: Iterable[dist.ProcessGroup]) -> None:
    """Ends their kernels, which leave their outputs undefined. NCCL's abort of one group may wait for another's."""

    def run(group: dist.ProcessGroup) -> None:
        with contextlib.suppress(RuntimeError):
            group.abort()

    threads = []
    for group in groups:
        try:
            (thread := threading.Thread(target=run, args=(group,), daemon=True)).start()
            threads.append(thread)
        except RuntimeError:  # Python is shutting down
            run(group)
    for thread in threads:
        thread.join()
