"""Initial values for meta tensors whose construction was not recorded.

The model's own initialisers (`reset_parameters`, transformers' `init_weights`) are recorded instead. They run on a
shadow of the model, so that they cannot touch a real or an already known tensor.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import transformers_private
from lightning_shard._compat.module_private import RESET_METHODS, own_buffers, own_children
from lightning_shard._compat.torch_private import own_parameters, version_of
from lightning_shard.meta_init import history
from lightning_shard.meta_init.recorder import recording
from lightning_shard.meta_init.tracking import whole_of

_LIBRARIES = ("torch", "transformers", "lightning", "pytorch_lightning", "peft", "builtins")
_WRITES = {name for name in [*dir(Tensor), *dir(nn.init)] if name.endswith("_") and not name.startswith("_")}
_WRITES = (_WRITES | {"apply", "data", "load_state_dict"}) - {"requires_grad_", "share_memory_"}


def own_tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """The module's parameters, buffers and tensor attributes, each with the table that holds it."""
    for table in (own_parameters(module), own_buffers(module), vars(module)):
        for name, value in list(table.items()):
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                yield table, name, value


def from_initialisers(root: nn.Module, wanted: list[Tensor]) -> dict[int, history.View | str]:
    """For the id of each wanted tensor, how the model's initialisers would fill it, or why they cannot be trusted."""
    with torch.random.fork_rng(devices=[]), recording(), torch.device("meta"):
        shadow = _Shadow({id(tensor) for tensor in wanted})
        shadow.copy(root)
        return {id(tensor): shadow.outcome(tensor) for tensor in wanted}


class _Shadow:
    """A copy of the model's modules with meta tensors of its own, on which the initialisers run."""

    def __init__(self, wanted: set[int]) -> None:
        self._wanted = wanted
        self._copies: dict[int, nn.Module] = {}
        self._below: dict[int, list[_Slot]] = {}
        self._slots: dict[int, list[_Slot]] = {}

    def copy(self, module: nn.Module) -> nn.Module:
        """Copies and initialises the children before the parent, as constructors do. Ties are left undone."""
        if id(module) in self._copies:
            return self._copies[id(module)]
        copy = self._copies[id(module)] = object.__new__(type(module))
        below = self._below[id(module)] = []
        vars(copy).update({name: _own_container(value) for name, value in vars(module).items()})
        vars(copy).pop(transformers_private.INITIALISED_MARK, None)
        for name, child in own_children(module).items():
            if child is not None:
                own_children(copy)[name] = self.copy(child)
                below += self._below[id(child)]
        for name, value in vars(copy).items():
            if type(value) is list:
                vars(copy)[name] = [self._copies.get(id(item), item) for item in value]
        own = []
        for table, name, tensor in own_tensors(copy):
            table[name] = _stand_in(tensor)
            if id(tensor) in self._wanted:
                own.append(_Slot(copy, name, tensor))
                self._slots.setdefault(id(tensor), []).append(own[-1])
        below += own
        if below:
            self._initialise(copy, own, below)
        return copy

    def _initialise(self, module: Any, own: list[_Slot], below: list[_Slot]) -> None:
        kind: type = type(module)
        try:
            reset = next((name for name in RESET_METHODS if callable(getattr(kind, name, None))), None)
            if reset:
                getattr(module, reset)()
            for slot in own:
                slot.owner_step = slot.view().step
            if transformers_private.is_model(module):
                for slot in below:
                    slot.count_writes()
                module.init_weights()
        except Exception as error:
            for slot in below:
                slot.doubt = f"the initialiser of {kind.__name__} raised {error!r}"
        names = _names_in_constructor(kind)
        for slot in below:
            replaced = slot.module is not module and slot.edits == 0 and {"Parameter", slot.name} <= names
            # peft starts an adapter at zero, and `reset_parameters` would make it random.
            if replaced or names & _WRITES or kind.__module__.startswith("peft."):
                slot.doubt = f"{history.UNRECORDED}, and {kind.__name__}.__init__ sets weights itself"

    def outcome(self, tensor: Tensor) -> history.View | str:
        slots = self._slots.get(id(tensor))
        if not slots:
            return history.UNRECORDED
        for slot in slots:
            if slot.doubt:
                return slot.doubt
        # Of tied tensors, one that a parent went on to initialise wins, and otherwise the first.
        overridden = [slot for slot in slots if slot.view().step is not slot.owner_step]
        slot = max(overridden, key=lambda slot: slot.view().step.serial) if overridden else slots[0]  # type: ignore[union-attr]
        view = slot.view()
        if view.shape != tuple(tensor.shape) or history.fault(view):
            return f"{history.UNRECORDED}, and no `reset_parameters` or `_init_weights` writes all of it"
        if slot.edits > slot.count_writes():
            return f"{history.UNRECORDED}, and more than `reset_parameters` has written to it"
        return view


class _Slot:
    """One place in the shadow where a wanted tensor sits."""

    def __init__(self, module: nn.Module, name: str, original: Tensor) -> None:
        self.module, self.name = module, name
        whole = whole_of(original)
        self.edits = max(version_of(original), 0 if whole is None else version_of(whole))
        self.owner_step: history.Step | None = None
        self.doubt: str | None = None
        self._writes = 0

    def view(self) -> history.View:
        tensor = getattr(self.module, self.name)
        return history.view_of(tensor if tensor.is_meta else tensor.to("meta"))

    def count_writes(self) -> int:
        """How many in-place writes the constructors explain.

        The first call fixes the number. It comes before transformers' initialisers, which the original never ran.
        """
        self._writes = self._writes or version_of(getattr(self.module, self.name))
        return self._writes


def _own_container(value: Any) -> Any:
    return value.copy() if type(value) in (dict, list, set) or type(value).__name__ == "OrderedDict" else value


def _stand_in(tensor: Tensor) -> Tensor:
    stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    source = whole_of(tensor) if tensor.is_meta else tensor
    if source is not None and not (source.is_meta and history.is_blank(history.view_of(source).step)):  # type: ignore[arg-type]
        with history.real_tensors():
            history.record_copy(stand_in, source)
    return nn.Parameter(stand_in, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else stand_in


@functools.lru_cache(maxsize=256)
def _names_in_constructor(kind: type) -> frozenset[str]:
    """The names that a user's `__init__` mentions, and those in the methods and functions it names, resets excepted.

    They show whether a constructor sets weights itself. The version counter shows most writes to a meta tensor, but not
    those through `.data`, nor `trunc_normal_`.
    """
    classes = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]
    names: set[str] = set()
    waiting = [vars(base).get("__init__") for base in classes]
    while waiting:
        function = inspect.unwrap(waiting.pop())  # type: ignore[arg-type]
        if inspect.isfunction(function) and (function.__module__ or "").partition(".")[0] not in _LIBRARIES:
            for name in set(_names(function.__code__)) - names - set(RESET_METHODS):
                names.add(name)
                waiting += [function.__globals__.get(name), *(vars(base).get(name) for base in classes)]
    return frozenset(names)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
