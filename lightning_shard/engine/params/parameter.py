"""A parameter's values while it is sharded, and its way into that state and back. See Note [Sharded tensors]."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import subclass_private, torch_private
from lightning_shard._compat.subclass_private import PARAMETER_MARK
from lightning_shard._compat.torch_private import tree_leaves
from lightning_shard.engine.params.bucket import ATTRIBUTE, ShardedParam
from lightning_shard.engine.tensor import sharded_tensor
from lightning_shard.engine.tensor.compiling import CopiedValues, ShardedWeight, forget_origin, origin_of, set_origin
from lightning_shard.engine.tensor.sharded_tensor import VALUES, ShardedTensor
from lightning_shard.engine.tensor.values import view_in

_HANDING_OUT_MEMORY = (
    *(torch_private.GET_DATA, Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.numpy),
    *(Tensor.__dlpack__, Tensor.__deepcopy__, Tensor.__reduce_ex__),
)


class WeightValues(CopiedValues):
    """A parameter's values in the shards. Whatever needs other ranks is asked of the model's `Weights`."""

    def __init__(self, sharded: ShardedParam) -> None:
        super().__init__(sharded.name, sharded)
        self.sharded = sharded
        self.moves = sharded.unit is not None
        self.is_written = False  # `memory` has been, and not only exported
        self.reached_an_operator = False  # see hooks/layer_scope.py

    def covers(self, view: Tensor) -> bool:
        sharded = self.sharded
        return (view.shape, view.stride(), view.dtype) == (sharded.shape, sharded.strides, sharded.given_dtype)

    def copy(self) -> Tensor:
        self.sharded.source.gatherer.serves_compiled_code = True
        self.sharded.source.await_copy(self.sharded)
        copies = self.sharded.bucket.copies  # the compiler's guards go by identity
        if self.sharded not in copies:
            copies[self.sharded] = self.sharded.bucket.copy_of(self.sharded)
        return copies[self.sharded]

    def read(self) -> Tensor:
        self.reached_an_operator = True
        return self.sharded.source.read(self.sharded) if self.memory is None else self.memory

    def cast(self, view: Tensor, dtype: torch.dtype) -> Tensor | None:
        sharded = self.sharded
        if self.memory is not None or (view.dtype, dtype) != (sharded.given_dtype, sharded.copy_dtype):
            return None
        self.reached_an_operator = True
        # The result is the user's to edit, so it cannot be the copy itself. Autograd need not keep it, though.
        cast = view_in(sharded.run(sharded.source.await_copy(sharded)), view).clone()
        if sharded.source.open_scopes and cast.stride() == view.stride() and cast.numel():
            set_origin(cast, sharded.bucket, sharded.slot.offset + int(view.storage_offset()))
            cast.__class__ = Cast
        return cast

    def begin_write(self, overwrites: bool) -> Tensor:
        if self.memory is not None:
            return self.memory
        sharded = self.sharded
        with torch.inference_mode(False):
            flat = torch.empty(sharded.numel, dtype=sharded.given_dtype, device=sharded.bucket.mesh.device)
        return flat if overwrites else flat.copy_(self.read())

    def end_write(self, flat: Tensor) -> None:
        sharded = self.sharded
        if self.memory is not None or not sharded.source.write([(sharded, sharded.shaped(flat))], spare_graphs=True):
            self.keep(flat)

    def keep(self, flat: Tensor) -> None:
        """For a write that the other ranks have not made together with this one. See Note [Local writes]."""
        self.memory = flat
        self.is_written = True

    def export(self) -> Tensor:
        self.memory = self.begin_write(overwrites=False)
        return self.memory


@subclass_private.allow_in_compiled_code
class Cast(Tensor):
    """A weight's cast, or a view of one. Backward may take it from the half copy again, unless it has been edited.

    An edit through `.data` or an address would not show in its version. So a cast that hands out either, or that meets
    another subclass, becomes an ordinary tensor, which autograd keeps.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_eager = not torch.compiler.is_compiling()
        if is_eager and (func in _HANDING_OUT_MEMORY or len(types) > 1):
            for cast in filter(cls.__instancecheck__, tree_leaves((args, kwargs))):
                cast.__class__ = Tensor
                forget_origin(cast)
            return func(*args, **kwargs)
        with torch_private.without_subclass_overrides():
            result = func(*args, **kwargs)
        for each in tree_leaves(result) if is_eager else ():
            if type(each) is Tensor and torch_private.has_storage(each) and origin_of(each) is not None:
                each.__class__ = cls
        return result


def manage(sharded: ShardedParam) -> None:
    """The parameter lets go of the memory that it came with. It is called again whenever its bucket is replaced."""
    param, key = sharded.param, sharded.bucket.key
    if not sharded.is_wrapped:
        point_at_shards(sharded)
    elif ATTRIBUTE not in vars(param):
        sharded.stored = WeightValues(sharded)
        if sharded.is_dtensor:
            point_at_shards(sharded)
        else:
            subclass_private.become(param, _without_memory(sharded), _wrapped_class(sharded.given_class))
            vars(param).update({VALUES: sharded.stored, PARAMETER_MARK: True})
    if sharded.is_wrapped and key.unit is None and not sharded.is_dtensor:
        with torch.inference_mode(False):  # so that autograd notices a write between forward and backward
            sharded.place = subclass_private.with_version_of(param, sharded.place)
    vars(param)[ATTRIBUTE] = sharded
    if key.trainable and (key.grad_dtype != key.given_dtype or key.given_dtype.itemsize < 4):
        param.grad_dtype = None  # type: ignore[attr-defined]


def point_at_shards(sharded: ShardedParam) -> None:
    """The parameter gives up any `memory_elsewhere`."""
    if not sharded.is_wrapped:
        torch_private.point_at(sharded.param, sharded.place)
        sharded.address = sharded.place.data_ptr()
        return
    assert isinstance(sharded.stored, WeightValues)
    sharded.stored.memory = sharded.stored.memory_for_compiler = None
    sharded.stored.is_written = False
    if isinstance(sharded.param, ShardedTensor):
        sharded_tensor.point_at(sharded.param, sharded.stored, _without_memory(sharded))
    else:
        torch_private.point_at(sharded.param, _without_memory(sharded))


def release(sharded: ShardedParam, memory: Tensor) -> None:
    """Makes the parameter an ordinary one on `memory`. Its views go on following it."""
    param = sharded.param
    if sharded.is_wrapped:
        sharded.stored.memory = sharded.flatten(memory)
        sharded.stored.memory_for_compiler = None
        del sharded.stored.sharded, sharded.stored.owner  # type: ignore[attr-defined]
        sharded.stored.__class__ = _ReleasedValues
    if isinstance(param, ShardedTensor):
        subclass_private.become(param, memory.data, sharded.given_class)
        for name in (VALUES, PARAMETER_MARK):
            del vars(param)[name]
    else:
        torch_private.point_at(param, memory)
    if param.grad_dtype != sharded.given_grad_dtype:  # type: ignore[attr-defined]
        if sharded.given_grad_dtype == sharded.given_dtype:
            torch_private.unset_grad_dtype(param)
        else:
            param.grad_dtype = sharded.given_grad_dtype  # type: ignore[attr-defined]
    del vars(param)[ATTRIBUTE]


class _ReleasedValues(CopiedValues):
    """What the user's views of a parameter read after the run. They keep nothing of the sharded model alive."""

    owner = None


@contextlib.contextmanager
def summoned(sharded: ShardedParam, memory: Tensor) -> Iterator[None]:
    """For a while, the parameter is on this memory, of any dtype and device."""
    param = sharded.param
    before = torch_private.local_tensor(param) if sharded.is_dtensor else _as_it_is(param)
    if isinstance(param, ShardedTensor):
        values = param._lightning_shard_values
        sharded_tensor.point_at_memory(param, memory)
    else:
        torch_private.point_at(param, memory)
    sharded.is_summoned = True
    sharded.source.open_summons += 1
    try:
        yield
    finally:
        sharded.is_summoned = False
        sharded.source.open_summons -= 1
        if isinstance(param, ShardedTensor):
            sharded_tensor.point_at(param, values, before)
        else:
            torch_private.point_at(param, before)


@contextlib.contextmanager
def with_address(param: ShardedTensor, memory: Tensor) -> Iterator[None]:
    """For a while, kernels that take the parameter's address find this copy of its values there."""
    values, before = param._lightning_shard_values, _as_it_is(param)
    with torch.inference_mode(False):
        sharded_tensor.point_at(param, values, subclass_private.with_memory(ShardedTensor, memory))
    try:
        yield
    finally:
        if param._lightning_shard_values is values:  # or the layer has assigned its `.data`
            sharded_tensor.point_at(param, values, before)


def _as_it_is(param: Tensor) -> Tensor:
    """A tensor with the parameter's present layout and storage, be that empty or not."""
    with torch_private.without_subclass_overrides(), subclass_private.without_dispatch(), torch.inference_mode(False):
        return torch_private.GET_DATA(param)


def _without_memory(sharded: ShardedParam) -> ShardedTensor:
    device = sharded.bucket.mesh.device
    return ShardedWeight.on(sharded.stored, sharded.shape, sharded.strides, sharded.given_dtype, device)


@functools.cache
def _wrapped_class(given: type[Tensor]) -> type:
    """A parameter of the user's own class stays an instance of it."""
    if given is nn.Parameter:
        return ShardedWeight
    return type(given.__name__, (ShardedWeight, given), {"__torch_function__": _unbound(given, "__torch_function__")})


def _unbound(cls: type, name: str) -> Any:
    return next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
