"""What the user gets who copies a sharded module: by `deepcopy` or by pickling it: an ordinary one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

from torch import Tensor, nn

from lightning_shard._compat import torch_private
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.params.transient import Transient

_ATTRIBUTE = "_lightning_shard_changes"


@dataclass
class _Changes(Transient):
    attributes: dict[str, Any]
    replaced: dict[str, Any]
    hook_keys: set[int]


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
            for name, value in {_ATTRIBUTE: changes, "__getstate__": MethodType(__getstate__, module)}.items():
                vars(module)[name] = ours[name] = value
                undo.callback(vars(module).pop, name, None)


def _hook_keys(module: nn.Module) -> set[int]:
    return {key for name in torch_private.MODULE_HOOK_TABLES for key in vars(module).get(name, ())}


def __getstate__(module: nn.Module) -> Any:
    state, changes = type(module).__getstate__(module), vars(module).get(_ATTRIBUTE)
    if changes is None or not isinstance(state, dict):
        return state
    ours = {name for name, value in changes.attributes.items() if name in state and state[name] is value}
    kept = {name: value for name, value in state.items() if name not in ours}
    kept.update({name: changes.replaced[name] for name in ours & changes.replaced.keys()})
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
