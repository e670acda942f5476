"""The private parts of torch's dispatcher: modes, operator schemas, and operators that have no public name."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode"]

without_function_modes = torch._C.DisableTorchFunction
# What a `TorchFunctionMode` is handed for `tensor.is_meta` and for `tensor.data = ...`.
GET_IS_META = vars(torch._C.TensorBase)["is_meta"].__get__
SET_DATA = vars(torch._C.TensorBase)["data"].__set__
# The operator behind `tensor.to(...)`.
TO_COPY = torch.ops.aten._to_copy.default
# Forward-mode differentiation lays a tangent out as its primal with these.
LAYOUT_OF_TANGENTS = (torch.ops.aten._has_same_storage_numel, torch.ops.aten._new_zeros_with_same_feature_meta)
_BATCH_NORMS = {torch.ops.aten.native_batch_norm, torch.ops.aten.cudnn_batch_norm, torch.ops.aten.miopen_batch_norm}
fused_adam_, fused_adamw_ = torch._fused_adam_, torch._fused_adamw_


@contextmanager
def without_modes() -> Iterator[None]:
    """Turns off every dispatch mode and function mode, the default device among them."""
    with _disable_current_modes(), without_function_modes():
        yield


def is_mutable(op: Any) -> bool:
    return op._schema.is_mutable


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of this call that the operator writes to. One may be a list of tensors, or None."""
    if op.overloadpacket in _BATCH_NORMS:  # their schemas do not say that they update the running statistics
        return list(args[3:5]) if args[5] else []
    return [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def edits_or_views_first_argument(op: Any) -> bool:
    return op._schema.arguments[0].alias_info is not None
