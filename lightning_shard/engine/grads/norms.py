"""The norms of whole gradients. Every rank learns them in one all-reduce, and reads them without another.

The table has a row for each trained parameter, in the model's order. Each method takes a few operations for the whole
model: on a GPU, a few for each bucket would outlast the update.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from operator import and_, attrgetter

import torch
from torch import Tensor

from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.mesh import Mesh, MeshAxes
from lightning_shard.engine.grads.main_grad import GradBucket, Gradient, SumState
from lightning_shard.kernels.host import upload
from lightning_shard.kernels.norms import squared_norms

_REMEMBERED_SELECTIONS = 8  # several optimizers may take turns


class Selection:
    """Some gradients, in some order, sorted out once so that each later use costs nothing per gradient."""

    def __init__(self, gradients: Sequence[Gradient], table_size: int) -> None:
        self.gradients = gradients
        self.masks: dict[GradBucket, int] = defaultdict(int)
        for gradient in gradients:
            self.masks[gradient.bucket] |= gradient.bit
        rows = [gradient.row for gradient in gradients]
        self.has_repeats = len(set(rows)) < len(rows)
        self.rows = None if rows == list(range(table_size)) else rows  # None: the whole table, as it stands

    def lies_within(self, mask_name: str) -> bool:
        """Whether each gradient is in that mask of its bucket."""
        return list(map(and_, self.masks.values(), map(attrgetter(mask_name), self.masks))) == list(self.masks.values())

    def read(self, table: Tensor) -> Tensor:
        return table if self.rows is None else table.index_select(0, upload(self.rows, torch.int64, table.device))

    def written(self, table: Tensor, values: Tensor) -> Tensor:
        """The table with these rows replaced."""
        if self.rows is None:
            return values if values.dtype == table.dtype else values.to(table.dtype)
        return table.index_copy(0, upload(self.rows, torch.int64, table.device), values.to(table.dtype))

    def factors(self) -> Tensor:
        """Each gradient's bucket's factor, or the one that they all share. See Note [Scale factors]."""
        distinct = {id(bucket.factor): bucket.factor for bucket in self.masks}
        if len(distinct) == 1:
            return distinct.popitem()[1]
        place = {key: index for index, key in enumerate(distinct)}
        stacked = torch.stack(list(distinct.values()))
        return stacked[upload([place[id(each.bucket.factor)] for each in self.gradients], torch.int64, stacked.device)]


class NormTable:
    def __init__(self, mesh: Mesh, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.size = size
        self._mesh = mesh
        with torch.inference_mode(False):
            # Of each raw sum: its sum of squares, and a count that is nonzero if it holds inf or NaN.
            self._sums = torch.zeros(size, 2, dtype=dtype, device=device)
            self._unclipped = self._sums, self._sums.new_ones(())  # the sums and their factors before any edit
        self._overflows: Tensor | None = None  # fp16: nonzero if backward overflowed, whatever became of the gradient
        self._selections: dict[tuple[GradBucket, ...], tuple[Selection, list[int]]] = {}

    def select(self, gradients: Iterable[Gradient]) -> Selection:
        """For sums, in which the order does not matter and each gradient counts once."""
        return Selection(sorted(set(gradients), key=lambda gradient: gradient.row), self.size)

    def measure(self, buckets: list[GradBucket], note_overflows: bool) -> None:
        """The sums cover the whole mesh, and so does the skip flag that comes from them. Collective."""
        alike: dict[torch.dtype, list[GradBucket]] = defaultdict(list)
        for bucket in buckets:
            assert bucket.state is not SumState.OPEN
            if bucket.bucket.is_first_replica:
                alike[bucket.dtype].append(bucket)
        sums, device = None, self._mesh.device
        for group in alike.values():
            selection, places = self._of_buckets(group)
            if group[0].bucket.storage.on_host:
                rows = torch.cat([each.norms_of_host_shard() for each in group])[upload(places, torch.int64, device)]
            else:
                pieces = [*chain.from_iterable(map(attrgetter("pieces"), group))]
                rows = squared_norms(list(map(pieces.__getitem__, places)))
            if sums is None:
                sums = self._sums if selection.rows is None else torch.zeros_like(self._sums, device=device)
            sums = selection.written(sums, rows)
        sums = torch.zeros_like(self._sums, device=device) if sums is None else sums
        collectives.all_reduce(self._mesh, sums, MeshAxes.ALL).wait()
        sums = sums.to(self._sums.device)  # with offload the host waits here, and all shards have then arrived
        measured = self._of_buckets(buckets)[0]
        self._sums = measured.written(self._sums, measured.read(sums))
        if added_to := [bucket for bucket in buckets if bucket.has_new_terms]:
            selection = self._of_buckets(added_to)[0]
            rows, factors = selection.read(sums), selection.factors()
            if selection.rows is not None:
                factors = selection.written(self._unclipped[1].expand(self.size), factors.expand(len(rows)))
            self._unclipped = selection.written(self._unclipped[0], rows), factors
            if note_overflows:
                flags = selection.written(torch.zeros_like(sums), rows)[:, 1]
                self._overflows = flags if self._overflows is None else self._overflows + flags
        for bucket in buckets:
            bucket.state = SumState.MEASURED
            bucket.has_new_terms = False

    def absorb_factors(self, buckets: list[GradBucket]) -> None:
        """For buckets whose shards are about to be multiplied by their factors."""
        selection = self._of_buckets(buckets)[0]
        squares, flags = selection.read(self._sums).unbind(1)
        factors = selection.factors()
        scaled = torch.stack([squares * factors.square(), flags + ~factors.isfinite()], dim=1)
        self._sums = selection.written(self._sums, scaled)

    def norms(self, selection: Selection) -> Tensor:
        return selection.read(self._sums)[:, 0].sqrt().mul_(selection.factors()).abs_()

    def total_norm(self, selection: Selection) -> Tensor:
        return (selection.read(self._sums)[:, 0] * selection.factors().square()).sum().float().sqrt()

    def unclipped_norm(self, selection: Selection) -> Callable[[], Tensor]:
        """What computes it, whenever it is called. Most steps are never asked for theirs."""
        # It holds the rows and not the selection, through which it would keep a deleted model alive.
        (sums, factors), rows = self._unclipped, slice(None) if selection.rows is None else selection.rows
        return lambda: (sums[:, 0] * factors.square())[rows].sum().float().sqrt()

    def count_non_finite(self, selection: Selection) -> Tensor:
        """Nonzero if a gradient holds inf or NaN, or has been multiplied by one, which times zero is NaN."""
        return selection.read(self._sums)[:, 1].add(selection.factors(), alpha=0).sum(dtype=torch.float32)

    def take_overflows(self, selection: Selection) -> Tensor | None:
        """Nonzero if the last backward pass overflowed in these gradients. Each overflow is reported once."""
        if self._overflows is None:
            return None
        flags = selection.read(self._overflows)
        self._overflows = selection.written(self._overflows, torch.zeros_like(flags))
        return flags.sum().float()

    def forget_overflows(self) -> None:
        self._overflows = None

    def _of_buckets(self, buckets: list[GradBucket]) -> tuple[Selection, list[int]]:
        """All their gradients, and where each one's piece is among those of the buckets."""
        key = tuple(buckets)
        if key not in self._selections:
            if len(self._selections) == _REMEMBERED_SELECTIONS:
                self._selections.clear()
            selection = self.select(gradient for bucket in buckets for gradient in bucket.gradients)
            first = dict(zip(buckets, accumulate([len(each.gradients) for each in buckets], initial=0), strict=False))
            self._selections[key] = selection, [first[each.bucket] + each.position for each in selection.gradients]
        return self._selections[key]
