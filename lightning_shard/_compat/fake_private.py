"""The private parts of torch that running a model without values needs: fake tensors, and the dispatcher's tables."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)

__all__ = ["FakeTensor", "FakeTensorMode"]

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
ITEM = torch.ops.aten._local_scalar_dense.default  # behind `item()`, `float()` and `if tensor:`
DEVICE = torch.ops.prim.device.default  # behind a fake tensor's `device`
LSTM_LAYER = torch.ops.aten.mkldnn_rnn_layer.default  # one direction of one layer; its fake workspace is empty
# A key that is dispatched to before the CPU's autocast, and belongs to a device that torch no longer serves.
_SPARE_KEY = torch._C.DispatchKey.AutocastIPU  # type: ignore[attr-defined]
_CPU = torch.device("cpu")


def fake_on_cpu(mode: FakeTensorMode, meta: torch.Tensor) -> FakeTensor:
    """It has the storage of the tensor on the meta device."""
    return FakeTensor(mode, meta, _CPU)


@contextlib.contextmanager
def without_logged_failures() -> Iterator[None]:
    """torch logs a traceback for each fake operation that raises, whether or not the caller handles that."""
    logger = logging.getLogger(FakeTensor.__module__)
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


def autocast_operators(device_type: str) -> set[str]:
    """The names, such as "softmax.int", of the operators that have an autocast rule. Every build has CUDA's."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device_type.upper()}")
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


@contextlib.contextmanager
def before_autocast(kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """On this thread, each of these operators calls `kernel(op, *args, **kwargs)`, also from inside another operator.

    `op` is the operator itself, without its rule under the CPU's autocast.
    """
    with torch.library._scoped_library("_", "IMPL") as others, torch.library._scoped_library("aten", "IMPL") as aten:
        others.fallback(torch.library.fallthrough_kernel, _SPARE_KEY.name)
        for name, kernel in kernels.items():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(op, _with_operator(kernel, op), _SPARE_KEY.name, with_keyset=True)
        with torch._C._SetExcludeDispatchKeyGuard(_SPARE_KEY, False), torch._C._IncludeDispatchKeyGuard(_SPARE_KEY):
            yield


def _with_operator(kernel: Callable[..., Any], op: Any) -> Callable[..., Any]:
    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        rest = keys.remove(_SPARE_KEY).remove(torch._C.DispatchKey.AutocastCPU)
        return kernel(lambda *args, **kwargs: op.redispatch(rest, *args, **kwargs), *args, **kwargs)

    return call
