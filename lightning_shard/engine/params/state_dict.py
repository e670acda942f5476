"""Reads and writes a sharded model's exact weights: `state_dict`, `load_state_dict` and `gathered`."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard._compat import torch_private
from lightning_shard._compat.module_private import own_buffers
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.collectives import Shards
from lightning_shard.engine.params import parameter, quantised
from lightning_shard.engine.params.bucket import Bucket, ShardedParam, sharded_param_of
from lightning_shard.engine.params.delivery import Form, deliver
from lightning_shard.engine.tensor.sharded_tensor import ShardedTensor
from lightning_shard.values import StoredValue

_BUCKETS_COMPARED = 2  # a layer's small and large parameters


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's `state_dict` with its whole master weights, on the host of every rank. Call it on all ranks."""
    state = collect(model, "everywhere")
    live = {
        tensor.data_ptr()
        for tensor in (*model.buffers(), *model.parameters())
        if type(tensor) in (Tensor, nn.Parameter)
        and sharded_param_of(tensor) is None
        and tensor.layout == torch.strided
    }
    for key, value in state.items():
        if type(value) is Tensor:  # a snapshot: nothing in it may change as training goes on
            state[key] = value.to("cpu", copy=value.layout != torch.strided or value.data_ptr() in live)
    return state


@torch.no_grad()
def collect(
    model: nn.Module,
    form: Form,
    shards: Mapping[Bucket, Tensor] | None = None,
    replacements: Mapping[int, Tensor] | None = None,
    dtype: torch.dtype | None = None,
) -> dict[str, Any]:
    """The model's own `state_dict`, with its hooks and overrides, run over the exact values. Collective.

    `shards` take the place of the buckets' own, and `replacements` that of the unsharded tensors with those ids.
    With a half `dtype`, wider shards are cast to it before they travel.
    """
    values = dict(replacements or {})
    params = quantised.with_carriers(model)
    for bucket, sharded_params in _by_bucket(params, "a state_dict of the whole model").items():
        shard = shards[bucket] if shards and bucket in shards else bucket.current_shard(widen=form != "sharded")
        saved_dtype = bucket.key.saved_dtype
        if dtype is not None and shard.is_floating_point() and shard.itemsize > dtype.itemsize:
            shard = shard.to(dtype)
            saved_dtype = dtype
        delivered = deliver(bucket, shard, sharded_params, form, saved_dtype)
        for sharded, value in zip(sharded_params, delivered, strict=True):
            values[id(sharded.param)] = nn.Parameter(value, sharded.param.requires_grad)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for table in (torch_private.own_parameters(module), own_buffers(module)):
                for name, tensor in list(table.items()):
                    if id(tensor) in values:
                        stack.callback(table.__setitem__, name, tensor)
                        table[name] = values[id(tensor)]
        state = model.state_dict()
    for key, value in state.items():
        if isinstance(value, ShardedTensor):  # a buffer that is a view of a weight
            state[key] = value.to("cpu", copy=True)
        elif isinstance(value, DTensor):  # a buffer, or a parameter of a model that is no longer sharded
            state[key] = cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor().cpu()
        else:
            state[key] = quantised.with_values(value, values)
    return state


@contextlib.contextmanager
def gathered(model: nn.Module | Tensor | Iterable[Tensor]) -> Iterator[None]:
    """A context in which the parameters of a model, or those given, are whole and exact, and may be edited.

    Enter it on all ranks. Inside it, any rank may use the parameters alone. On leaving, rank 0's values are kept.
    """
    given = dict.fromkeys(quantised.with_carriers([model] if isinstance(model, Tensor) else model))
    params = [p for p in given if (sharded := sharded_param_of(p)) and not sharded.is_summoned]
    by_bucket = _by_bucket(params, "gathered()")
    # A few parameters are kept twice. That shows whether they were only read, and then nothing travels back.
    originals: dict[ShardedParam, Tensor] = {}
    with contextlib.ExitStack() as stack:
        with torch.inference_mode(False), torch.no_grad():
            for bucket, chosen in by_bucket.items():
                for sharded, exact in _all_gather_span(bucket, chosen).items():
                    stack.enter_context(parameter.summoned(sharded, exact.to(bucket.key.saved_dtype, copy=True)))
                    if len(by_bucket) <= _BUCKETS_COMPARED:
                        originals[sharded] = exact
        yield
        values = {param: torch_private.local_tensor(param).detach() for param in params}
        _by_bucket(params, "the end of gathered()")
    with torch.no_grad():
        for bucket, chosen in by_bucket.items():
            taken = {sharded: values.pop(sharded.param) for sharded in chosen}
            if not originals or _is_edited(bucket, taken, originals):
                _store_from_first_rank(bucket, taken)


def _span_buffer(
    bucket: Bucket, chosen: Collection[ShardedParam], dtype: torch.dtype
) -> tuple[range, Tensor, dict[ShardedParam, Tensor]]:
    """The part of the bucket in which these parameters lie, a buffer for that part, and their views of it."""
    span = range(min(each.slot.offset for each in chosen), max(each.slot.offset + each.numel for each in chosen))
    if len(chosen) == len(bucket.sharded_params):
        span = range(bucket.size)  # with its padding the shards are equal, which takes one collective
    flat = bucket.context.device_pool.take(len(span), dtype)
    return span, flat, {each: each.shaped(flat[each.slot.offset - span.start :]) for each in chosen}


def _all_gather_span(bucket: Bucket, chosen: list[ShardedParam]) -> dict[ShardedParam, Tensor]:
    """The exact values. Collective."""
    shard = bucket.current_shard()
    span, flat, views = _span_buffer(bucket, chosen, shard.dtype)
    bounds = [min(max(bound - span.start, 0), len(span)) for bound in bucket.layout.bounds]
    own = Shards(flat, bounds, bucket.mesh.shard).own
    own.copy_(shard[max(span.start - bucket.own.start, 0) :][: len(own)])
    collectives.all_gather(bucket.mesh, Shards.of_bytes(flat, bounds, bucket.mesh.shard), bucket.name).wait()
    return views


def _is_edited(bucket: Bucket, values: dict[ShardedParam, Tensor], originals: dict[ShardedParam, Tensor]) -> bool:
    """On a rank whose values count. Collective."""
    is_edited = bucket.mesh.is_first(bucket.holder_axes) and not all(
        torch.equal(value.to(bucket.mesh.device), originals[sharded].to(bucket.key.saved_dtype))
        for sharded, value in values.items()
    )
    return bool(bucket.mesh.control.union([is_edited], [1])[0])


def _store_from_first_rank(bucket: Bucket, values: dict[ShardedParam, Tensor]) -> None:
    """Collective."""
    _, flat, views = _span_buffer(bucket, values, bucket.key.saved_dtype)
    for sharded, view in views.items():
        view.copy_(values[sharded])
    collectives.broadcast(bucket.mesh, flat, bucket.holder_axes)
    weights = bucket.sharded_params[0].source
    with weights.changing([bucket]):
        for sharded, view in views.items():
            if (memory := sharded.memory_elsewhere()) is None:
                weights.store(sharded, view)
            else:
                memory.copy_(view)


def _by_bucket(params: Iterable[Tensor], label: str) -> dict[Bucket, list[ShardedParam]]:
    """The sharded ones among `params`, once all ranks have come for the same."""
    by_bucket: dict[Bucket, list[ShardedParam]] = {}
    found = list(dict.fromkeys(sharded for param in params if (sharded := sharded_param_of(param)) is not None))
    for sharded in found:
        by_bucket.setdefault(sharded.bucket, []).append(sharded)
    for source in dict.fromkeys(sharded.source for sharded in found):
        source.synchronize(f"{label} ({len(found)} parameters, from {found[0].name})")
    return by_bucket


@torch.no_grad()
def load_exactly(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A `load_state_dict` pre-hook. Unlike torch's own copy, it reads no more of a stored value than this rank needs,
    takes a whole value for a tensor-parallel weight, and gives a parameter that came in a half dtype its fp32 masters.
    """
    quantised.load_components(module, state_dict, prefix)
    together = []
    for name, param in torch_private.own_parameters(module).items():
        sharded, value = sharded_param_of(param), state_dict.get(prefix + name)
        if sharded is None or sharded.is_summoned or not isinstance(value, Tensor) or value.shape != param.shape:
            continue
        state_dict[prefix + name] = param  # torch then copies the parameter onto itself
        if isinstance(value, ShardedTensor):
            value = value.clone()
        if sharded.is_wrapped and sharded.memory_elsewhere() is None:
            together.append((sharded, value if isinstance(value, StoredValue) else sharded.local_part(value)))
        elif sharded.memory_elsewhere() is None:
            sharded.source.store(sharded, sharded.local_part(value).clone())
        else:
            torch_private.local_tensor(param).copy_(sharded.local_part(value))
    if together and not together[0][0].source.write(together):
        for sharded, value in together:
            local = sharded.local_part(value) if isinstance(value, StoredValue) else value
            sharded.stored.keep(sharded.flatten(local).to(sharded.bucket.mesh.device, sharded.given_dtype, copy=True))  # type: ignore[attr-defined]
