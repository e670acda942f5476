"""A bucket's weights: the copy that the model computes with, and the exact values behind it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_shard.engine import collectives
from lightning_shard.engine.collectives import Transfer
from lightning_shard.engine.footprint import buffers_of
from lightning_shard.engine.layout import BucketLayout
from lightning_shard.engine.member import Member
from lightning_shard.engine.mesh import Mesh, Over
from lightning_shard.engine.pool import Pool
from lightning_shard.engine.settings import Settings
from lightning_shard.engine.values import StoredValue
from lightning_shard.kernels.edits import absorb_edits


@dataclass(frozen=True)
class Context:
    """What all of an engine's buckets share."""

    settings: Settings
    mesh: Mesh
    device_pool: Pool
    host_pool: Pool


class Bucket:
    """`weights` is whole, `weight_shard` is this rank's part of it, and `master` is that part's exact values.

    Any of them may be None (see `footprint.Buffers`). At stage 3, `weights` is there only while it is gathered.
    """

    def __init__(self, layout: BucketLayout, members: list[Member], context: Context) -> None:
        self.layout, self.kind, self.members, self.context = layout, layout.kind, members, context
        self.mesh = mesh = context.mesh
        self.own = layout.shard(mesh.shard)
        self.buffers = buffers_of(self.kind, context.settings)
        self.home = context.host_pool if self.buffers.on_host else context.device_pool
        # The ranks that hold the same shard. Tensor-parallel ranks are among them unless the parameters are split.
        self.copies = Over.REPLICAS if self.kind.tensor_parallel else Over.REPLICAS_AND_TENSOR_PARALLEL
        self.counted = mesh.is_first(self.copies)
        self.weights: Tensor | None = None
        self.weight_shard: Tensor | None = None
        self.master: Tensor | None = None
        self._pieces: dict[Tensor, dict[Member, Tensor]] = {}
        for member, slot in zip(members, layout.slots, strict=True):
            member.bucket, member.slot = self, slot
            member.piece = layout.piece(replace(slot, numel=member.numel), mesh.shard)

    @torch.no_grad()
    def fill(self, value_of: Callable[[Member], Tensor]) -> None:
        """Allocates, and starts every rank from the first one's values: only there is `value_of` called. Collective."""
        device_pool, shard_size = self.context.device_pool, self.layout.shard_size(self.mesh.shard)
        exact = device_pool.take(self.layout.size, self.kind.master_dtype).zero_()
        if self.mesh.is_first(self.holders):
            for member in self.members:
                member.view(exact).copy_(value_of(member))
        collectives.broadcast(self.mesh, exact, self.holders)
        if self.buffers.whole_weights:
            self.weights = device_pool.allocate(self.layout.size, self.kind.dtype).copy_(exact)
            self.weight_shard = self.weights[self.own]
        elif self.buffers.weight_shard:
            self.weight_shard = device_pool.allocate(shard_size, self.kind.dtype).copy_(exact[self.own])
        if self.buffers.master and (self.kind.trainable or self._loses_bits(exact[self.own])):
            self.master = self.home.allocate(shard_size, self.kind.master_dtype).copy_(exact[self.own])
        device_pool.give(exact)

    @property
    def holders(self) -> Over:
        """The ranks for which the whole bucket has the same values."""
        return Over.DATA_PARALLEL if self.kind.tensor_parallel else Over.ALL

    @property
    def exact(self) -> Tensor:
        """The shard that an optimizer updates."""
        exact = self.weight_shard if self.master is None else self.master
        assert exact is not None
        return exact

    def free(self) -> None:
        self.weights = self.weight_shard = self.master = None
        self._pieces.clear()

    def pieces_of(self, shard: Tensor, members: list[Member]) -> list[Tensor]:
        """Of `master` or `weight_shard`. The views are kept, as every step needs them."""
        if shard not in self._pieces:
            self._pieces[shard] = {member: member.piece_of(shard) for member in self.members}
        pieces = self._pieces[shard]
        return [pieces[member] for member in members]

    def gather_into(self, flat: Tensor) -> Transfer:
        flat[self.own].copy_(self.exact if self.weight_shard is None else self.weight_shard)
        return collectives.gather(self.mesh, flat, self.layout.bounds)

    def gather_whole(self, shard: Tensor) -> Tensor:
        """Every rank's `shard`, joined in a buffer that the caller gives back to the pool. Collective."""
        flat = self.context.device_pool.take(self.layout.size, shard.dtype)
        flat[self.own].copy_(shard)
        collectives.gather(self.mesh, flat, self.layout.bounds).wait()
        return flat

    def keep_gathered_edits(self) -> None:
        """Stage 3: what was written to the gathered weights outlives them."""
        assert self.weights is not None
        if self.weight_shard is None:
            _absorb(self.exact, self.weights[self.own])
        else:
            self.weight_shard.copy_(self.weights[self.own])

    def absorb_edits(self) -> None:
        if self.master is not None and self.weight_shard is not None:
            if self.buffers.on_host:
                staged = self.home.take(self.weight_shard.numel(), self.kind.dtype).copy_(self.weight_shard)
                _absorb(self.master, staged)
                self.home.give(staged)
            else:
                _absorb(self.master, self.weight_shard)

    def round_masters(self) -> None:
        if self.master is not None and self.weight_shard is not None:
            if self.buffers.on_host:
                staged = self.home.take(self.master.numel(), self.kind.dtype).copy_(self.master)
                self.weight_shard.copy_(staged)
                self.home.give(staged)
            else:
                self.weight_shard.copy_(self.master)

    @torch.no_grad()
    def current_shard(self, widen: bool = True) -> Tensor:
        """The exact shard as the user would see it now, with every kind of edit.

        With `widen` it has the master's dtype on every rank, also on one that keeps a half copy alone.
        """
        self.absorb_edits()
        shard = self.exact
        elsewhere = [(member, moved) for member in self.members if (moved := _memory_elsewhere(member)) is not None]
        if elsewhere or (widen and shard.dtype != self.kind.master_dtype):
            shard = shard.to(self.kind.master_dtype, copy=True)
        for member, memory in elsewhere:
            piece = member.piece_of_local(memory).to(shard.device)
            _absorb(member.piece_of(shard), piece, None if member.opened else self.kind.dtype)
        return shard

    @torch.no_grad()
    def write(self, member: Member, value: Tensor) -> None:
        """Gives a member exact values of its global shape. It is local, and reads no more than this rank holds."""
        if self.weights is not None or member.moved is not None or not isinstance(value, StoredValue):
            self.write_local(member, member.local_part(value), exact=True)
        elif self.master is None:
            piece = torch.empty(len(member.piece), dtype=value.dtype, device="cpu")
            self._write_piece(member, member.read_piece(value, piece), exact=True)
        else:
            piece = member.read_piece(value, member.piece_of(self.master))
            if self.weight_shard is not None:
                member.piece_of(self.weight_shard).copy_(piece)

    @torch.no_grad()
    def write_local(self, member: Member, local: Tensor, exact: bool) -> None:
        """Unless `exact`, it is an edit of the bucket: elements that equal their rounded masters leave those alone."""
        if exact and (moved := member.moved) is not None:
            moved.copy_(local)
            return
        if self.weights is not None:
            member.view(self.weights).copy_(local)
        self._write_piece(member, member.piece_of_local(local), exact)

    def _write_piece(self, member: Member, piece: Tensor, exact: bool) -> None:
        if self.master is None and self.buffers.master and self._loses_bits(piece):
            self.master = self.home.allocate(self.exact.numel(), self.kind.master_dtype).copy_(self.exact)
        if self.weight_shard is not None:
            member.piece_of(self.weight_shard).copy_(piece)
        if self.master is not None:
            if exact:
                member.piece_of(self.master).copy_(piece)
            else:
                _absorb(member.piece_of(self.master), piece.to(self.master.device), self.kind.dtype)

    def _loses_bits(self, values: Tensor) -> bool:
        return not torch.equal(values.to(self.kind.dtype).to(values.dtype), values)


def _memory_elsewhere(member: Member) -> Tensor | None:
    from_gathered = member.opened and member.moved is None
    return member.local_part(member.param) if from_gathered else member.moved


def _absorb(master: Tensor, weight: Tensor, rounded_to: torch.dtype | None = None) -> None:
    """`rounded_to` is the dtype of the model's copy, from which `weight` may have been cast, as by `module.float()`."""
    if rounded_to not in (None, weight.dtype):
        master.copy_(torch.where(weight == master.to(rounded_to), master, weight))
    elif weight.itemsize < master.itemsize == 4:
        absorb_edits(master, weight)
    else:
        master.copy_(weight)
