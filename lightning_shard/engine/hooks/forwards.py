"""Replaces a module's `forward` on the instance, in a way that other tools do not notice."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import nn

_MISSING = object()


def set_attributes(module: nn.Module, attributes: dict[str, Any], undo: contextlib.ExitStack) -> None:
    """Closing `undo` puts back what was there, except where the user has since set a value of their own."""
    for name, value in attributes.items():
        undo.callback(_put_back, module, name, value, vars(module).get(name, _MISSING))
        vars(module)[name] = value


def _put_back(module: nn.Module, name: str, ours: Any, earlier: Any) -> None:
    if vars(module).get(name, _MISSING) is ours:
        del vars(module)[name]
        vars(module).update({} if earlier is _MISSING else {name: earlier})


def replace_forward(module: nn.Module, ours: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """`ours` takes the module first. A patch of the user's may go on calling it after `undo` has been closed."""
    set_attributes(module, {"forward": MethodType(_named_as(type(module).forward, ours), module)}, undo)


def wrap_forward(module: nn.Module, around: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Until `undo` is closed, the module's forward is `around(module, its_earlier_forward, *args, **kwargs)`."""
    earlier, in_force = vars(module).get("forward"), [around]
    undo.callback(in_force.clear)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        inner = functools.partial(type(self).forward, self) if earlier is None else earlier
        return in_force[0](self, inner, *args, **kwargs) if in_force else inner(*args, **kwargs)

    replace_forward(module, forward, undo)


def _named_as(stock: Callable[..., Any], ours: Any) -> Callable[..., Any]:
    """A pickle then finds the stock method by its name, `inspect` shows its arguments, and TorchScript compiles it."""
    twin = FunctionType(ours.__code__, ours.__globals__, closure=ours.__closure__)
    return functools.update_wrapper(twin, stock, updated=())


def view_with(module: nn.Module, attributes: dict[str, Any]) -> Any:
    """The module for one call, sharing all but these attributes. They may hide its parameters."""
    view = object.__new__(type(module))
    vars(view).update(dict.items(vars(module)), **attributes)  # with ours, which a plain listing leaves out
    return view


def no_hook(module: nn.Module, args: Any, other: Any) -> None:
    """For the unused one of a pair of forward hooks."""
