"""Stages 1 and 2: lets the all-gather of new weights run on after the step, and waits for a bucket when it is needed.

Only buckets of sharded tensors are left pending, since nothing can use those without asking first.
"""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import threading
import weakref
from functools import partial

import torch

from lightning_shard.engine.comm.collectives import Transfer
from lightning_shard.engine.comm.control import Channel
from lightning_shard.engine.comm.mesh import Mesh
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.params.bucket import Bucket
from lightning_shard.errors import RankFailure

_all: weakref.WeakSet[PendingGathers] = weakref.WeakSet()


class PendingGathers:
    """Its methods are local."""

    def __init__(self, mesh: Mesh, channel: Channel) -> None:
        self.buckets: list[Bucket] = []  # those that are whole on every rank at all times
        self.transfers: dict[Bucket, Transfer] = {}
        self._mesh = mesh
        self._channel = channel
        self._stream: torch.Stream | None = None  # that of the last step
        self._stream_id = mesh.streams.current_id()
        self._is_cut_short = False  # a wait has failed, so the transfers will never finish
        self._lock = threading.RLock()
        self._unfinished: list[Transfer] = []  # which, unlike their buckets, do not keep the model alive
        channel.handlers[Request.GATHER_AGAIN] = self._gather_again
        _all.add(self)
        # Another rank may still need what this one is sending. `weakref.finalize` would not run in a forked rank.
        multiprocessing.util.Finalize(self, partial(_finish, self._unfinished), exitpriority=1)

    def take_over(self, transfers: dict[Bucket, Transfer]) -> None:
        """After any change of the weights on this stream. Waits for those that cannot be left on their way."""
        self._stream_id = self._mesh.streams.current_id()
        if self._mesh.device.type not in ("cpu", "meta"):
            self._stream = torch.accelerator.current_stream(self._mesh.device)
        for bucket, transfer in transfers.items():
            bucket.ready_on = None
            if bucket.key.wrapped and transfer.works:
                self.transfers[bucket] = transfer
                self._unfinished.append(transfer)
            else:
                transfer.wait()

    def wait_for(self, bucket: Bucket) -> None:
        with self._lock:
            current_id = self._mesh.streams.current_id()
            if current_id == self._stream_id or self._stream is None:
                self._wait_for(bucket)
            else:  # on a GPU, a wait holds up one stream only
                current = torch.accelerator.current_stream(self._mesh.device)
                with self._stream:
                    self._wait_for(bucket)
                current.wait_stream(self._stream)
            bucket.ready_on = current_id

    def wait_for_all(self) -> None:
        for bucket in list(self.transfers):
            self.wait_for(bucket)

    def salvage(self) -> None:
        """After an exception: takes what has arrived. Whoever needs the rest will ask the other ranks for it."""
        if not self._is_cut_short:
            with contextlib.suppress(RankFailure):
                self.wait_for_all()

    def _wait_for(self, bucket: Bucket) -> None:
        if bucket not in self.transfers:
            return
        if self._is_cut_short:
            self._channel.request(Request.GATHER_AGAIN, 0, "the weights that a failure has left on their way")
            return
        self._is_cut_short = True
        self.transfers[bucket].wait()
        self._is_cut_short = False
        del self.transfers[bucket]
        if not self.transfers:
            self._unfinished.clear()

    def _gather_again(self, _: int) -> None:
        """Collective."""
        for bucket in self.buckets:
            bucket.all_gather().wait()
        self.transfers.clear()
        self._unfinished.clear()
        self._is_cut_short = False


def _finish(transfers: list[Transfer]) -> None:
    with contextlib.suppress(RuntimeError):
        for transfer in transfers:
            transfer.wait()


def _before_fork() -> None:
    """A data loader's worker has no connections to wait on."""
    for pending in list(_all):
        pending.salvage()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
