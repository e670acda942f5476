"""Frees the last step's gradients before `training_step`.

Lightning calls `zero_grad` only after the forward pass, when activations peak. Where it is certain to come, the
gradients' memory need not wait for it, unless the program uses them until then. Only running it can tell. So in the
first steps the values go to the host, from where any use brings them back. After such a use they are kept for good.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from lightning_shard.engine.update.shard import OptimizerShard, optimizer_shard_of
from lightning_shard.plugin import lightning_private
from lightning_shard.plugin.namespaces import counterpart

WATCHED_STEPS = 3


class EarlyRelease:
    """Wraps automatic optimization of one batch. Under manual optimization the user's `zero_grad` frees them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._shard: OptimizerShard | None = None
        self._frees = False
        self._watched_steps = 0

    def __call__(self, original: Callable[..., Any], optimizer: Optimizer, batch_idx: int, kwargs: Any) -> Any:
        shard = optimizer_shard_of(optimizer)
        if shard is None or shard.index is None:
            return original(optimizer, batch_idx, kwargs)
        release = shard.context.release
        watched = []
        if lightning_private.clears_gradients_in(self._trainer, batch_idx):
            if shard is not self._shard:
                self._agree(shard)
            if self._frees and (buckets := shard.work().whole_buckets):
                if self._watched_steps < WATCHED_STEPS:
                    self._watched_steps += 1
                    watched = buckets
                release.before_zero_grad(buckets, keep_on_host=bool(watched))
        release.paused = True
        try:
            return original(optimizer, batch_idx, kwargs)
        finally:
            release.paused = False
            # The ranks need not agree on this: one that reads alone makes each of the others use its own shard.
            if watched and any(bucket.was_brought_back for bucket in watched):
                self._frees = False

    def _agree(self, shard: OptimizerShard) -> None:
        """Collective. A callback may exist on one rank only, as loggers often do, but it needs every rank's part."""
        self._shard = shard
        keeps = not _clears_as_usual(self._trainer, shard)
        self._frees = not shard.context.weights.mesh.control.rendezvous("the first training_step", int(keeps))


def _clears_as_usual(trainer: Trainer, shard: OptimizerShard) -> bool:
    """Overriding `on_before_zero_grad` is also the way to keep gradients for a reader that begins late."""
    module = trainer.lightning_module
    of_module = counterpart(LightningModule, trainer)
    of_callback = counterpart(Callback, trainer)
    hooks: list[tuple[Any, Any]] = [
        (module.optimizer_zero_grad, of_module.optimizer_zero_grad),
        (module.on_before_zero_grad, of_module.on_before_zero_grad),
        *[(each.on_before_zero_grad, of_callback.on_before_zero_grad) for each in trainer.callbacks],  # type: ignore[attr-defined]
    ]
    is_stock = shard.stock.zero_grad is Optimizer.zero_grad and "zero_grad" not in vars(shard.optimizer)
    return is_stock and all(getattr(hook, "__func__", None) is stock for hook, stock in hooks)
