"""The Trainer's side of saving and loading."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.checkpoint import folder, parameter_names
from lightning_shard.checkpoint.errors import CheckpointError, alone, readable_size
from lightning_shard.checkpoint.files import PathLike
from lightning_shard.checkpoint.matching import check_fit, check_state
from lightning_shard.checkpoint.restoring import Restorer, loading_state, loading_weights
from lightning_shard.checkpoint.sharded_writer import TENSOR_SECTIONS
from lightning_shard.engine.engine import Engine
from lightning_shard.hub import lora
from lightning_shard.plugin import lightning_private, plateau, rank_state, report, resuming
from lightning_shard.plugin.averaging import with_average_in_its_place
from lightning_shard.plugin.checkpoint_files import CheckpointFiles
from lightning_shard.plugin.checkpoint_io import gather_on_rank_zero, keep_last_link_whole, start_background_writer
from lightning_shard.plugin.namespaces import is_a


class TrainerCheckpointing(CheckpointFiles):
    """The Trainer's hooks for checkpoints, in either namespace."""

    engine: Engine | None
    _is_set_up = False
    _restorer: Restorer | None = None
    _due_plateau_steps: dict[int, float] | None = None
    _due_rank_state: dict[str, Any] | None = None

    @cached_property
    def _undo(self) -> contextlib.ExitStack:
        """Closed at the end of a run."""
        return contextlib.ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_restorer": None}

    @property
    @override
    def launcher(self) -> Any:
        launcher: Any = super().launcher
        if launcher is not None and "launch" not in vars(launcher):
            launcher.launch = partial(resuming.launch, launcher)
        return launcher

    def _set_up_checkpointing(self, trainer: Trainer, restorer: Restorer | None, undo: contextlib.ExitStack) -> None:
        """Follows the making of the engine, as `_close_restorer` precedes it. Closing `undo` ends the run's saves."""
        assert self.engine is not None and self.control is not None
        self._is_set_up, self._due_plateau_steps = True, None
        undo.callback(setattr, self, "_is_set_up", False)
        undo.callback(setattr, self, "_due_rank_state", None)
        if restorer is not None:
            restorer.restore_masters()
        if trainer.state.fn != TrainerFn.FITTING:
            return
        if self.checkpoint_format == "full" and self.is_global_zero:
            _warn_if_too_large(self.engine)
        if self.checkpoint_format == "sharded" and self.world_size > 1 and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            exchange = self._meet_for("the check of the checkpoint folders")
            for path in exchange(_folders_to_save_in(trainer))[0]:
                folder.require_shared(path, self.global_rank, exchange)
        if self.save_in_background:
            self._writer = start_background_writer(trainer, self.control, self._timeout, undo)
            undo.callback(setattr, self, "_writer", None)
        for callback in _model_checkpoints(trainer):
            if callback.save_last == "link":
                keep_last_link_whole(callback, self._writer, undo)

    def _close_restorer(self) -> Restorer | None:
        restorer, self._restorer = self._restorer, None
        if restorer is not None:
            restorer.close()
        return restorer

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._state_of_module(self._module)

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._state_of_optimizer(optimizer)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: PathLike, storage_options: Any = None) -> None:
        if self._is_set_up and "lr_schedulers" in checkpoint and (due := plateau.due_steps(self._module.trainer)):
            checkpoint = {**checkpoint, plateau.KEY: due}
        if self.lightning_module is not None and "state_dict" in checkpoint:
            checkpoint = {**checkpoint, **lora.record(self.lightning_module)}
        trainer = lightning_private.trainer_of(self.lightning_module)
        if trainer is not None and "optimizer_states" in checkpoint:
            checkpoint = with_average_in_its_place(checkpoint, trainer)
            checkpoint = {**checkpoint, rank_state.KEY: self._gather_rank_states(trainer)}
            checkpoint[parameter_names.KEY] = parameter_names.record(self._module, self.optimizers)
        # After an exception, and before SLURM requeues the job, the process may end at any moment.
        interrupted = self._is_set_up and self._module.trainer.interrupted
        requeued = os.path.basename(filepath).startswith("hpc_ckpt_")
        self._write(checkpoint, filepath, storage_options, may_return_early=not (interrupted or requeued))

    def _gather_rank_states(self, trainer: Trainer) -> list[dict[str, Any]]:
        """Collective. Only rank 0, which writes them, gets them."""
        if self._meet_for("saving each rank's random state") is alone or self.control is None:
            return [rank_state.capture(trainer)]
        return gather_on_rank_zero(self.control, rank_state.capture(trainer))

    @override
    def remove_checkpoint(self, filepath: PathLike) -> None:
        # Not collective: with names that differ by rank, ModelCheckpoint may call it on some ranks only.
        if self.is_global_zero:
            remove = partial(self.checkpoint_io.remove_checkpoint, filepath)  # type: ignore[arg-type]
            if self._writer is None:
                remove()
            else:
                self._writer.then(filepath, remove)

    @override
    def load_checkpoint(self, checkpoint_path: PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        """Collective when the Trainer restores. Anyone else may call it on one rank, as under DDP."""
        trainer = lightning_private.trainer_of(self.lightning_module)
        if trainer is None or trainer.state.status != TrainerStatus.RUNNING or trainer.ckpt_path is not checkpoint_path:
            return self._read(checkpoint_path, weights_only)

        loaded = self._read_together(checkpoint_path, weights_only)
        if not self._is_set_up:
            self._close_restorer()
            self._restorer = Restorer(self._module, _weights_in(loaded))
        return loaded

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if not isinstance(checkpoint.get("state_dict"), Mapping):
            raise CheckpointError(f"{self._loaded_from} is not a Lightning checkpoint: it has no 'state_dict'.")
        check_fit(self._module, checkpoint["state_dict"], strict, self._loaded_from)
        with loading_weights(self._module, checkpoint["state_dict"]):
            super().load_model_state_dict(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        # Unlike Lightning's, this leaves the state where the masters are, which with offload is not the device.
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            state = parameter_names.by_position(state, optimizer, self._module, self._loaded_from)
            check_state(optimizer, state, self._loaded_from)
            with loading_state(optimizer, state):
                optimizer.load_state_dict(state)
        self._due_plateau_steps = checkpoint.get(plateau.KEY)
        self._due_rank_state = rank_state.own_of(checkpoint.get(rank_state.KEY, ()), self._module.trainer)
        if self._due_rank_state is not None:
            rank_state.resume_loaders(self._module.trainer, self._due_rank_state)

    @override
    def on_train_start(self) -> None:
        due, self._due_plateau_steps = self._due_plateau_steps, None
        if due:
            plateau.catch_up(self._module.trainer, due)
        if self._due_rank_state is not None:
            rank_state.resume_generators(self._module.trainer, self._due_rank_state, self._undo)
            self._due_rank_state = None

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module


def _weights_in(checkpoint: Mapping[str, Any]) -> list[Any]:
    sections = (checkpoint.get(key) for key in TENSOR_SECTIONS)
    return [value for section in sections if isinstance(section, Mapping) for value in section.values()]


def _model_checkpoints(trainer: Trainer) -> list[Any]:
    return [each for each in trainer.checkpoint_callbacks if is_a(each, ModelCheckpoint)]


def _folders_to_save_in(trainer: Trainer) -> list[str]:
    keepers = _model_checkpoints(trainer)
    folders = [each.dirpath for each in keepers if each.save_top_k or each.save_last or each.save_on_exception]
    return list(dict.fromkeys(os.fspath(path) for path in folders if path is not None))


def _warn_if_too_large(engine: Engine) -> None:
    needed = 0
    for sharded in engine.weights.sharded_params:
        kind = sharded.bucket.key
        moments = 2 * kind.master_dtype.itemsize if kind.trainable else 0
        needed += math.prod(sharded.global_shape) * (kind.saved_dtype.itemsize + moments)
    if needed > (available := report.available_host_bytes()):
        rank_zero_warn(
            f"A full checkpoint with Adam-sized state takes {readable_size(needed)} of rank 0's host memory, where "
            f"{readable_size(available)} are free. Pass checkpoint_format='sharded' to GroupShardedStrategy."
        )
