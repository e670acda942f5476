"""Reads and writes a sharded model's exact weights: `state_dict`, `load_state_dict` and `gathered`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard._compat import torch_private
from lightning_shard._compat.module_private import own_buffers
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.params import parameter, quantised
from lightning_shard.engine.params.bucket import Bucket, ShardedParam, sharded_param_of
from lightning_shard.engine.params.delivery import Form, deliver
from lightning_shard.engine.tensor.sharded_tensor import ShardedTensor
from lightning_shard.values import StoredValue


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
) -> dict[str, Any]:
    """The model's own `state_dict`, with its hooks and overrides, run over the exact values. Collective.

    `shards` take the place of the buckets' own, and `replacements` that of the unsharded tensors with those ids.
    """
    values = dict(replacements or {})
    params = quantised.with_carriers(model)
    for bucket, sharded_params in _by_bucket(params, "a state_dict of the whole model").items():
        shard = shards[bucket] if shards and bucket in shards else bucket.current_shard(widen=form != "sharded")
        for sharded, value in zip(
            sharded_params, deliver(bucket, shard, sharded_params, form, bucket.key.saved_dtype), strict=True
        ):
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
    with contextlib.ExitStack() as stack:
        with torch.inference_mode(False), torch.no_grad():
            for bucket, chosen in by_bucket.items():
                with bucket.all_gathered(bucket.current_shard()) as flat:
                    for sharded in chosen:
                        whole = sharded.view(flat).to(bucket.key.saved_dtype, copy=True)
                        stack.enter_context(parameter.summoned(sharded, whole))
        yield
        values = {param: torch_private.local_tensor(param).detach() for param in params}
        _by_bucket(params, "the end of gathered()")
    with torch.no_grad():
        for bucket, chosen in by_bucket.items():
            flat = bucket.context.device_pool.take(bucket.size, bucket.key.saved_dtype)
            for sharded in chosen:
                sharded.view(flat).copy_(values.pop(sharded.param))
            collectives.broadcast(bucket.mesh, flat, bucket.holder_axes)
            weights = chosen[0].source
            with weights.changing([bucket]):
                for sharded in chosen:
                    if (memory := sharded.memory_elsewhere()) is None:
                        weights.store(sharded, sharded.view(flat))
                    else:
                        memory.copy_(sharded.view(flat))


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
