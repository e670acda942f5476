"""Values for meta tensors that the build has left unwritten, as models for FSDP do, and for unrecorded buffers.

The model's own initialisers (`reset_parameters`, transformers' `init_weights`) are recorded instead. They run on a
shadow of the model, so that they cannot touch a real or an already known tensor.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import transformers_private
from lightning_shard._compat.module_private import RESET_METHODS, own_buffers, own_children
from lightning_shard._compat.torch_private import own_parameters
from lightning_shard.meta_init import history
from lightning_shard.meta_init.recorder import whole_of
from lightning_shard.meta_init.tracking import recording


def from_initialisers(root: nn.Module, wanted: list[Tensor]) -> dict[int, history.View | None]:
    """For the id of each wanted tensor, how the model's initialisers would fill it. None if they would not."""
    with torch.random.fork_rng(devices=[]), recording(), torch.device("meta"):
        shadow = _Shadow({id(tensor) for tensor in wanted})
        shadow.copy(root)
        return {id(tensor): shadow.outcome(tensor) for tensor in wanted}


class _Shadow:
    """A copy of the model's modules with meta tensors of its own, on which the initialisers run."""

    def __init__(self, wanted: set[int]) -> None:
        self._wanted = wanted
        self._copies: dict[int, nn.Module] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._places: dict[int, tuple[nn.Module, str]] = {}  # An initialiser may put another tensor there.

    def copy(self, module: nn.Module) -> nn.Module:
        """Copies and initialises the children before the parent, as constructors do."""
        if id(module) in self._copies:
            return self._copies[id(module)]
        placed_before = len(self._places)
        copy: Any = object.__new__(type(module))
        self._copies[id(module)] = copy
        for name, value in vars(module).items():
            vars(copy)[name] = value.copy() if type(value) in (dict, OrderedDict, list, set) else value
        vars(copy).pop(transformers_private.INITIALISED_MARK, None)
        for name, child in own_children(module).items():
            if child is not None:
                own_children(copy)[name] = self.copy(child)
        for name, value in vars(copy).items():
            if type(value) is list:
                vars(copy)[name] = [self._copies.get(id(item), item) for item in value]
        for table in (own_parameters(copy), own_buffers(copy), vars(copy)):
            for name, value in list(table.items()):
                if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                    table[name] = self._stand_in(value)
                    if id(value) in self._wanted:
                        self._places.setdefault(id(value), (copy, name))
        if len(self._places) > placed_before:
            self._initialise(copy)
        return copy

    def outcome(self, tensor: Tensor) -> history.View | None:
        if id(tensor) not in self._places:
            return None
        view = history.view_of(getattr(*self._places[id(tensor)]).to("meta"))
        return None if view.shape != tuple(tensor.shape) or history.fault(view) else view

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """One for all the places where a tied tensor sits. It starts with the tensor's value, if that is known."""
        if id(tensor) not in self._stand_ins:
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            source = whole_of(tensor) if tensor.is_meta else tensor
            if source is not None and id(tensor) not in self._wanted:
                with history.real_tensors():
                    history.record_copy(made, source)
            is_parameter = isinstance(tensor, nn.Parameter)
            self._stand_ins[id(tensor)] = nn.Parameter(made, tensor.requires_grad) if is_parameter else made
        return self._stand_ins[id(tensor)]

    def _initialise(self, module: Any) -> None:
        # Only the class's method: one that was assigned to the instance would write to the real model.
        reset = next(filter(callable, (getattr(type(module), name, None) for name in RESET_METHODS)), None)
        if reset is not None:
            reset(module)
        if transformers_private.is_model(module):
            module.init_weights()
