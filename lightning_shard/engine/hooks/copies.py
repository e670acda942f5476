"""A copy of a sharded module is an ordinary one, whether it is made by `deepcopy`, by pickling or from `__dict__`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn

from lightning_shard._compat import torch_private
from lightning_shard.engine.hooks.forwards import set_attributes
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.params.transient import Transient

_ATTRIBUTE = "_lightning_shard_changes"


@dataclass
class _Changes(Transient):
    attributes: dict[str, Any]
    replaced: dict[str, Any]  # the user's values under some of those names
    hook_keys: set[int]

    def taken_out_of(self, state: dict[str, Any]) -> dict[str, Any]:
        ours = {name for name, value in self.attributes.items() if name in state and state[name] is value}
        kept = {name: value for name, value in dict.items(state) if name not in ours}
        return kept | {name: self.replaced[name] for name in ours & self.replaced.keys()}


class _Attributes(dict[str, Any]):
    """The `__dict__` of a module whose `forward` is ours. A lookup finds what we have added, but a listing does not.

    Meta-learning libraries clone a module from its `__dict__`, and give the clone other weights. Our `forward` is
    bound to the original module, so with it the clone would compute with the original's weights.
    """

    def copy(self) -> dict[str, Any]:
        return self[_ATTRIBUTE].taken_out_of(self) if _ATTRIBUTE in self else dict(dict.items(self))

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())


@contextlib.contextmanager
def hidden_from_copies(root: nn.Module, undo: contextlib.ExitStack) -> Iterator[None]:
    """The attributes and hooks that modules are given in this context stay out of their copies and pickles.

    A checkpoint holds such a pickle when a module is among the hyperparameters, and must open without this package.
    """
    modules = [module for module in root.modules() if "__getstate__" not in vars(module)]
    snapshots = [(dict(vars(module)), _hook_keys(module)) for module in modules]
    yield
    for module, (before, keys_before) in zip(modules, snapshots, strict=True):
        hook_keys = _hook_keys(module) - keys_before
        ours = {name: value for name, value in vars(module).items() if name not in before or before[name] is not value}
        if ours or hook_keys:
            changes = _Changes(ours, {name: before[name] for name in ours.keys() & before.keys()}, hook_keys)
            ours |= {_ATTRIBUTE: changes, "__getstate__": MethodType(__getstate__, module)}
            set_attributes(module, {name: ours[name] for name in (_ATTRIBUTE, "__getstate__")}, undo)
        if "forward" in ours:
            undo.callback(_return_to, module, vars(module))
            object.__setattr__(module, "__dict__", _Attributes(vars(module)))


def _return_to(module: nn.Module, plain: dict[str, Any]) -> None:
    """The other callbacks of `undo` hold the module's first `__dict__`."""
    current = dict(dict.items(vars(module)))
    plain.clear()
    plain.update(current)
    object.__setattr__(module, "__dict__", plain)


def _hook_keys(module: nn.Module) -> set[int]:
    return {key for name in torch_private.MODULE_HOOK_TABLES for key in vars(module).get(name, ())}


def __getstate__(module: nn.Module) -> Any:
    state, changes = type(module).__getstate__(module), vars(module).get(_ATTRIBUTE)
    if changes is None or not isinstance(state, dict):
        return state
    kept = changes.taken_out_of(state)
    for name in torch_private.MODULE_HOOK_TABLES & kept.keys():
        kept[name] = type(kept[name])((key, hook) for key, hook in kept[name].items() if key not in changes.hook_keys)
    return kept


def make_copies_ordinary(sharded: ShardedParam, undo: contextlib.ExitStack) -> None:
    for name, method in {"__deepcopy__": _DeepCopy(sharded), "__reduce_ex__": _Pickle(sharded)}.items():
        vars(sharded.param)[name] = method
        undo.callback(vars(sharded.param).pop, name)


class _DeepCopy(Transient):
    """For a parameter that is no sharded tensor itself. The copy has none of our attributes, and memory of its own."""

    def __init__(self, sharded: ShardedParam) -> None:
        self._sharded = sharded

    def __call__(self, memo: dict[int, Any]) -> Tensor:
        param, cls = self._sharded.param, self._sharded.given_class
        values = param.detach().clone()
        return (cls if issubclass(cls, nn.Parameter) else nn.Parameter)(values, param.requires_grad)


class _Pickle(_DeepCopy):
    """A pickle is that of a copy."""

    def __call__(self, protocol: Any) -> Any:
        copy, attributes = super().__call__({}), vars(self._sharded.param)
        vars(copy).update({name: value for name, value in attributes.items() if not isinstance(value, Transient)})
        return copy.__reduce_ex__(protocol)
