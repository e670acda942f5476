"""Lightning saves an epoch just before it steps plateau schedulers, and forgets that step on resuming."""

from __future__ import annotations

from lightning.pytorch import Trainer

from lightning_shard.plugin import lightning_private

KEY = "due_plateau_steps"


def due_steps(trainer: Trainer) -> dict[int, float]:
    """The metric with which each plateau scheduler, by its index, is about to step."""
    if trainer.interrupted or not trainer.lightning_module.automatic_optimization:
        return {}
    if not lightning_private.is_ending_a_whole_epoch(trainer):
        return {}
    return {
        index: float(trainer.callback_metrics[config.monitor])
        for index, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau and config.interval == "epoch"
        if (trainer.current_epoch + 1) % config.frequency == 0 and config.monitor in trainer.callback_metrics
    }


def catch_up(trainer: Trainer, due: dict[int, float]) -> None:
    for index, config in enumerate(trainer.lr_scheduler_configs):
        if index in due and config.reduce_on_plateau:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, due[index])
