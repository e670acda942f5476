"""The places where torch gets around a parameter's operators, and has no hook. Other tensors behave as before."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import torch_private
from lightning_shard.engine.params.bucket import ATTRIBUTE, sharded_param_of
from lightning_shard.engine.params.parameter import summoned
from lightning_shard.engine.tensor.sharded_tensor import ShardedTensor


@functools.cache
def patch_torch() -> None:
    torch.utils.swap_tensors = _assigning(torch.utils.swap_tensors)
    writers = [(torch.jit, "freeze")]
    for kind in ("ScriptModule", "RecursiveScriptModule"):
        writers += [(getattr(torch.jit, kind, None), name) for name in ("save", "save_to_buffer")]  # type: ignore[misc]
    for owner, name in writers:
        if hasattr(owner, name):  # torch 2.16 has no TorchScript
            setattr(owner, name, _with_memory(vars(owner)[name]))


def _assigning(swap: Callable[[Tensor, Tensor], None]) -> Callable[[Tensor, Tensor], None]:
    """`module.to(...)` assigns to a parameter's `.data`, but one that torch can trace it swaps for a new tensor."""

    @functools.wraps(swap)
    def swap_tensors(t1: Tensor, t2: Tensor) -> None:
        if isinstance(t1, ShardedTensor):
            if t1 is not t2:
                t1.data = t2
        elif (sharded := sharded_param_of(t1)) is None:
            swap(t1, t2)
        elif (t1.dtype, t1.device) != (t2.dtype, t2.device):
            raise RuntimeError(f"{sharded.name} is sharded, so convert or move its module before training starts.")
        elif t1 is not t2:
            torch_private.local_tensor(t1).data = torch_private.local_tensor(t2).data

    return swap_tensors


@torch_private.never_compiled
def _noted_data(param: Tensor) -> Tensor:
    """An edit through `.data` does not show in the parameter's version, so the alias itself is watched."""
    alias = torch_private.GET_DATA(param)
    if ATTRIBUTE in vars(param) and (sharded := sharded_param_of(param)) is not None:
        sharded.source.local_writes.watch(sharded, alias)
    return alias


WATCHED_DATA = property(_noted_data, torch_private.SET_DATA)  # grads/attribute.py puts it on `nn.Parameter`


def _with_memory(function: Callable[..., Any]) -> Callable[..., Any]:
    """A traced or scripted module holds the parameters themselves, and C++ code takes their memory."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        module = args[0] if args else kwargs.get("mod")
        with contextlib.ExitStack() as stack:
            for param in module.parameters() if isinstance(module, nn.Module) else ():
                if isinstance(param, ShardedTensor) and (sharded := sharded_param_of(param)) is not None:
                    stack.enter_context(summoned(sharded, param.detach().clone()))
            return function(*args, **kwargs)

    return call
