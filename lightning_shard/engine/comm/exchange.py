"""Activations that travel between a few ranks, in the middle of a model.

Those ranks take the same way through the model, so they need no round. To the rest of the engine an exchange is a
collective of the user's: replay makes way for it, and the watchdog reports a rank that does not come.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_shard._compat.distributed_private import store_prefix
from lightning_shard.engine.comm.mesh import Mesh
from lightning_shard.engine.comm.network import Network
from lightning_shard.engine.comm.profiling import meter

# Held weakly, so that `destroy_process_group` can free them.
_GROUPS: weakref.WeakKeyDictionary[Network, weakref.WeakValueDictionary[str, Any]] = weakref.WeakKeyDictionary()


class Exchange:
    """A rank's view of its group. This class sends nothing, which serves a lone rank and the planner."""

    def __init__(self, size: int = 1, rank: int = 0) -> None:
        self.size = size
        self.rank = rank

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends each rank so many of the rows, in order, and returns those that came. Gradients go the other way."""
        return rows if self.size == 1 else _AllToAll.apply(rows, self, list(sent), list(received))

    def swap_counts(self, counts: Tensor) -> Tensor:
        """Row `r` of the integers goes to rank `r`."""
        return counts

    def totals(self, leaving: Tensor, arriving: Tensor, rows: int) -> tuple[list[int], list[int]]:
        """The sums of the counts for each rank. Without values, the rows are taken to be spread evenly."""
        even = [rows // self.size + (rank < rows % self.size) for rank in range(self.size)]
        return even, even

    def transport(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return rows.new_empty((sum(received), *rows.shape[1:]))


class RankExchange(Exchange):
    def __init__(self, mesh: Mesh, parts: list[list[int]]) -> None:
        """`parts` are the groups of all ranks. Collective."""
        self._network = network = mesh.network
        own = next(part for part in parts if network.rank in part)
        super().__init__(len(own), own.index(network.rank))
        known = _GROUPS.setdefault(network, weakref.WeakValueDictionary())
        if self.size > 1 and str(parts) not in known:
            with store_prefix(network.notes.prefix):
                known[str(parts)] = dist.new_subgroups_by_enumeration(parts, network.timeout)[0]
        self._is_remote = [network.node_of[rank] != network.node_of[network.rank] for rank in own]
        self._known = known
        self._key = str(parts)

    def swap_counts(self, counts: Tensor) -> Tensor:
        return self.transport(counts.contiguous(), [1] * self.size, [1] * self.size)

    def totals(self, leaving: Tensor, arriving: Tensor, rows: int) -> tuple[list[int], list[int]]:
        """It reads the device, since an all-to-all needs its sizes on the host."""
        sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
        return sent, received

    def transport(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = super().transport(rows, sent, received)
        for peer, part in enumerate(rows.split(sent) if meter.users else ()):
            meter.count_sent(part.nbytes * (peer != self.rank), self._is_remote[peer])
        with self._network.explaining():
            dist.all_to_all_single(result, rows, received, sent, self._known[self._key])
        return result


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange, sent: list[int], received: list[int]) -> Tensor:
        ctx.way_back = exchange, received, sent
        return exchange.transport(rows.contiguous(), sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None
