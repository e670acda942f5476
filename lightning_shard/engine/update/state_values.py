"""What user code finds in `optimizer.state` of an element-wise optimizer: sharded tensors of the parameter's shape.

The engine works on their pieces. A read gathers one tensor, and a write needs all ranks.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.params.weights import Weights
from lightning_shard.engine.tensor.sharded_tensor import VALUES, ShardedTensor
from lightning_shard.engine.tensor.values import Values
from lightning_shard.errors import RanksDiverged

_STATE = "state"


class StateValues(Values):
    can_export = False
    gives_plain_views = False

    def __init__(self, table: StateTable, sharded: ShardedParam, key: str, piece: Tensor, label: str) -> None:
        """`label` is what all ranks know it by."""
        super().__init__(f"the optimizer's {key} of {sharded.name}", object())
        self.sharded = sharded
        self.piece = piece
        self.label = label
        self._table = table

    def covers(self, view: Tensor) -> bool:
        return (view.shape, view.stride()) == (self.sharded.global_shape, self.sharded.global_strides)

    def read(self) -> Tensor:
        return self._table.read(self)

    def begin_write(self, overwrites: bool) -> Tensor:
        return self.piece.new_empty(math.prod(self.sharded.global_shape)) if overwrites else self.read()

    def end_write(self, flat: Tensor) -> None:
        sharded, weights = self.sharded, self._table.weights
        weights.channel.before_edit(self.name, self.label)
        with weights.changing([sharded.bucket]):
            whole = flat.as_strided(sharded.global_shape, sharded.global_strides)
            self.piece.copy_(sharded.piece_of_local(sharded.local_part(whole)))

    def assign(self, tensor: Tensor, value: Tensor) -> bool:
        tensor.copy_(value)
        return True

    def export(self) -> Tensor:
        raise RuntimeError(
            f"No rank has the memory of {self.name}, which is sharded. Use its `.clone()`, and `copy_` to change it."
        )


class StateTable:
    """The sharded state tensors of one model's optimizers."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self._known: weakref.WeakValueDictionary[str, StateValues] = weakref.WeakValueDictionary()
        self._made: Counter[str] = Counter()
        self._wanted: str | None = None
        weights.channel.handlers[Request.READ_STATE] = self._all_gather
        weights.channel.offers[_STATE] = self._offer

    def tensor(self, sharded: ShardedParam, key: str, piece: Tensor) -> Tensor:
        """The whole tensor of which this is the rank's piece. All ranks make each one."""
        name = f"{sharded.name} {key}"
        self._made[name] += 1
        values = StateValues(self, sharded, key, piece, f"{name} {self._made[name]}")
        self._known[values.label] = values
        return ShardedTensor.on(values, sharded.global_shape, sharded.global_strides, piece.dtype, piece.device)

    def read(self, values: StateValues) -> Tensor:
        sharded, channel = values.sharded, self.weights.channel
        self._wanted = values.label
        try:
            # A part of a tensor-parallel tensor is of no use, so that one is not fetched.
            request = channel.request if sharded.tensor_parallel else channel.try_request
            answer = request(Request.READ_STATE, 0, values.name, values.label)
        finally:
            self._wanted = None
        if answer is not None:
            return answer.result[values.label].to(values.piece.device)
        name, version = (_STATE, values.label), sharded.bucket.version
        return self.weights.reader.fetch(name, version, sharded.piece_bounds, values.piece.dtype).to(
            values.piece.device
        )

    def _all_gather(self, _: int) -> dict[str, Tensor]:
        """Collective."""
        mesh, whole = self.weights.mesh, {}
        labels = sorted(filter(None, set(mesh.control.all_gather_object(self._wanted))))
        found = [self._known.get(label) for label in labels]
        if mesh.control.union([None in found], [1])[0]:
            raise RanksDiverged("One rank reads optimizer state that another has dropped. To keep state, clone it.")
        for values in filter(None, found):
            sharded = values.sharded
            with torch.inference_mode(False):
                flat = torch.empty(sharded.numel, dtype=values.piece.dtype, device=mesh.device)
                flat[sharded.piece.start : sharded.piece.stop].copy_(values.piece)
                collectives.all_gather(mesh, collectives.Shards.of_bytes(flat, sharded.piece_bounds, mesh.shard)).wait()
                full = sharded.full_value(sharded.shaped(flat))
            whole[values.label] = full.as_strided((full.numel(),), (1,))
        return whole

    def _offer(self, label: str) -> Any:
        values = self._known[label]
        return self.weights.reader.offer(values.sharded.bucket, lambda _: values.piece)


def piece_of(sharded: ShardedParam, key: str, value: Tensor) -> Tensor:
    """An optimizer's state as this rank's piece. The user may have put any tensor of the parameter's shape there."""
    values = getattr(value, VALUES, None)
    if isinstance(values, StateValues) and values.sharded is sharded and values.covers(value):
        return values.piece
    if value.shape == sharded.global_shape:
        return sharded.piece_of_local(sharded.local_part(value.clone() if values else value))
    if value.shape != (len(sharded.piece),):
        raise ValueError(
            f"The optimizer's {key} for {sharded.name} has the shape {tuple(value.shape)}. Give it the parameter's "
            f"shape, {sharded.global_shape}."
        )
    return value
