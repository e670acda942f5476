"""Lets weight averaging see the masters. From half weights it would average their rounding, and undo theirs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch.optim.swa_utils import AveragedModel

from lightning_shard.engine.module_state import gathered
from lightning_shard.plugin import lightning_private


def average_on_masters(trainer: Trainer, module: LightningModule, undo: contextlib.ExitStack) -> None:
    def with_masters(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with gathered(module):
            return original(*args, **kwargs)

    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    methods = [
        method
        for callback in callbacks
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging)
        for method in lightning_private.averaging_methods(callback)
    ]
    held = [value for holder in (module, *callbacks) for value in vars(holder).values()]
    averages = dict.fromkeys(value for value in (*module.modules(), *held) if isinstance(value, AveragedModel))
    for owner, name in [*methods, *((average, "update_parameters") for average in averages)]:
        undo.enter_context(lightning_private.wrapped(owner, name, with_masters))
