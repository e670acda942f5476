"""One model under one setting, on any number of ranks and at any batch size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_shard.engine.plan.components import held_bytes
from lightning_shard.engine.plan.footprint import Footprint, footprint
from lightning_shard.engine.plan.inspection import Role, inspect_model, spec_of
from lightning_shard.engine.plan.layout import BucketLayout, lay_out
from lightning_shard.engine.plan.settings import PrecisionSettings, Settings
from lightning_shard.planner.models import block_matrices
from lightning_shard.planner.peak import Held, held_by_engine, working_bytes
from lightning_shard.planner.result import Option
from lightning_shard.planner.source import strategy_source, trainer_source
from lightning_shard.planner.timeline import Timeline


@dataclass(frozen=True)
class Training:
    """What matters of a run beside its `Settings`."""

    moments: int
    muon: bool
    micro_batches: int
    extra_options: dict[str, Any]  # of the strategy
    chunks_loss: bool = False


class Sharded:
    def __init__(self, module: nn.Module, settings: Settings, training: Training) -> None:
        self.settings, self.training = settings, training
        self.found = found = inspect_model(module, settings)
        for_muon = block_matrices(module) if training.muon else set()

        def role(param: Tensor) -> Role:
            if not param.requires_grad:
                return Role(False)
            return Role(True, optimizer=1, whole_cut=True) if param in for_muon else Role(True, optimizer=0)

        self.specs = [spec_of(info, role(info.param), settings) for info in found.params]
        self._unsharded = sum(held_bytes(tensor) for tensor in [*module.buffers(), *found.left_alone, *found.ranks_own])

    def on(self, devices: int) -> Option:
        """Without activations."""
        settings, buckets = self.settings, self._layout(devices)
        held = self._footprint(buckets)
        precision = PrecisionSettings(settings.precision.dtype)
        chosen = Settings(settings.stage, precision, offload=settings.offload, state_dtype=settings.state_dtype)
        return Option(
            name=f"stage {settings.stage}{', offload' * settings.offload}",
            strategy=strategy_source(chosen),
            device_bytes=held.device + self._unsharded,
            working_bytes=working_bytes(buckets, settings),
            host_bytes=held.host,
            offload=settings.offload,
            fits=None,
            trainer_arguments=trainer_source(
                settings, devices, self.training.micro_batches, self.training.extra_options
            ),
        )

    def held(self, timeline: Timeline, devices: int, on_cpu: bool) -> Held:
        buckets = self._layout(devices)
        state = self._footprint(buckets).device + self._unsharded
        return held_by_engine(timeline.events, buckets, self.settings, state, self.training.micro_batches > 1, on_cpu)

    def _footprint(self, buckets: Sequence[BucketLayout]) -> Footprint:
        """Of the rank that holds most. Muon's matrices are dealt out whole, and have one moment."""
        whole = [bucket for bucket in buckets if bucket.key.whole_cut]
        fullest = int(np.argmax(sum(np.diff(bucket.bounds) for bucket in whole)))
        muon = footprint(whole, self.settings, fullest, 1)
        even = [bucket for bucket in buckets if not bucket.key.whole_cut]
        rest = footprint(even, self.settings, fullest, self.training.moments)
        return Footprint(muon.device + rest.device, muon.host + rest.host, muon.ddp + rest.ddp)

    def _layout(self, devices: int) -> tuple[BucketLayout, ...]:
        limit = self.settings.bucket_limit(devices, sum(spec.numel for spec in self.specs))
        return lay_out(self.specs, devices, limit)


class Replicated(Sharded):
    """DDP, for the weights as given, with gradients as views of its buckets."""

    def on(self, devices: int) -> Option:
        state = self._footprint(self._layout(1)).ddp + self._unsharded
        arguments = trainer_source(self.settings.precision, devices, self.training.micro_batches, {})
        return Option("DDP", '"ddp"', state, 0, 0, offload=False, fits=None, trainer_arguments=arguments)

    def held(self, timeline: Timeline, devices: int, on_cpu: bool) -> Held:
        # On CUDA, torch's Adam takes the roots of all second moments at once.
        in_adam = [spec for spec in self.specs if spec.key.optimizer == 0 and self.training.moments == 2]
        roots = sum(spec.numel * spec.key.given_dtype.itemsize for spec in in_adam)
        state = self.on(devices).device_bytes
        return Held(state, state, in_update=0 if on_cpu else state + roots)
