"""Decides what is recorded: all that happens inside `recording()`, and afterwards all that is done to its tensors.

A meta tensor keeps no trace of an edit, and one made through `.data` does not even raise its version. So when a
recording ends, its meta tensors get a subclass whose `__torch_function__` records each later call. The results of those
calls, such as `.data` and views, get it too. `release` gives a tensor its own class back.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Container, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_shard._compat import init_private, module_private
from lightning_shard._compat.dispatch_private import GET_IS_META
from lightning_shard._compat.global_hooks import remove_with
from lightning_shard._compat.torch_private import call_without_overrides, own_parameters, tree_leaves
from lightning_shard.meta_init import history, recorder, seeds
from lightning_shard.meta_init.recorder import thread, whole_of
from lightning_shard.meta_init.transformers_init import TransformersInit

# By module: the operations behind the parameters that it once had, as before they were tied to others.
replaced = WeakIdKeyDictionary()
# Set-up asks these of each tensor dozens of times. They give no tensor, so there is nothing to record.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "itemsize", "nbytes", "requires_grad", "is_meta")
_METHODS = ("numel", "stride", "storage_offset", "untyped_storage", "data_ptr", "is_conj", "is_floating_point")
_QUESTIONS = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {getattr(Tensor, name) for name in _METHODS}
# The modules that recordings have built or changed. A copied parameter may be seen nowhere else.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_own_classes: dict[type, type] = {}  # from each subclass that records, to the class that it stands in for


@contextmanager
def recording() -> Iterator[None]:
    """Records how meta tensors are initialised, so that sharding can give them their values one at a time.

    It puts nothing on the meta device, and leaves real tensors alone. The strategy enters it for `configure_model`.
    """
    if thread.recording:
        yield
        return
    for tensor in _tensors_of_modules():
        release(tensor)
    earlier = set(_modules)
    with ExitStack() as stack:
        transformers = TransformersInit(stack)

        def on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if thread.recording:
                transformers.notice(parent)
                _modules.update({id(module): module for module in (parent, child) if module is not None})

        def note(tensor: Tensor) -> None:
            # `torch.utils.swap_tensors` refuses a parameter that has a weak reference, or a live view.
            (parameters if isinstance(tensor, nn.Parameter) else others)[id(tensor)] = tensor

        parameters: dict[int, Tensor] = {}
        others: MutableMapping[int, Tensor] = weakref.WeakValueDictionary()
        stack.callback(_finish, [parameters, others], parameter_hook())
        stack.enter_context(nn.modules.module.register_module_module_registration_hook(on_module))
        stack.enter_context(seeds.counting(lambda: any(tensor.is_meta for tensor in _tensors_of_modules(earlier))))
        stack.enter_context(recorder.modes(note))
        transformers.install()
        yield


def _finish(touched: list[Mapping[int, Tensor]], hook: ParameterHook) -> None:
    """Takes the hook only to keep it registered until now."""
    for tensor in [*_tensors_of_modules(), *(tensor for table in touched for tensor in table.values())]:
        follow(tensor)
    history.forget_borrowed()


def _tensors_of_modules(skipped: Container[Any] = ()) -> Iterator[Tensor]:
    waiting = [module for key, module in _modules.items() if key not in skipped]
    seen = set()
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            waiting += module_private.own_children(module).values()
            tensors = [*own_parameters(module).values(), *module_private.own_buffers(module).values()]
            yield from (tensor for tensor in tensors if tensor is not None)


def follow(tensor: Tensor) -> None:
    """Has later calls on a meta tensor recorded. Inside a recording they are anyway."""
    if thread.recording or type(tensor) in _own_classes or nn.parameter.is_lazy(tensor):
        return
    if tensor.is_meta and whole_of(tensor) is not None:
        _swap_class(tensor)


def class_of_parameter(param: Tensor) -> type[Tensor]:
    """The class that it has when it is not being followed."""
    own = _own_classes.get(type(param), type(param))
    return nn.Parameter if own is Tensor else own


def release(tensor: Tensor) -> None:
    if (own := _own_classes.get(type(tensor))) is not None:
        # `nn.Parameter(x)` does not make a Parameter of a subclass. It only marks it as one.
        tensor.__class__ = nn.Parameter if own is Tensor and init_private.unmark_parameter(tensor) else own


def _swap_class(tensor: Tensor) -> None:
    own: type = type(tensor)
    tensor.__class__ = _recording_subclass(own)


@functools.cache
def _recording_subclass(own: type) -> type:
    def __torch_function__(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _QUESTIONS and own in (Tensor, nn.Parameter) and not thread.recording:
            answer = call_without_overrides(func, (), args, kwargs or {})
            return recorder.answer_is_meta(args[0]) if answer is True and func == GET_IS_META else answer
        # For the call, the arguments have their own classes: torch and those classes behave as they always do.
        followed = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) in _own_classes}
        for tensor in followed.values():
            tensor.__class__ = _own_classes[type(tensor)]
        result = None
        try:
            with recorder.modes():
                result = func(*args, **(kwargs or {}))
            return result
        finally:
            for tensor in followed.values():
                _swap_class(tensor)
            for leaf in tree_leaves(result):
                if isinstance(leaf, Tensor):
                    follow(leaf)

    members = {"__slots__": (), "__torch_function__": classmethod(__torch_function__)}
    subclass = type(f"Recorded{own.__name__}", (own,), members)
    _own_classes[subclass] = own
    return subclass


class ParameterHook:
    """A global hook on the registration of parameters, which is removed when this object is freed.

    An open recording holds the object, and so does each recorded meta storage. The hook is therefore gone once the last
    of those tensors has been materialised or dropped.
    """

    def __init__(self) -> None:
        remove_with(self, nn.modules.module.register_module_parameter_registration_hook(_on_parameter))


def parameter_hook() -> ParameterHook:
    """The one hook of the process, registered now if need be. Hold it while recording."""
    hook = next(iter(history.kept_alive), None)
    if hook is None:
        hook = ParameterHook()
        history.kept_alive.add(hook)
    return hook


def _on_parameter(module: nn.Module, name: str, new: nn.Parameter | None) -> None:
    old = own_parameters(module).get(name)
    if old is not None and old.is_meta and not nn.parameter.is_lazy(old) and (whole := whole_of(old)) is not None:
        replaced.setdefault(module, set()).update(history.operations_behind(whole))
    if thread.recording:
        _modules[id(module)] = module
    elif isinstance(new, DTensor) and type(old) in _own_classes:
        follow(new)  # `parallelize_module` has made it of a tensor that was followed
