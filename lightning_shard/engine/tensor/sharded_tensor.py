"""A tensor without memory that behaves as the whole, exact tensor would.

Note [Sharded tensors]
Every operator comes to `__torch_dispatch__`, which tells four cases apart by the operator's schema alone:

- A *view* gives another sharded tensor on the same `Values`, so it follows later steps as an alias does under DDP.
- A *cast* comes from the half copy, if there is one. That is how autocast gets a weight without any traffic.
- A *write* runs on the exact values, which are then stored.
- Anything else *reads* the exact values.

Code that wants the memory itself, such as NumPy, safetensors or a collective, gets an *export*: a whole copy that
counts in place of the shards until the next optimizer step. C++ code that takes the address unasked gets an error from
torch.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import dispatch_private, subclass_private, torch_private
from lightning_shard._compat.subclass_private import PARAMETER_MARK, outside_transforms, without_dispatch
from lightning_shard._compat.torch_private import STORAGE_OFFSET, tree_leaves, tree_map_only
from lightning_shard.engine.tensor.values import Values, all_of_storage, view_in

aten = torch.ops.aten
VALUES = "_lightning_shard_values"
_NEED_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full, aten.is_same_size),
    *dispatch_private.LAYOUT_OF_TANGENTS,
}
_OVERWRITE = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_, aten._foreach_copy_}
_REPLACE_MEMORY = {aten.set_, aten.resize_, aten.resize_as_}


def _on_export(name: str) -> Callable[..., Any]:
    """A method that hands out the memory itself."""

    def method(self: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
        if subclass_private.in_compiler():  # it only wants to tell tensors apart
            return getattr(Tensor, name)(self, *args, **kwargs)
        with outside_transforms():
            memory = self._exported()
        return getattr(memory.requires_grad_(self.requires_grad), name)(*args, **kwargs)

    return method


class ShardedTensor(Tensor):
    """See Note [Sharded tensors]."""

    _lightning_shard_values: Values
    __torch_function__ = torch_private.no_torch_function

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """Libraries make a parameter like another by calling its class."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def on(cls, values: Values, shape: Sequence[int], strides: Sequence[int], dtype: Any, device: Any) -> ShardedTensor:
        with torch.inference_mode(False):
            tensor = subclass_private.without_memory(cls, shape, strides, dtype, device)
        tensor._lightning_shard_values = values
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(func, args, kwargs or {})

    def _assign(self, value: Tensor) -> None:
        """`tensor.data = value`. As under DDP, earlier views keep the old values, and the new memory is shared."""
        own = self._lightning_shard_values
        if own.assign(self, value):
            return
        other = None
        if isinstance(value, ShardedTensor):
            other = value._lightning_shard_values
            if other.owner is own.owner and other.covers(value):
                return point_at(self, other, value)
            with torch.no_grad():
                value = value.clone()
        point_at_memory(self, value.detach())
        self._lightning_shard_values.alias_of = other

    data = property(torch_private.GET_DATA, lambda self, value: self._assign(value))  # type: ignore[assignment]
    data_ptr = _on_export("data_ptr")
    untyped_storage = _on_export("untyped_storage")
    apply_ = _on_export("apply_")
    __dlpack__ = _on_export("__dlpack__")

    @property
    def __cuda_array_interface__(self) -> Any:  # type: ignore[override]
        if not self.is_cuda:
            raise AttributeError("__cuda_array_interface__")
        return self._exported().__cuda_array_interface__

    def _exported(self) -> Tensor:
        values = self._lightning_shard_values
        return elements_of(values, values.export(), self)

    def numpy(self, *, force: bool = False) -> Any:
        if self._lightning_shard_values.can_export:
            return _on_export("numpy")(self, force=force)
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    # These two would take our dispatch key for the name of a device.
    def new(self, *args: Any, **kwargs: Any) -> Any:
        return self.new_empty(0).new(*args, **kwargs)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.new_empty(0).new_tensor(*args, **kwargs)

    def __format__(self, spec: str) -> str:
        return format(self.detach().clone(), spec) if spec or not self.ndim else repr(self)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def share_memory_(self) -> ShardedTensor:
        self.untyped_storage().share_memory_()
        return self

    def is_shared(self) -> bool:
        memory = self._lightning_shard_values.memory
        return memory is not None and memory.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        """It shows no values, since a debugger or an error message must not wait for other ranks."""
        shape, name = tuple(self.shape), self._lightning_shard_values.name
        return f"ShardedTensor({name}, shape={shape}, dtype={self.dtype}): .clone() gives its values"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        plain = self._plain_copy()
        vars(plain).update(copy.deepcopy(vars(plain), memo))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def _plain_copy(self) -> Tensor:
        """With the user's own class and attributes."""
        values = self.detach().clone()
        if PARAMETER_MARK in vars(self):
            given = next((cls for cls in type(self).__mro__ if not issubclass(cls, ShardedTensor)), Tensor)
            values = torch_private.make_subclass(nn.Parameter if given is Tensor else given, values, self.requires_grad)
        ours = ("_lightning_shard", "_dynamo", PARAMETER_MARK)
        vars(values).update({name: value for name, value in vars(self).items() if not name.startswith(ours)})
        return values


def point_at(tensor: ShardedTensor, values: Values, like: Tensor) -> None:
    """Gives the tensor other values, and the layout and storage of `like`. Autograd takes it for the same tensor."""
    with torch_private.without_subclass_overrides():
        torch_private.SET_DATA(tensor, like)
    tensor._lightning_shard_values = values


def point_at_memory(tensor: ShardedTensor, memory: Tensor) -> None:
    old = tensor._lightning_shard_values
    with torch.inference_mode(False):
        like = subclass_private.with_memory(ShardedTensor, memory)
    point_at(tensor, Values(old.name, old.owner, all_of_storage(memory)), like)


def elements_of(values: Values, flat: Tensor, tensor: Tensor) -> Tensor:
    """As `view_in`, also for a view of the values as another dtype, or as their conjugates."""
    if flat.dtype == tensor.dtype or values.gives_plain_views:
        view = view_in(flat, tensor)
    else:
        start = STORAGE_OFFSET(flat) * flat.itemsize // tensor.itemsize + STORAGE_OFFSET(tensor)
        view = flat.new_empty(0, dtype=tensor.dtype).set_(flat.untyped_storage(), start, tensor.shape, tensor.stride())
    view = view.conj() if tensor.is_conj() else view
    return subclass_private.negated_view(view) if tensor.is_neg() else view


def dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if func.overloadpacket in _NEED_NO_VALUES:
        with without_dispatch():
            return func(*args, **kwargs)
    if isinstance(first, ShardedTensor):
        if func.is_view:
            return _view(func, args, kwargs)
        if func is dispatch_private.TO_COPY and (cast := _cast(first, **kwargs)) is not None:
            return cast
        if func is aten.copy_.default and first is args[1]:
            return first
        if torch.Tag.inplace_view in func.tags:
            return _change_layout(func, args, kwargs)
        if func is aten.record_stream.default:
            return None
    elif func.__name__.startswith("_foreach_") and isinstance(first, list | tuple) and len(first) > 1:
        return _one_by_one(func, args, kwargs)
    return _compute(func, args, kwargs)


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if subclass_private.is_composite(func):  # such as `reshape`, which may copy
        return func.decompose(*args, **kwargs)
    base = args[0]
    values = base._lightning_shard_values

    def wrapped(view: Tensor) -> Tensor:
        view = subclass_private.as_wrapper(type(base), view)
        view._lightning_shard_values = values
        return view

    with torch.inference_mode(base.is_inference()), torch_private.below_autograd():
        if values.gives_plain_views:
            return func(base._exported(), *args[1:], **kwargs)
        with outside_transforms():
            with without_dispatch():
                views = func(*args, **kwargs)
            return wrapped(views) if isinstance(views, Tensor) else list(map(wrapped, views))


def _cast(tensor: ShardedTensor, dtype: torch.dtype | None = None, **options: Any) -> Tensor | None:
    keeps_layout = options.get("memory_format") in (None, torch.preserve_format) and not options.get("pin_memory")
    if dtype is None or tensor.is_neg() or not keeps_layout or options.get("device") not in (None, tensor.device):
        return None
    return tensor._lightning_shard_values.cast(tensor, dtype)


def _change_layout(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    tensor = args[0]
    if func is aten.set_.source_Tensor:
        with subclass_private.with_callers_autocast():  # `.data =` needs the dispatch keys that are off in here
            tensor.data = args[1]
    elif func.overloadpacket not in _REPLACE_MEMORY:
        with without_dispatch():
            func(*args, **kwargs)
    elif func is not aten.resize_.default or tuple(args[1]) != tensor.shape:
        raise RuntimeError(
            f"{tensor._lightning_shard_values.name} is sharded, so {func} cannot give it other memory. Resize "
            "parameters before training starts, in `setup` or `configure_model`."
        )
    return tensor


def _one_by_one(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A `_foreach_` operator over a whole model would otherwise gather all of it at once."""
    results: list[Tensor] = []
    for index in range(len(args[0])):
        # An overload that ends in "Tensor" and has three lists takes one scalar for each entry, in a tensor.
        one = [each[index : index + 1] if _has_entry_for_each(each, args) else each for each in args]
        results += dispatch(func, one, kwargs) or ()
    return results or None


def _has_entry_for_each(argument: Any, args: Any) -> bool:
    return isinstance(argument, list | tuple) or (
        isinstance(argument, Tensor) and len(args) == 4 and argument.ndim == 1
    )


def _compute(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ShardedTensor)]
    targets = tree_leaves(dispatch_private.written_arguments(func, args, kwargs))
    written = {each._lightning_shard_values: each for each in targets if isinstance(each, ShardedTensor)}
    flats: dict[Values, Tensor] = {}
    for leaf in leaves:
        values = leaf._lightning_shard_values
        if values in flats:
            continue
        if func.namespace == "c10d":  # its schema does not say what it writes, and it may write later
            flats[values] = values.export()
        elif values in written:
            is_only_use = sum(other._lightning_shard_values is values for other in leaves) == 1
            flats[values] = values.begin_write(
                func.overloadpacket in _OVERWRITE and is_only_use and values.covers(leaf)
            )
        else:
            flats[values] = values.read()
    plain = {id(leaf): elements_of(own := leaf._lightning_shard_values, flats[own], leaf) for leaf in leaves}
    plain_args, plain_kwargs = tree_map_only(ShardedTensor, lambda leaf: plain[id(leaf)], (args, kwargs))
    if func.namespace in ("aten", "c10d"):
        result = func(*plain_args, **plain_kwargs)
    else:
        with subclass_private.with_callers_autocast():
            result = func(*plain_args, **plain_kwargs)
    if not written:
        return result
    for values in written:
        values.end_write(flats[values])
    given = {id(plain[id(leaf)]): leaf for leaf in leaves}
    return tree_map_only(Tensor, lambda tensor: given.get(id(tensor), tensor), result)
