"""The options for long sequences and experts. The engine's own code runs on the fake model, and sends nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import dispatch_private
from lightning_shard.engine.comm.exchange import Exchange
from lightning_shard.engine.hooks import experts
from lightning_shard.engine.hooks.activation_offload import ActivationOffload
from lightning_shard.engine.hooks.context_parallel import SequenceGroup, share_sequences
from lightning_shard.engine.plan.experts import expert_layers, require_expert_parallelism, stacked_matrices
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.hub.chunked_loss import chunkable_models, outermost_models
from lightning_shard.planner.fake_run import FakeRun
from lightning_shard.planner.models import block_classes


def require_possible(model: nn.Module, settings: Settings, chunks_loss: bool, devices: int) -> None:
    """Refuses what a run would."""
    if chunks_loss:
        chunkable_models(model)
    if settings.expert_parallel_size > 1:
        require_expert_parallelism(model, settings, devices)
    if (size := settings.context_parallel_size) > 1:
        if devices % size:
            raise ValueError(f"context_parallel_size={size} does not divide the {devices} devices.")
        with contextlib.ExitStack() as undo:
            share_sequences(model, SequenceGroup(Exchange(size)), undo)


def remedies(model: nn.Module, settings: Settings, chunks_loss: bool, devices: int) -> Iterator[tuple[Settings, bool]]:
    """Ever more of the options that shrink activations, cheapest first, and whether the loss is chunked."""
    with contextlib.suppress(ValueError):
        if not chunks_loss and chunkable_models(model):
            chunks_loss = True
            yield settings, True
    if not settings.activation_checkpointing and (blocks := block_classes(model)):
        settings = replace(settings, activation_checkpointing=blocks)
        if chunks_loss:
            yield settings, True
    if settings.activation_checkpointing and not settings.activation_offload:
        settings = replace(settings, activation_offload=True)
        yield settings, chunks_loss
    with contextlib.suppress(ValueError):
        while any(outermost_models(model)):
            settings = replace(settings, context_parallel_size=2 * settings.context_parallel_size)
            require_possible(model, settings, chunks_loss, devices)
            yield settings, chunks_loss


def split_and_route(twin: nn.Module, settings: Settings, devices: int, on_summed: Callable[[Tensor], None]) -> None:
    """`on_summed` is told each stack of experts whose gradient has been added to its shard."""
    undo = contextlib.ExitStack()
    size = settings.expert_parallel_size
    for layer in expert_layers(twin, settings).values():
        holders = Exchange(devices // size)
        stacks = {
            name: _FakeStack(param, holders, devices, on_summed) for name, param in stacked_matrices(layer).items()
        }
        experts.route_tokens(layer, Exchange(size), stacks, undo)
    if settings.context_parallel_size > 1:
        share_sequences(twin, SequenceGroup(Exchange(settings.context_parallel_size)), undo)


class _FakeStack(experts.Stack):
    def __init__(self, param: Tensor, holders: Exchange, shards: int, on_summed: Callable[[Tensor], None]) -> None:
        super().__init__(param, holders)
        self._shard_size = param.numel() // shards
        self._on_summed = on_summed

    def own_shard(self, dtype: torch.dtype) -> Tensor:
        # An operation on the parameter would count as a gather of it, and random values are always fake.
        return torch.rand(self._shard_size, dtype=dtype, device="cpu")

    def add_gradient(self, ctx: Any, terms: Tensor) -> None:
        self._on_summed(self.param)


class FakeOffload(ActivationOffload):
    """It counts the host's bytes apart."""

    def __init__(self, run: FakeRun) -> None:
        super().__init__(torch.device("cpu"))
        self.host_bytes = 0
        self._run = run

    def allocate_on_host(self, like: Tensor) -> Tensor:
        self.host_bytes += like.nbytes
        with dispatch_private.without_modes():
            return self._run.fake(like)

    def _is_movable(self, tensor: Tensor) -> bool:
        return True
