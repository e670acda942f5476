"""transformers leaves out `_init_weights` on the meta device. A recording runs it at the point where it belongs."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from lightning_shard._compat import transformers_private
from lightning_shard.meta_init.recorder import thread


class TransformersInit:
    """Wraps `PreTrainedModel.init_weights` until `stack` is closed."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._installed = False
        self._done: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def install(self) -> None:
        """Called for each new module, since transformers may be imported while the recording runs."""
        base = transformers_private.model_base()
        original = getattr(base, "init_weights", None)
        if self._installed or original is None or transformers_private.is_switched_off(original):
            return
        if original.__module__ == __name__:  # Another thread is recording.
            return

        def init_weights(model: Any, *args: Any, **kwargs: Any) -> Any:
            if thread.recording and _initialises_on_meta():
                transformers_private.require_known_initialisation(model)
                self._initialise(model)
            return original(model, *args, **kwargs)

        base.init_weights, self._installed = init_weights, True
        self._stack.callback(setattr, base, "init_weights", original)

    def notice(self, module: nn.Module) -> None:
        """Called while `module` is being built. Raises if it is a transformers model that the wrapper would miss."""
        self.install()
        if transformers_private.is_model(module) and _initialises_on_meta():
            transformers_private.require_known_initialisation(module)

    def _initialise(self, model: Any) -> None:
        # transformers marks each module that it has initialised. The marks must not outlast the call: after
        # `to_empty`, they would make `init_weights` do nothing.
        mark = transformers_private.INITIALISED_MARK
        unmarked = [module for module in model.modules() if not getattr(module, mark, False)]
        for module in unmarked:
            vars(module)[mark] = id(module) in self._done
        try:
            model.initialize_weights()
        finally:
            for module in unmarked:
                del vars(module)[mark]
                self._done[id(module)] = module


def _initialises_on_meta() -> bool:
    """`from_pretrained` also builds on the meta device, but initialises what the files lack by itself, later."""
    return torch.empty(0).is_meta and not transformers_private.in_from_pretrained()
