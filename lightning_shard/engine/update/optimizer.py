"""Turns the user's optimizer into a sharded one, in place, so that schedulers and hooks keep their hold on it.

Outside a step, its groups list the model's own parameters, and its state is keyed by them.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard._compat import optim_private, torch_private
from lightning_shard.engine.update import lone_state
from lightning_shard.engine.update import state as optimizer_state
from lightning_shard.engine.update.kinds import parameters_of
from lightning_shard.engine.update.offload import warn_of_idle_cores
from lightning_shard.engine.update.shard import OptimizerShard, optimizer_shard_of
from lightning_shard.engine.update.step import run_on_masters, step

# Methods that move the weights from state which only a tensor's owner has: schedule-free, Lookahead and SWA wrappers.
_MOVING_WEIGHTS = (
    *("train", "eval", "sync_lookahead", "update_lookahead", "_backup_and_load_cache", "_clear_and_load_backup"),
    *("backup_and_load_cache", "clear_and_load_backup", "update_swa", "swap_swa_sgd"),
)
_TORCHS_ZERO_GRAD = Optimizer.zero_grad  # programs may put another in its place


class ShardedOptimizer(Optimizer):
    """What `shard_optimizer` returns: the optimizer that it was given, with these methods ahead of its own.

    The methods are copied into a subclass of the optimizer's class, so they cannot use `super()`. Python changes an
    object's class only to one of the same memory layout, and a second base breaks that for a class derived from `ABC`.
    """

    _lightning_shard: OptimizerShard

    @optim_private.with_step_hooks
    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        optim_private.note_step(self._lightning_shard.optimizer)
        return step(self._lightning_shard, closure, kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """It also gives the gradients' memory back, once all ranks have come here."""
        shard = self._lightning_shard
        if shard.stock.zero_grad is not _TORCHS_ZERO_GRAD or [*args, *kwargs.values()] not in ([], [True]):
            with shard.in_own_method():
                shard.stock.zero_grad(self, *args, **kwargs)
        else:  # torch's own makes Python calls for each parameter
            for group in self.param_groups:
                torch_private.set_grads(group["params"], repeat(None))
        if shard.index is not None:
            shard.context.release.after_zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """The ordinary, whole state, on the host. One rank may ask alone."""
        return lone_state.state_dict(self._lightning_shard)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's part of an ordinary state. Call it on all ranks."""
        optimizer_state.load(self._lightning_shard, state_dict)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is an ordinary optimizer, with the whole state."""
        shard = self._lightning_shard
        params = list(parameters_of(shard.optimizer))
        state: defaultdict[Tensor, Any] = defaultdict(dict)
        for index, entry in self.state_dict()["state"].items():
            to_device = functools.partial(_beside, params[index])
            state[params[index]] = torch_private.tree_map_only(Tensor, to_device, entry)
        attributes = {**shard.stock.__getstate__(shard.optimizer), "state": state}
        attributes.pop("_lightning_shard", None)
        return object.__new__, (shard.stock,), attributes

    def scale(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on. Only fp16 changes it."""
        return self._lightning_shard.context.backward.scale(loss)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """For all backward passes of a step but the last. Results are the same without it, at more traffic."""
        return self._lightning_shard.context.backward.no_sync()

    @property
    def loss_scale(self) -> float:
        return self._lightning_shard.context.reducer.loss_scale.scale

    @property
    def skipped_steps(self) -> int:
        return self._lightning_shard.context.reducer.loss_scale.skipped_steps

    @property
    def grad_norm(self) -> Tensor | None:
        """The latest step's, unscaled and before clipping."""
        return self._lightning_shard.context.stats.grad_norm


def _beside(param: Tensor, state: Tensor) -> Tensor:
    return state.to(param.device) if state.ndim else state


def install(shard: OptimizerShard) -> None:
    """Collective."""
    optimizer = shard.optimizer
    vars(optimizer).pop("step", None)  # a scheduler's, bound to the stock method
    vars(optimizer)["_lightning_shard"] = shard
    optimizer.__class__ = _sharded_class(shard.stock)  # type: ignore[arg-type]
    optimizer_state.shard_initial_state(shard)
    if shard.context.weights.context.settings.offload and shard.index == 0:
        warn_of_idle_cores(shard.context.weights.mesh)


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Makes the optimizer of a run that has ended an ordinary one again, with its whole state. Collective."""
    if (shard := optimizer_shard_of(optimizer)) is not None:
        state = optimizer.state_dict()
        del vars(optimizer)["_lightning_shard"]
        optimizer.__class__ = shard.stock
        optimizer.load_state_dict(state)
    return optimizer


@functools.cache
def _sharded_class(stock: type[Optimizer]) -> type[ShardedOptimizer]:
    ours = {name: member for name, member in vars(ShardedOptimizer).items() if not name.startswith("_")}
    ours["__reduce_ex__"] = ShardedOptimizer.__reduce_ex__
    moving = {name: _on_masters(method) for name in _MOVING_WEIGHTS if callable(method := getattr(stock, name, None))}
    return type(stock.__name__, (stock,), {"__module__": __name__, **ours, **moving})


def _on_masters(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: ShardedOptimizer, *args: Any, **kwargs: Any) -> Any:
        shard = self._lightning_shard
        bound = functools.partial(method, shard.optimizer, *args, **kwargs)
        return bound() if shard.on_masters else run_on_masters(shard, bound)

    return call
