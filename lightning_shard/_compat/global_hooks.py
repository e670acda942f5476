"""Removes one of torch's process-wide hooks when its owner is deleted."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

# The functions in which torch loops over such hooks.
_LOOPS = {
    function.__code__
    for function in (
        *(nn.Module.register_parameter, nn.Module.add_module, nn.Module.__setattr__),
        Optimizer.profile_hook_step(Optimizer.step),
    )
}
_spent: list[RemovableHandle] = []


def remove_with(owner: object, handle: RemovableHandle) -> Callable[[], None]:
    """Returns what removes the hook earlier."""
    _remove_spent()
    finalizer = weakref.finalize(owner, _remove_spent, handle)
    finalizer.atexit = False
    return finalizer


def _remove_spent(*handles: RemovableHandle) -> None:
    _spent.extend(handles)
    # The garbage collector may call this while torch loops over its hooks, and a removal would make that loop raise.
    # The hook then stays, idle, until the next one is added or removed.
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in _LOOPS:
        frame = frame.f_back
    while _spent and frame is None:
        _spent.pop().remove()
