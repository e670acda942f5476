"""What goes wrong with a checkpoint, and how every rank hears of it."""

from __future__ import annotations

import builtins
import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from lightning_shard.engine.comm.control import Control
from lightning_shard.errors import CheckpointError

T = TypeVar("T")
_LONGEST_NAME = 300

# An all-gather of Python objects: every rank passes its own and gets all of them, in rank order.
Exchange = Callable[[Any], list[Any]]


def alone(value: Any) -> list[Any]:
    """The `Exchange` of a single process."""
    return [value]


def exchange_for(control: Control | None, purpose: str) -> Exchange:
    """Collective. Without a process group, as in the parent of spawned ranks, this process is on its own."""
    if control is None or not control.network.current:
        return alone
    control.rendezvous(purpose)

    def exchange(value: Any) -> list[Any]:
        control.rendezvous(purpose)  # to pickle a module among the hyperparameters, rank 0 needs the others' shards
        return control.all_gather_object(value)

    return exchange


def agreed(exchange: Exchange, action: Callable[[], T]) -> list[T]:
    """Runs `action` on this rank and returns every rank's result. If it fails on any rank, all of them raise."""
    try:
        outcome: tuple[Any, Any] = (action(), None)
    except Exception as error:
        exchange((None, _portable(error)))
        raise
    outcomes = exchange(outcome)
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            kind, number, message = failure
            message = f"{message} (on rank {rank})"
            raise OSError(number, message) if number else kind(message)
    return [result for result, _ in outcomes]


def _portable(error: Exception) -> tuple[type[Exception], int | None, str]:
    """Enough to raise the same kind of error elsewhere, so that one `except` clause catches it on every rank."""
    if isinstance(error, OSError) and error.errno:
        return OSError, error.errno, str(error).removeprefix(f"[Errno {error.errno}] ")
    kind = type(error)
    is_builtin = getattr(builtins, kind.__name__, None) is kind and len(error.args) == 1
    if is_builtin or kind in (CheckpointError, pickle.UnpicklingError):
        return kind, None, str(error)
    return CheckpointError, None, f"{kind.__name__}: {error}"


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(printable(name, _LONGEST_NAME) for name in names[:limit]) + rest


def printable(text: object, limit: int = 2000) -> str:
    """One line that a terminal shows as it is. Names come from files, and may hold escapes and line breaks."""
    text = str(text)
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-limit // 2 :]}"
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def readable_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
