"""What the optimizers ask of each parameter."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from lightning_shard.engine.main_grad import Gradient
from lightning_shard.engine.member import Member, member_of
from lightning_shard.engine.optimizer import Sharding, sharding_of
from lightning_shard.engine.optimizer_kinds import parameters_of
from lightning_shard.engine.survey import Role
from lightning_shard.optim.lamb import DistributedFusedLamb

if TYPE_CHECKING:
    from lightning_shard.engine.engine import Engine

_FROZEN, _UNCLAIMED = Role(False), Role(True)


def roles_of(
    members: Sequence[Member], shardings: Sequence[Sharding], training: bool, also_trainable: Collection[Member] = ()
) -> dict[Member, Role]:
    by_param = {id(member.param): member for member in members}
    claimed: dict[Member, Role] = {}
    with_state = set(also_trainable)
    for index, sharding in enumerate(shardings):
        role = Role(True, index, sharding.whole_cut)
        for param in parameters_of(sharding.optimizer):
            member = by_param.get(id(param))
            if member is None:
                if param.requires_grad:
                    raise ValueError(
                        f"{sharding.stock.__name__} was given a tensor of shape {tuple(param.shape)} that was no "
                        "parameter of the model at set-up, so no rank would average its gradient. Register it on the "
                        "model before training starts; freeze it if it is to be trained only later."
                    )
            elif member not in claimed or sharding.whole_cut:
                claimed[member] = role
        if sharding_of(sharding.optimizer) is None:
            with_state.update(by_param[id(key)] for key in sharding.optimizer.state if id(key) in by_param)
    roles = {}
    for member in members:
        # A parameter that is frozen again keeps its master and state: toggling optimizers does so at every step.
        trained = member.gradient is not None or member in with_state or (training and member.param.requires_grad)
        roles[member] = claimed.get(member, _UNCLAIMED) if trained else _FROZEN
    return roles


def _clipping_locally(engine: Engine) -> list[tuple[DistributedFusedLamb, float]]:
    lambs = [s.optimizer for s in engine.shardings if isinstance(s.optimizer, DistributedFusedLamb)]
    return [(lamb, lamb.max_grad_norm) for lamb in lambs if lamb.max_grad_norm and not lamb.clip_after_allreduce]


def require_local_clips_possible(engine: Engine) -> None:
    if _clipping_locally(engine) and (engine.settings.stage != 1 or engine.mesh.tensor_parallel_size > 1):
        raise ValueError(
            "clip_after_allreduce=False clips each rank's own gradient, which is whole only at stage 1, without tensor "
            "parallelism. Use stage=1, or clip_after_allreduce=True."
        )


def local_clips(engine: Engine) -> list[tuple[list[Gradient], float]]:
    return [
        ([member.gradient for p in parameters_of(lamb) if (member := member_of(p)) and member.gradient], max_norm)
        for lamb, max_norm in _clipping_locally(engine)
    ]
