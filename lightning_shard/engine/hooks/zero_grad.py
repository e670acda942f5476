"""Lets `module.zero_grad()` free the gradients' memory, as the optimizer's does.

The method is wrapped on the class, since it is often called on a wrapper of the model, such as `torch.compile`'s.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_shard.engine.grads.release import GradRelease
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.params.weights import Weights

_releases: dict[int, weakref.ref[GradRelease]] = {}  # by the id of a model's weights
_installed: list[Any] = []  # our wrapper, and what it wraps


def release_in_zero_grad(weights: Weights, release: GradRelease) -> Callable[[], None]:
    """The wrapper stays until every sharded model has been deleted, or has called what this returns."""
    if not _installed:
        _installed[:] = _wrapped(nn.Module.zero_grad), nn.Module.zero_grad
        nn.Module.zero_grad = _installed[0]  # type: ignore[method-assign]
    _releases[id(weights)] = weakref.ref(release)
    return weakref.finalize(release, _withdraw, id(weights))


def _wrapped(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def zero_grad(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        owners = [id(sharded.source) for sharded in map(sharded_param_of, self.parameters()) if sharded is not None]
        for owner in dict.fromkeys(owners):
            if owner in _releases and (release := _releases[owner]()) is not None:
                release.after_zero_grad()

    return zero_grad


def _withdraw(owner: int) -> None:
    del _releases[owner]
    if not _releases and nn.Module.zero_grad is _installed[0]:  # unless someone has wrapped ours in turn
        nn.Module.zero_grad = _installed[1]  # type: ignore[method-assign]
        _installed.clear()
