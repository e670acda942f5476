"""The strategy's half of saving and loading."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.strategies import DDPStrategy
from torch.optim import Optimizer
from typing_extensions import override

from lightning_shard.engine import module_state, optimizer_state
from lightning_shard.engine.control import Control
from lightning_shard.engine.engine import Engine
from lightning_shard.engine.optimizer import sharding_of


class CheckpointingStrategy(DDPStrategy):
    engine: Engine | None
    control: Control | None
    checkpoint_format: str
    save_in_background: bool

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return module_state.collect(self.lightning_module, "rank 0")

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        sharding = sharding_of(optimizer)
        return optimizer.state_dict() if sharding is None else optimizer_state.collect(sharding, "rank 0")

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        # Unlike Lightning's, this leaves the state where the masters are, which with offload is not the device.
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)
