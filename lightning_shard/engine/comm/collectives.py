"""Moves buckets between ranks. Callers have agreed on each call through `Control`.

gloo's own all-gather and reduce-scatter copy their operands and send twice the bytes, so on the CPU shards travel
point to point. Other backends use their native collectives, in place.

Note [Half wire]
A backend sums in the dtype that it carries. So terms that travel in a half dtype go through an all-to-all, and whoever
receives them sums them in fp32. A term may itself be a sum, over micro-batches or ranks. In fp16 that could overflow
where none of its parts does, so it travels divided by their number, rounded up to a power of two.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from itertools import pairwise, repeat
from typing import Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_shard._compat.torch_private import profiling
from lightning_shard.engine.comm import streams
from lightning_shard.engine.comm.mesh import Mesh, MeshAxes
from lightning_shard.engine.comm.network import GroupHandle
from lightning_shard.engine.comm.profiling import meter, named_range, unrecorded_on_gloo, waiting
from lightning_shard.engine.comm.routes import Hop
from lightning_shard.kernels.accumulate import accumulate
from lightning_shard.kernels.host import upload

F = TypeVar("F", bound=Callable[..., Any])


class Transfer:
    """Work under way. Its buffers must be left alone until `wait`, which on CUDA holds up the stream, not the host."""

    def __init__(self, mesh: Mesh, works: Sequence[dist.Work | None] = (), name: str = "") -> None:
        self.mesh = mesh
        self.works = works
        self.name = name
        self.ticket = mesh.network.last_issued
        self.afterwards: list[Callable[[], Any]] = []
        self.scratch: list[Tensor] = []  # see Note [Buffer lifetime]

    def wait(self) -> None:
        works = self.works
        self.works = ()
        afterwards = self.afterwards
        self.afterwards = []
        if works and (meter.users or profiling()):
            with waiting("transfers", self.name, self.mesh.device):
                self.mesh.network.wait(works, self.ticket)
        elif works:
            self.mesh.network.wait(works, self.ticket)
        del works  # they hold views of the buffers
        for finish in afterwards:
            finish()
        self.scratch = []


class Shards:
    """A flat buffer, cut at `bounds`."""

    def __init__(self, flat: Tensor, bounds: Sequence[int], rank: int) -> None:
        self.flat = flat
        self.bounds = bounds
        self.own = flat[bounds[rank] : bounds[rank + 1]]
        self.equal = isinstance(bounds, range) or len({stop - start for start, stop in pairwise(bounds)}) == 1
        self.split = partial(flat.tensor_split, len(bounds) - 1 if self.equal else list(bounds[1:-1]))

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
            if mesh.network.is_of_transport(error):
                raise mesh.network.explain(error) from error
            raise

    return cast(F, call)


def _count_in_ring(mesh: Mesh, over: MeshAxes, nbytes: int) -> None:
    """A backend's own collective counts as a ring, in which a rank sends only to the next."""
    route = mesh.routes[over]
    meter.count_sent(nbytes, route.is_remote[(route.rank + 1) % len(route.is_remote)])


@_collective("gather")
def all_gather(mesh: Mesh, shards: Shards, name: str = "", over: MeshAxes = MeshAxes.SHARDS) -> Transfer:
    """Fills the other ranks' shards, in place. Pass them `of_bytes`. `name` is for the profiler, here and below."""
    group = mesh.group(over)
    if group is None or not shards.bounds[-1]:
        return Transfer(mesh)
    flat, own = shards.flat, shards.own
    works: list[dist.Work | None] = []
    if not uses_native_collectives(flat.device):
        route = mesh.routes[over]
        for peer, part in enumerate(shards.split()):
            if peer != route.rank and part.numel():
                works.append(group.recv([part], peer, 0))
            if peer != route.rank and own.numel():
                works.append(group.send([own], peer, 0))
                if meter.users:
                    meter.count_sent(own.nbytes, route.is_remote[peer])
        return Transfer(mesh, works, name)
    if meter.users:
        _count_in_ring(mesh, over, flat.nbytes - own.nbytes)
    if shards.equal:
        native = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return Transfer(mesh, [native(flat, own, group=group, async_op=True)], name)
    for owner, part in enumerate(shards.split()):
        if part.numel():
            works.append(dist.broadcast(part, group=group, group_src=owner, async_op=True))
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
        _count_in_ring(mesh, MeshAxes.SHARDS, sum(shards.flat.nbytes - shards.own.nbytes for shards in buffers))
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
    terms: int = 1,
    release: Callable[[], Any] | None = None,
    over: MeshAxes = MeshAxes.SHARDS,
    name: str = "",
) -> Transfer:
    """Sums this rank's shard of every rank's buffer, and adds it to `into`; with None, leaves it where it is.

    Sums have the buffer's dtype, and the rest of it is undefined afterwards. Each of its values is a sum of at most
    `terms`, a number that all ranks agree on: see Note [Half wire].

    With `release`, `into` may be written at once. It is called if the buffer is then no longer needed.
    """
    route, own = mesh.routes[over], shards.own
    hops = route.hops if shards.bounds[-1] else []
    is_rounded = bool(hops) and wire != own.dtype
    if uses_native_collectives(own.device) and not (is_rounded or route.has_relays):
        return _sum_in_backend(mesh, shards, into, overwrite, over, name)
    add_own = [] if into is None else [partial(accumulate, into, own, overwrite=overwrite)]
    totals = [own if into is None else into]
    if not hops:
        transfer = Transfer(mesh)
    elif len(hops) == 1:
        exchange = _Exchange(mesh, *hops[0], shards.split(), wire, terms)
        if is_rounded and release is not None:
            add_own.pop()()
            release()  # before the memory for what arrives is taken
        transfer = exchange.start(totals, name)
    else:
        parts = shards.split()
        relayed = list(map(parts.__getitem__, hops[0][0].kept))
        within = _Exchange(mesh, *hops[0], parts, wire, terms).start(relayed, name)
        transfer = _chained(within, over, lambda: _Exchange(mesh, *hops[1], parts, wire, terms).start(totals, name))
    transfer.afterwards[:0] = add_own
    return transfer


def _sum_in_backend(
    mesh: Mesh, shards: Shards, into: Tensor | None, overwrite: bool, over: MeshAxes, name: str
) -> Transfer:
    """By one reduce-scatter or, for the unequal shards of a whole cut, by a reduce to each owner."""
    group, output = mesh.group(over), shards.own
    works: list[dist.Work | None] = []
    if group is not None and shards.bounds[-1]:
        if meter.users:
            _count_in_ring(mesh, over, shards.flat.nbytes - shards.own.nbytes)
        if shards.equal:
            output = into if overwrite and into is not None else output
            native = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            works.append(native(output, shards.flat, group=group, async_op=True))
        else:
            for owner, part in enumerate(shards.split()):
                if part.numel():
                    works.append(dist.reduce(part, group=group, group_dst=owner, async_op=True))
    transfer = Transfer(mesh, works, name)
    if into is not None and output is not into:
        transfer.afterwards.append(partial(accumulate, into, output, overwrite=overwrite))
    return transfer


class _Exchange:
    """One hop of a reduce-scatter. Making it takes what is to be sent out of the buffer, if that is rounded."""

    def __init__(
        self, mesh: Mesh, hop: Hop, handle: GroupHandle, parts: Sequence[Tensor], wire: torch.dtype, terms: int
    ) -> None:
        self._mesh = mesh
        self._hop = hop
        self._handle = handle
        self._wire = wire
        self._is_native = uses_native_collectives(parts[0].device)
        self._scale = 1 if wire == parts[0].dtype or terms == hop.terms == 1 else _scale_on(wire, terms * hop.terms)
        sent = list(map(parts.__getitem__, hop.sent))
        self._sizes = list(map(Tensor.numel, sent))
        if sent and self._scale > 1:
            torch._foreach_mul_(sent, 1 / self._scale)
        if meter.users:
            meter.count_sent(sum(self._sizes) * wire.itemsize, hop.leaves_node)
        if self._is_native:
            self._sent = [parts[0].new_empty(sum(self._sizes), dtype=wire)]
            if sent:
                torch._foreach_copy_(self._sent[0].split_with_sizes(self._sizes), sent)
        else:
            self._sent = list(map(Tensor.to, sent, repeat(wire)))

    def start(self, totals: list[Tensor], name: str) -> Transfer:
        """What arrives for each kept shard is added to its total."""
        hop, group = self._hop, self._mesh.network.issue(self._handle)
        sizes = list(map(Tensor.numel, totals))
        rows = totals[0].new_empty((len(hop.senders), sum(sizes)), dtype=self._wire)
        works: list[dist.Work | None] = []
        if self._is_native:
            to_each, from_each = [0] * len(hop.ranks), [0] * len(hop.ranks)
            for receiver, size in zip(hop.receivers, self._sizes, strict=True):
                to_each[receiver] += size
            for sender in hop.senders:
                from_each[sender] = sum(sizes)
            works.append(dist.all_to_all_single(rows.view(-1), self._sent[0], from_each, to_each, group, async_op=True))
        else:
            for sender, row in zip(hop.senders, rows.unbind(), strict=True):
                for part in filter(Tensor.numel, row.split_with_sizes(sizes)):
                    works.append(group.recv([part], sender, 0))
            for receiver, part in zip(hop.receivers, self._sent, strict=True):
                if part.numel():
                    works.append(group.send([part], receiver, 0))
        transfer = Transfer(self._mesh, works, name)
        transfer.scratch = [rows, *self._sent]
        transfer.afterwards.append(partial(_add_rows, totals, rows, self._scale, self._is_native))
        return transfer


def _add_rows(totals: list[Tensor], rows: Tensor, scale: int, at_once: bool) -> None:
    """`at_once` saves a launch for each row. On the CPU it would first copy them all to the totals' dtype."""
    if at_once and rows.size(0) > 1:
        rows = rows.sum(0, keepdim=True, dtype=totals[0].dtype)
    for row in rows.unbind():
        if len(totals) == scale == 1:
            accumulate(totals[0], row, overwrite=False)
        else:
            torch._foreach_add_(totals, row.split_with_sizes(list(map(Tensor.numel, totals))), alpha=scale)


def _scale_on(wire: torch.dtype, terms: int) -> int:
    """By which a sum of so many terms is divided while it travels. See Note [Half wire]."""
    return 1 << (terms - 1).bit_length() if wire == torch.float16 else 1


def _chained(first: Transfer, over: MeshAxes, start_second: Callable[[], Transfer]) -> Transfer:
    """Starts a transfer once another has ended. The model's stream goes on meanwhile, but on the CPU the host waits."""
    scratch = first.scratch  # it is the model's stream's memory, and so not free until that has waited
    with streams.beside("nodes" if over is MeshAxes.SHARDS else "replicas", first.mesh.device):
        first.wait()
        second = start_second()
    second.scratch += scratch
    return second


@_explained
def all_reduce(mesh: Mesh, tensor: Tensor, over: MeshAxes, name: str = "norms and flags") -> Transfer:
    """Sums in place. A tensor on the host goes by way of the device, as NCCL takes no other."""
    group = mesh.group(over)
    if group is None or not tensor.numel():
        return Transfer(mesh)
    if meter.users:
        _count_in_ring(mesh, over, 2 * tensor.nbytes * (group.size() - 1) // group.size())
    staged = tensor if tensor.device == mesh.device else upload(tensor, tensor.dtype, mesh.device)
    transfer = Transfer(mesh, [dist.all_reduce(staged, group=group, async_op=True)], name)
    if staged is not tensor:
        transfer.afterwards.append(partial(tensor.copy_, staged))
    return transfer


@_collective("reduce")
def all_reduce_on_half_wire(
    mesh: Mesh, flat: Tensor, over: MeshAxes, wire: torch.dtype, terms: int, rounds_sums: bool, name: str
) -> Transfer:
    """Sums in place, in the buffer's dtype, and gives all ranks the same bits. For `terms` see `reduce_scatter`.

    Two ranks swap their rounded terms. More each sum one part, and share the sums. To round those as well saves a third
    of the bytes, but that error does not average out over the ranks.
    """
    rank, count, size = mesh.routes[over].rank, mesh.size(over), flat.numel()
    if not size:
        return Transfer(mesh)
    is_pair = count == 2
    step = size if is_pair else -(-size // count)
    shared = flat.new_empty(count * step, dtype=wire if is_pair or rounds_sums else flat.dtype)
    scale = _scale_on(shared.dtype, terms if is_pair else terms * count)

    def share(own: Tensor) -> Transfer:
        shared[rank * step :][: own.numel()].copy_(own if scale == 1 else own.div_(scale))
        return all_gather(mesh, Shards.of_bytes(shared, range(0, count * step + 1, step), rank), name, over)

    def finish() -> None:
        flat.copy_(shared[:size])
        if is_pair:
            accumulate(flat, shared[size:], overwrite=False)
        if scale > 1:
            flat.mul_(scale)

    if is_pair:
        transfer = share(flat)
    else:
        shards = Shards(flat, [min(index * step, size) for index in range(count + 1)], rank)
        summed = reduce_scatter(mesh, shards, into=None, overwrite=False, wire=wire, terms=terms, over=over, name=name)
        transfer = _chained(summed, over, partial(share, shards.own))
    transfer.afterwards.append(finish)
    return transfer


@_explained
def broadcast(mesh: Mesh, flat: Tensor, over: MeshAxes) -> None:
    """Gives every rank the first one's values."""
    group = mesh.group(over)
    if group is not None and flat.numel():
        if meter.users and group.rank() < group.size() - 1:
            _count_in_ring(mesh, over, flat.nbytes)
        work = dist.broadcast(flat.view(torch.uint8), group=group, group_src=0, async_op=True)
        Transfer(mesh, [work], "a broadcast").wait()
