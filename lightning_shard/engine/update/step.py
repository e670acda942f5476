"""One optimizer step: finalize the gradients, decide whether to skip, update the shards, and share the new weights."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.mesh import MeshAxes
from lightning_shard.engine.comm.profiling import meter
from lightning_shard.engine.update.kinds import takes_closure
from lightning_shard.engine.update.shard import OptimizerShard, Work
from lightning_shard.engine.update.updaters import choose_updater
from lightning_shard.engine.update.whole_cut import on_whole_masters
from lightning_shard.kernels.host import Flag

Closure = Callable[[], Any] | None


def step(shard: OptimizerShard, closure: Closure, kwargs: dict[str, Any]) -> Any:
    """Returns what the optimizer's own `step` would."""
    if closure is not None and shard.calls_closure:
        return _step_around_closure(shard, closure, kwargs)
    with torch.enable_grad():
        result = None if closure is None else closure()
    with torch.no_grad():
        work, skip = _prepare(shard)
        if skip is not None and shard.whole_cut:
            if not skip.read():
                given = [lambda loss=result: loss] if result is not None and takes_closure(shard.stock) else []
                with on_whole_masters(shard):
                    returned = shard.stock_step(*given, **kwargs)
                result = result if returned is None else returned
        elif skip is not None and work.params:
            update, obeys_the_flag = choose_updater(shard, work, kwargs)
            # The step's one read of the device. An update that obeys the flag there is queued before the host waits.
            if obeys_the_flag or not skip.read():
                with shard.context.weights.updating() as publish:
                    update(work, publish, skip)
        _conclude(shard, work, skip)
    return result


def run_on_masters(shard: OptimizerShard, method: Callable[[], Any]) -> Any:
    """For a method of a whole-cut optimizer, other than `step`, that edits parameters. Collective."""
    _require_usable(shard)
    shard.context.backward.finalize(f"a method of {shard.stock.__name__}")
    with torch.no_grad(), on_whole_masters(shard):
        return method()


class _NothingToUpdate(BaseException):
    """Ends the user's `step` from inside its closure. It is no `Exception`, which that `step` might catch."""


def _step_around_closure(shard: OptimizerShard, closure: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
    """The user's `step` sees the model as any other code does until its closure returns, and the masters afterwards."""
    calls: list[tuple[Any, Work, Flag | None]] = []

    def run_closure() -> Any:
        masters.close()
        with torch.enable_grad():
            loss = closure()
        with torch.no_grad():
            work, skip = _prepare(shard)
            calls.append((loss, work, skip))
            if skip is None or skip.read():
                raise _NothingToUpdate
            masters.enter_context(on_whole_masters(shard))
        return loss

    _require_usable(shard)
    try:
        with torch.no_grad(), contextlib.ExitStack() as masters:
            result = shard.stock_step(run_closure, **kwargs)
    except _NothingToUpdate:
        result = calls[-1][0]
    if calls:
        _conclude(shard, *calls[-1][1:])
    return result


def _prepare(shard: OptimizerShard) -> tuple[Work, Flag | None]:
    """What to update, and the flag that tells all ranks to skip. There is no flag if there is nothing to decide."""
    context = shard.context
    _require_usable(shard)
    context.backward.finalize_for_step(f"a step of optimizer {shard.index}")
    work, norms = shard.work(), context.reducer.norms
    # The loss scale must come down even if the user has mended or cleared the gradients that overflowed.
    overflows = norms.take_overflows(work.listed)
    if not work.params:
        return work, None if overflows is None or not overflows.item() else Flag(overflows)
    context.stats.compute_grad_norm = norms.unclipped_norm(work.present)
    non_finite = context.reducer.count_non_finite(work.present)
    if overflows is not None:
        non_finite += overflows
    if context.reducer.factors_may_differ:  # else all ranks have the same count
        collectives.all_reduce(context.weights.mesh, non_finite, MeshAxes.ALL).wait()
    return work, Flag(non_finite)


def _conclude(shard: OptimizerShard, work: Work, skip: Flag | None) -> None:
    context = shard.context
    skipped = skip is not None and skip.read()
    if skip is not None:
        if not skipped:
            context.weights.note_step(work.params)
        message = context.reducer.loss_scale.record(skipped)
        if message is not None and context.weights.mesh.network.rank == 0:
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    meter.count_step(skipped, may_replay=context.weights.context.settings.replay)
    context.weights.local_writes.renew_exports()
    context.reducer.end_step()
    shard.state_changes += 1
    if context.after_step is not None:
        context.after_step()


def _require_usable(shard: OptimizerShard) -> None:
    if shard.index is None:
        raise RuntimeError(
            f"This {shard.stock.__name__} holds one rank's part of the state of a run that has ended. "
            "Make a new optimizer, and give it `load_state_dict(old.state_dict())` on all ranks."
        )
    weights = shard.context.weights
    if weights.open_summons and any(sharded.is_summoned for sharded in shard.listed()):
        raise RuntimeError("An optimizer cannot step inside `gathered`. Leave the context first.")
