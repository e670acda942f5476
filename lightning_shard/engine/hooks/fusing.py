"""What the fused layers share: when a layer may add its gradient straight into `main_grad`, and when that pays.

A fused layer saves one pass over its weight's gradient, but costs the host a Python `autograd.Function`. So by default
only layers are fused whose products keep the device busy for longer than that call takes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_shard._compat import torch_private
from lightning_shard.engine.grads.backward import OWN_HOOKS, Backward
from lightning_shard.engine.params.bucket import ShardedParam, sharded_param_of
from lightning_shard.engine.plan.half_copies import EMBEDDING, LINEAR, TRANSPOSED_LINEAR, origin_of

FUSABLE = (LINEAR, TRANSPOSED_LINEAR, EMBEDDING)


class Threshold(NamedTuple):
    weights: int  # a layer with fewer is left alone
    products: int  # a call is fused from this many weights times rows of input


# A call costs the host about 50 microseconds, in which an H100 multiplies some 2**32 weights by a row, forward and
# backward. The device's figures follow from that, and have not been tuned on one.
HOST_THRESHOLD = Threshold(2**14, 2**21)
DEVICE_THRESHOLD = Threshold(2**20, 2**33)
_ALWAYS = Threshold(0, 0)


class Fusion:
    """One layer's."""

    def __init__(self, weight: ShardedParam, backward: Backward, least_products: int, is_transposed: bool) -> None:
        self.weight = weight
        self.least_input = least_products / max(weight.numel, 1)  # in rows
        self.is_transposed = is_transposed
        # A layer that has been trained with a mode or a patch stays unfused: a recomputation must save the tensors
        # that the forward pass did, also when those have ended by then.
        self.was_customised = weight.given_class.__torch_function__ is not torch_private.no_torch_function
        self._backward = backward

    def applies(self, x: Any) -> bool:
        is_plain = type(x) is Tensor and x.layout is torch.strided and not x.is_nested
        return is_plain and x.ndim > 0 and x.numel() > 0 and x.is_floating_point() and not self.was_customised

    def obstacle(self) -> str | None:
        """What keeps every call of the layer unfused now, if anything does."""
        if self.was_customised:
            return "a patch, a torch function mode or a tensor subclass changes its forward"
        if not torch_private.is_trained_with_hooks(self.weight.param, OWN_HOOKS):
            return "its weight is frozen, or has a gradient hook"
        return None

    def target(self, sharded: ShardedParam | None, destination: str) -> tuple[Tensor, bool] | None:
        """Where to add the gradient, and whether to overwrite what is there.

        None if anyone else is to see the gradient: a hook, `autograd.grad`, or a second derivative.
        """
        if sharded is None or destination != "accumulated" or torch.is_grad_enabled():
            return None
        is_released = sharded_param_of(sharded.param) is not sharded
        if is_released or not torch_private.is_trained_with_hooks(sharded.param, OWN_HOOKS):
            return None
        return self._backward.target(sharded)


def fusion_for(layer: nn.Module, weight: ShardedParam, backward: Backward) -> Fusion | None:
    chosen, origin = weight.bucket.context.settings.fuse_grad_accumulation, origin_of(type(layer).forward)
    if not chosen or origin not in FUSABLE or obstacle(weight, by_size=chosen == "auto") is not None:
        return None
    return Fusion(weight, backward, _threshold(weight, chosen == "auto").products, origin == TRANSPOSED_LINEAR)


def obstacle(weight: ShardedParam, by_size: bool) -> str | None:
    """Why a stock layer with this weight is never fused, if it is not."""
    if len(weight.shape) != 2 or not weight.given_dtype.is_floating_point or weight.is_dtensor:
        return "its weight is tensor-parallel, or is not a floating-point matrix"
    least = _threshold(weight, by_size).weights
    return f"too small to gain by it, with fewer than {least:,} weights" if weight.numel < least else None


def _threshold(weight: ShardedParam, by_size: bool) -> Threshold:
    if not by_size:
        return _ALWAYS
    return HOST_THRESHOLD if weight.bucket.mesh.device.type == "cpu" else DEVICE_THRESHOLD
