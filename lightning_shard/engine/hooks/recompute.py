"""The `activation_checkpointing` option: a module's activations are dropped, and computed again in backward.

A forward pass may change things: BatchNorm's statistics, a counter, a key-value cache. Its caller may change others
before backward: the active adapter, a hook, the weights of a functional call. So the recomputation works on copies of
them, as they were when the forward pass began, and whatever it does to those is thrown away.
"""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lightning_shard._compat import module_private, torch_private, transformers_private
from lightning_shard.engine.hooks.activation_offload import ActivationOffload
from lightning_shard.engine.hooks.forwards import set_attributes, wrap_forward
from lightning_shard.engine.hooks.unit_scope import scope_of

_GATHERING = "_lightning_shard_gathering"
_OFFLOAD = "_lightning_shard_activation_offload"
_HAS_SWITCH = "_lightning_shard_has_checkpointing_switch"
# Attributes of these types often describe a buffer, as the length of a table does, and must stay in step with it.
_PLAIN_TYPES = frozenset({bool, int, float, str, NoneType, Tensor, torch.Size, torch.dtype, torch.device})
_CONTAINERS = frozenset({list, set, dict, OrderedDict})
# Of torch's own tables only the forward hooks are copied as attributes. The tensors' tables are refilled in place.
_NOT_COPIED = frozenset(name for name in vars(nn.Module()) if name.startswith("_") and "forward" not in name)
_LAZY_COPY_BYTES = 2**16


def checkpoint_activations(
    module: nn.Module, gathering: nn.Module | None, offload: ActivationOffload | None, undo: contextlib.ExitStack
) -> None:
    """`gathering` is the module whose forward gathers this one's parameters."""
    # transformers' layers have a switch of their own, which acts only in train mode. It also spares them the cache.
    switch = transformers_private.checkpointing_attributes(module, partial(_checkpoint, module))
    ours = {_HAS_SWITCH: switch is not None, _GATHERING: gathering, _OFFLOAD: offload}
    set_attributes(module, {**(switch or {}), **ours}, undo)
    wrap_forward(module, _checkpoint_if_needed, undo)


def keep_wanted_caches(module: nn.Module, undo: contextlib.ExitStack, is_outermost: bool = True) -> None:
    """transformers' switch keeps a layer from its cache. So it is off in a call that brings one, or asks for one."""
    if transformers_private.is_model(module):
        if _switched_layers(module):
            # A model tells those inside it to use a cache whenever its config does, which asks for nothing.
            wrap_forward(module, partial(_with_wanted_cache, is_outermost), undo)
        is_outermost = False
    for child in module.children():
        keep_wanted_caches(child, undo, is_outermost)


def _switched_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if vars(layer).get(_HAS_SWITCH)]


def _with_wanted_cache(is_outermost: bool, model: nn.Module, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_wanted = any(map(transformers_private.is_cache, (*args, *kwargs.values())))
    if not (torch.is_grad_enabled() and (is_wanted or (is_outermost and kwargs.get("use_cache")))):
        return inner(*args, **kwargs)
    with contextlib.ExitStack() as undo:
        for layer in _switched_layers(model):
            set_attributes(layer, {"gradient_checkpointing": False, _HAS_SWITCH: False}, undo)
        return inner(*args, **kwargs)


def _checkpoint_if_needed(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled() or (module.training and getattr(module, _HAS_SWITCH)):
        return inner(*args, **kwargs)
    return _checkpoint(module, inner, *args, **kwargs)


def _checkpoint(module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    starts: list[_Start] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        # The compiler applies a graph's side effects once. What it cannot trace comes here uncompiled.
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if starts:
            return starts[0].run_again(function, args, kwargs)
        starts.append(_Start(module, args, kwargs))
        return function(*args, **kwargs)

    if (offload := getattr(module, _OFFLOAD)) is not None:
        return offload.checkpoint(run, args, kwargs)
    return checkpoint(lambda *args: run(*args, **kwargs), *args, use_reentrant=False)


class _Start:
    """What a forward pass found as it began: the state of each submodule, and any cache among its arguments."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._gathering: nn.Module | None = getattr(module, _GATHERING)
        self._modules = list(module.modules())
        self._attributes = _with_own_containers([_without_graphs(_plain_attributes(each)) for each in self._modules])
        self._parameters = [_without_graphs(torch_private.own_parameters(each)) for each in self._modules]
        self._buffers = _copies([_without_graphs(_buffers(each)) for each in self._modules])
        caches = filter(transformers_private.is_cache, (*args, *kwargs.values()))
        self._caches = _copy_caches({id(cache): cache for cache in caches})

    def run_again(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """It makes new copies each time, since a graph may be retained for another backward pass."""
        caches = _copy_caches(self._caches)
        args = tuple(caches.get(id(value), value) for value in args)
        kwargs = {name: caches.get(id(value), value) for name, value in kwargs.items()}
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._earlier_state())
            if self._gathering is not None and (scope := scope_of(self._gathering)) is not None:
                stack.enter_context(scope)
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def _earlier_state(self) -> Iterator[None]:
        attributes = list(map(_plain_attributes, self._modules))
        buffers = list(map(_buffers, self._modules))
        parameters = [dict(torch_private.own_parameters(each).items()) for each in self._modules]
        self._set_state(_with_own_containers(self._attributes), _copies(self._buffers), self._parameters)
        try:
            yield
        finally:
            self._set_state(attributes, buffers, parameters)

    def _set_state(self, *tables: list[dict[str, Any]]) -> None:
        for module, attributes, buffers, parameters in zip(self._modules, *tables, strict=True):
            _replace(vars(module), _plain_attributes(module), attributes)
            _replace(module_private.own_buffers(module), _buffers(module), buffers)
            _replace(own := torch_private.own_parameters(module), dict(own.items()), parameters)


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in dict.items(vars(module))
        if type(value) in _PLAIN_TYPES or (type(value) in _CONTAINERS and name not in _NOT_COPIED)
    }


def _with_own_containers(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Lists, sets and dicts are copied. Modules that share one share the copy."""
    copies = {
        id(value): _without_graphs_in(value) if value else value.copy()
        for table in tables
        for value in table.values()
        if type(value) in _CONTAINERS
    }
    return [{name: copies.get(id(value), value) for name, value in table.items()} for table in tables]


def _without_graphs_in(container: Any) -> Any:
    if isinstance(container, dict):
        return type(container)(_without_graphs(container))
    return container.copy() if isinstance(container, set) else [*_without_graphs(dict(enumerate(container))).values()]


def _buffers(module: nn.Module) -> dict[str, Any]:
    """Unlike `named_buffers`, it has those that are None."""
    return dict(module_private.own_buffers(module).items())


def _replace(table: MutableMapping[str, Any], old: dict[str, Any], new: dict[str, Any]) -> None:
    for name in old.keys() - new.keys():
        del table[name]
    for name, value in new.items():
        table[name] = value


def _without_graphs(table: dict[Any, Any]) -> dict[Any, Any]:
    """A result that a module keeps from its last call would otherwise keep the graphs of all earlier calls alive."""
    return {
        name: value.detach().requires_grad_() if type(value) is Tensor and value.grad_fn is not None else value
        for name, value in table.items()
    }


def _copies(tables: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A buffer that several modules share is copied once, so that they share the copy."""
    buffers = {id(buffer): buffer for table in tables for buffer in table.values()}
    copies = {key: _copy(buffer) for key, buffer in buffers.items()}
    return [{name: copies[id(buffer)] for name, buffer in table.items()} for table in tables]


def _copy(tensor: Any) -> Any:
    """A large tensor, such as a mask, shares its memory with the copy until either is written to."""
    if type(tensor) is Tensor and tensor.numel() * tensor.itemsize >= _LAZY_COPY_BYTES:
        return module_private.copy_on_write(tensor)
    # Other subclasses, such as quantised weights, may have no memory of their own.
    return tensor.clone() if type(tensor) in (Tensor, DTensor) else tensor


def _copy_caches(caches: dict[int, Any]) -> dict[int, Any]:
    if not caches:
        return caches
    with _CopyTensors():
        return copy.deepcopy(caches)


class _CopyTensors(TorchFunctionMode):
    """Makes `deepcopy` use `_copy`. Its own way copies all memory at once, and refuses a tensor with a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _copy(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))
