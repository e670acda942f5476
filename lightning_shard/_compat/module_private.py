"""The private tables and naming conventions of `nn.Module`. `torch_private` has those of parameters and hooks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

# The methods that initialise one of torch's modules. Attention and `nn.Transformer` use the second name.
RESET_METHODS = ("reset_parameters", "_reset_parameters")
# How the state dict's key for `get_extra_state()` ends.
EXTRA_STATE_KEY = "_extra_state"
# What `torch.compile(module)` puts in front of the module's keys.
COMPILED_PREFIX = "_orig_mod."
# The same for `checkpoint_wrapper`, in the names of parameters.
CHECKPOINTED_PREFIX = "_checkpoint_wrapped_module."


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The module's table of its buffers, which may be edited."""
    return module._buffers


def copy_on_write(buffer: Tensor) -> Tensor:
    """A copy that, where torch allows it, takes no memory until either tensor is written to, by whatever means."""
    # The tensor that is written to moves, which memory that NumPy or another process has seen must not do.
    if buffer.layout != torch.strided or not buffer.untyped_storage().resizable():
        return buffer.clone()
    # CUDA makes the deferred copy on the default stream, whatever stream the writer is on.
    if buffer.is_cuda and torch.cuda.current_stream(buffer.device) != torch.cuda.default_stream(buffer.device):
        return buffer.clone()
    try:
        return torch._lazy_clone(buffer)
    except RuntimeError:  # the memory comes from an allocator that does not support it
        return buffer.clone()


def own_children(module: nn.Module) -> dict[str, Any]:
    """The module's table of its children. An edit of it runs no registration hook."""
    return module._modules


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def module_versions(state_dict: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """What a state dict says of each module's version, by the module's path. A plain dict says nothing."""
    return getattr(state_dict, "_metadata", None)


def set_module_versions(state_dict: OrderedDict[str, Any], versions: Mapping[str, Any]) -> None:
    state_dict._metadata = OrderedDict(versions)  # type: ignore[attr-defined]


def add_last_load_hook(module: nn.Module, hook: Callable[..., None]) -> Callable[[], None]:
    """A `load_state_dict` pre-hook that runs after all others, also those added later. Returns what removes it."""
    handle = module.register_load_state_dict_pre_hook(hook)
    if "_load_from_state_dict" in vars(module):
        return handle.remove

    def _load_from_state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if handle.id in self._load_state_dict_pre_hooks:
            self._load_state_dict_pre_hooks.move_to_end(handle.id)  # type: ignore[attr-defined]
        return type(self)._load_from_state_dict(self, *args, **kwargs)

    def remove() -> None:
        handle.remove()
        vars(module).pop("_load_from_state_dict", None)

    vars(module)["_load_from_state_dict"] = MethodType(_load_from_state_dict, module)
    return remove


def convolving_method(module: nn.Module) -> Any:
    """The function to which a convolution's `forward` gives its weight. None for other modules."""
    method = getattr(module, "_conv_forward", None)
    return getattr(method, "__func__", method)
