"""Each token's cross-entropy, from one tile of the logits at a time. Backward computes each tile again.

A tile is some tokens by some columns of the vocabulary. Backward finishes one range of columns before the next, so each
row of the head's gradient is written once, straight into `main_grad`. Chunks of whole rows, as `F.linear_cross_entropy`
takes them, would pass over that whole gradient once for each chunk, and hold a second copy of it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_shard.engine.hooks.links import destination_of_input
from lightning_shard.engine.params.saved_weights import saving_notes
from lightning_shard.kernels.accumulate import accumulate
from lightning_shard.kernels.cpu_matmul import half_matmul
from lightning_shard.kernels.linear_grad import add_weight_grad

# Tokens and columns. A CPU is fastest with a tile that stays in its cache, and a GPU with few, large kernels.
HOST_TILE = (1024, 1024)
DEVICE_TILE = (8192, 4096)
_FEWEST_COLUMN_RANGES = 16
_planned_device: ContextVar[str | None] = ContextVar("planned_device", default=None)

# Makes logits from the products, element by element: a soft cap, a scale, or the sum of a head and its adapter.
Formula = Callable[[Sequence[Tensor]], Tensor]


class Product(NamedTuple):
    """A call of `F.linear` that has not been carried out."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype  # in which it is computed
    fusion: Any = None  # the layer's, if its gradient may go straight into `main_grad`

    def part(self, columns: slice) -> tuple[Tensor, Tensor | None]:
        return self.weight[columns].to(self.dtype), None if self.bias is None else self.bias[columns].to(self.dtype)


def token_losses(products: Sequence[Product], formula: Formula, targets: Tensor) -> Tensor:
    """For inputs of two dimensions, and one valid target for each row. The result is fp32 or wider."""
    tensors = [tensor for each in products for tensor in (each.x.to(each.dtype), each.weight, each.bias)]
    with saving_notes():
        return _TokenLosses.apply(*tensors, targets, formula, products[0].fusion)


@contextlib.contextmanager
def planned_for(device_type: str) -> Iterator[None]:
    """While the planner records a step. It needs only the bytes, so one tile of that device's size stands for all."""
    token = _planned_device.set(device_type)
    try:
        yield
    finally:
        _planned_device.reset(token)


def _tiling(x: Tensor, vocabulary: int) -> tuple[list[slice], list[slice]]:
    planned = _planned_device.get()
    height, width = HOST_TILE if (planned or x.device.type) == "cpu" else DEVICE_TILE
    width = min(width, 64 * -(-vocabulary // (64 * _FEWEST_COLUMN_RANGES)))
    rows = [slice(start, start + height) for start in range(0, len(x), height)]
    columns = [slice(start, start + width) for start in range(0, vocabulary, width)]
    return (rows[:1], columns[:1]) if planned else (rows, columns)


def _as_products(tensors: Sequence[Any]) -> list[Product]:
    triples = (tensors[start : start + 3] for start in range(0, len(tensors), 3))
    return [Product(x, weight, bias, x.dtype) for x, weight, bias in triples]


def _tile(products: list[Product], parts: list[tuple[Tensor, Tensor | None]], rows: slice) -> list[Tensor]:
    return [half_matmul(each.x[rows], weight.t(), bias) for each, (weight, bias) in zip(products, parts, strict=True)]


def _targets_in(logits: Tensor, targets: Tensor, columns: slice) -> tuple[Tensor, Tensor]:
    """For each row of a tile: a valid column, and whether that is its target."""
    shifted = targets - columns.start
    index = shifted.clamp(0, logits.size(1) - 1)
    return index, index == shifted


class _TokenLosses(torch.autograd.Function):
    """It takes the input, weight and bias of each product, and then the targets, the formula and the fusion."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *tensors, targets, ctx.formula, ctx.fusion = args
        products, targets = _as_products(tensors), targets[:, None]
        x, vocabulary = products[0].x, len(products[0].weight)
        wide = torch.promote_types(x.dtype, torch.float32)
        # The lookup fails for a target outside the vocabulary, as the stock loss does, with no read of the device.
        picked = x.new_zeros((vocabulary, 1), dtype=wide).gather(0, targets)
        log_sums = torch.full_like(picked, -torch.inf)
        ctx.rows, ctx.columns = _tiling(x, vocabulary)
        with torch.autocast(x.device.type, enabled=False):
            for columns in ctx.columns:
                parts = [each.part(columns) for each in products]
                for rows in ctx.rows:
                    logits = ctx.formula(_tile(products, parts, rows)).to(wide)
                    index, is_target = _targets_in(logits, targets[rows], columns)
                    picked[rows] += logits.gather(1, index).where(is_target, 0)
                    log_sums[rows] = log_sums[rows].logaddexp(logits.logsumexp(1, keepdim=True))
                    del logits
        ctx.save_for_backward(*tensors, targets, log_sums)
        return (log_sums - picked).squeeze(1)

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError("A chunked loss has no second derivative. For create_graph=True, use the whole logits.")
        *tensors, targets, log_sums = ctx.saved_tensors
        products, wide = _as_products(tensors), log_sums.dtype
        sums = [_Gradients(ctx, 3 * number, each, wide) for number, each in enumerate(products)]
        with torch.autocast(targets.device.type, enabled=False):
            for columns in ctx.columns:
                parts = [each.part(columns) for each in products]
                for rows in ctx.rows:
                    tiles = [tile.requires_grad_() for tile in _tile(products, parts, rows)]
                    with torch.enable_grad():
                        logits = ctx.formula(tiles)
                    index, is_target = _targets_in(logits, targets[rows], columns)
                    dlogits = (logits - log_sums[rows]).exp_().scatter_add_(1, index, -is_target.to(wide))
                    dtiles = torch.autograd.grad(logits, tiles, dlogits.mul_(dlosses[rows, None]).to(logits.dtype))
                    del tiles, logits, dlogits
                    for each, (weight, _), dtile in zip(sums, parts, dtiles, strict=True):
                        each.add(rows, columns, weight, dtile)
                    del dtiles, dtile
                for each in sums:
                    each.finish(columns)
        return *(grad for each in sums for grad in each.for_autograd()), None, None, None


class _Gradients:
    """Those of one product, summed over the tiles in a wide dtype."""

    def __init__(self, ctx: Any, position: int, product: Product, wide: torch.dtype) -> None:
        self._product = product
        self._wide = wide
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[position : position + 3]
        self._dx = torch.zeros_like(product.x, dtype=wide) if wants_x else None
        self._dbias = torch.zeros_like(product.bias, dtype=wide) if wants_bias else None  # type: ignore[arg-type]
        self._dweight: Tensor | None = None
        self._of_columns: Tensor | None = None  # the weight's gradient for the columns under way
        self._place: tuple[Tensor, bool] | None = None  # where that goes, and whether it overwrites
        if wants_weight and position == 0 and ctx.fusion is not None:
            self._place = ctx.fusion.target(ctx.fusion.weight, destination_of_input(ctx, 1))
        if wants_weight and self._place is None:
            self._dweight = torch.empty_like(product.weight)
            self._place = self._dweight, True

    def add(self, rows: slice, columns: slice, weight: Tensor, dtile: Tensor) -> None:
        if self._dx is not None:
            add_weight_grad(weight, dtile.t(), self._dx[rows], overwrite=False)  # dx += dtile @ weight
        if self._dbias is not None:
            self._dbias[columns] += dtile.sum(0, dtype=self._wide)
        if self._place is not None:
            if self._of_columns is None:
                self._of_columns = torch.zeros_like(weight, dtype=self._wide)
            add_weight_grad(self._product.x[rows], dtile, self._of_columns, overwrite=False)

    def finish(self, columns: slice) -> None:
        if self._place is not None and self._of_columns is not None:
            accumulate(self._place[0][columns], self._of_columns, overwrite=self._place[1])
        self._of_columns = None

    def for_autograd(self) -> tuple[Tensor | None, ...]:
        return self._dx, self._dweight, self._dbias
