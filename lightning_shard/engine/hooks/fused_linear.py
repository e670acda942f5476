"""Lets linear layers add their weight gradients straight into `main_grad`, with no gradient tensor in between."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from lightning_shard.engine.hooks.fusing import Fusion
from lightning_shard.engine.hooks.links import destination_of_input
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.kernels.cpu_matmul import gains_from_fp32, half_matmul
from lightning_shard.kernels.linear_grad import add_bias_grad, add_weight_grad


def try_fused(fusion: Fusion, x: Any, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """`weight` is a plain tensor. None if the stock forward is to be used."""
    if not fusion.applies(x):
        return None
    rows, device_type, transposed = x.numel() // x.shape[-1], x.device.type, fusion.is_transposed
    if forward_ad.unpack_dual(x).tangent is not None:
        return None
    if torch.is_autocast_enabled(device_type) and torch.float64 not in (x.dtype, weight.dtype):
        x = _as(x, torch.get_autocast_dtype(device_type))
    elif x.dtype != weight.dtype:
        return None
    trained = torch.is_grad_enabled() and weight.requires_grad
    if not (trained and rows >= fusion.least_input):
        if not gains_from_fp32(x, weight):
            return None
        if not trained:
            # Nothing to fuse, but the products are faster. The weight is saved as the stock forward would save it.
            weight, transposed = weight.detach() if transposed else weight.detach().t(), True
    if x.ndim != 2:
        return _Linear.apply(x, weight, bias, fusion, transposed)
    # The stock forward saves a 2-D input. Ours must differ from that: if a checkpoint recomputes this call unfused,
    # torch's check of the shapes then raises, where it would take a square weight's transpose for the weight.
    return _Linear.apply(x[None], weight, bias, fusion, transposed).squeeze(0)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)` takes ten times as long to find that there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch's `linear`, in the dtype of `x`."""
    weight, bias = _as(weight, x.dtype), None if bias is None else _as(bias, x.dtype)
    if gains_from_fp32(x, weight):
        return half_matmul(x.reshape(-1, x.shape[-1]), weight.t(), bias).view(*x.shape[:-1], -1)
    return nn.functional.linear(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, fusion: Fusion, transposed: bool) -> Tensor:
        ctx.fusion = fusion
        ctx.bias = sharded_param_of(bias)
        ctx.transposed = transposed
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        output = _linear(x, weight.t() if transposed else weight, bias)
        return output.data  # it may be a view, and one that is made inside a Function may not be edited in place

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, weight), fusion = ctx.saved_tensors, ctx.fusion
        *leading, width = dout.shape
        dout, dx, dweight, dbias = dout.reshape(-1, width), None, None, None
        dtype = weight.dtype
        if ctx.needs_input_grad[0]:
            dx = half_matmul(dout, _as(weight.t() if ctx.transposed else weight, dout.dtype)).view(*leading, -1)
        del weight  # at stage 3 its memory may be wanted for the next unit
        if x is not None:
            x = x.reshape(dout.shape[0], -1)
        destination = destination_of_input(ctx, 1)
        if (place := fusion.target(fusion.weight, destination)) is not None:
            add_weight_grad(x, dout, place[0].t() if ctx.transposed else place[0], overwrite=place[1])
        elif destination != "unwanted":
            dweight = (x.t().mm(dout) if ctx.transposed else dout.t().mm(x)).to(dtype)
        destination = destination_of_input(ctx, 2)
        if (place := fusion.target(ctx.bias, destination)) is not None:
            add_bias_grad(dout, place[0], overwrite=place[1])
        elif destination != "unwanted":
            dbias = dout.sum(0)
        return dx, dweight, dbias, None, None
