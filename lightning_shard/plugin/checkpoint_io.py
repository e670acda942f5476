"""The strategy's default `CheckpointIO`, and what safe and background saves ask of `ModelCheckpoint`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from typing_extensions import override

from lightning_shard.checkpoint.background import BackgroundWriter
from lightning_shard.checkpoint.files import Location, PathLike, link, remove_at_once
from lightning_shard.checkpoint.full import save_full
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.engine.comm.control import Control
from lightning_shard.engine.comm.groups import close_connections, make_host_group
from lightning_shard.engine.comm.interface import address_for_other_nodes
from lightning_shard.engine.comm.store import Notes
from lightning_shard.errors import RankFailure
from lightning_shard.plugin import lightning_private
from lightning_shard.plugin.namespaces import is_a

if TYPE_CHECKING:
    _TorchCheckpointIO = TorchCheckpointIO
else:
    _TorchCheckpointIO = object


class StreamingMixin(_TorchCheckpointIO):
    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        refuse_storage_options(storage_options)
        save_full(checkpoint, path)

    @override
    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if map_location is not None:
            return super().load_checkpoint(os.fspath(path), map_location, weights_only)
        return load_checkpoint(path, weights_only)

    @override
    def remove_checkpoint(self, path: PathLike) -> None:
        remove_at_once(Location.of(path))


class StreamingCheckpointIO(StreamingMixin, TorchCheckpointIO):
    """Unlike Lightning's, it holds no second copy of the file in memory, and hides no error."""


def refuse_storage_options(storage_options: Any) -> None:
    if storage_options is not None:
        raise TypeError("storage_options has a meaning only for a CheckpointIO of your own, in the full format.")


def gather_on_rank_zero(control: Control, value: Any) -> list[Any]:
    """Only for ranks known to be together. The others get an empty list."""
    if control.network.size == 1:
        return [value]
    group = control.group
    try:
        return _gather(group, value)
    except RuntimeError as error:
        raise control.network.explain(error) from error


def _gather(group: dist.ProcessGroup, value: Any) -> list[Any]:
    values = [None] * group.size() if group.rank() == 0 else None
    with torch.inference_mode(False):
        dist.gather_object(value, values, group=group, group_dst=0)
    return values or []


def _all_gather(group: dist.ProcessGroup, value: Any) -> list[Any]:
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


def open_background_writer(timeout: timedelta | None) -> tuple[BackgroundWriter, dist.ProcessGroup]:
    """Collective. The writer has a group of its own, as its thread's messages must not mix with those of training."""
    notes = Notes()
    group = make_host_group(timeout, notes, address_for_other_nodes(notes))

    def send(collective: Callable[[dist.ProcessGroup, Any], list[Any]], value: Any) -> list[Any]:
        try:
            return collective(group, value)
        except RuntimeError as error:
            close_connections(group)
            raise RankFailure(f"Another rank ended while a checkpoint was being written: {error}") from error

    return BackgroundWriter(dist.get_rank(), partial(send, _all_gather), partial(send, _gather)), group


def start_background_writer(
    trainer: Trainer, control: Control, timeout: timedelta | None, undo: contextlib.ExitStack
) -> BackgroundWriter:
    """Collective. Closing `undo` waits for the saves, and raises their error unless the run has one of its own."""
    writer, group = open_background_writer(timeout)

    def finish() -> None:
        try:
            with contextlib.suppress(Exception) if trainer.interrupted else contextlib.nullcontext():
                writer.close()
            if not trainer.interrupted:
                control.rendezvous("the end of the saves in the background")
        finally:
            dist.destroy_process_group(group)

    def exists(original: Callable[..., bool], filepath: PathLike, *args: Any, **kwargs: Any) -> bool:
        writer.settle(filepath)  # or the name of a checkpoint under way would be given out again
        return original(filepath, *args, **kwargs)

    def once_written(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        writer.settle()
        original(*args, **kwargs)

    undo.callback(finish)
    for logger in filter(lightning_private.may_upload_checkpoints, trainer.loggers):
        undo.enter_context(lightning_private.wrapped(logger, "after_save_checkpoint", once_written))
    for callback in trainer.checkpoint_callbacks:
        if is_a(callback, ModelCheckpoint):
            undo.enter_context(lightning_private.wrapped(callback, "file_exists", exists))
    return writer


def keep_last_link_whole(callback: Any, writer: BackgroundWriter | None, undo: contextlib.ExitStack) -> None:
    """For `save_last="link"`. Lightning removes the old checkpoint, then the link, and only then makes a new link.

    Here the new link replaces the old one in one step, and checkpoints are removed after that.
    """
    removals: list[Callable[[], None]] = []

    def remove_later(original: Callable[..., None], *args: Any) -> None:
        removals.append(partial(original, *args))

    def save_last_then_remove(original: Callable[..., None], *args: Any) -> None:
        original(*args)
        while removals:
            removals.pop(0)()

    def move_link(original: Any, trainer: Trainer, filepath: str, linkpath: str) -> None:
        if trainer.is_global_zero and os.path.abspath(filepath) != os.path.abspath(linkpath):
            move = partial(link, Location.of(linkpath), Location.of(filepath))
            if writer is None:
                move()
            else:
                writer.then(linkpath, move)
        trainer.strategy.barrier()

    for method, wrapper in (
        (lightning_private.REMOVE_CHECKPOINT, remove_later),
        (lightning_private.SAVE_LAST, save_last_then_remove),
        (lightning_private.LINK_LAST, move_link),
    ):
        undo.enter_context(lightning_private.wrapped(callback, method, wrapper))
