"""What changes on a layer while its quantised weight is sharded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from lightning_shard.engine.hooks.forwards import wrap_forward


def adapt_layers(owners: Iterable[list[nn.Module]], undo: contextlib.ExitStack) -> None:
    """`owners` has the layers of each sharded quantised weight."""
    for layer in dict.fromkeys(layer for layers in owners for layer in layers):
        wrap_forward(layer, _uncompiled, undo)


@torch.compiler.disable
def _uncompiled(layer: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A compiled kernel would take the address of a lazy tensor, which has none."""
    return inner(*args, **kwargs)
