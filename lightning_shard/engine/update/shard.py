"""All that sharding adds to an optimizer, and the plan of which gradients its step has to work on."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard._compat import optim_private
from lightning_shard.engine.grads.backward import Backward
from lightning_shard.engine.grads.main_grad import GradBucket, Gradient
from lightning_shard.engine.grads.reducer import Reducer
from lightning_shard.engine.grads.release import GradRelease
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.params.transient import Transient
from lightning_shard.engine.params.weights import Weights
from lightning_shard.engine.plan.settings import StateDtype
from lightning_shard.engine.update.kinds import (
    EVEN_CUT,
    inner_optimizers,
    parameters_of,
    require_int8_possible,
    try_out,
)
from lightning_shard.engine.update.state_values import StateTable


class StepStats:
    def __init__(self) -> None:
        self.compute_grad_norm: Callable[[], Tensor | None] = lambda: None

    @property
    def grad_norm(self) -> Tensor | None:
        """Of the latest step of any of the model's optimizers, unscaled and before clipping."""
        return self.compute_grad_norm()


@dataclass(frozen=True)
class StepContext:
    """What a step needs of the sharded model."""

    weights: Weights
    reducer: Reducer
    backward: Backward
    replan: Callable[..., None]
    stats: StepStats
    after_step: Callable[[], None] | None
    release: GradRelease
    state: StateTable


class Work:
    """The gradients that a step applies. It is made once, and kept until the layout, the groups or those change."""

    def __init__(self, listed: list[tuple[Gradient, int]], reducer: Reducer) -> None:
        """`listed` has each trainable parameter of the optimizer's groups, with the index of its group."""
        self.buckets: dict[GradBucket, list[tuple[Gradient, int]]] = defaultdict(list)
        present = [(gradient, group) for gradient, group in listed if gradient.bucket.present & gradient.bit]
        # In the order in which the new weights are needed: those that the step itself waits for, then the model's.
        for gradient, group in sorted(present, key=_when_needed):
            self.buckets[gradient.bucket].append((gradient, group))
        self.listed = reducer.norms.select(gradient for gradient, _ in listed)
        self.present = reducer.norms.select(gradient for gradient, _ in present)
        # The buckets that `zero_grad` leaves without a gradient.
        self.whole_buckets = [bucket for bucket in self.buckets if not bucket.present & ~self.present.masks[bucket]]
        self.params = [gradient.sharded.param for gradient in self.present.gradients]
        self.has_repeats = len(self.params) < len(present)
        self.all_fp32 = all(bucket.bucket.key.master_dtype == torch.float32 for bucket in self.buckets)


def _when_needed(entry: tuple[Gradient, int]) -> tuple[bool, int]:
    bucket = entry[0].bucket
    return bucket.bucket.key.wrapped, bucket.gradients[0].row


class OptimizerShard(Transient):
    """It is one object because Lightning calls an optimizer's methods on a proxy, which has attributes of its own."""

    context: StepContext

    def __init__(self, optimizer: Optimizer, device: torch.device, state_dtype: StateDtype) -> None:
        """Checks that the optimizer can be sharded. `device` is where it will run."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(optimizer).__name__} cannot be sharded: it must subclass torch.optim.Optimizer.")
        self.int8_state = state_dtype == "int8"
        if self.int8_state:
            require_int8_possible(type(optimizer), optimizer)
        patched = vars(optimizer).get("step")
        if patched is not None and not optim_private.is_schedulers_wrapper(patched):
            raise ValueError(
                f"The `step` of this {type(optimizer).__name__} has been replaced on the instance, which sharding "
                "would bypass. Use register_step_pre_hook and register_step_post_hook, or a subclass."
            )
        # Wrappers often leave out `Optimizer.__init__`.
        optim_private.ensure_step_hook_tables(optimizer)
        if not hasattr(optimizer, "state"):
            optimizer.state = defaultdict(dict)
        self.optimizer = optimizer
        self.stock: type[Optimizer] = type(optimizer)
        self.whole_cut = self.stock not in EVEN_CUT
        self.calls_closure = self.whole_cut and try_out(optimizer, device).calls_closure
        self.index: int | None = None  # among the model's optimizers; None once it is no longer one of them
        self.state_changes = 0  # steps and loads that are complete: see lone_state.py
        self.on_masters = False  # see whole_cut.py
        self.open_methods: list[None] = []  # see `in_own_method`; a list, since the server's thread adds to it too
        self.updater: Any = None  # what the last step's updater keeps for the next
        self.sharded_params: dict[Tensor, ShardedParam] = {}
        self._work: tuple[Any, Work] | None = None

    def listing(self) -> list[list[int]]:
        """Tells when the groups' parameters have changed."""
        return [list(map(id, group["params"])) for group in self.optimizer.param_groups]

    def listed(self) -> list[ShardedParam]:
        return [sharded for p in parameters_of(self.optimizer) if (sharded := self.sharded_params.get(p)) is not None]

    def work(self) -> Work:
        reducer = self.context.reducer
        key = reducer.epoch, self.listing(), [bucket.present for bucket in reducer.buckets]
        if self._work is None or self._work[0] != key:
            listed = [
                (gradient, index)
                for index, group in enumerate(self.optimizer.param_groups)
                for param in group["params"]
                if (gradient := reducer.gradient_of.get(self.sharded_params.get(param))) is not None  # type: ignore[arg-type]
            ]
            self._work = key, Work(listed, reducer)
        return self._work[1]

    def retire(self) -> None:
        """The optimizer keeps its state, but the model is no longer its to update."""
        self.index = self.updater = self._work = None

    @contextlib.contextmanager
    def in_own_method(self) -> Iterator[None]:
        """Around the class's own `step`, `state_dict` and the like, whose results the ranks then put together."""
        self.open_methods.append(None)
        try:
            yield
        finally:
            self.open_methods.pop()
            for optimizer in inner_optimizers(self.optimizer) if self.whole_cut else ():
                if getattr(state := getattr(optimizer, "state", None), "default_factory", None) is dict:
                    state.default_factory = _NoEntry(self)  # type: ignore[union-attr]

    def stock_state_dict(self) -> dict[str, Any]:
        """With this rank's part of the state."""
        with self.in_own_method():
            return self.stock.state_dict(self.optimizer)

    def stock_step(self, *args: Any, **kwargs: Any) -> Any:
        """The class's own `step`. The step hooks run once, around the whole sharded step."""
        with optim_private.without_step_hooks(self.optimizer), self.in_own_method():
            return optim_private.bare_step(self.stock)(self.optimizer, *args, **kwargs)


class _NoEntry:
    """Stands where `optimizer.state` would make an empty entry. Code that took that for the state would be wrong."""

    def __init__(self, shard: OptimizerShard) -> None:
        self._shard = weakref.ref(shard)

    def __call__(self) -> dict[str, Any]:
        shard = self._shard()
        if shard is None or optimizer_shard_of(shard.optimizer) is None or shard.context.weights.mesh.shards == 1:
            return {}
        if shard.open_methods or shard.on_masters or not shard.state_changes:
            return {}
        raise RuntimeError(
            f"This rank has no state of {shard.stock.__name__} for that parameter: only a tensor's owner has. Read "
            "`optimizer.state_dict()`, which is whole. For an average of the weights, use ShardedEMA."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy of the state it is `dict` again."""
        return type, ({},)


def optimizer_shard_of(optimizer: Any) -> OptimizerShard | None:
    return getattr(optimizer, "_lightning_shard", None)
