"""What is known about a parameter before it is sharded: its shapes and dtype, and how to cut values of its shape."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from lightning_shard._compat import torch_private
from lightning_shard.meta_init.tracking import class_of_parameter
from lightning_shard.values import Index, read_box


class ParamInfo:
    """With tensor parallelism, `shape` is that of this rank's part, which begins at `corner` of `global_shape`."""

    def __init__(self, name: str, param: Tensor, unit: int | None = None) -> None:
        self.name = name
        self.param = param
        self.unit = unit  # at stage 3; None if the parameter stays whole on every rank
        self.copy_dtype = param.dtype  # of the copy that the model computes with
        self.is_wrapped = unit is not None  # whether it becomes a sharded tensor
        self.is_expert_stack = False  # see Note [Experts]
        self.allows_half = False  # whether it is one of the large weights that a half dtype may hold
        self.given_dtype = param.dtype
        self.given_class = class_of_parameter(param)
        twin = torch.empty_like(torch_private.local_tensor(param), device="meta")
        self.global_shape = tuple(param.shape)
        self.shape = tuple(twin.shape)
        self.strides = twin.stride()
        self.numel = twin.numel()
        self.corner, self.slot_size = _corner_and_largest_part(param)
        self.is_dtensor = isinstance(param, DTensor)
        self.tensor_parallel = isinstance(param, DTensor) and any(p.is_shard() for p in param.placements)

    @property
    def global_strides(self) -> tuple[int, ...]:
        """Those of `full_value`."""
        return torch.empty(self.global_shape, device="meta").stride() if self.tensor_parallel else self.strides

    def local_part(self, value: Tensor) -> Tensor:
        """This tensor-parallel rank's part of a value of the global shape."""
        if not isinstance(value, DTensor):
            return read_box(value, self.corner, self.shape).detach()
        if isinstance(self.param, DTensor):
            return cast(DTensor, value.detach()).redistribute(placements=self.param.placements).to_local()
        return cast(DTensor, value.detach()).full_tensor()

    def full_value(self, local: Tensor) -> Tensor:
        """The value of the global shape. Collective over the tensor-parallel group."""
        if not self.tensor_parallel:
            return local
        assert isinstance(self.param, DTensor)
        return torch_private.with_local_tensor(self.param, local.detach()).full_tensor().contiguous()

    def flatten(self, local: Tensor) -> Tensor:
        """The elements of a local value in the parameter's memory order: a view, unless its strides differ."""
        if local.stride() != self.strides:
            local = local.new_empty_strided(self.shape, self.strides).copy_(local)
        return local.as_strided((self.numel,), (1,))

    def boxes_of(self, run: range, values: Tensor) -> list[tuple[Index, Tensor]]:
        """Cuts `values`, a `run` of the flat elements, into views, each with its corner in `global_shape`."""
        order = sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])
        back = [order.index(dim) for dim in range(len(order))]
        boxes, done = [], 0
        for corner, size in boxes_of_run(tuple(self.shape[dim] for dim in order), run.start, run.stop):
            view = values[done : done + math.prod(size)].view(size).permute(back)
            boxes.append((tuple(corner[at] + base for at, base in zip(back, self.corner, strict=True)), view))
            done += view.numel()
        return boxes


def _corner_and_largest_part(param: Tensor) -> tuple[Index, int]:
    """Every tensor-parallel rank makes room for the largest part, so that all have the same buckets."""
    corner, largest = [0] * param.ndim, list(param.shape)
    if isinstance(param, DTensor) and isinstance(placement := param.placements[0], Shard):
        length, mesh = param.shape[placement.dim], param.device_mesh
        largest[placement.dim] = -(-length // mesh.size())
        corner[placement.dim] = min(length, largest[placement.dim] * mesh.get_local_rank())
    return tuple(corner), math.prod(largest)


def boxes_of_run(shape: Index, start: int, stop: int) -> Iterator[tuple[Index, Index]]:
    """The corner and size of each box, in row-major order: a part of a row, whole rows, and a part of a row."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, row_size)
        rows = 0 if within else (stop - start) // row_size
        if rows:
            yield (row, *[0] * (len(shape) - 1)), (rows, *shape[1:])
            start += rows * row_size
        else:
            end = min(row_size, within + stop - start)
            for corner, size in boxes_of_run(shape[1:], within, end):
                yield (row, *corner), (1, *size)
            start += end - within
