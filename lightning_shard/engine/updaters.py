"""The four ways in which an optimizer's update reaches the masters."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from lightning_shard.engine import collectives
from lightning_shard.engine.bucket import Bucket
from lightning_shard.engine.main_grad import Gradient
from lightning_shard.engine.member import Member
from lightning_shard.engine.mesh import Over
from lightning_shard.engine.optimizer_kinds import inner_optimizers, parameters_of
from lightning_shard.kernels.adamw import adamw_update
from lightning_shard.kernels.host import Flag
from lightning_shard.optim.lamb import DistributedFusedLamb, Piece

if TYPE_CHECKING:
    from lightning_shard.engine.optimizer import Sharding

Group = dict[str, Any]
Work = dict[Bucket, list[tuple[Gradient, Group]]]
Publish = Callable[[Bucket], None]
Updater = Callable[["Sharding", Work, Publish, Flag, Any, dict[str, Any]], None]


def choose(sharding: Sharding, work: Work, kwargs: dict[str, Any]) -> tuple[Updater, bool]:
    """The updater, and whether it may be run for a step that turns out to be skipped."""
    if sharding.whole_cut:
        return _whole_tensors, False
    if sharding.stock is DistributedFusedLamb:
        return _lamb, False
    if not kwargs and _fused_adam_serves(sharding, work):
        return _fused_adam, not sharding.engine.settings.offload
    return _element_wise, False


def _element_wise(sharding: Sharding, work: Work, publish: Publish, skip: Flag, loss: Any, kwargs: Any) -> None:
    for bucket, entries in work.items():
        with _rounding(bucket, by_kernel=False):
            _stock_on_pieces(sharding, bucket, entries, kwargs)
        publish(bucket)


@contextlib.contextmanager
def _rounding(bucket: Bucket, by_kernel: bool) -> Iterator[Tensor | None]:
    """Edits reach the masters before an update, and the masters the model's copy after it.

    Yields the half shard if a kernel can do both in its own pass.
    """
    if by_kernel and bucket.master is not None and not bucket.buffers.on_host:
        yield bucket.weight_shard
    else:
        bucket.absorb_edits()
        yield None
        bucket.round_masters()


def _fused_adam_serves(sharding: Sharding, work: Work) -> bool:
    if sharding.stock not in (Adam, AdamW) or any(bucket.kind.master_dtype != torch.float32 for bucket in work):
        return False
    if any(len({gradient for gradient, _ in entries}) < len(entries) for entries in work.values()):
        return False  # torch updates a parameter as often as it is listed, one update after the other
    return not any(
        any(group.get(option) for option in ("amsgrad", "maximize", "capturable", "differentiable"))
        or any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
        for group in sharding.optimizer.param_groups
    )


def _fused_adam(sharding: Sharding, work: Work, publish: Publish, skip: Flag, loss: Any, kwargs: Any) -> None:
    """The optimizer gains new state and step counts only at the end, once the step is known to have been taken."""
    known = sharding.optimizer.state
    members = [gradient.member for entries in work.values() for gradient, _ in entries]
    states = {member: known.get(member.param) or _first_adam_state(member) for member in members}
    for state in states.values():
        if not state["step"].is_cpu:  # as loaded for `fused=True`
            state["step"] = state["step"].cpu()
    counts = [state["step"] for state in states.values()]
    steps = dict(zip(members, (torch.stack(counts) + 1).tolist(), strict=True))
    for bucket, entries in work.items():
        alike: dict[tuple[int, int], list[tuple[Gradient, Group]]] = defaultdict(list)
        for gradient, group in entries:
            alike[id(group), id(gradient.factor)].append((gradient, group))
        with _rounding(bucket, by_kernel=True) as weights:
            for batch in alike.values():
                (first, group), batched = batch[0], [gradient.member for gradient, _ in batch]
                adamw_update(
                    bucket.pieces_of(bucket.exact, batched),
                    [gradient.piece for gradient, _ in batch],
                    [states[member]["exp_avg"] for member in batched],
                    [states[member]["exp_avg_sq"] for member in batched],
                    None if weights is None else bucket.pieces_of(weights, batched),
                    steps=[steps[member] for member in batched],
                    lr=float(group["lr"]),
                    betas=group["betas"],
                    eps=float(group["eps"]),
                    weight_decay=float(group["weight_decay"]),
                    decoupled=group["decoupled_weight_decay"],
                    grad_factor=first.factor,
                    skip=skip.tensor,
                )
        publish(bucket)
    if not skip.is_set:
        torch._foreach_add_(counts, 1)
        known.update({member.param: state for member, state in states.items()})


def _first_adam_state(member: Member) -> dict[str, Tensor]:
    master = member.piece_of(member.bucket.exact)
    step = torch.zeros((), dtype=torch.float32, device="cpu")
    return {"step": step, "exp_avg": torch.zeros_like(master), "exp_avg_sq": torch.zeros_like(master)}


def _stock_on_pieces(sharding: Sharding, bucket: Bucket, entries: list[tuple[Gradient, Group]], kwargs: Any) -> None:
    optimizer = sharding.optimizer
    groups: dict[int, Group] = {}
    state: defaultdict[Tensor, Any] = defaultdict(dict)
    for gradient, group in entries:
        master = gradient.member.piece_of(bucket.exact)
        master.grad = gradient.mean_piece()
        state[master] = optimizer.state[gradient.member.param]
        groups.setdefault(id(group), {**group, "params": []})["params"].append(master)
    own = optimizer.param_groups, optimizer.state
    optimizer.param_groups, optimizer.state = list(groups.values()), state
    try:
        sharding.stock_step(**kwargs)
    finally:
        optimizer.param_groups, optimizer.state = own
    for gradient, _ in entries:
        if not optimizer.state[gradient.member.param]:  # plain SGD has no entries
            del optimizer.state[gradient.member.param]


def _lamb(sharding: Sharding, work: Work, publish: Publish, skip: Flag, loss: Any, kwargs: Any) -> None:
    assert isinstance(sharding.optimizer, DistributedFusedLamb)
    mesh, pieces = sharding.engine.mesh, []
    with contextlib.ExitStack() as stack:
        for bucket, entries in work.items():
            weights = stack.enter_context(_rounding(bucket, by_kernel=True))
            for gradient, group in dict(entries).items():  # listed twice, a piece would race with itself on a GPU
                member = gradient.member
                master, weight = member.piece_of(bucket.exact), None if weights is None else member.piece_of(weights)
                dtype, counted = bucket.kind.dtype, bucket.counted
                pieces.append(
                    Piece(member.param, group, master, gradient.piece, gradient.factor, weight, dtype, counted)
                )
        sharding.optimizer.update_pieces(
            pieces,
            skip=skip.tensor,
            sum_over_ranks=lambda sums: collectives.all_reduce(mesh, sums, Over.ALL).wait(),
            **kwargs,
        )
    for bucket in work:
        publish(bucket)


def _whole_tensors(sharding: Sharding, work: Work, publish: Publish, skip: Flag, loss: Any, kwargs: Any) -> None:
    on_whole_masters(sharding, publish, lambda: sharding.stock_step(loss, **kwargs))


def on_whole_masters(sharding: Sharding, publish: Publish, method: Callable[[], Any]) -> None:
    """Runs `method` while the groups list only this rank's tensors: the very parameters, but on their masters."""
    members = [sharding.members[param] for param in parameters_of(sharding.optimizer) if param in sharding.members]
    members = [member for member in members if member.bucket.kind.trainable]
    buckets = dict.fromkeys(member.bucket for member in members)
    owned = {member.param: member for member in members if member.piece}
    with contextlib.ExitStack() as stack:
        for bucket in buckets:
            stack.enter_context(_rounding(bucket, by_kernel=False))
        for member in members:
            stack.callback(setattr, member.param, "grad", member.param.grad)
            member.param.grad = None
        optimizers = inner_optimizers(sharding.optimizer)
        for member in owned.values():
            stack.enter_context(_on_master(member, optimizers))
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                stack.callback(group.__setitem__, "params", group["params"])
                group["params"] = [param for param in group["params"] if param in owned]
        sharding.on_masters = True
        stack.callback(setattr, sharding, "on_masters", False)
        method()
    # An optimizer may have asked for another rank's tensor, which is served here.
    sharding.engine.mesh.control.meet(f"the end of {sharding.stock.__name__}'s update")
    for bucket in buckets:
        publish(bucket)


@contextlib.contextmanager
def _on_master(member: Member, optimizers: list[Optimizer]) -> Iterator[None]:
    master = member.piece_of(member.bucket.exact).as_strided(member.shape, member.strides)
    gradient = member.gradient
    with member.pointed_at(master):
        if gradient is not None and gradient.present:
            member.param.grad = gradient.mean_piece().as_strided(member.shape, member.strides)
        reused = None if member.param.grad is None else member.param.grad.data_ptr()
        try:
            yield
            _copy_kept(member, optimizers, reused)
            if member.param.data_ptr() != master.data_ptr():  # `param.data = ...`
                _copy_kept(member, optimizers, master.data_ptr())
                master.copy_(member.param)
        finally:
            member.param.grad = None


def _copy_kept(member: Member, optimizers: list[Optimizer], address: int | None) -> None:
    """State may be the very gradient, or the old weight. Unsharded that memory is left to it; here it is reused."""
    for optimizer in optimizers:
        state = optimizer.state.get(member.param, {})
        for key, value in state.items() if isinstance(state, dict) else ():
            if type(value) is Tensor and value.layout == torch.strided and value.data_ptr() == address:
                state[key] = value.clone()
