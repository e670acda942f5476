"""Sees each collective that the user's Python code starts. torch has no hook for that, so methods are wrapped.

A rank owes the others every transfer of a replayed plan (Note [Replay]). It must not keep them waiting for one while it
waits for them in a collective of the user's.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from lightning_shard.engine.comm.groups import OWN_GROUP

_COLLECTIVES = ("all", "barrier", "broadcast", "gather", "reduce", "scatter", "_allgather", "_reduce")
_POINT_TO_POINT = ("send", "recv")

# By the name of each group, since the ranks connected. Unlike gloo's own count, they leave out `send` and `recv`.
entered: Counter[str] = Counter()
last_blocking: dict[str, int] = {}  # the number of the last one without `async_op`


class _Listener:
    is_due: Any = ()  # whether to call at all. A container's truth costs no Python call.
    callback: weakref.WeakMethod[Callable[[dist.ProcessGroup], None]]


def call_before_collectives(callback: Callable[[dist.ProcessGroup], None], while_filled: Any) -> None:
    """The callback, a bound method, replaces any earlier one."""
    _Listener.callback = weakref.WeakMethod(callback)
    _Listener.is_due = while_filled
    entered.clear()
    last_blocking.clear()
    _wrap_methods()


@functools.cache
def _wrap_methods() -> None:
    for name in [name for name in vars(dist.ProcessGroup) if name.startswith(_COLLECTIVES + _POINT_TO_POINT)]:
        setattr(dist.ProcessGroup, name, _wrapped(getattr(dist.ProcessGroup, name), name))


def _wrapped(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    is_collective = name.startswith(_COLLECTIVES)

    @functools.wraps(method)
    def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if group.group_desc == OWN_GROUP:
            return method(group, *args, **kwargs)
        if _Listener.is_due and (callback := _Listener.callback()) is not None:
            callback(group)
        if is_collective:
            entered[group.group_name] += 1
            if not getattr(kwargs.get("opts", args[-1] if args else None), "asyncOp", True):
                last_blocking[group.group_name] = entered[group.group_name]
        return method(group, *args, **kwargs)

    return call
