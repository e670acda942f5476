"""Keeps the layout in step with training: parameters may be unfrozen, or given to an optimizer, at any time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from itertools import repeat
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import optim_private, torch_private
from lightning_shard.engine.grads.backward import step_in_backward_refusal
from lightning_shard.engine.grads.reducer import Reducer
from lightning_shard.engine.grads.slots import GradSlots
from lightning_shard.engine.params.bucket import Bucket, ShardedParam, sharded_param_of
from lightning_shard.engine.params.weights import Weights
from lightning_shard.engine.plan.inspection import Role, spec_of
from lightning_shard.engine.plan.param_info import ParamInfo
from lightning_shard.engine.update.kinds import parameters_of
from lightning_shard.engine.update.local_clip import clip_locally, local_limits
from lightning_shard.engine.update.shard import OptimizerShard, optimizer_shard_of

_FROZEN, _UNCLAIMED = Role(False), Role(True)


def roles_of(
    infos: Sequence[ParamInfo], shards: Sequence[OptimizerShard], training: bool, trained: Collection[ParamInfo] = ()
) -> list[Role]:
    """What the optimizers ask of each parameter. Those in `trained` are trainable even if they are frozen now."""
    by_param = {id(info.param): info for info in infos}
    claimed: dict[ParamInfo, Role] = {}
    trained = set(trained)
    for index, shard in enumerate(shards):
        role = Role(True, index, shard.whole_cut)
        for param in parameters_of(shard.optimizer):
            info = by_param.get(id(param))
            if info is None:
                if param.requires_grad:
                    raise ValueError(
                        f"{shard.stock.__name__} was given a tensor of shape {tuple(param.shape)} that was no "
                        "parameter of the model at set-up, so no rank would average its gradient. Register it on the "
                        "model before training starts; freeze it if it is to be trained only later."
                    )
            elif info not in claimed or shard.whole_cut:
                claimed[info] = role
        if optimizer_shard_of(shard.optimizer) is None:
            trained.update(by_param[id(key)] for key in shard.optimizer.state if id(key) in by_param)
    for info in infos if training else ():
        if optim_private.steps_in_backward(info.param):
            raise step_in_backward_refusal(info.name)
    return [
        claimed.get(info, _UNCLAIMED) if info in trained or (training and info.param.requires_grad) else _FROZEN
        for info in infos
    ]


class Replanner:
    def __init__(self, weights: Weights, reducer: Reducer, slots: GradSlots) -> None:
        self._weights = weights
        self._reducer = reducer
        self._slots = slots
        self.shards: list[OptimizerShard] = []
        self._planned_for: Any = None
        # Those that an optimizer lists, but that have no place for a gradient. The user may still assign one.
        self._frozen: list[Tensor] = []

    def __call__(self, also_trainable: Collection[ShardedParam] = (), regroup: bool = False) -> None:
        """Lays out anew the buckets whose parameters have other roles now. It is local if there are none.

        With `regroup`, parameters that no optimizer had also move into buckets of their new optimizer.
        """
        weights, reducer = self._weights, self._reducer
        wanted = torch_private.read_all(torch_private.REQUIRES_GRAD, weights.params)
        limits = local_limits(self.shards)
        signature = wanted, [shard.listing() for shard in self.shards], limits
        is_assigned = any(map(is_not, torch_private.read_all(torch_private.GRAD, self._frozen), repeat(None)))
        if signature == self._planned_for and not (also_trainable or regroup or is_assigned):
            return
        listed = [sharded for shard in self.shards for sharded in shard.listed()]
        also_trainable = [*also_trainable, *(sharded for sharded in listed if sharded.param.grad is not None)]
        # A parameter that is frozen again keeps its master and state: toggling optimizers does so at every step.
        found = roles_of(weights.sharded_params, self.shards, True, [*reducer.gradient_of, *also_trainable])
        roles = dict(zip(weights.sharded_params, found, strict=True))
        changed = [sharded for sharded, role in roles.items() if not _suits(sharded.bucket, role)]
        stateful = self._buckets_with_state() if changed or regroup else set()
        for sharded in changed:
            if sharded.bucket in stateful:
                raise ValueError(
                    f"An optimizer that needs whole tensors was given {sharded.name}, whose bucket another optimizer "
                    "already trains in pieces. Create both optimizers together, before the first step."
                )
        if regroup:
            unclaimed = [each for each in roles if each.bucket.key.optimizer is None and each.bucket not in stateful]
            changed += [sharded for sharded in unclaimed if roles[sharded].optimizer is not None]
        if changed:
            self._lay_out_again(dict.fromkeys(changed), roles)
        reducer.before_reduce = partial(clip_locally, limits, reducer) if limits else None
        reducer.frozen_again = [each for each in reducer.gradients if not each.sharded.param.requires_grad]
        self._planned_for = signature
        self._frozen = [sharded.param for sharded in listed if sharded not in reducer.gradient_of]

    def _buckets_with_state(self) -> set[Bucket]:
        installed = [shard.optimizer for shard in self.shards if optimizer_shard_of(shard.optimizer)]
        return {each.bucket for optimizer in installed for key in optimizer.state if (each := sharded_param_of(key))}

    @torch.no_grad()
    def _lay_out_again(self, changed: dict[ShardedParam, None], roles: dict[ShardedParam, Role]) -> None:
        weights, control = self._weights, self._weights.mesh.control
        label = f"a change in what is trained ({len(changed)} parameters, from {next(iter(changed)).name})"
        control.rendezvous(label)
        old = dict.fromkeys(sharded.bucket for sharded in changed)
        moving = [sharded for sharded in weights.sharded_params if sharded.bucket in old]
        self._slots.make_local([self._reducer.gradient_of[each] for each in moving if each.bucket.key.trainable])
        control.rendezvous(label)
        values = weights.dissolve(old)
        specs = [spec_of(each, roles[each], weights.context.settings) for each in moving]
        weights.lay_out(moving, specs, values.pop)
        self._reducer.track(weights.buckets, weights.sharded_params)


def _suits(bucket: Bucket, role: Role) -> bool:
    """A bucket may offer more than its parameter needs, but not less."""
    return (bucket.key.trainable or not role.trainable) and (bucket.key.whole_cut or not role.whole_cut)
