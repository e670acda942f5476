"""Where the ranks meet in Lightning's loops, and how they come to stop together: on a signal, or an exception."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torchmetrics import Metric

from lightning_shard.engine.engine import Engine
from lightning_shard.engine.params.state_dict import gathered
from lightning_shard.engine.params.weights import WeightsState
from lightning_shard.plugin import lightning_private
from lightning_shard.plugin.early_release import EarlyRelease
from lightning_shard.plugin.namespaces import counterpart, is_a

_REQUEUE, _TERMINATE = 2, 3
_MORE_BATCHES = 1  # Lowest priority: a signal overrides it.
_OF_DDP = ("module", "no_sync", "require_backward_grad_sync", "register_comm_hook", "join")


class RunHooks:
    """Installed for one run. The meetings keep a rank from going on to a collective while another needs its shards."""

    def __init__(self, trainer: Trainer, engine: Engine, undo: contextlib.ExitStack) -> None:
        self._trainer, self._engine, self._control = trainer, engine, engine.mesh.control
        self._signal = 0
        self._requeue_signal = 0
        self._failure: BaseException | None = None
        wrappers: dict[str, Callable[..., Any]] = {
            "run": self._run,
            "training epoch": self._training_epoch,
            "training batch": self._training_batch,
            "automatic optimization": EarlyRelease(trainer),  # it relies on the meeting before each batch
            "SIGTERM broadcast": lambda original: None,  # the meeting before each batch carries signals
            "SIGTERM handler": self._on_sigterm,
            "requeue handler": self._on_requeue,
        }
        environment = getattr(trainer.strategy, "cluster_environment", None)
        may_requeue = is_a(environment, SLURMEnvironment) and cast(SLURMEnvironment, environment).auto_requeue
        for loop in ("validation in fit", "validate", "test", "predict"):
            if may_requeue:
                wrappers[f"batch of {loop}"] = partial(self._evaluation_batch, f"a batch or the end of {loop}")
                wrappers[f"end of {loop}"] = partial(self._evaluation_end, f"a batch or the end of {loop}")
            else:
                wrappers[f"end of {loop}"] = partial(self._meet_first, f"the end of {loop}")
        if lightning_private.validates_by_the_clock(trainer):
            wrappers["validation is due"] = self._on_any_rank
        for name, wrapper in wrappers.items():
            undo.enter_context(lightning_private.wrapped(*lightning_private.seam(trainer, name), wrapper))
        for metric in _metrics_of(trainer):
            if metric.process_group is None:
                undo.enter_context(lightning_private.wrapped(metric, lightning_private.METRIC_SYNC, self._metric_sync))
        for logger in filter(lightning_private.traces, trainer.loggers):
            undo.enter_context(lightning_private.wrapped(logger, "log_graph", self._while_gathered))
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, counterpart(ModelCheckpoint, trainer)) and callback.save_on_exception:
                undo.enter_context(lightning_private.wrapped(callback, "on_exception", self._save_if_all_can))

    def fail(self, error: BaseException) -> None:
        """Wakes the other ranks, once for each exception."""
        if error is not self._failure:
            self._failure = error
            self._hint_at_missing_wrapper(error)
            if isinstance(error, Exception):  # Closing the connections would cut off weights that are on their way.
                self._engine.weights.pending.salvage()
                self._control.finish_plan()
            if not is_a(error, SIGTERMException):  # all ranks have agreed on that one
                self._control.network.fail_with(error)
            self._engine.abandon()

    def _run(self, original: Callable[[], Any]) -> Any:
        # Callbacks hear of an exception before the strategy does, and may try to save.
        try:
            return original()
        except BaseException as error:
            if not lightning_private.is_tuner_exit(error):
                self.fail(error)
            raise

    def _training_epoch(self, original: Callable[..., Any], *args: Any) -> None:
        original(*args)
        self._sync_ranks_and_handle_signals("the end of the training batches", may_stop=False)

    def _training_batch(self, original: Callable[..., Any], *args: Any) -> None:
        self._sync_ranks_and_handle_signals("another training batch", may_stop=True)
        original(*args)

    def _meet_first(self, place: str, original: Callable[[], Any]) -> Any:
        self._control.rendezvous(place)
        return original()

    def _evaluation_batch(self, place: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """An evaluation may outlast the time that SLURM grants after its signal, so ranks meet before each batch."""
        self._meet_in_evaluation(place, _MORE_BATCHES)
        return original(*args, **kwargs)

    def _evaluation_end(self, place: str, original: Callable[[], Any]) -> Any:
        while self._meet_in_evaluation(place, 0):  # Other ranks may have more batches.
            pass
        return original()

    def _meet_in_evaluation(self, place: str, news: int) -> int:
        news = self._control.rendezvous(place, _REQUEUE if self._signal == _REQUEUE else news)
        if news == _REQUEUE:
            self._requeue()
        return news

    def _requeue(self) -> None:
        self._signal = 0 if self._signal == _REQUEUE else self._signal
        owner, method = lightning_private.seam(self._trainer, "requeue handler")
        getattr(type(owner), method)(owner, self._requeue_signal, None)

    def _on_any_rank(self, original: Callable[..., bool], *args: Any) -> bool:
        """Each rank reads its own clock, but all must validate after the same batch."""
        return bool(self._control.rendezvous("the decision whether to validate", int(original(*args))))

    def _while_gathered(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A trace cannot record how the ranks come together."""
        with gathered(self._trainer.lightning_module):
            return original(*args, **kwargs)

    def _metric_sync(self, original: Callable[..., None], *args: Any, process_group: Any = None) -> None:
        if process_group is None:
            self._control.rendezvous("the sync of a torchmetrics metric")
        original(*args, process_group=process_group)

    def _sync_ranks_and_handle_signals(self, place: str, may_stop: bool) -> None:
        signal = self._control.rendezvous(place, self._signal, f" of epoch {self._trainer.current_epoch}")
        if signal == _REQUEUE and may_stop:
            self._requeue()
        elif signal == _TERMINATE:
            lightning_private.mark_sigterm(self._trainer)  # Lightning then stops after the epoch's last hooks
            if may_stop:
                raise counterpart(SIGTERMException, self._trainer)

    # Lightning's handlers run collectives, in the middle of whatever the rank was doing. These only take note.
    def _on_sigterm(self, original: Any, signum: int, frame: Any) -> None:
        self._signal = _TERMINATE

    def _on_requeue(self, original: Any, signum: int, frame: Any) -> None:
        self._signal, self._requeue_signal = max(self._signal, _REQUEUE), signum

    def _save_if_all_can(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        interrupted = self._engine.weights.state is not WeightsState.INTACT
        if self._control.recover() and not any(self._control.all_gather_object(interrupted)):
            # The save reads the metrics. A rank that had come to the end of its loop would reduce them alone.
            lightning_private.stop_computing_epoch_metrics(self._trainer)
            original(*args, **kwargs)
        else:
            rank_zero_warn("save_on_exception saved nothing: a rank is gone, or stopped in the middle of an update.")

    def _hint_at_missing_wrapper(self, error: BaseException) -> None:
        if isinstance(error, AttributeError) and error.obj is self._trainer.lightning_module and error.name in _OF_DDP:
            error.args = (
                f"{error}. With GroupShardedStrategy, trainer.model is the module itself, with no DDP wrapper. Use "
                "trainer.lightning_module for `.module`, and trainer.strategy.block_backward_sync() for `.no_sync()`.",
            )


def _metrics_of(trainer: Trainer) -> list[Metric]:
    """Those among the module's submodules, and the attributes of the module and the callbacks."""
    module = trainer.lightning_module
    held = [value for holder in (module, *trainer.callbacks) for value in vars(holder).values()]  # type: ignore[attr-defined]
    return list({id(value): value for value in (*module.modules(), *held) if isinstance(value, Metric)}.values())
