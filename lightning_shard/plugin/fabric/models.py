"""The models and optimizers of a Fabric script, which may be set up in any order and grouping.

Each model gets an engine of its own. Models that share a parameter or an optimizer are sharded again, as one.
"""

from __future__ import annotations

import glob
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities.rank_zero import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_shard.description import summary
from lightning_shard.engine.comm.mesh import Mesh
from lightning_shard.engine.engine import Engine
from lightning_shard.engine.grads.loss_scale import LossScale
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.plan.experts import expert_layers
from lightning_shard.engine.plan.selection import Selector, select_modules
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.engine.update.kinds import parameters_of
from lightning_shard.engine.update.optimizer import unwrap_optimizer
from lightning_shard.engine.update.shard import optimizer_shard_of


class _Joined(nn.ModuleList):
    """The root of several models that are sharded as one."""


class ShardedModels:
    """It keeps no model or optimizer alive. Its methods are collective, but for `check_before_step`."""

    def __init__(self, settings: Settings, mesh: Mesh, loss_scale: LossScale) -> None:
        self.settings, self.mesh, self._loss_scale = settings, mesh, loss_scale
        self.engines: weakref.WeakKeyDictionary[Engine, None] = weakref.WeakKeyDictionary()  # in order
        self._waiting: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # for their models
        self._unmatched = {(option, each) for option, given in _selectors(settings).items() for each in given or ()}
        self._lacks_experts = settings.expert_parallel_size > 1

    def add(self, model: nn.Module | None, optimizers: Sequence[Optimizer]) -> None:
        try:
            self._waiting.update(dict.fromkeys(each for each in optimizers if optimizer_shard_of(each) is None))
            if model is not None:
                own = set(map(id, model.parameters()))
                ready = [each for each in self._waiting if _trained(each) and own.issuperset(map(id, _trained(each)))]
                self._shard(self._engines_of(model.parameters()), model, ready)
            for optimizer in list(self._waiting):
                engines = self._engines_of(parameters_of(optimizer))
                if engines and all(map(sharded_param_of, _trained(optimizer))):
                    self._shard(engines, None, [optimizer])
        except BaseException as error:
            self.mesh.network.fail_with(error)
            raise

    def check_before_step(self, optimizer: Optimizer) -> None:
        """What could not be refused at set-up, since another model might still have come."""
        if self._unmatched:
            option, selector = min(self._unmatched, key=str)
            raise ValueError(f"{option} names {selector!r}, which is no module of any model that has been set up.")
        if self._lacks_experts:
            raise ValueError("expert_parallel_size needs a transformers model with experts, and none has been set up.")
        # An optimizer with no sharded parameter at all runs as it is, as under DDP, unless the loss is scaled.
        if optimizer_shard_of(optimizer) is None and (
            self._loss_scale.enabled or any(map(sharded_param_of, parameters_of(optimizer)))
        ):
            raise ValueError(
                f"This {type(optimizer).__name__} trains a tensor that belongs to no model that has been set up, so no "
                "rank would average or unscale its gradient. Register it on a module, and pass that to fabric.setup."
            )

    def _engines_of(self, params: Iterable[Tensor]) -> list[Engine]:
        ids = {id(param) for param in params if sharded_param_of(param) is not None}
        engines = [engine for engine in self.engines if not ids.isdisjoint(engine.parameter_ids)]
        if ids.difference(*(engine.parameter_ids for engine in engines)):
            raise ValueError(
                "This model has been sharded by another Fabric, a Trainer or shard_optimizer. Build a new one, and "
                "load lightning_shard.full_state_dict(model) into it."
            )
        return engines

    def _shard(self, earlier: list[Engine], model: nn.Module | None, optimizers: list[Optimizer]) -> None:
        """Afterwards one engine has `model`, `optimizers`, and all that the `earlier` engines had."""
        for optimizer in optimizers:
            del self._waiting[optimizer]
        optimizers = [*(each for engine in earlier for each in engine.optimizers), *optimizers]
        known = [member for engine in earlier for member in _members(engine.root)]
        is_new = model is not None and not any(model in member.modules() for member in known)
        if len(earlier) == 1 and not is_new:
            engine = earlier[0]
            engine.adopt(optimizers)
        else:
            for engine in earlier:
                engine.unwrap(torch.device("cpu"))
                del self.engines[engine]
            if model is not None and is_new:
                known = [*(member for member in known if member not in model.modules()), model]
            root = known[0] if len(known) == 1 else _Joined(known)
            optimizers = list(map(unwrap_optimizer, optimizers))
            engine = Engine(root, optimizers, self._settings_for(root), self.mesh, self._loss_scale)
            self.engines[engine] = None
        rank_zero_info(summary(engine))

    def _settings_for(self, root: nn.Module) -> Settings:
        """An option such as `keep_fp32` may name a module that only one of the models has."""
        chosen: dict[str, Any] = {}
        for option, given in _selectors(self.settings).items():
            kept: list[Selector] = []
            for index, member in enumerate(_members(root)):
                for selector in given or ():
                    if found := _select(option, member, selector):
                        self._unmatched.discard((option, selector))
                        names = [name for name, each in member.named_modules(prefix=str(index)) if each in found]
                        kept += map(glob.escape, names) if isinstance(root, _Joined) else [selector]
            chosen[option] = None if given and not kept and option == "unit_classes" else given and kept
        chosen["activation_offload"] = self.settings.activation_offload and bool(chosen["activation_checkpointing"])
        if expert_layers(root, self.settings):
            self._lacks_experts = False
        else:
            chosen["expert_parallel_size"] = 1
        precision = replace(self.settings.precision, keep_fp32=chosen.pop("keep_fp32"))
        return replace(self.settings, precision=precision, **chosen)


def _members(root: nn.Module) -> list[nn.Module]:
    return list(root) if isinstance(root, _Joined) else [root]


def _trained(optimizer: Optimizer) -> list[Tensor]:
    return [param for param in parameters_of(optimizer) if param.requires_grad]


def _selectors(settings: Settings) -> dict[str, Sequence[Selector] | None]:
    options = ("unit_classes", "replicated_classes", "activation_checkpointing")
    return {"keep_fp32": settings.precision.keep_fp32, **{option: getattr(settings, option) for option in options}}


def _select(option: str, model: nn.Module, selector: Selector) -> list[nn.Module]:
    try:
        return select_modules(option, model, [selector])
    except ValueError:
        return []
