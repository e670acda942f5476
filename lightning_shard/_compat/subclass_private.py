"""The private parts of torch that make a tensor without memory, and turn an existing tensor into one and back."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._guards import CompileContext
from torch._inductor import config as inductor_config
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.utils._python_dispatch import _disable_current_modes

from lightning_shard._compat.torch_private import make_wrapper_subclass, storage_id

T = TypeVar("T", bound=Tensor)
# `isinstance(tensor, nn.Parameter)` holds for a tensor of any class that has this attribute.
PARAMETER_MARK = "_is_param"
# Raised for an operator while Dynamo traces, it breaks the graph there.
CannotTrace = UnsupportedOperatorException
# In this context operators take a subclass for a plain tensor. Only those that read no values are safe.
without_dispatch = torch._C._DisableTorchDispatch
negated_view = torch._neg_view

# A dispatch key that comes before autograd's, and that torch itself gives to no tensor.
_KEY_NAME = "TESTING_ONLY_GenericWrapper"
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)  # type: ignore[attr-defined]
_KEYS = torch._C.DispatchKeySet(_KEY)
_NOTHING = contextlib.nullcontext()
# Only builds for GPUs have it. In others the error is torch's own, and speaks of a FakeTensor.
_refuse_address_with = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_HAS_NO_ADDRESS = (
    "C++ code asks for the address of a sharded weight, gradient or optimizer state, whose memory no rank has. Give it "
    "the tensor's `.clone()` or the model's `copy.deepcopy`, or call it inside `with lightning_shard.gathered(model):`."
)


def without_memory(
    cls: type[T],
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    offset: Any = 0,
) -> T:
    """A tensor whose operators go to `cls.__torch_dispatch__`. C++ code that asks for its address gets an error."""
    _refuse_assignments()
    tensor = make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device, _extra_dispatch_keys=_KEYS)
    if _refuse_address_with is None:
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]
    else:
        _refuse_address_with(storage_id(tensor), _HAS_NO_ADDRESS)
    return tensor


def with_memory(cls: type[T], memory: Tensor) -> T:
    """As `without_memory`, but C++ code that asks for its address gets that of `memory`."""
    _refuse_assignments()
    tensor = make_wrapper_subclass(cls, (0,), dtype=memory.dtype, device=memory.device, _extra_dispatch_keys=_KEYS)
    with without_dispatch():
        return tensor.set_(memory.untyped_storage(), memory.storage_offset(), memory.shape, memory.stride())


def as_wrapper(cls: type[T], tensor: Tensor) -> T:
    """For a view that was taken `without_dispatch`. It keeps the storage, be that empty or not."""
    with without_dispatch():
        return Tensor._make_subclass(cls, tensor)  # type: ignore[return-value]


def as_wrappers(cls: type[T], tensors: list[T]) -> list[T]:
    """New objects for the same tensors."""
    with without_dispatch():
        return list(map(Tensor._make_subclass, repeat(cls), tensors))  # type: ignore[arg-type]


def with_version_of(tensor: Tensor, memory: Tensor) -> Tensor:
    """A plain tensor on `memory` that shares the version counter of `tensor`."""
    with torch._C.DisableTorchFunctionSubclass(), without_dispatch():
        alias = tensor.detach()
    alias.data = memory
    return alias


@functools.cache
def _refuse_assignments() -> list[Any]:
    """After `ordinary.data = tensor`, operators would read from address 0. No other tensor is affected."""

    def may_assign(target: Tensor, source: Tensor) -> bool:
        if not torch._C._dispatch_keys(target).has(_KEY):
            raise RuntimeError(
                "A sharded weight, gradient or optimizer state has no memory that `.data =` could point at. "
                "Assign its `.clone()`, or use `copy_`."
            )
        return True

    fallback, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    aten.impl("_has_compatible_shallow_copy_type", may_assign, _KEY_NAME)
    return [fallback, aten]  # the cache keeps them, and with them their registrations


def become(tensor: Tensor, other: Tensor, cls: type) -> None:
    """Makes `tensor` what `other` is, with the class `cls`. It keeps its identity, attributes and gradient hooks.

    `.data =` would not do: whether operators go to `__torch_dispatch__` is not part of a tensor's data.
    """
    with torch._C.DisableTorchFunctionSubclass():
        hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
        if tensor.requires_grad:
            other.requires_grad_()
        torch._C._swap_tensor_impl(tensor, other)
        tensor.__class__ = cls
        for name, table in hooks.items():
            if table is not None:
                setattr(tensor, name, table)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class takes over its operators, in which case it usually has no memory of its own."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


@contextlib.contextmanager
def with_callers_autocast() -> Iterator[None]:
    """Inside `__torch_dispatch__` autocast is off, but an operator that is written in Python runs under it."""
    with torch.overrides.enable_reentrant_dispatch(), torch._C._AutoDispatchBelowAutograd():
        yield


def in_compiler() -> bool:
    """On torch 2.11, `is_compiling` holds only in the code that is being traced, and not in the compiler's own."""
    return torch.compiler.is_compiling() or CompileContext.try_get() is not None


def allow_in_compiled_code(cls: type[T]) -> type[T]:
    """For a subclass with no `__torch_dispatch__`, which a check in a compiled graph's first run would refuse."""
    importlib.import_module("torch._dynamo")  # the next module cannot be imported before it
    names = vars(importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers"))
    if "HANDLED_TYPES" in names:  # not in every torch
        names["HANDLED_TYPES"] += (cls,)
    return cls


def records_cuda_graphs() -> bool:
    """While the compiler runs: whether its `mode` or options ask for them."""
    return inductor_config.triton.cudagraphs


def is_composite(op: Any) -> bool:
    """Whether torch defines the operator by others, so that `op.decompose` runs it."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Steps out of `torch.func` transforms and dispatch modes, which must not see how weights are fetched."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return _outside_transforms()
    return _NOTHING


@contextlib.contextmanager
def _outside_transforms() -> Iterator[None]:
    with temporarily_clear_interpreter_stack(), _disable_current_modes():
        yield
