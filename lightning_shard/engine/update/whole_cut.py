"""Optimizers that need whole tensors. Each rank runs the user's own code on the tensors that it owns.

For that while the groups list only those: the very parameters, but on their masters, and with real gradients.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_shard._compat import torch_private
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.engine.params.parameter import summoned
from lightning_shard.engine.update import offload
from lightning_shard.engine.update.kinds import inner_optimizers, narrowed_to
from lightning_shard.engine.update.shard import OptimizerShard


@contextlib.contextmanager
def on_whole_masters(shard: OptimizerShard) -> Iterator[None]:
    """Collective. On leaving, all ranks get the new weights."""
    weights, reducer = shard.context.weights, shard.context.reducer
    listed = [sharded for sharded in dict.fromkeys(shard.listed()) if sharded.bucket.key.trainable]
    present = [each for sharded in listed if (each := reducer.gradient_of[sharded]).bucket.present & each.bit]
    grad_buckets = list(dict.fromkeys(gradient.bucket for gradient in present))
    buckets = dict.fromkeys(each.bucket for each in sorted(listed, key=lambda each: reducer.gradient_of[each].row))
    optimizers = inner_optimizers(shard.optimizer)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    with weights.updating() as publish:
        with contextlib.ExitStack() as stack:
            offload.absorb_edits(buckets)
            params = [sharded.param for sharded in listed]
            stack.callback(torch_private.set_grads, params, torch_private.read_all(torch_private.GRAD, params))
            torch_private.set_grads(params, [None] * len(params))
            means = dict(zip(grad_buckets, map(reducer.mean_shards(grad_buckets), grad_buckets), strict=True))
            grads = {each.sharded: each.sharded.piece_of(means[each.bucket]) for each in present}
            owned = {sharded.param for sharded in listed if sharded.piece}
            for sharded in listed:
                if sharded.piece:
                    stack.enter_context(_on_master(sharded, grads.get(sharded), optimizers))
            for group in groups:
                narrowed = narrowed_to(group, owned)
                stack.callback(group.update, {key: group[key] for key in narrowed})
                group.update(narrowed)
            worked = [any(param.grad is not None for param in group["params"]) for group in groups]
            before = [_Snapshot(group) for group in groups]
            shard.on_masters = True
            stack.callback(setattr, shard, "on_masters", False)
            yield
        changes = {at: new for at, group in enumerate(groups) if worked[at] and (new := before[at].changes(group))}
        # An optimizer may have asked for another rank's tensor, which is served here.
        if weights.mesh.control.rendezvous(f"the end of {shard.stock.__name__}'s update", signal=bool(changes)):
            _share_group_state(groups, worked, weights.mesh.control.all_gather_object(changes))
        for bucket in buckets:
            bucket.round_masters()
            publish(bucket)


@contextlib.contextmanager
def _on_master(sharded: ShardedParam, grad: Tensor | None, optimizers: list[Optimizer]) -> Iterator[None]:
    param, master = sharded.param, sharded.piece_of(sharded.bucket.exact).as_strided(sharded.shape, sharded.strides)
    with summoned(sharded, master):
        param.grad = None if grad is None else grad.as_strided(sharded.shape, sharded.strides)
        try:
            yield
            _copy_kept(param, optimizers, None if grad is None else grad.data_ptr())
            if param.data_ptr() != master.data_ptr():  # `param.data = ...`
                _copy_kept(param, optimizers, master.data_ptr())
                master.copy_(param.detach())
        finally:
            param.grad = None


def _copy_kept(param: Tensor, optimizers: list[Optimizer], address: int | None) -> None:
    """State may be the very gradient, or the old weight. Unsharded that memory is left to it; here it is reused."""
    for optimizer in optimizers:
        state = optimizer.state.get(param, {})
        for key, value in state.items() if isinstance(state, dict) else ():
            if type(value) is Tensor and value.layout == torch.strided and value.data_ptr() == address:
                state[key] = value.clone()


class _Snapshot:
    """The numbers and scalar tensors of a parameter group, where some optimizers keep state such as a step count."""

    def __init__(self, group: dict[str, Any]) -> None:
        self._values = {key: (value, _version(value)) for key, value in group.items()}

    def changes(self, group: dict[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for key, value in group.items():
            old, version = self._values.get(key, (None, 0))
            if isinstance(value, Tensor):
                if value.numel() == 1 and (value is not old or _version(value) != version):
                    changes[key] = value.detach().cpu()
            elif isinstance(value, int | float) and (isinstance(old, Tensor) or value != old):
                changes[key] = value
        return changes


def _version(value: Any) -> int:
    return torch_private.version_of(value) if isinstance(value, Tensor) else 0


def _share_group_state(groups: list[dict[str, Any]], worked: list[bool], everyone: list[dict[int, Any]]) -> None:
    """A rank that had no gradient in a group takes over what the first rank with one has changed there."""
    for changes in reversed(everyone):
        for index, values in changes.items():
            if not worked[index]:
                for key, value in values.items():
                    own = groups[index].get(key)
                    groups[index][key] = (
                        value.to(own.device) if isinstance(own, Tensor) and isinstance(value, Tensor) else value
                    )
