"""`ShardedEMA`, and a sharded average for Lightning's own `WeightAveraging` callbacks."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.optim import swa_utils

from lightning_shard.engine.params.average import Average
from lightning_shard.engine.params.delivery import Form
from lightning_shard.engine.params.state_dict import gathered
from lightning_shard.engine.params.transient import Transient
from lightning_shard.engine.plan.settings import require_choice, require_count
from lightning_shard.plugin import lightning_private
from lightning_shard.plugin.namespaces import counterpart, is_a

if TYPE_CHECKING:
    _EMAWeightAveraging = EMAWeightAveraging
else:
    _EMAWeightAveraging = object

_PREFIX, _COUNT = "module.", "n_averaged"  # the keys of an `AveragedModel`
_IS_SWAPPED = "_lightning_shard_is_swapped"  # on a callback, while its average and the model have changed places


class ShardedAveragedModel(Transient):
    """Stands in for the `AveragedModel` of a `WeightAveraging` callback, and takes the same arguments."""

    def __init__(
        self, model: nn.Module, device: Any, use_buffers: bool, avg_fn: Any = None, multi_avg_fn: Any = None
    ) -> None:
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("Pass avg_fn or multi_avg_fn, not both.")
        avg_fn = avg_fn or swa_utils.get_swa_avg_fn()

        def rule(average: Tensor, current: Tensor, count: int) -> None:
            if multi_avg_fn is None:
                average.copy_(avg_fn(average, current, count))
            else:
                multi_avg_fn([average], [current], count)

        self.average = Average(model, rule, use_buffers, device)
        self.form: Form = "everywhere"

    @property
    def n_averaged(self) -> Tensor:
        return torch.tensor(self.average.count)

    @property
    def module(self) -> nn.Module:
        """A whole copy of the model, with the average. Collective."""
        state = self.average.state("everywhere")
        with gathered(self.average.model):
            module = copy.deepcopy(self.average.model)
        module.load_state_dict(state, strict=False)
        return module

    def update_parameters(self, _: nn.Module) -> None:
        self.average.update()

    def state_dict(self) -> dict[str, Any]:
        state = self.average.state(self.form)
        return {_COUNT: self.n_averaged, **{_PREFIX + name: value for name, value in state.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if _COUNT not in state:
            raise ValueError(f"This is not the state of an average: it has no {_COUNT!r}.")
        weights = {name.removeprefix(_PREFIX): value for name, value in state.items() if name != _COUNT}
        self.average.load(weights, int(state[_COUNT]))


class ShardedEMAMixin(_EMAWeightAveraging):
    def __init__(
        self,
        model: nn.Module | None = None,
        decay: float = 0.999,
        *,
        use_buffers: bool = True,
        device: torch.device | str | int | None = None,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
    ) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"ShardedEMA takes a model first, not {model!r}. Write ShardedEMA(decay=...).")
        if not isinstance(decay, int | float) or not 0 <= decay <= 1:
            raise ValueError(f"decay={decay!r} is not allowed. Pass a number from 0 to 1.")
        require_choice("use_buffers", use_buffers, (True, False))
        # With 0 there are no updates by step, which leaves only those by epoch.
        require_count("update_every_n_steps", update_every_n_steps, 1 if update_starting_at_epoch is None else 0)
        require_count("update_starting_at_step", update_starting_at_step, 0, [None])
        require_count("update_starting_at_epoch", update_starting_at_epoch, 0, [None])
        schedule = update_every_n_steps, update_starting_at_step, update_starting_at_epoch
        if model is not None and schedule != (1, None, None):
            raise ValueError("The update_* arguments are for a Trainer. In your own loop, call update() when due.")
        super().__init__(device, use_buffers, decay, *schedule)
        self._is_in_own_loop = model is not None
        if model is not None:
            _give_sharded_average(self, model).average.follow_layout()

    def update(self) -> None:
        """Moves the average towards the masters. Call it on all ranks after a step; it does not communicate."""
        self._sharded.average.update()

    def swapped(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the model has the average. It then gets its own weights back, exactly. Collective."""
        return self._sharded.average.swapped()

    def copy_to_model(self) -> None:
        """Gives the model the average for good. Collective."""
        self._sharded.average.apply(swap=False)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_in_own_loop = False
        super().setup(trainer, pl_module, stage)

    def state_dict(self) -> dict[str, Any]:
        """In your own loop: the state of a `torch.optim.swa_utils.AveragedModel`, whole on each rank. Collective."""
        return self._sharded.state_dict() if self._is_in_own_loop else super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_in_own_loop:
            self._sharded.load_state_dict(state_dict)
            if not any(param.is_meta for param in self._sharded.average.model.parameters()):
                self._sharded.average.follow_layout()
        else:
            super().load_state_dict(state_dict)

    @property
    def _sharded(self) -> ShardedAveragedModel:
        if (sharded := sharded_average_of(self)) is None:
            raise RuntimeError("This ShardedEMA has no sharded model. In your own loop, make it as ShardedEMA(model).")
        return sharded


class ShardedEMA(ShardedEMAMixin, EMAWeightAveraging):
    """An exponential moving average of the masters, of which each rank holds its own shard.

    Without `model` it is a callback, with the behaviour and checkpoint keys of Lightning's `EMAWeightAveraging`.
    """


def sharded_average_of(callback: Any) -> ShardedAveragedModel | None:
    average = getattr(callback, lightning_private.AVERAGE_MODEL, None)
    return average if isinstance(average, ShardedAveragedModel) else None


def shard_averages(trainer: Trainer, form: Form, undo: contextlib.ExitStack) -> None:
    """Call it before the callbacks' `setup`. It lasts for one run."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if is_a(callback, WeightAveraging):
            swap, copy_to_model = lightning_private.AVERAGE_SWAPS
            wrappers: dict[str, Callable[..., Any]] = {
                "setup": partial(_set_up, callback),
                "on_save_checkpoint": partial(_save, callback, form),
                "on_load_checkpoint": partial(_load, callback),
                swap: partial(_apply, callback, True),
                copy_to_model: partial(_apply, callback, False),
            }
            for name, wrapper in wrappers.items():
                undo.enter_context(lightning_private.wrapped(callback, name, wrapper))


def start_averages(trainer: Trainer) -> None:
    """Call it once the model is sharded."""
    for sharded in filter(None, map(sharded_average_of, trainer.callbacks)):  # type: ignore[attr-defined]
        sharded.average.follow_layout()


def with_average_in_its_place(checkpoint: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
    """During validation the model has the average, so Lightning saves each of the two under the other's key."""
    is_swapped = any(vars(callback).get(_IS_SWAPPED) for callback in trainer.callbacks)  # type: ignore[attr-defined]
    if not is_swapped or "current_model_state" not in checkpoint:
        return checkpoint
    exchanged = {"state_dict": checkpoint["current_model_state"], "current_model_state": checkpoint["state_dict"]}
    return checkpoint | exchanged


def _can_be_sharded(callback: Any) -> bool:
    """Not if code of the user's may need whole tensors: an averaging function, or a subclass's method."""
    known = {*counterpart(EMAWeightAveraging, callback).__mro__, ShardedEMAMixin}
    members = [item for cls in type(callback).__mro__ if cls not in known for item in vars(cls).items()]
    methods = {name for name, member in members if callable(member)}
    functions = filter(None, lightning_private.averaging_arguments(callback)[2].values())
    are_torchs = all(getattr(function, "__module__", None) == swa_utils.__name__ for function in functions)
    return are_torchs and methods <= {"__init__", "should_update"}


def _give_sharded_average(callback: Any, model: nn.Module) -> ShardedAveragedModel:
    device, use_buffers, functions = lightning_private.averaging_arguments(callback)
    sharded = ShardedAveragedModel(model, device, use_buffers, **functions)
    setattr(callback, lightning_private.AVERAGE_MODEL, sharded)
    return sharded


def _set_up(callback: Any, original: Any, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
    if stage == "fit":
        vars(callback).pop(_IS_SWAPPED, None)  # a fit starts a new average
    if stage == "fit" and _can_be_sharded(callback):
        original(trainer, pl_module, "")  # Lightning's own copies the model only for a fit
        _give_sharded_average(callback, pl_module)
        return
    try:
        original(trainer, pl_module, stage)
    finally:
        if stage == "fit" and any(param.is_meta for param in pl_module.parameters()):
            raise ValueError(
                f"{type(callback).__name__} has methods or an averaging function of its own, so it needs a whole copy "
                "of the model, which is on the meta device. Use lightning_shard.ShardedEMA, or a WeightAveraging that "
                "overrides only should_update and has a function of torch.optim.swa_utils."
            )


def _save(callback: Any, form: Form, original: Any, *args: Any) -> None:
    with contextlib.ExitStack() as undo:
        if (sharded := sharded_average_of(callback)) is not None:
            undo.callback(setattr, sharded, "form", sharded.form)
            sharded.form = form
        original(*args)


def _load(callback: Any, original: Any, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
    sharded = sharded_average_of(callback)
    if sharded is None or {"current_model_state", "averaging_state"} <= checkpoint.keys():
        original(trainer, module, checkpoint)
    else:
        rank_zero_warn("The checkpoint was not created with WeightAveraging. The average starts from its weights.")
        sharded.average.load(None, sharded.average.count)


def _apply(callback: Any, swap: bool, original: Any, module: LightningModule) -> None:
    if (sharded := sharded_average_of(callback)) is not None:
        sharded.average.apply(swap)
    else:
        with gathered(module):
            original(module)
    if swap:
        vars(callback)[_IS_SWAPPED] = not vars(callback).get(_IS_SWAPPED)
