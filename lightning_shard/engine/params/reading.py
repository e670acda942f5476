"""Reads whole, exact values out of the shards, on any rank and at any time.

Note [Fetching]
A read is a request (Note [Rounds]): all ranks all-gather the bucket, on the device. If the others do not come, since
they wait in a collective of the user's or are busy with something else, the request is withdrawn, and the reader
*fetches* the shards from their servers (comm/serving.py) instead.

A bucket's `version` rises before and after each change of its shards. Every change needs all ranks, so no rank is ahead
of a reader, and a server that is behind answers once it has caught up.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_shard.engine.comm.control import Channel
from lightning_shard.engine.comm.mesh import Mesh
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.comm.serving import Offer, on_own_stream
from lightning_shard.engine.params.bucket import Bucket, ShardedParam

_KEPT_BUCKETS = 2  # enough for a loop that pairs two models' parameters
_MASTERS, _COPY = "masters", "copy"


class Reader:
    """All of it is local."""

    def __init__(self, mesh: Mesh, channel: Channel) -> None:
        self.buckets: list[Bucket] = []
        self.kept: dict[Bucket, Tensor] = {}  # the masters that were read last, whole
        self._mesh = mesh
        self._channel = channel
        self._changed_at: torch.Event | None = None  # on the device, the last change of any shard
        channel.handlers[Request.READ_MASTERS] = self._all_gather
        channel.offers[_MASTERS] = lambda index: self.offer(self.buckets[index], lambda bucket: bucket.exact)
        channel.offers[_COPY] = lambda index: self.offer(self.buckets[index], lambda bucket: bucket.copy_shard)

    def masters(self, sharded: ShardedParam) -> Tensor:
        """The parameter's flat values. A loop over all parameters gathers each bucket once."""
        bucket = sharded.bucket
        flat = self.kept.pop(bucket, None)
        if flat is None:
            while len(self.kept) >= _KEPT_BUCKETS:
                del self.kept[next(iter(self.kept))]
            answer = self._channel.try_request(Request.READ_MASTERS, bucket.index, f"the values of {sharded.name}")
            flat = self._fetch(bucket, _MASTERS, bucket.key.master_dtype) if answer is None else answer.result
        self.kept[bucket] = flat
        return sharded.run(flat)

    def fetch_copy(self, bucket: Bucket) -> Tensor:
        return self._fetch(bucket, _COPY, bucket.key.dtype)

    def fetch(self, name: Sequence[Any], version: int, bounds: Sequence[int], dtype: torch.dtype) -> Tensor:
        """What the ranks of the shard group offer under this name, end to end."""
        mesh = self._mesh
        with torch.inference_mode(False):
            flat = torch.empty(bounds[-1], dtype=dtype, device=mesh.device)
        for shard, ranks in enumerate(mesh.ranks[mesh.replica]):
            if bounds[shard] < bounds[shard + 1]:
                values = self._channel.fetch(ranks[mesh.position[2]], name, version)
                flat.data[bounds[shard] : bounds[shard + 1]].copy_(values)
        return flat

    def offer(self, bucket: Bucket, values: Callable[[Bucket], Tensor]) -> Offer:
        return Offer(lambda: bucket.version, lambda: self.on_host(values(bucket)))

    def on_host(self, values: Tensor) -> Tensor:
        with self.serving():
            return values.to("cpu", copy=True)

    def serving(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the server's thread may read the shards."""
        ready = self._changed_at
        return contextlib.nullcontext() if ready is None else on_own_stream(self._mesh.device, ready)

    def note_change(self) -> None:
        """Before the versions say that a change is complete."""
        if self._mesh.device.type not in ("cpu", "meta") and self._mesh.network.size > 1:
            self._changed_at = torch.accelerator.current_stream(self._mesh.device).record_event()

    def _fetch(self, bucket: Bucket, kind: str, dtype: torch.dtype) -> Tensor:
        return self.fetch((kind, bucket.index), bucket.version, bucket.layout.bounds, dtype)

    def _all_gather(self, index: int) -> Tensor:
        """Collective."""
        bucket = self.buckets[index]
        with bucket.all_gathered(bucket.exact, bucket.key.master_dtype) as flat:
            return flat
