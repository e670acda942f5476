"""`optimizer.state_dict()` on one rank alone, as under DDP. It fetches the others' parts: see Note [Fetching]."""

from __future__ import annotations

import io
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat.torch_private import tree_map_only
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.comm.serving import Offer
from lightning_shard.engine.update import state as optimizer_state
from lightning_shard.engine.update.shard import OptimizerShard
from lightning_shard.engine.update.state import Table, in_order, is_filled, map_tables, own_pieces

OFFERED_AS = "optimizer"


def state_dict(shard: OptimizerShard) -> dict[str, Any]:
    """If all ranks ask together, they gather it on the device."""
    weights = shard.context.weights
    weights.require_intact()
    if shard.index is not None and weights.mesh.tensor_parallel_size == 1:
        answer = weights.channel.try_request(Request.SAVE_OPTIMIZER, shard.index, "the optimizer's state")
        if answer is None or not answer.unanimous:
            return _fetch(shard)
    return optimizer_state.collect(shard, "everywhere")


def offer(shard: OptimizerShard) -> Offer:
    def tables_as_bytes() -> Tensor:
        tables: list[Table] = []
        with shard.context.weights.reader.serving():
            map_tables(shard.stock_state_dict(), tables.append)
            own = tables if shard.whole_cut else [own_pieces(shard, table)[0] for table in tables]
            torch.save(tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), own), file := io.BytesIO())
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)

    return Offer(lambda: _version(shard), tables_as_bytes)


def _version(shard: OptimizerShard) -> int:
    return 2 * shard.state_changes + sum(bucket.version for bucket in shard.context.weights.buckets)


def _fetch(shard: OptimizerShard) -> dict[str, Any]:
    weights = shard.context.weights
    answers = [
        weights.channel.fetch(rank, (OFFERED_AS, shard.index), _version(shard))
        for (rank,) in weights.mesh.ranks[weights.mesh.replica]
    ]
    tables = zip(*(torch.load(io.BytesIO(each.numpy().data), weights_only=False) for each in answers), strict=True)
    return map_tables(shard.stock_state_dict(), lambda own: _join(shard, own, next(tables)))


def _join(shard: OptimizerShard, own: Table, tables: tuple[Table, ...]) -> Table:
    if shard.whole_cut:
        entries = [entry for table in reversed(tables) for entry in table.items()]
        return in_order(dict(entries) | {index: state for index, state in entries if is_filled(state)})
    joined = tables[0]
    for index, key, sharded in own_pieces(shard, own)[1]:
        joined[index][key] = sharded.shaped(torch.cat([table[index][key] for table in tables]))
    return joined
