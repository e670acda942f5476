"""Layers that allocate and save what the engine's fused layers and quantised ones do, and compute nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_shard.engine.hooks.fusing import Threshold
from lightning_shard.engine.plan.components import elements_of
from lightning_shard.logits.deferred import HeadInput

# Told the parameter whose gradient goes straight into `main_grad`.
OnFused = Callable[[Tensor], None]
_BLOCK = 64  # 4-bit weights that share an fp32 scale
_COUNT = "_lightning_shard_count"


def fused_linear(layer: Any, threshold: Threshold, scale: float, on_fused: OnFused, x: Tensor) -> Tensor:
    """Whether a call is fused goes by its rows, times `scale`."""
    if isinstance(x, HeadInput):
        x.fusion = _HeadFusion(layer.weight, on_fused)
        return type(layer).forward(layer, x)
    weight, rows = layer.weight, scale * x.numel() / max(x.size(-1), 1)
    if not (torch.is_grad_enabled() and weight.requires_grad) or rows * weight.numel() < threshold.products:
        return type(layer).forward(layer, x)
    width = weight.size(0 if isinstance(layer, nn.Linear) else 1)
    return _Fused.apply(_as_autocast_would(x), weight, layer.bias, width, on_fused)


class _HeadFusion(NamedTuple):
    """A chunked loss writes its gradient to the fake weight, which takes no new memory."""

    weight: Tensor
    on_fused: OnFused
    was_customised: bool = False

    def target(self, *_: Any) -> tuple[Tensor, bool]:
        self.on_fused(self.weight)
        return self.weight.data, True


def embedding(layer: Any, dtype: torch.dtype, fuses: bool, scale: float, on_fused: OnFused, ids: Tensor) -> Tensor:
    """`dtype` is that in which the weight was given."""
    weight = layer.weight
    if fuses and torch.is_grad_enabled() and weight.requires_grad and scale * ids.numel() <= len(weight):
        return _Fused.apply(ids, weight, None, weight.size(1), on_fused).to(dtype)
    return type(layer).forward(layer, ids).to(dtype)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, width: int, on_fused: OnFused) -> Tensor:
        ctx.weight, ctx.bias, ctx.on_fused = weight, bias, on_fused
        ctx.save_for_backward(x)
        if x.is_floating_point():
            return weight.new_empty((*x.shape[:-1], width), dtype=x.dtype)
        return weight.new_empty((*x.shape, width))

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x,) = ctx.saved_tensors
        # Any operation on the weight counts as a use of it. An embedding's backward has none.
        dx = ctx.weight.new_empty(x.shape, dtype=x.dtype) if ctx.needs_input_grad[0] else None
        dout = dout.reshape(-1, dout.size(-1))
        for param in (ctx.weight, ctx.bias):
            if param is not None and param.requires_grad:
                ctx.on_fused(param)
        return dx, None, None, None, None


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
    return _Dequantising.apply(_as_autocast_would(x), layer.weight, layer.out_features).to(x.dtype)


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


def _as_autocast_would(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x
