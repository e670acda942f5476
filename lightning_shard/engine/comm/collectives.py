"""Moves buckets between ranks. Callers have agreed on each call through `Control`.

gloo's own all-gather and reduce-scatter copy their operands and send twice the bytes, so on the CPU shards travel
point to point. Other backends use their native collectives, in place.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, wraps
from itertools import pairwise
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_shard._compat.torch_private import profiling
from lightning_shard.engine.comm import streams
from lightning_shard.engine.comm.mesh import Mesh, MeshAxes
from lightning_shard.engine.comm.profiling import meter, named_range, unrecorded_on_gloo, waiting
from lightning_shard.kernels.accumulate import accumulate

F = TypeVar("F", bound=Callable[..., Any])
_MOST_VIEWS = 16


class Transfer:
    """Work under way. Its buffers must be left alone until `wait`, which on CUDA holds up the stream, not the host."""

    def __init__(self, mesh: Mesh, works: Sequence[dist.Work | None] = (), name: str = "") -> None:
        self.mesh, self.works, self.name = mesh, works, name
        self.ticket = mesh.network.last_issued
        self.afterwards: list[Callable[[], Any]] = []

    def wait(self) -> None:
        works, afterwards, self.works, self.afterwards = self.works, self.afterwards, [], []
        if works:
            with waiting("transfers", self.name, self.mesh.device):
                self.mesh.network.wait(works, self.ticket)
        del works  # they hold views of the buffers
        for finish in afterwards:
            finish()


class Shards:
    """A flat buffer, cut at `bounds`. Whoever sends it at every step keeps this object, and with it the views."""

    def __init__(self, flat: Tensor, bounds: Sequence[int], rank: int) -> None:
        self.flat, self.bounds, self._rank = flat, bounds, rank
        self.equal = isinstance(bounds, range) or len({stop - start for start, stop in pairwise(bounds)}) == 1
        # A native collective needs one view, and thousands would cost milliseconds.
        ranks = range(len(bounds) - 1) if len(bounds) <= _MOST_VIEWS else [rank]
        self._views = {each: flat[bounds[each] : bounds[each + 1]] for each in ranks}
        self.own = self._views[rank]

    def __getitem__(self, rank: int) -> Tensor:
        return self._views[rank] if rank in self._views else self.flat[self.bounds[rank] : self.bounds[rank + 1]]

    def __iter__(self) -> Iterator[tuple[int, Tensor]]:
        """Those that are not empty, each with its owner."""
        return ((rank, self[rank]) for rank, (start, stop) in enumerate(pairwise(self.bounds)) if start < stop)

    def as_bytes(self) -> Shards:
        return self.of_bytes(self.flat, self.bounds, self._rank)

    @staticmethod
    def of_bytes(flat: Tensor, bounds: Sequence[int], rank: int) -> Shards:
        """Bytes travel on every backend, whatever the dtype."""
        scale = flat.itemsize
        if isinstance(bounds, range):
            bounds = range(0, bounds[-1] * scale + 1, bounds.step * scale)
        else:
            bounds = [bound * scale for bound in bounds]
        return Shards(flat.view(torch.uint8), bounds, rank)


@cache  # torch formats `device.type` anew each time
def uses_native_collectives(device: torch.device) -> bool:
    return device.type != "cpu"


def nccl_checks_for_nan() -> bool:
    """Only that check reads a buffer's padding, whose stale bytes may look like NaN. Zeroing it costs a launch."""
    return os.environ.get("TORCH_NCCL_NAN_CHECK", "0") != "0"


def _collective(range_name: Literal["gather", "reduce"]) -> Callable[[F], F]:
    return partial(_explained, range_name=range_name)


def _explained(collective: F, range_name: Literal["gather", "reduce"] | None = None) -> F:
    """gloo raises at once when a peer has closed its connection; say why it did.

    The profiler's range is entered here too, and only if needed: even an empty context costs three Python calls.
    """

    @wraps(collective)
    def call(mesh: Mesh, *args: Any, **kwargs: Any) -> Any:
        try:
            if range_name is not None and profiling():
                subjects = [each for each in (*args, *kwargs.values()) if isinstance(each, str)]
                with named_range(range_name, *subjects), unrecorded_on_gloo(mesh.network.is_on_gloo):
                    return collective(mesh, *args, **kwargs)
            return collective(mesh, *args, **kwargs)
        except RuntimeError as error:
            if "gloo" in str(error).lower():
                raise mesh.network.explain(error) from error
            raise

    return cast(F, call)


@_collective("gather")
def all_gather(mesh: Mesh, shards: Shards, name: str = "") -> Transfer:
    """Fills the other ranks' shards, in place. Pass them `as_bytes`. `name` is for the profiler, here and below."""
    group, flat = mesh.group(MeshAxes.SHARDS), shards.flat
    if group is None or not shards.bounds[-1]:
        return Transfer(mesh)
    if meter.users:
        meter.bytes_sent += shards.own.nbytes * (mesh.shards - 1)
    works = []
    if not uses_native_collectives(flat.device):
        for source, target in mesh.peers:
            if (received := shards[source]).numel():
                works.append(dist.irecv(received, group=group, group_src=source))
            if shards.own.numel():
                works.append(dist.isend(shards.own, group=group, group_dst=target))
    elif shards.equal:
        works = [_native_all_gather(flat, shards.own, group)]
    else:
        works = [dist.broadcast(shard, group=group, group_src=owner, async_op=True) for owner, shard in shards]
    return Transfer(mesh, works, name)


def all_gather_together(mesh: Mesh, named: dict[str, Shards]) -> list[Transfer]:
    """`all_gather` for each. On NCCL, those with equal shards take one collective, and so one kernel."""
    joint = {}
    if len(named) > 1 and mesh.can_coalesce:
        joint = {name: shards for name, shards in named.items() if shards.equal}
    transfers = [_all_gather_coalesced(mesh, list(joint.values()), ", ".join(joint))] if joint else []
    for name, shards in named.items():
        if name not in joint:
            transfers.append(all_gather(mesh, shards, name))
    return transfers


@_collective("gather")
def _all_gather_coalesced(mesh: Mesh, buffers: list[Shards], name: str) -> Transfer:
    group: Any = mesh.group(MeshAxes.SHARDS)
    if group is None:
        return Transfer(mesh)
    if meter.users:
        meter.bytes_sent += sum(shards.own.nbytes for shards in buffers) * (mesh.shards - 1)
    native = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    return Transfer(mesh, [native([shards.flat for shards in buffers], [shards.own for shards in buffers])], name)


@_collective("reduce")
def reduce_scatter(
    mesh: Mesh,
    shards: Shards,
    *,
    into: Tensor | None,
    overwrite: bool,
    wire: torch.dtype,
    name: str = "",
) -> Transfer:
    """Sums this rank's shard of every rank's buffer, and adds it to `into`; with None, leaves it where it is.

    Only the wire has the `wire` dtype: sums are done in the buffer's. The rest of it is undefined afterwards.
    """
    group = mesh.group(MeshAxes.SHARDS)
    flat, transfer = shards.flat, _ReduceScatter(mesh, shards, into, overwrite)
    transfer.name = name
    if group is not None and shards.bounds[-1]:
        if meter.users:
            meter.bytes_sent += (flat.numel() - shards.own.numel()) * wire.itemsize
        if not uses_native_collectives(flat.device):
            transfer.start_point_to_point(group, wire)
        elif wire == flat.dtype:
            transfer.start_native(group)
        else:
            transfer.start_all_to_all(group, wire)
    return transfer


class _ReduceScatter(Transfer):
    """Three transports. Each lists in `_terms` what is still to be added to `_total` once its works are done."""

    def __init__(self, mesh: Mesh, shards: Shards, into: Tensor | None, overwrite: bool) -> None:
        self.mesh, self.works, self.afterwards = mesh, (), [self._add_up]
        self.ticket = mesh.network.last_issued
        self._shards, self._own = shards, shards.own
        self._total, self._terms = (self._own, []) if into is None else (into, [self._own])
        self._overwrite = overwrite and into is not None
        self._borrowed: list[Tensor] = []

    def start_native(self, group: dist.ProcessGroup) -> None:
        """The backend sums: by one reduce-scatter or, for the unequal shards of a whole cut, a reduce to each owner."""
        if not self._shards.equal:
            self.works = [dist.reduce(part, group=group, group_dst=at, async_op=True) for at, part in self._shards]
            return
        output = self._own
        if self._overwrite and self._total.dtype == output.dtype:
            output, self._terms = self._total, []  # the sum can land where it belongs
        native = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        self.works = [native(output, self._shards.flat, group=group, async_op=True)]

    def start_all_to_all(self, group: dist.ProcessGroup, wire: torch.dtype) -> None:
        """For a half wire. The backend would also sum in that dtype, so here it only carries the terms."""
        count, own_size, shards = self.mesh.shards, self._own.numel(), self._shards
        received, sent = self._borrow(count * own_size, wire), self._borrow(shards.flat.numel(), wire)
        sent.copy_(shards.flat)
        sent[shards.bounds[self.mesh.shard] :][:own_size].zero_()  # this rank's own term is added without rounding
        sizes = [stop - start for start, stop in pairwise(shards.bounds)]
        self.works = [dist.all_to_all_single(received, sent, [own_size] * count, sizes, group, async_op=True)]
        terms, rows, dtype = self._terms, received.view(count, own_size), self._total.dtype
        self.afterwards.insert(0, lambda: terms.append(rows.sum(0, dtype=dtype)))

    def start_point_to_point(self, group: dist.ProcessGroup, wire: torch.dtype) -> None:
        works = []
        for source, target in self.mesh.peers:
            if self._own.numel():
                if self._overwrite and wire == self._total.dtype:
                    received, self._overwrite = self._total, False  # the first term can land where the sum belongs
                else:
                    self._terms.append(received := self._borrow(self._own.numel(), wire))
                works.append(dist.irecv(received, group=group, group_src=source))
            if (sent := self._shards[target]).numel():
                sent = sent if wire == sent.dtype else self._borrow(sent.numel(), wire).copy_(sent)
                works.append(dist.isend(sent, group=group, group_dst=target))
        self.works = works

    def _borrow(self, numel: int, dtype: torch.dtype) -> Tensor:
        self._borrowed.append(self._own.new_empty(numel, dtype=dtype))
        return self._borrowed[-1]

    def _add_up(self) -> None:
        with named_range("reduce", self.name):
            for index, term in enumerate(self._terms):
                accumulate(self._total, term, overwrite=self._overwrite and not index)
        self._terms.clear()
        self._borrowed.clear()
        del self._total, self._own, self._shards  # whoever keeps a finished transfer keeps no buffer


@_explained
def all_reduce(mesh: Mesh, tensor: Tensor, over: MeshAxes, name: str = "norms and flags") -> Transfer:
    """Sums in place. A tensor on the host goes by way of the device, as NCCL takes no other."""
    group = mesh.group(over)
    if group is None or not tensor.numel():
        return Transfer(mesh)
    if meter.users:
        meter.bytes_sent += 2 * tensor.nbytes * (group.size() - 1) // group.size()  # as in a ring
    staged = tensor.to(mesh.device)
    transfer = Transfer(mesh, [dist.all_reduce(staged, group=group, async_op=True)], name)
    if staged is not tensor:
        transfer.afterwards.append(lambda: tensor.copy_(staged))
    return transfer


@_collective("reduce")
def all_reduce_on_half_wire(mesh: Mesh, flat: Tensor, over: MeshAxes, wire: torch.dtype, name: str) -> Transfer:
    """Sums in place, in the buffer's dtype. All ranks get the same bits, so each rounds its own term as it is sent."""
    group = mesh.group(over)
    if group is None or not flat.numel():
        return Transfer(mesh)
    in_two_phases = group.size() > 2 and uses_native_collectives(flat.device)
    works, finish = (_sum_parts if in_two_phases else _exchange_terms)(mesh, flat, group, wire)
    transfer = Transfer(mesh, works, name)
    transfer.afterwards.append(finish)
    return transfer


_Started = tuple[list[dist.Work | None], Callable[[], Any]]


def _exchange_terms(mesh: Mesh, flat: Tensor, group: dist.ProcessGroup, wire: torch.dtype) -> _Started:
    """Every rank gets all terms. For two ranks nothing is cheaper, and gloo cannot chain phases without blocking."""
    count, rank = group.size(), group.rank()
    terms = flat.new_empty((count, flat.numel()), dtype=wire)
    own = terms[rank].copy_(flat)
    if meter.users:
        meter.bytes_sent += own.nbytes * (count - 1)
    if uses_native_collectives(flat.device):
        works = [_native_all_gather(terms.view(-1), own, group)]
    else:
        works = []
        for distance in range(1, count):
            source, target = (rank - distance) % count, (rank + distance) % count
            works.append(dist.irecv(terms[source], group=group, group_src=source))
            works.append(dist.isend(own, group=group, group_dst=target))

    def add_up() -> None:
        for index, term in enumerate(terms):
            accumulate(flat, term, overwrite=not index)

    return works, add_up


def _sum_parts(mesh: Mesh, flat: Tensor, group: dist.ProcessGroup, wire: torch.dtype) -> _Started:
    """Each rank sums one part, and the sums travel back in the wire's dtype. That is half a ring's bytes."""
    count, size = group.size(), flat.numel()
    sent, received = flat.new_empty((2, count, -(-size // count)), dtype=wire)
    sent.view(-1)[:size].copy_(flat)
    if size % count:
        sent.view(-1)[size:].zero_()
    if meter.users:
        meter.bytes_sent += 2 * sent[0].nbytes * (count - 1)
    with streams.beside("replicas", flat.device):
        Transfer(mesh, [dist.all_to_all_single(received, sent, group=group, async_op=True)]).wait()
        own = sent[group.rank()].copy_(received.sum(0, dtype=flat.dtype))
        works = [_native_all_gather(sent.view(-1), own, group)]
    return works, lambda: flat.copy_(sent.view(-1)[:size])


def _native_all_gather(flat: Tensor, own: Tensor, group: dist.ProcessGroup) -> dist.Work | None:
    native = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return native(flat, own, group=group, async_op=True)


@_explained
def broadcast(mesh: Mesh, flat: Tensor, over: MeshAxes) -> None:
    """Gives every rank the first one's values."""
    group = mesh.group(over)
    if group is not None and flat.numel():
        if meter.users and mesh.is_first(over):
            meter.bytes_sent += flat.nbytes * (group.size() - 1)
        work = dist.broadcast(flat.view(torch.uint8), group=group, group_src=0, async_op=True)
        Transfer(mesh, [work], "a broadcast").wait()
