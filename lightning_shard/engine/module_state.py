"""Reads and writes a sharded model's exact weights: `state_dict`, `load_state_dict` and `gathered`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard.engine import collectives, torch_private
from lightning_shard.engine.bucket import Bucket
from lightning_shard.engine.delivery import Form, deliver
from lightning_shard.engine.member import Member, member_of


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict` with its whole master weights, on the host of every rank. Call it on all ranks."""
    state = collect(model, "everywhere")
    live = {
        tensor.data_ptr()
        for tensor in (*model.buffers(), *model.parameters())
        if type(tensor) in (Tensor, nn.Parameter) and member_of(tensor) is None and tensor.layout == torch.strided
    }
    for key, value in state.items():
        if type(value) is Tensor:  # a snapshot: nothing in it may change as training goes on
            state[key] = value.to("cpu", copy=value.layout != torch.strided or value.data_ptr() in live)
    return state


@torch.no_grad()
def collect(model: nn.Module, form: Form) -> dict[str, Any]:
    """The model's own `state_dict`, with its hooks and overrides, run over the exact values. Collective."""
    values: dict[int, Tensor] = {}
    for bucket, members in _by_bucket(model.parameters(), "a state_dict of the whole model").items():
        shard = bucket.current_shard(widen=form != "sharded")
        for member, value in zip(members, deliver(bucket, shard, members, form, bucket.kind.saved_dtype), strict=True):
            values[id(member.param)] = nn.Parameter(value, member.param.requires_grad)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            table = torch_private.own_parameters(module)
            for name, param in list(table.items()):
                if id(param) in values:
                    stack.callback(table.__setitem__, name, param)
                    table[name] = values[id(param)]
        state = model.state_dict()
    for key, value in state.items():
        if isinstance(value, DTensor):  # a buffer, or a parameter of a model that is no longer sharded
            state[key] = cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor().cpu()
    return state


@contextlib.contextmanager
def gathered(model: nn.Module | Tensor | Iterable[Tensor]) -> Iterator[None]:
    """A context in which the parameters of a model, or those given, are whole and exact, and may be edited.

    Enter it on all ranks. Inside it, any rank may use the parameters alone. On leaving, rank 0's values are kept.
    """
    params = model.parameters() if isinstance(model, nn.Module) else [model] if isinstance(model, Tensor) else model
    by_bucket = _by_bucket([param for param in params if not getattr(member_of(param), "opened", True)], "gathered()")
    members = [member for chosen in by_bucket.values() for member in chosen]
    with contextlib.ExitStack() as stack:
        with torch.inference_mode(False), torch.no_grad():
            for bucket, chosen in by_bucket.items():
                flat = bucket.gather_whole(bucket.current_shard())
                for member in chosen:
                    stack.enter_context(member.pointed_at(member.view(flat).to(bucket.kind.saved_dtype, copy=True)))
                bucket.context.device_pool.give(flat)
        yield
        values = {member: torch_private.local_tensor(member.param).detach() for member in members}
    _by_bucket([member.param for member in members], "the end of gathered()")
    with torch.no_grad():
        for bucket, chosen in by_bucket.items():
            flat = bucket.context.device_pool.take(bucket.layout.size, bucket.kind.saved_dtype)
            for member in chosen:
                member.view(flat).copy_(values.pop(member))
            collectives.broadcast(bucket.mesh, flat, bucket.holders)
            for member in chosen:
                bucket.write_local(member, member.view(flat), exact=True)
                member.engine.frozen_watch.excuse(member)
            bucket.context.device_pool.give(flat)


def _by_bucket(params: Iterable[Tensor], place: str) -> dict[Bucket, list[Member]]:
    """The sharded ones among `params`, once all ranks have come for the same."""
    by_bucket: dict[Bucket, list[Member]] = {}
    members = list(dict.fromkeys(member for param in params if (member := member_of(param)) is not None))
    for member in members:
        by_bucket.setdefault(member.bucket, []).append(member)
    for engine in dict.fromkeys(member.engine for member in members):
        engine.require_intact()
        engine.mesh.control.meet(f"{place} ({len(members)} parameters, from {members[0].name})")
        if engine.gatherer is not None:
            engine.gatherer.flush()
    return by_bucket


def load_exactly(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook. Left to itself, torch would round the values to the model's copy."""
    for name, param in torch_private.own_parameters(module).items():
        member, value = member_of(param), state_dict.get(prefix + name)
        if member is None or member.opened or not isinstance(value, Tensor) or value.shape != param.shape:
            continue
        engine = member.engine
        if engine.gatherer is not None and member.unit is not None:
            engine.gatherer.await_member(member)
        if value is not param and not _is_view_of_itself(member, value):
            if engine.frozen_watch.watches(member) and not _may_be_an_average(member, value):
                engine.frozen_watch.excuse(member)
            member.bucket.write(member, value)
        state_dict[prefix + name] = param  # torch then copies the parameter onto itself


def _is_view_of_itself(member: Member, value: Tensor) -> bool:
    """As in `load_state_dict({**state_dict(), name: new})`, which must not round the other masters."""
    weights = member.bucket.weights
    if weights is None or type(value) is not Tensor or member.moved is not None or value.layout != torch.strided:
        return False
    return value.data_ptr() == member.view(weights).data_ptr() and value.stride() == member.strides


def _may_be_an_average(member: Member, value: Tensor) -> bool:
    """It is not if it is still in a file, or is a weight of the model as it stands, or changes no exact value."""
    if type(value) is not Tensor:
        return False
    address = value.untyped_storage().data_ptr()
    if any(bucket.weights is not None and bucket.weights.data_ptr() == address for bucket in member.engine.buckets):
        return False
    exact = member.piece_of(member.bucket.exact)
    piece = member.piece_of_local(member.local_part(value)).to(exact.device)
    return value.dtype == member.bucket.kind.dtype or not torch.equal(piece, exact.to(piece.dtype))
