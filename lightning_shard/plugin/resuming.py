"""Which checkpoint a run resumes from. Lightning lets each rank look for itself, and finds "last" on disks only."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_shard.checkpoint.errors import CheckpointError, agreed, exchange_for
from lightning_shard.checkpoint.files import Location, PathLike
from lightning_shard.checkpoint.folder import METADATA
from lightning_shard.plugin import lightning_private
from lightning_shard.plugin.namespaces import is_a


def launch(
    launcher: Any, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any
) -> Any:
    """Takes the place of a launcher's method. No other call reaches a strategy before the checkpoint is chosen."""
    if trainer is not None:
        function = partial(_run, trainer, function)
    return type(launcher).launch(launcher, function, *args, trainer=trainer, **kwargs)


def _run(trainer: Trainer, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as undo:
        for name, wrapper in (("choice of a checkpoint", _choose), ("start of restoring", _restore_from_one_answer)):
            undo.enter_context(
                lightning_private.wrapped(*lightning_private.seam(trainer, name), partial(wrapper, trainer))
            )
        return function(*args, **kwargs)


def _choose(trainer: Trainer, original: Callable[..., PathLike | None], *args: Any, **kwargs: Any) -> PathLike | None:
    stand_for: dict[Any, str] = {}

    def find_last(callback: Any, original: Callable[[Trainer], set[str]], trainer: Trainer) -> set[str]:
        folder = os.fspath(lightning_private.folder_of(callback, trainer))
        if Location.of(folder).is_local:
            return original(trainer)
        stand_for.update(found := _last_at_url(callback, folder.rstrip("/")))
        return set(found)

    if "://" in os.fspath(trainer.default_root_dir):  # Lightning looks there for a requeued job's checkpoint.
        Location.of(trainer.default_root_dir).fs.invalidate_cache()
    with contextlib.ExitStack() as undo:
        for callback in trainer.checkpoint_callbacks:
            if is_a(callback, ModelCheckpoint):
                undo.enter_context(
                    lightning_private.wrapped(callback, lightning_private.FIND_LAST, partial(find_last, callback))
                )
        chosen = original(*args, **kwargs)
    return stand_for.get(chosen, chosen)


def _last_at_url(callback: ModelCheckpoint, url: str) -> dict[str, str]:
    """The complete "last" checkpoints, each under a file whose time is its own: a remote folder has no time."""
    folder = Location.of(url)
    pattern = rf"{re.escape(callback.CHECKPOINT_NAME_LAST)}.*{re.escape(callback.FILE_EXTENSION)}"
    found: dict[str, str] = {}
    for name in folder.names() if folder.exists() else ():
        if re.fullmatch(pattern, name):
            file = f"{name}/{METADATA}" if (folder / name).is_folder() else name
            if (folder / file).exists():
                found[f"{url}/{file}"] = f"{url}/{name}"
    return found


def _restore_from_one_answer(
    trainer: Trainer, original: Callable[..., None], path: PathLike | None = None, *args: Any, **kwargs: Any
) -> None:
    """A rank that began afresh would wait for the others in training, while they wait for it in loading."""
    exchange = exchange_for(cast(Any, trainer.strategy).control, "the choice of a checkpoint")
    answers = exchange(os.fspath(path) if path else None)
    if any(answers) and not all(answers):
        rank, found = next((rank, answer) for rank, answer in enumerate(answers) if answer)

        def look() -> None:
            if not path and not Location.of(found).exists():
                raise CheckpointError(
                    f"Rank {rank} resumes from {found}, but rank {trainer.global_rank} finds no checkpoint. Put it "
                    "where all ranks can read it, or copy it to the same place on every node."
                )

        agreed(exchange, look)
        path = path or found
    original(path, *args, **kwargs)
