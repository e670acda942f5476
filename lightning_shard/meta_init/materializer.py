"""Gives the tensors of a model built on the meta device their values, one tensor at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_shard._compat.module_private import own_buffers
from lightning_shard._compat.torch_private import own_parameters
from lightning_shard.meta_init import history, tracking
from lightning_shard.meta_init.fallback import DISPUTED, from_initialisers
from lightning_shard.meta_init.recorder import WHOLE, whole_of
from lightning_shard.meta_init.tracking import recording
from lightning_shard.values import StoredValue

__all__ = ["Materializer", "recording", "set_source"]

_REMEDY = (
    "Build the model and initialise every tensor inside `configure_model`, `trainer.init_module(empty_init=True)` or "
    "`with lightning_shard.record_init():`, or load these tensors with `load_pretrained` or from a checkpoint."
)
_MODULE_TABLES = frozenset(vars(nn.Module()))
_exact_steps = WeakIdKeyDictionary()  # from a tensor to the step of its history that gave it an exact value


def set_source(tensor: Tensor, value: Tensor, exact: bool = False) -> None:
    """Makes `value` the contents of a meta parameter or buffer. It is not read until it is needed.

    An `exact` value is not rounded to the parameter's dtype: it is a checkpoint's master.
    """
    whole = whole_of(tensor) if tensor.is_meta else None
    if whole is None:
        raise ValueError(f"Only a dense tensor on the meta device can take a source, not one on {tensor.device}.")
    if value.shape != tensor.shape:
        raise ValueError(f"A value of shape {tuple(value.shape)} cannot fill a tensor of shape {tuple(tensor.shape)}.")
    hook = tracking.parameter_hook()
    with history.real_tensors():
        history.record_copy(whole, value)
    del hook  # The tensor's history holds it from here on.
    tracking.follow(tensor)
    if exact:
        _exact_steps[tensor] = history.view_of(whole).step


def _from_source(tensor: Tensor, view: history.View) -> Tensor | None:
    """The real or stored tensor of which this one is just a copy, in the dtype that it takes."""
    if (source := history.copied_from(view)) is None:
        return None
    dtype = source.dtype if _exact_steps.get(tensor) is view.step else tensor.dtype
    return source.cast(dtype) if isinstance(source, StoredValue) else source.to("cpu", dtype)


class Materializer:
    """The values of a model's meta tensors. It holds their histories, and never a value."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._tensors: dict[int, tuple[str, Tensor]] = {}
        self._optional: set[int] = set()
        self._views: dict[int, history.View | str] | None = None
        self._steps: dict[int, history.Step | None] = {}
        for prefix, module in root.named_modules():
            for name, tensor in _meta_tensors(module):
                self._tensors.setdefault(id(tensor), (f"{prefix}.{name}" if prefix else name, tensor))
                # An example input needs no value, nor does a weight that each forward computes (`weight_norm`).
                if name.startswith("example_input_array") or (name in vars(module) and tensor.grad_fn is not None):
                    self._optional.add(id(tensor))

    def check(self) -> None:
        """Raises one error that names every meta tensor whose value is unknown. Otherwise their recording ends."""
        unknown: dict[str, list[str]] = {}
        for key, view in self._resolve().items():
            if isinstance(view, str) and key not in self._optional:
                unknown.setdefault(view, []).append(self._tensors[key][0])
        if unknown:
            raise _refusal(unknown)
        for _, tensor in self._tensors.values():
            tracking.release(tensor)

    def value(self, tensor: Tensor) -> Tensor:
        """The whole value on the CPU, or still on disk. It may be the user's own tensor: do not write to it."""
        name, view = self._tensors[id(tensor)][0], self._resolve()[id(tensor)]
        whole = whole_of(tensor) if tensor.is_meta else None
        if whole is not None and (latest := history.view_of(whole)).step is not self._steps[id(tensor)]:
            view = history.fault(latest) or latest
        if isinstance(view, str):
            raise _refusal({view: [name]})
        try:
            with history.real_tensors():
                source = _from_source(tensor, view)
                return history.replay(view).to("cpu", tensor.dtype) if source is None else source
        except RuntimeError as error:
            raise RuntimeError(f"The initialisation of {name} could not be replayed on the CPU: {error}") from error

    def stored_value(self, tensor: Tensor) -> StoredValue | None:
        """The value if it lies in a file as it is, so that any rank can read any part of it. Nothing is replayed."""
        whole = whole_of(tensor) if tensor.is_meta else None
        if whole is None:
            return None
        with history.real_tensors():
            source = history.copied_from(view := history.view_of(whole))
            if isinstance(source, StoredValue) and source.is_as_stored:
                return cast(StoredValue, _from_source(tensor, view))
        return None

    def materialize_buffers(self) -> None:
        """Replaces meta buffers and tensor attributes by real ones. Those that were shared stay shared."""
        views = self._resolve()
        made: dict[int, Tensor] = {}

        def real(value: Any) -> Any:
            if type(value) in (list, dict):
                for key in list(value) if isinstance(value, dict) else range(len(value)):
                    value[key] = real(value[key])
            elif type(value) is tuple and any(_leaves(value, "")):
                return tuple(map(real, value))
            elif id(value) in views and not isinstance(value, nn.Parameter):
                if id(value) in self._optional and isinstance(views[id(value)], str):
                    return value
                if id(value) not in made:
                    made[id(value)] = self._own_copy(value)
                return made[id(value)]
            return value

        for module in self._root.modules():
            tables: list[dict[str, Any]] = [own_buffers(module), vars(module)]
            for table in tables:
                for name, value in list(table.items()):
                    if name not in _MODULE_TABLES and any(_leaves(value, name)):
                        table[name] = real(value)
                    elif isinstance(value, torch.device) and value.type == "meta":
                        table[name] = torch.device("cpu")  # A metric, for example, remembers where it was built.

    def close(self) -> None:
        """Drops the histories, and with them the files and tensors that they refer to."""
        for _, tensor in self._tensors.values():
            tracking.release(tensor)
            if tensor.is_meta and (whole := whole_of(tensor)) is not None:
                history.forget(whole)
            vars(tensor).pop(WHOLE, None)
            _exact_steps.pop(tensor, None)
        self._tensors, self._views, self._steps = {}, {}, {}
        history.forget_borrowed()

    def _own_copy(self, tensor: Tensor) -> Tensor:
        value = self.value(tensor)
        with history.real_tensors():
            value = (value.whole() if isinstance(value, StoredValue) else value).clone()
        if isinstance(tensor, DTensor):
            return distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
        return value.requires_grad_(tensor.requires_grad and tensor.is_leaf)

    def _resolve(self) -> dict[int, history.View | str]:
        """Each tensor's history, or the reason why it has none."""
        if self._views is not None:
            return self._views
        views: dict[int, history.View | str] = {}
        blank: set[int] = set()
        built: dict[int, history.View] = {}
        for key, (_, tensor) in self._tensors.items():
            whole = whole_of(tensor)
            if whole is None:
                views[key] = f"a {type(tensor).__name__} with layout {tensor.layout} cannot be built on the meta device"
                continue
            view = history.view_of(whole)
            views[key], self._steps[key] = history.fault(view) or view, view.step
            if key in self._optional:
                continue
            if isinstance(views[key], str) and _may_be_reset(tensor, view):
                blank.add(key)
            elif views[key] is view and history.FROM_REAL_VALUES not in history.operations_behind(whole):
                built[key] = view
        found = from_initialisers(self._root, blank, built)
        if guessed := [self._tensors[key][0] for key in found if views[key] == history.UNRECORDED]:
            warnings.warn(
                f"{len(guessed)} buffers ({guessed[0]}, ...) were built on the meta device outside "
                "`configure_model`, and were not loaded. They are initialised by `reset_parameters` and "
                "`_init_weights` alone. To keep any other initialisation, build the model in `configure_model`, "
                "or under `lightning_shard.record_init()`.",
                stacklevel=3,
            )
        views.update(found)
        self._views = views
        return views


def _may_be_reset(tensor: Tensor, view: history.View) -> bool:
    """Whether the model's initialisers may supply the value.

    Nothing shows what an unrecorded build did to a parameter, so that is refused. Its buffers are let through, because
    checkpoints leave out those that follow from the config, such as rotary frequencies.
    """
    assert view.step is not None
    return history.is_blank(view.step) and not (view.step.gap and isinstance(tensor, nn.Parameter))


def _meta_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for table in (own_parameters(module), own_buffers(module), vars(module)):
        for name, value in table.items():
            if name not in _MODULE_TABLES:
                for found in _leaves(value, name):
                    # A parameter in a plain container is registered elsewhere, or is no part of the model.
                    if table is own_parameters(module) or not isinstance(found[1], nn.Parameter):
                        yield found


def _leaves(value: Any, name: str, depth: int = 4) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if value.is_meta and not nn.parameter.is_lazy(value):
            yield name, value
    elif depth and type(value) in (list, tuple, dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, Tensor | list | tuple | dict):
                yield from _leaves(item, f"{name}[{key!r}]", depth - 1)


def _refusal(unknown: dict[str, list[str]]) -> RuntimeError:
    lines = [f"  {', '.join(names)}: {reason}." for reason, names in unknown.items()]
    lines += [_REMEDY] if unknown.keys() != {DISPUTED} else []
    return RuntimeError("\n".join(["These tensors are on the meta device and have no known value:", *lines]))
