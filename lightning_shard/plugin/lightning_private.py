"""The private parts of Lightning that the plugins need, in one place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.core.optimizer import _MockOptimizer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO
from lightning.pytorch.utilities.exceptions import _TunerExitException
from torch.distributed.device_mesh import DeviceMesh

from lightning_shard.plugin.namespaces import counterpart, is_a

# What a run's hooks wrap, by a name of ours: the object, as a path from the Trainer, and its method.
SEAMS = {
    "run": ("", "_run_stage"),
    "training epoch": ("fit_loop.epoch_loop", "run"),
    "start of an epoch": ("fit_loop.epoch_loop", "on_run_start"),
    "training batch": ("fit_loop.epoch_loop", "advance"),
    "automatic optimization": ("fit_loop.epoch_loop.automatic_optimization", "run"),
    "SIGTERM broadcast": ("fit_loop.epoch_loop", "_broadcast_sigterm_tensor"),
    "validation is due": ("fit_loop.epoch_loop", "_should_check_val_fx"),
    "start of validation in fit": ("fit_loop.epoch_loop.val_loop", "on_run_start"),
    "end of validation in fit": ("fit_loop.epoch_loop.val_loop", "on_run_end"),
    "end of validate": ("validate_loop", "on_run_end"),
    "end of test": ("test_loop", "on_run_end"),
    "end of predict": ("predict_loop", "on_run_end"),
    "batch of validation in fit": ("fit_loop.epoch_loop.val_loop", "_evaluation_step"),
    "batch of validate": ("validate_loop", "_evaluation_step"),
    "batch of test": ("test_loop", "_evaluation_step"),
    "batch of predict": ("predict_loop", "_predict_step"),
    "choice of a checkpoint": ("_checkpoint_connector", "_select_ckpt_path"),
    "start of restoring": ("_checkpoint_connector", "_restore_modules_and_callbacks"),
    "SIGTERM handler": ("_signal_connector", "_sigterm_notifier_fn"),
    "requeue handler": ("_signal_connector", "_slurm_sigusr_handler_fn"),
}
# What `fabric.no_backward_sync` asks a strategy for.
BackwardSyncControl = _BackwardSyncControl
# The method by which ModelCheckpoint points last.ckpt at a checkpoint.
LINK_LAST = "_link_checkpoint"
# The methods by which it saves or links last.ckpt, and removes an old checkpoint.
SAVE_LAST = "_save_last_checkpoint"
REMOVE_CHECKPOINT = "_remove_checkpoint"
# The method by which it lists the candidates for ckpt_path="last".
FIND_LAST = "_find_last_checkpoints"
# The method in which a torchmetrics Metric runs its collectives.
METRIC_SYNC = "_sync_dist"
# Where `WeightAveraging` keeps its `AveragedModel`, and the methods that swap it with the model and copy it there.
AVERAGE_MODEL, AVERAGE_SWAPS = "_average_model", ("_swap_models", "_copy_average_to_current")


def seam(trainer: Trainer, name: str) -> tuple[Any, str]:
    path, method = SEAMS[name]
    owner: Any = trainer
    for attribute in filter(None, path.split(".")):
        owner = getattr(owner, attribute)
    return owner, method


class _Wrapped:
    def __init__(self, owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
        self._place, self._call = (owner, method), partial(wrapper, getattr(owner, method))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, self._place  # a copy of the owner, whose attributes are not yet set, has the class's method


@contextlib.contextmanager
def wrapped(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a while, calls of `owner.method(...)` become `wrapper(the original, ...)`."""
    own = vars(owner).get(method)
    setattr(owner, method, _Wrapped(owner, method, wrapper))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, method)
        else:
            setattr(owner, method, own)


def is_placeholder(optimizer: Any) -> bool:
    """Lightning's stand-in for `configure_optimizers` returning None."""
    return is_a(optimizer, _MockOptimizer)


def is_tuner_exit(error: BaseException) -> bool:
    return is_a(error, _TunerExitException)


def is_ending_a_whole_epoch(trainer: Trainer) -> bool:
    """True during the `on_train_epoch_end` hooks of an epoch that has used all its batches."""
    in_hook = trainer.lightning_module._current_fx_name == "on_train_epoch_end"
    return in_hook and trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def keeps_early_iterator_for_new_epoch(trainer: Trainer) -> bool:
    """Whether a resumed run is about to begin an epoch with the iterator that it made while it set up its data."""
    loop = trainer.fit_loop
    is_resuming = loop.is_resuming or loop.epoch_loop.restarting
    return is_resuming and trainer.current_epoch > 0 and loop.epoch_loop.batch_progress.current.ready == 0


def loader_states(trainer: Trainer) -> list[dict[str, Any]]:
    """Of the training loaders that have a `state_dict`."""
    loaders = trainer.fit_loop._combined_loader
    return [] if loaders is None else loaders._state_dicts()


def load_loader_states(trainer: Trainer, states: list[dict[str, Any]]) -> None:
    if trainer.fit_loop._combined_loader is not None:
        trainer.fit_loop._combined_loader._load_state_dicts(states)


def set_loader_states_to_load(trainer: Trainer, states: list[dict[str, Any]]) -> None:
    trainer.fit_loop._combined_loader_states_to_load = states


def clears_gradients_in(trainer: Trainer, batch_idx: int) -> bool:
    """Whether automatic optimization calls `zero_grad` after this batch's forward pass."""
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    return not loop._skip_backward and batch_idx % trainer.accumulate_grad_batches == 0


def trainer_of(module: LightningModule | None) -> Trainer | None:
    return None if module is None else module._trainer


def strategy_name(trainer: Trainer) -> str | None:
    """None if the Trainer was given an instance."""
    given = trainer._accelerator_connector._strategy_flag
    return given if isinstance(given, str) else None


def offer_base_io(io: CheckpointIO, base: CheckpointIO) -> None:
    """A wrapper such as `AsyncCheckpointIO` takes `base`, unless it was given one."""
    if isinstance(io, counterpart(_WrappingCheckpointIO, io)):
        io.checkpoint_io = base


def filtered_fabric_state(strategy: Any, state: dict[str, Any], filters: dict[str, Any]) -> dict[str, Any]:
    """What `fabric.save` writes: the `state_dict` of whatever has one, after the user's filters."""
    return strategy._convert_stateful_objects_in_state(state, filter=filters)


def set_device(module: LightningModule, device: torch.device) -> None:
    counterpart(_update_properties, module)(module, device=device)


def set_device_mesh(module: LightningModule, mesh: DeviceMesh | None) -> None:
    module._device_mesh = mesh


def folder_of(callback: Any, trainer: Trainer) -> Any:
    """Where it saves. Before its `setup`, `dirpath` may still be None."""
    return callback._ModelCheckpoint__resolve_ckpt_dir(trainer)


def stop_computing_epoch_metrics(trainer: Trainer) -> None:
    """For the rest of the run, reading `callback_metrics` reduces nothing over the ranks, as within a batch."""
    trainer._logger_connector._first_loop_iter = False


def averaging_arguments(callback: WeightAveraging) -> tuple[Any, bool, dict[str, Any]]:
    """The device, `use_buffers`, and the other arguments for its `AveragedModel`."""
    return callback._device, callback._use_buffers, callback._kwargs


def mark_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def validates_by_the_clock(trainer: Trainer) -> bool:
    return trainer._val_check_time_interval is not None  # type: ignore[attr-defined]


def may_upload_checkpoints(logger: Any) -> bool:
    """Whether it hears of saves, and has not been given `log_model=False`."""
    deaf = [counterpart(cls, logger).after_save_checkpoint for cls in (Logger, TensorBoardLogger)]
    return type(logger).after_save_checkpoint not in deaf and bool(getattr(logger, "_log_model", True))


def traces(logger: Any) -> bool:
    """Whether it is a `TensorBoardLogger(log_graph=True)`."""
    return getattr(logger, "_log_graph", False) is True
