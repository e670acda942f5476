"""The `forward` of any other layer that owns a sharded tensor.

Its operators reach the weight through the dispatcher, so autocast gets the half copy, and all else the exact values.
But a custom kernel may take the weight's address in C++, where nothing can answer. So the weight is lent memory with
its exact values for the length of the call. If that costs a gather, it ends once the layer is seen to use torch's
operators.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_shard._compat import torch_private
from lightning_shard._compat.subclass_private import outside_transforms
from lightning_shard.engine.hooks.forwards import set_attributes, wrap_forward
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.params.parameter import WeightValues, with_address
from lightning_shard.engine.params.saved_weights import saving_notes
from lightning_shard.engine.params.transient import Transient
from lightning_shard.engine.tensor.compiling import ShardedWeight
from lightning_shard.engine.tensor.values import with_own_storage

_ATTRIBUTE = "_lightning_shard_layer_scope"


class _LayerScope(Transient):
    def __init__(self, sharded_params: list[ShardedParam]) -> None:
        self._weights = sharded_params[0].source
        self._need_address = [each for each in sharded_params if isinstance(each.param, ShardedWeight)]

    @torch.compiler.disable
    def call(self, inner: Any, args: Any, kwargs: Any) -> Any:
        if torch_private.in_function_transform():
            return inner(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            with outside_transforms():
                lent = [(each, self._lend(each, stack)) for each in self._need_address]
            stack.enter_context(saving_notes())
            self._weights.open_scopes += 1
            try:
                output = inner(*args, **kwargs)
            finally:
                self._weights.open_scopes -= 1
        self._need_address = [each for each, values in lent if not _has_no_need(each, values)]
        return output

    def _lend(self, sharded: ShardedParam, stack: contextlib.ExitStack) -> WeightValues | None:
        param: Any = sharded.param
        values = param._lightning_shard_values
        if not isinstance(values, WeightValues):  # it is on memory of its own
            return None
        stack.enter_context(with_address(param, sharded.shaped(with_own_storage(values.read()))))
        values.reached_an_operator = False
        return values


def _has_no_need(sharded: ShardedParam, values: WeightValues | None) -> bool:
    return values is not None and values.reached_an_operator and sharded.bucket.key.is_rounded


def give_scope(layer: nn.Module, sharded_params: list[ShardedParam], undo: contextlib.ExitStack) -> None:
    set_attributes(layer, {_ATTRIBUTE: _LayerScope(sharded_params)}, undo)
    wrap_forward(layer, _in_scope, undo)


def _in_scope(layer: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    scope = None if torch.compiler.is_compiling() else getattr(layer, _ATTRIBUTE)
    return inner(*args, **kwargs) if scope is None else scope.call(inner, args, kwargs)
