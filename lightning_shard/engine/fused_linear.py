"""Lets linear layers add their weight gradients straight into `main_grad`, with no gradient tensor in between."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor

from lightning_shard.engine import torch_private
from lightning_shard.engine.backward import OWN_HOOKS
from lightning_shard.engine.member import Member, member_of
from lightning_shard.kernels.linear_grad import add_bias_grad, add_weight_grad, gains_from_fp32, half_matmul


def fuse_linear_layers(root: nn.Module) -> list[nn.Module]:
    """Gives a `forward` of ours to each layer whose own is the stock one, and returns those layers."""
    fused = [
        module
        for module in root.modules()
        if "forward" not in vars(module) and (type(module).forward is nn.Linear.forward or _is_conv1d(module))
    ]
    for module in fused:
        module.forward = MethodType(forward, module)
    return fused


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer with a transposed weight."""
    function = type(module).forward
    origin = getattr(function, "__module__", None), getattr(function, "__qualname__", None)
    return origin == ("transformers.pytorch_utils", "Conv1D.forward")


def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    # The name matters: a pickle of the layer looks the method up by it, and so gets the stock one.
    stock: Callable[..., Tensor] = type(self).forward
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or len(args) != 1:
        return stock(self, *args, **kwargs)
    x, weight = args[0], self._parameters.get("weight")
    member = member_of(weight)
    if member is None or not _can_fuse(x, weight):
        return stock(self, x)
    device_type = x.device.type
    if torch.is_autocast_enabled(device_type) and torch.float64 not in (x.dtype, weight.dtype):
        x = x.to(torch.get_autocast_dtype(device_type))
    elif x.dtype != weight.dtype:
        return stock(self, x)
    if not (weight.requires_grad and torch.is_grad_enabled()):
        if not gains_from_fp32(x, weight):
            return stock(self, x)
        weight = weight.detach()  # nothing to fuse, but the products are faster here
    bias = self.bias
    # Reshaping happens out here, since a view made inside a Function may not be edited in place.
    rows = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias, member, stock is not nn.Linear.forward)
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], rows.shape[1])


def _can_fuse(x: Any, weight: Tensor) -> bool:
    if type(x) is not Tensor or x.is_nested or x.layout != torch.strided or not x.is_floating_point():
        return False
    plain = weight.is_floating_point() and weight.ndim == 2 and not isinstance(weight, DTensor)
    if not plain or torch_private.in_function_transform() or torch.jit.is_tracing():
        return False
    return x.ndim > 0 and x.numel() > 0 and forward_ad.unpack_dual(x).tangent is None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, member: Member, transposed: bool) -> Tensor:
        ctx.members, ctx.transposed = (member, member_of(bias)), transposed
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        weight = weight.to(x.dtype)
        return half_matmul(x, weight if transposed else weight.t(), None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        weight = weight.t() if ctx.transposed else weight
        dx = half_matmul(dout, weight.to(dout.dtype)) if ctx.needs_input_grad[0] else None
        dtype = weight.dtype
        del weight  # at stage 3 its memory may be wanted for the next unit
        dweight = dbias = None
        if _goes_to_main_grad(ctx, 1):
            target, overwrite = _target(ctx.members[0])
            add_weight_grad(x, dout, target.t() if ctx.transposed else target, overwrite=overwrite)
        elif _fate(ctx, 1) != "unwanted":
            dweight = (x.t().mm(dout) if ctx.transposed else dout.t().mm(x)).to(dtype)
        if _goes_to_main_grad(ctx, 2):
            target, overwrite = _target(ctx.members[1])
            add_bias_grad(dout, target, overwrite=overwrite)
        elif _fate(ctx, 2) != "unwanted":
            dbias = dout.sum(0).to(dtype)
        return dx, dweight, dbias, None, None


def _fate(ctx: Any, position: int) -> str:
    if not ctx.needs_input_grad[position]:
        return "unwanted"
    return torch_private.fate_of_gradient(ctx.next_functions[position][0])


def _goes_to_main_grad(ctx: Any, position: int) -> bool:
    """Not if anyone else is to see the gradient: a hook, `autograd.grad`, or a second derivative."""
    member = ctx.members[position - 1]
    if member is None or torch.is_grad_enabled():
        return False
    unobserved = torch_private.gradient_hook_count(member.param) == OWN_HOOKS
    return (
        unobserved
        and member_of(member.param) is not None
        and member.param.requires_grad
        and _fate(ctx, position) == "accumulated"
    )


def _target(member: Member) -> tuple[Tensor, bool]:
    member.engine.backward.notice()
    assert member.gradient is not None
    return member.engine.reducer.target(member.gradient)
