"""The `forward` of linear layers, convolutions and embeddings, which computes with the plain copy of the weight.

It gives what the stock forward gives on the sharded tensor, without the cost of dispatching in Python and of a cast. So
whenever anything is unusual, it just calls the stock forward.
"""

from __future__ import annotations

import contextlib
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F  # TorchScript looks for it here, by the name that torch uses

from lightning_shard._compat import torch_private
from lightning_shard._compat.subclass_private import outside_transforms
from lightning_shard.engine.grads.backward import Backward
from lightning_shard.engine.hooks import fused_embedding, fused_linear
from lightning_shard.engine.hooks.forwards import replace_forward, set_attributes
from lightning_shard.engine.hooks.fusing import Fusion, fusion_for
from lightning_shard.engine.hooks.links import link
from lightning_shard.engine.params.bucket import ShardedParam, sharded_param_of
from lightning_shard.engine.params.saved_weights import NOTE_HOOKS
from lightning_shard.engine.params.transient import Transient
from lightning_shard.engine.plan.half_copies import (
    EMBEDDING,
    LINEAR,
    PRODUCTS,
    TRANSPOSED_LINEAR,
    is_plain_lookup,
    origin_of,
    stock_forward_of,
)

ATTRIBUTE = "_lightning_shard_layer"
_HALF = "_lightning_shard_half"  # an embedding's, apart from the rest so that `torch.compile` can read it
_EMBEDDING = ("torch.nn.functional", "embedding")


class StockLayer(Transient):
    def __init__(self, layer: nn.Module, weight: ShardedParam, backward: Backward, fusion: Fusion | None) -> None:
        self.weight = weight
        self.fusion = fusion
        self.backward = backward
        self.stock = type(layer), type(layer).forward
        self.is_linear = origin_of(type(layer).forward) in (LINEAR, TRANSPOSED_LINEAR)
        self.is_transposed = origin_of(type(layer).forward) == TRANSPOSED_LINEAR
        self.parameters = torch_private.own_parameters(layer)
        self._device_type = weight.bucket.mesh.device.type
        self._current_stream = weight.bucket.mesh.streams.current_id
        self._half = weight.copy_dtype if weight.copy_dtype != weight.given_dtype else None
        self._is_overridden = weight.given_class.__torch_function__ is not torch_private.no_torch_function

    def plain_weight(self, is_patched: bool, linked: bool = True) -> Tensor | None:
        """What to compute with. None if the forward may run code of the user's, which must meet the parameter."""
        sharded, param = self.weight, self.weight.param
        if (
            is_patched
            or self._is_overridden
            or self.parameters.get("weight") is not param
            or (torch_private.has_function_modes() and torch_private.in_function_mode())
        ):
            if self.fusion is not None:
                self.fusion.was_customised |= torch.is_grad_enabled()
            return None
        if torch_private.in_function_transform() or torch_private.is_tracing():
            return None
        if not sharded.is_wrapped:
            return param
        if param._lightning_shard_values.memory is not None:  # type: ignore[attr-defined]
            return None
        if self._half is not None and not (
            torch.is_autocast_enabled(self._device_type) and torch.get_autocast_dtype(self._device_type) == self._half
        ):
            return None
        bucket = sharded.bucket
        if bucket.ready_on != self._current_stream():
            with outside_transforms():
                sharded.source.await_copy(sharded)
        if linked and param.requires_grad and torch.is_grad_enabled():
            copy = bucket.links.pop(sharded, None)
            return link(sharded, self.backward) if copy is None else copy
        if sharded.unit is None:
            return sharded.place
        with outside_transforms():
            return sharded.view(bucket.weights)  # type: ignore[arg-type]


def take_over_forward(layer: nn.Module, backward: Backward, undo: contextlib.ExitStack) -> ShardedParam | None:
    """For a layer whose forward is a stock one. Returns the weight that it now computes with, if it does."""
    origin = stock_forward_of(layer)
    if (origin not in PRODUCTS and origin != EMBEDDING) or "forward" in vars(layer):
        return None
    weight = sharded_param_of(torch_private.own_parameters(layer).get("weight"))
    if weight is not None and layer.weight is not weight.param:  # the class hands out something in its place
        return None
    if weight is None or not weight.given_dtype.is_floating_point or (weight.is_dtensor and origin != EMBEDDING):
        return None
    fusion = fusion_for(layer, weight, backward)
    if fusion is None and not weight.is_wrapped:
        return None
    changes: dict[str, Any] = {ATTRIBUTE: StockLayer(layer, weight, backward, fusion)}
    if origin == EMBEDDING:
        changes[_HALF] = weight.copy_dtype if weight.copy_dtype != weight.given_dtype else None
    weight.is_linked |= origin in PRODUCTS and weight.is_wrapped
    set_attributes(layer, changes, undo)
    replace_forward(layer, _product if origin in PRODUCTS else _lookup, undo)
    return weight


def _product(self: Any, *args: Any, **kwargs: Any) -> Any:
    stock = type(self).forward
    layer = None if is_dynamo_compiling() else vars(self).get(ATTRIBUTE)
    if layer is None:
        return stock(self, *args, **kwargs)
    is_patched = (
        (type(self), stock) != layer.stock or type(F.linear) is not BuiltinFunctionType or "weight" in vars(self)
    )
    weight = layer.plain_weight(is_patched)
    if weight is None:
        return stock(self, *args, **kwargs)
    takes_notes = layer.weight.unit is not None and torch_private.saved_tensor_hooks() is None
    if takes_notes:
        torch_private.push_saved_tensor_hooks(*NOTE_HOOKS)
    try:
        if layer.is_linear and len(args) == 1 and not kwargs:
            output = None if layer.fusion is None else fused_linear.try_fused(layer.fusion, args[0], weight, self.bias)
            if output is not None:
                return output
            if not layer.is_transposed:
                return F.linear(args[0], weight, self.bias)
        layer.parameters["weight"] = weight
        return stock(self, *args, **kwargs)
    finally:
        layer.parameters["weight"] = layer.weight.param
        if takes_notes:
            torch_private.pop_saved_tensor_hooks()


def _lookup(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Under autocast, the rows of a large embedding come from its half copy, and are widened to the weight's dtype."""
    stock = type(self).forward
    if len(args) + len(kwargs) != 1 or not is_plain_lookup(self):
        return stock(self, *args, **kwargs)
    ids = args[0] if args else kwargs["input"]
    layer = None if is_dynamo_compiling() else vars(self).get(ATTRIBUTE)
    if layer is None or layer.weight.is_dtensor:
        half, weight = getattr(self, _HALF, None), self.weight
        if half is None or not torch.is_autocast_enabled(weight.device.type):
            return stock(self, ids)
        return F.embedding(ids, weight.to(half).to(weight.dtype), self.padding_idx)
    is_patched = (type(self), stock) != layer.stock or origin_of(F.embedding) != _EMBEDDING
    is_plain = type(ids) is Tensor and ids.layout is torch.strided and not ids.is_nested
    table = layer.plain_weight(is_patched, linked=False) if is_plain else None
    if table is None:
        return stock(self, ids)
    return fused_embedding.look_up(ids, layer.weight, table, self.padding_idx, layer.fusion)
