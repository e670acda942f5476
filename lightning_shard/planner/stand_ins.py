"""Layers that allocate and save what quantised ones do, and compute nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard.engine.plan.components import elements_of

_BLOCK = 64  # 4-bit weights that share an fp32 scale
_COUNT = "_lightning_shard_count"


class QuantisedLinear(nn.Module):
    """A frozen linear layer with the bytes that bitsandbytes keeps for one, scales included."""

    def __init__(self, in_features: int, out_features: int, bits: int, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = in_features, out_features, bias
        count = in_features * out_features
        size = count // 2 + 4 * -(-count // _BLOCK) if bits == 4 else count + 4 * out_features
        self.weight = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)
        vars(self.weight)[_COUNT] = count

    def forward(self, x: Tensor) -> Tensor:
        return quantised_linear(self, x)


def parameters_in(param: Tensor) -> int:
    """4-bit weights are packed, and so have fewer elements than they stand for."""
    return vars(param).get(_COUNT) or elements_of(param)


def quantised_linear(layer: Any, x: Tensor) -> Tensor:
    cast = x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x
    return _Dequantising.apply(cast, layer.weight, layer.out_features).to(x.dtype)


class _Dequantising(torch.autograd.Function):
    """The weight is widened for each product, forward and backward, and nothing is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, width: int) -> Tensor:
        ctx.weight, ctx.width = weight, x.size(-1)
        return _product(x, weight, width)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _product(dout, ctx.weight, ctx.width), None, None


def _product(x: Tensor, weight: Tensor, width: int) -> Tensor:
    widened = weight.new_empty((x.size(-1), width), dtype=x.dtype)
    return widened.new_empty((*x.shape[:-1], width))
