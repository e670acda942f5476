"""Replaces a module's `forward` on the instance, in a way that other tools do not notice."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn


def replace_forward(
    module: nn.Module, ours: Callable[..., Any], attributes: dict[str, Any], undo: contextlib.ExitStack
) -> None:
    """`ours` takes the module first. The attributes are set beside it."""
    own = vars(module)
    for name, value in {**attributes, "forward": MethodType(_named_as(type(module).forward, ours), module)}.items():
        if name in own:
            undo.callback(own.__setitem__, name, own[name])
        else:
            undo.callback(own.pop, name, None)
        own[name] = value


@functools.cache
def _named_as(stock: Callable[..., Any], ours: Any) -> Callable[..., Any]:
    """A pickle then finds the stock method by its name, `inspect` shows its arguments, and TorchScript compiles it."""
    return functools.update_wrapper(FunctionType(ours.__code__, ours.__globals__), stock, updated=())


def view_with(module: nn.Module, attributes: dict[str, Any]) -> Any:
    """The module for one call, sharing all but these attributes. They may hide its parameters."""
    view = object.__new__(type(module))
    vars(view).update(vars(module), **attributes)
    return view


def no_hook(module: nn.Module, args: Any, other: Any) -> None:
    """For the unused one of a pair of forward hooks."""
