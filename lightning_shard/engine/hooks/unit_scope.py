"""Stage 3: the hooks that give a module its parameters for the length of its forward."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from lightning_shard._compat import subclass_private, torch_private
from lightning_shard.engine.params.gatherer import Gatherer, Unit
from lightning_shard.engine.params.saved_weights import saving_notes
from lightning_shard.engine.params.transient import Transient

_ATTRIBUTE = "_lightning_shard_scope"
_HOOK_KEY = -1
_BREAKS_THE_GRAPH = (
    "At stage 3, lightning_shard gathers a unit's weights between two graphs. For fullgraph=True compile each block, "
    "and do so before the model is sharded: in `__init__` or `configure_model`, or before `fabric.setup`."
)


class UnitScope(Transient):
    """A context that may be entered many times, also from inside itself."""

    def __init__(self, module: nn.Module, gatherer: Gatherer, units: list[Unit]) -> None:
        self._module = module
        self._gatherer = gatherer
        self._units = units
        # For each entry that has not been left: the units that it has unsharded, and its saved-tensor hooks.
        self._entries: list[tuple[list[Unit], contextlib.AbstractContextManager[Any] | None]] = []
        vars(module)[_ATTRIBUTE] = self
        # The hooks are plain functions that look the scope up, so that in a copy of the module they do nothing.
        self._unhook = torch_private.add_forward_hooks(module, _HOOK_KEY, _before_forward, _after_forward, first=True)

    def __enter__(self) -> None:
        begun: list[Unit] = []
        hooks = saving_notes() if self._gatherer.serves_compiled_code else None
        if hooks is not None:
            hooks.__enter__()
        self._entries.append((begun, hooks))
        if torch_private.in_function_transform():
            return  # it allows no saved-tensor hooks, so each use gathers by itself, and its graph keeps the memory
        with subclass_private.outside_transforms():
            for unit in self._units:
                for sharded in unit.sharded_params:
                    if not sharded.is_summoned:  # inside `gathered` a rank may call the model alone
                        self._gatherer.begin_forward(unit, id(self))
                        begun.append(unit)
                        break

    def __exit__(self, *_: Any) -> None:
        if self._entries:
            begun, hooks = self._entries.pop()
            if hooks is not None:
                hooks.__exit__(None, None, None)
            with subclass_private.outside_transforms():
                for unit in reversed(begun):
                    self._gatherer.end_forward(unit)

    def unwind(self) -> None:
        """torch skips even `always_call` hooks for KeyboardInterrupt."""
        while self._entries:
            self.__exit__()

    def remove(self) -> None:
        vars(self._module).pop(_ATTRIBUTE, None)
        self._unhook()


def scope_of(module: nn.Module) -> UnitScope | None:
    return vars(module).get(_ATTRIBUTE)


@torch.compiler.disable(reason=_BREAKS_THE_GRAPH)
def _before_forward(module: nn.Module, *_: Any) -> None:
    """torch's quantisation copies it to the layer's replacement, as a hook that gets no keywords."""
    if (scope := vars(module).get(_ATTRIBUTE)) is not None:
        scope.__enter__()


@torch.compiler.disable(reason=_BREAKS_THE_GRAPH)
def _after_forward(module: nn.Module, args: Any, output: Any) -> None:
    if (scope := vars(module).get(_ATTRIBUTE)) is not None:
        scope.__exit__()
