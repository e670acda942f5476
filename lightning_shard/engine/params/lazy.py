"""Stage 3: the tensors that a quantisation library holds in place of a weight's components. They have no memory.

Note [Lazy components]
A library keeps its codes and scales in places that no hook sees: in attributes, and on the `ctx` of its autograd
Functions, from forward until backward. So each of its tensors is made *lazy*: it only says where its values lie, and
each operator fetches them for as long as it runs. A view of a lazy tensor is lazy too. Whoever keeps one keeps no
memory, and can never read memory that has been freed.

Some libraries dequantise with ordinary operators, and autograd would save the result: the whole base model, in a float
dtype. So in forward, what is computed element-wise from lazy tensors alone is lazy as well. It is dropped once another
operator has read it, and computed again in backward.
"""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import dispatch_private, subclass_private, torch_private
from lightning_shard._compat.torch_private import tree_leaves, tree_map_only
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.tensor.sharded_tensor import ShardedTensor
from lightning_shard.engine.tensor.values import view_in

aten = torch.ops.aten
_ATTRIBUTE = "_lightning_shard_view"


class Stored:
    """The values of a component, which lie in the buckets as those of a hidden parameter."""

    def __init__(self, sharded: ShardedParam) -> None:
        self.sharded = sharded
        self.edits = 0
        self.exported: Tensor | None = None  # memory whose address the user has taken, until the next forward

    @property
    def in_forward(self) -> bool:
        return self.sharded.bucket.ready_on is not None

    def read(self) -> Tensor:
        if self.in_forward:
            self.exported = None
        carrier = self.sharded.param
        with subclass_private.outside_transforms():
            if isinstance(carrier, ShardedTensor):
                return view_in(carrier._lightning_shard_values.read(), carrier)
            return carrier.data  # the run has ended

    def begin_write(self) -> Tensor:
        return self.read().clone()

    def end_write(self, values: Tensor) -> None:
        self.edits += 1
        with torch.no_grad():
            torch_private.GET_DATA(self.sharded.param).copy_(values)

    def snapshot(self) -> Stored | _Computed | None:
        """What gives the present values again later, without holding them."""
        return self if self.in_forward else None

    def drop(self) -> None:
        """The gatherer frees this memory."""


class _Computed:
    """The result of an element-wise operator on lazy tensors."""

    edits = 0

    def __init__(self, call: tuple[Any, Any, Any] | None, values: Tensor | None) -> None:
        self._call = call
        self._values = values

    def read(self) -> Tensor:
        if self._values is None:
            assert self._call is not None
            func, args, kwargs = self._call
            args, kwargs = tree_map_only(_Operand, _Operand.read, (args, kwargs))
            with torch.inference_mode(False), torch.no_grad():
                self._values = func(*args, **kwargs)
        return self._values

    def begin_write(self) -> Tensor:
        values = self.read()
        self._call = None
        return values

    def end_write(self, values: Tensor) -> None:
        """They were edited in place."""

    def snapshot(self) -> Stored | _Computed | None:
        return None if self._call is None else _Computed(self._call, None)

    def drop(self) -> None:
        if self._call is not None:
            self._values = None


@dataclass(frozen=True)
class View:
    """Where a lazy tensor's values lie."""

    source: Stored | _Computed
    outline: Tensor  # on the meta device. Its offset counts from the source's first element.
    given_class: type = Tensor

    def read(self) -> Tensor:
        return self.within(self.source.read())

    def within(self, memory: Tensor) -> Tensor:
        outline = self.outline
        start = int(memory.storage_offset()) * memory.itemsize // outline.itemsize + int(outline.storage_offset())
        if memory.dtype == outline.dtype:
            return memory.as_strided(outline.shape, outline.stride(), start)
        return memory.new_empty(0, dtype=outline.dtype).set_(
            memory.untyped_storage(), start, outline.shape, outline.stride()
        )

    @property
    def is_whole(self) -> bool:
        """Whether it is all of a component, as that is stored."""
        if not isinstance(self.source, Stored):
            return False
        sharded, outline = self.source.sharded, self.outline
        same_layout = (outline.shape, outline.stride()) == (sharded.shape, sharded.strides)
        return same_layout and outline.dtype == sharded.given_dtype


@dataclass(frozen=True)
class _Operand:
    view: View
    edits: int

    def read(self) -> Tensor:
        source = self.view.source
        if isinstance(source, Stored) and source.edits != self.edits:
            raise RuntimeError(
                f"{source.sharded.name} has been modified by an inplace operation since a forward pass computed this "
                "tensor from it. Edit it after backward, and keep what forward computes from it with no_grad()."
            )
        values = self.view.read()
        source.drop()
        return values


def view_of(tensor: Any) -> View | None:
    return vars(tensor)[_ATTRIBUTE] if isinstance(tensor, Lazy) else None


def make_lazy(tensor: Tensor, source: Stored, device: torch.device) -> None:
    """The tensor lets go of its memory. It keeps its identity, and stays an instance of its class."""
    sharded, cls = source.sharded, type(tensor)
    with torch.inference_mode(False):
        outline = torch.empty_strided(sharded.shape, sharded.strides, dtype=sharded.given_dtype, device="meta")
        view = View(source, outline, cls)
        subclass_private.become(tensor, _lazy(view, device), _lazy_class(cls))
    vars(tensor)[_ATTRIBUTE] = view


def make_ordinary(tensor: Tensor) -> None:
    """The reverse of `make_lazy`, once the model is no longer sharded."""
    view = vars(tensor).pop(_ATTRIBUTE)
    with torch.inference_mode(False):
        subclass_private.become(tensor, view.read().data, view.given_class)


def _is_used_by_hand(view: View) -> bool:
    return isinstance(view.source, Stored) and not (view.source.in_forward or torch_private.in_backward())


def _export(name: str) -> Any:
    """A method that hands out the memory itself, which then has to stay."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        view: View = vars(self)[_ATTRIBUTE]
        memory, source = view.read(), view.source
        if not isinstance(source, Stored):
            source.begin_write()
        elif name == "data_ptr" and _is_used_by_hand(view):
            source.exported = memory  # a kernel in forward or backward uses the address at once
        return getattr(memory, name)(*args, **kwargs)

    return method


class Lazy(Tensor):
    """See Note [Lazy components]."""

    __torch_function__ = torch_private.no_torch_function
    data_ptr, untyped_storage, numpy, __dlpack__ = map(_export, ("data_ptr", "untyped_storage", "numpy", "__dlpack__"))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view and isinstance(args[0], Lazy):
            return _take_view(func, args, kwargs)
        if func is aten.copy_.default and args[0] is args[1]:
            return args[0]
        return _compute(func, args, kwargs)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        """Outside forward and backward it is the carrier's, which keeps its values when others are assigned."""
        view: View = vars(self)[_ATTRIBUTE]
        return view.source.sharded.param.data if view.is_whole and _is_used_by_hand(view) else self.detach()  # type: ignore[union-attr]

    @data.setter
    def data(self, values: Tensor) -> None:
        own, other = vars(self)[_ATTRIBUTE], view_of(values)
        if other is not None and other.source is own.source and other.is_whole:
            return  # bitsandbytes does this in each forward, and torch in `module.to`
        if not own.is_whole or (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                f"{_name(own)} is quantised and sharded, so its shape, dtype and device cannot change. Convert the "
                "model before it is sharded, or after the run."
            )
        own.source.edits += 1
        own.source.sharded.param.data = values.data if other is None else other.read().clone()

    def to(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """A library's own `to` builds a new weight around its data, which must then be real."""
        if vars(self)[_ATTRIBUTE].given_class is Tensor:
            return Tensor.to(self, *args, **kwargs)
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        return self if probe.to(*args, **kwargs) is probe else copy.deepcopy(self).to(*args, **kwargs)

    def tolist(self) -> Any:
        return vars(self)[_ATTRIBUTE].read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{_name(vars(self)[_ATTRIBUTE])}(shape={tuple(self.shape)}, dtype={self.dtype}), sharded"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_ordinary_copy(self), memo)

    def __copy__(self) -> Tensor:
        return _ordinary_copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _ordinary_copy(self).__reduce_ex__(protocol)


@functools.cache
def _lazy_class(given: type) -> type:
    """It has the given class's name, which peft goes by. Calling it makes a tensor of the given class."""
    if given is Tensor:
        return Lazy
    return type(given.__name__, (Lazy, given), {"__new__": lambda _, *args, **kwargs: given(*args, **kwargs)})


def _lazy(view: View, device: torch.device) -> Tensor:
    outline = view.outline
    tensor = subclass_private.without_memory(
        Lazy, outline.shape, outline.stride(), outline.dtype, device, outline.storage_offset()
    )
    vars(tensor)[_ATTRIBUTE] = view
    return tensor


def _take_view(func: Any, args: Any, kwargs: Any) -> Any:
    if subclass_private.is_composite(func):  # such as `reshape`, which may copy
        return func.decompose(*args, **kwargs)
    base, view = args[0], vars(args[0])[_ATTRIBUTE]
    outlines = func(view.outline, *args[1:], **kwargs)
    with torch.inference_mode(base.is_inference()):  # a view shares its base's version
        if isinstance(outlines, Tensor):
            return _lazy(View(view.source, outlines), base.device)
        return [_lazy(View(view.source, outline), base.device) for outline in outlines]


def _compute(func: Any, args: Any, kwargs: Any) -> Any:
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    views = {id(tensor): view for tensor in tensors if (view := view_of(tensor)) is not None}
    if torch.Tag.inplace_view in func.tags and id(args[0]) in views:
        raise RuntimeError(f"{_name(views[id(args[0])])} is quantised and sharded, so {func} cannot reshape it.")
    written = tree_leaves(dispatch_private.written_arguments(func, args, kwargs))
    edited = {views[id(each)].source: views[id(each)].source.begin_write() for each in written if id(each) in views}
    memory = {
        key: view.within(edited[view.source]) if view.source in edited else view.read() for key, view in views.items()
    }
    real_args, real_kwargs = tree_map_only(Lazy, lambda tensor: memory[id(tensor)], (args, kwargs))
    if func.namespace == "aten":
        result = func(*real_args, **real_kwargs)
    else:
        with subclass_private.with_callers_autocast():
            result = func(*real_args, **real_kwargs)
    for source, values in edited.items():
        source.end_write(values)
    if written:
        given = {id(memory[id(tensor)]): tensor for tensor in written if id(tensor) in views}
        result = tree_map_only(Tensor, lambda tensor: given.get(id(tensor), tensor), result)
    elif type(result) is Tensor and _can_be_repeated(func) and all(id(tensor) in views for tensor in tensors):
        return _repeatable(func, args, kwargs, views, result)
    for view in views.values():
        view.source.drop()
    return result


def _can_be_repeated(func: Any) -> bool:
    is_pointwise = torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags
    return torch.is_grad_enabled() and (is_pointwise or func is dispatch_private.TO_COPY)


def _repeatable(func: Any, args: Any, kwargs: Any, views: dict[int, View], result: Tensor) -> Tensor:
    operands = {}
    for key, view in views.items():
        if (source := view.source.snapshot()) is None:
            return result
        operands[key] = _Operand(View(source, view.outline), source.edits)
    call = func, *tree_map_only(Lazy, lambda tensor: operands[id(tensor)], (args, kwargs))
    outline = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta")
    return _lazy(View(_Computed(call, result), outline), result.device)


def _ordinary_copy(tensor: Tensor) -> Tensor:
    view: View = vars(tensor)[_ATTRIBUTE]
    values = view.read().clone()
    values.__class__ = view.given_class
    vars(values).update({name: each for name, each in vars(tensor).items() if not name.startswith("_lightning_shard")})
    return values


def _name(view: View) -> str:
    return view.source.sharded.name if isinstance(view.source, Stored) else "A dequantised weight"
