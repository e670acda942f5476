"""Finds the network interface on which gloo can reach the other nodes.

Left to itself, gloo listens on the address of the host's name, which on many machines is a loopback address. NCCL does
not, so DDP starts there. The way to the store is known to work, and so it is taken.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from lightning_shard._compat.torch_private import default_store
from lightning_shard.engine.comm.store import Notes

VARIABLE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9
_SECONDS = 120.0  # the store is busy while a large job starts


def address_for_other_nodes(notes: Notes) -> str | None:
    """This rank's. None if all ranks are on one machine, or no way is known. Collective."""
    own, destination = _route(_store_host())
    if own is not None and own != destination:
        notes.write_first("another node", own, _SECONDS)
    notes.barrier()
    other = notes.read("another node", _SECONDS)
    # The store's own node may know it by a loopback address. It takes the way back to one of the others.
    return None if other is None else own or _route(other)[0]


def _store_host() -> str | None:
    store = default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")


def _route(host: str | None) -> tuple[str | None, str | None]:
    """The two ends of the way to `host`, unless that is over loopback. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM) if host else ():
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                own = probe.getsockname()[0]
                if not ipaddress.ip_address(own).is_loopback:
                    return own, str(address[0])
    return None, None


def interface_with(address: str | None) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None
