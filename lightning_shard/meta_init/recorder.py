"""Watches a model being built on the meta device, and adds what happens to each tensor's history."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from lightning_shard._compat import dispatch_private, init_private
from lightning_shard._compat.torch_private import local_tensor, tree_leaves, tree_map_only
from lightning_shard.meta_init import history

aten = torch.ops.aten
# The attribute, of a DTensor or of its local storage, that holds the meta tensor of the global shape.
WHOLE = "_lightning_shard_whole"

_FRESH = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_SHAPED_LIKE = {f"{name}_like" for name in ("zeros", "ones", "full", "rand", "randn", "randint")}
_SHAPED_LIKE |= {"new_zeros", "new_ones", "new_full"}
_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"}
_HANDLERS = ("_direct_caller", "answer_is_meta", "__torch_function__", "handle_torch_function")
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class _Thread(threading.local):
    recording = False


thread = _Thread()


@contextmanager
def modes(note: Callable[[Tensor], None] = lambda tensor: None) -> Iterator[None]:
    """Records this thread's calls, unless that is done already. `note` is told the meta tensors that they touch."""
    if thread.recording:
        yield
        return
    with _AboveDispatcher(note), _Operators():
        thread.recording = True
        try:
            yield
        finally:
            thread.recording = False


def whole_of(tensor: Tensor) -> Tensor | None:
    """The plain meta tensor that carries this one's history: itself or, for a DTensor, one of the global shape."""
    if not isinstance(tensor, DTensor):
        return tensor if history.has_own_storage(tensor) else None
    if WHOLE not in vars(tensor):
        local = local_tensor(tensor)
        whole = getattr(local.untyped_storage(), WHOLE, None)
        if whole is None and all(placement.is_replicate() for placement in tensor.placements):
            whole = local
        if whole is None or (whole.shape, whole.dtype) != (tensor.shape, tensor.dtype):
            with history.real_tensors():
                whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        vars(tensor)[WHOLE] = whole
    return vars(tensor)[WHOLE]


def _direct_caller() -> FrameType:
    """The frame that made the torch call which the calling mode handles."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and frame.f_code.co_name in _HANDLERS:
        frame = frame.f_back
    return frame


class _AboveDispatcher(TorchFunctionMode):
    """Catches what never reaches an operator: Python data, and initialisers that skip meta tensors."""

    def __init__(self, note: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            args = (args[0], *_indexed_with_tensors(*args))
        elif func == dispatch_private.SET_DATA and _is_meta(args[0]) and not args[1].is_meta:
            args = (args[0], args[1].to("meta"))
        elif func == dispatch_private.SET_DATA and _is_meta(args[1]) and not args[0].is_meta:
            args = (args[0], args[1].to(args[0].device))  # as peft's PiSSA makes a real adapter of a meta weight
        result = func(*args, **kwargs)
        for each in (*args[:1], *(result if isinstance(result, tuple) else [result])):
            if type(each) in (Tensor, nn.Parameter) and each.is_meta:
                self._note(each)
        if func in _FROM_DATA and result.is_meta:
            data = args[1:] if func is Tensor.new_tensor else args
            if not any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves((data, kwargs))):
                on_host = {**kwargs, "device": "cpu", "dtype": result.dtype}
                on_host.pop("copy", None)
                with history.real_tensors():
                    history.record_copy(result, func(*args, **on_host))
        elif result is True and func == dispatch_private.GET_IS_META:
            return answer_is_meta(args[0])
        elif func is Tensor.requires_grad_ and args[0].is_meta:
            # `distribute_tensor` ends with this call on the local part, which is where the part is linked to the whole.
            whole = init_private.tensor_being_distributed(_direct_caller())
            if whole is not None and whole.untyped_storage() is not result.untyped_storage():
                setattr(result.untyped_storage(), WHOLE, whole)
        return result


def answer_is_meta(tensor: Tensor) -> bool:
    """For a meta tensor. Some of torch's functions ask this, and then skip what must be recorded."""
    caller = _direct_caller()
    if (call := init_private.skipped_initialiser(caller)) is not None:
        _record_initialiser(*call)
    # torch would warn that a copy into a meta tensor does nothing, but this one is recorded.
    return tensor is not init_private.tensor_being_loaded(caller)


def _indexed_with_tensors(tensor: Tensor, index: Any, *value: Any) -> tuple[Any, ...]:
    """Turns lists of positions into real tensors. torch would make meta tensors of them, and so lose the positions."""

    def positions(item: Any) -> Any:
        listed = isinstance(item, list | range) and len(item) > 0 and all(isinstance(entry, int) for entry in item)
        return torch.tensor(item, device="cpu") if listed else item

    return (tuple(map(positions, index)) if isinstance(index, tuple) else positions(index), *value)


def _record_initialiser(function: Callable[..., Any], arguments: list[Any]) -> None:
    tensor, *rest = arguments
    whole = whole_of(tensor)
    if whole is not None:
        with history.real_tensors():
            history.record(function, (whole, *rest), {}, written=[whole], overwrites=True, random=True)


class _Operators(dispatch_private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with dispatch_private.without_function_modes():
            if not history.borrowed and not _names_meta((*args, *kwargs.values())):
                return func(*args, **kwargs)
            if any(isinstance(leaf, DTensor) and leaf.is_meta for leaf in tree_leaves((args, kwargs))):
                return _run_on_wholes(func, args, kwargs)
            return _run(func, args, kwargs)


def _names_meta(values: Any) -> bool:
    """Whether an operator's arguments hold a meta tensor or the meta device. Real models pay for little but this."""
    for value in values:
        if isinstance(value, Tensor):
            if value.is_meta:
                return True
        elif isinstance(value, torch.device):
            if value.type == "meta":
                return True
        elif isinstance(value, (list, tuple)) and _names_meta(value):
            return True
    return False


def _written(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    if not dispatch_private.is_mutable(func) or torch.Tag.inplace_view in func.tags:
        return []
    values = dispatch_private.written_arguments(func, args, kwargs)
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta and history.has_own_storage(value)


def _run(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operator, and adds it to the history of each meta tensor that it writes or makes."""
    written = _written(func, args, kwargs)
    for tensor in written:
        if not tensor.is_meta and history.has_own_storage(tensor):
            history.Given.before_write(tensor)
    written = [tensor for tensor in written if _is_meta(tensor)]
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if _is_meta(leaf)]
    if written and func is aten.copy_.default:
        # The source may be on disk, and its shape is all that the meta kernel needs.
        result = func(args[0], torch.empty(args[1].shape, dtype=args[1].dtype, device="meta"))
    else:
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            if written or not inputs or any(history.fault(history.view_of(tensor)) for tensor in inputs):
                raise
            return _run_on_values(func, args, kwargs)

    storages = {id(tensor.untyped_storage()) for tensor in inputs}
    results = [
        (position, leaf)
        for position, leaf in enumerate(tree_leaves(result))
        if _is_meta(leaf) and id(leaf.untyped_storage()) not in storages
    ]
    if torch.Tag.inplace_view in func.tags or not (written or results):
        return result
    name = func.overloadpacket.__name__
    if name in _FRESH and results:
        history.record_fresh(result)
        return result
    history.record(
        func,
        args,
        kwargs,
        written=written,
        results=results,
        overwrites=name in _OVERWRITING or "out" in kwargs,
        reads_first=name not in _SHAPED_LIKE,
        random=torch.Tag.nondeterministic_seeded in func.tags,
    )
    for tensor in written:
        if (whole := getattr(tensor.untyped_storage(), WHOLE, None)) is not None:
            history.set_step(whole, history.Step(gap="one rank's part of it was written through `to_local()`"))
    return result


def _run_on_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Replays the inputs for an operator that needs their values, such as `item()`, `tolist()` and `nonzero()`."""

    def value(tensor: Tensor) -> Tensor:
        return history.replay(history.view_of(tensor)) if _is_meta(tensor) else tensor

    def back_on_meta(real: Tensor) -> Tensor:
        tensor = torch.empty_like(real, device="meta")
        history.record_copy(tensor, real)
        return tensor

    real_args, real_kwargs = tree_map_only(Tensor, value, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    stays_real = dispatch_private.is_mutable(func) or "device" in kwargs
    return result if stays_real else tree_map_only(Tensor, back_on_meta, result)


def _run_on_wholes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An operator on DTensors is recorded as the same operator on the whole tensors."""
    whole_args, whole_kwargs = tree_map_only(
        DTensor, lambda part: whole_of(part) if part.is_meta else part.full_tensor(), (args, kwargs)
    )
    written = _written(func, args, kwargs)
    if len(written) == 1 and args and written[0] is args[0]:
        _run(func, whole_args, whole_kwargs)
        return args[0]
    result = func(*args, **kwargs)
    parts = tree_leaves(result)
    if written or any(isinstance(part, DTensor) and part.is_meta for part in parts):
        for part, whole in zip(parts, tree_leaves(_run(func, whole_args, whole_kwargs)), strict=False):
            if isinstance(part, DTensor):
                vars(part)[WHOLE] = whole
    return result
