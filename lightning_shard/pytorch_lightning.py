"""The classes for programs that import `pytorch_lightning`. They behave as those of `lightning_shard` itself."""

from __future__ import annotations

from typing import Any

from lightning_fabric.utilities import apply_func
from pytorch_lightning.accelerators import Accelerator
from pytorch_lightning.callbacks import EMAWeightAveraging
from pytorch_lightning.plugins import CheckpointIO, HalfPrecision, Precision, TorchCheckpointIO
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.strategies import DDPStrategy, StrategyRegistry

from lightning_shard.plugin.averaging import ShardedEMAMixin
from lightning_shard.plugin.checkpoint_io import StreamingMixin
from lightning_shard.plugin.precision import TrainerPrecisionMixin
from lightning_shard.plugin.registry import add_names, teach_conversion
from lightning_shard.plugin.strategy import TrainerStrategyMixin

__all__ = ["GroupShardedPrecision", "GroupShardedStrategy", "ShardedEMA"]


class GroupShardedPrecision(TrainerPrecisionMixin, HalfPrecision):
    """`lightning_shard.GroupShardedPrecision`, for `pytorch_lightning.Trainer`."""


class ShardedEMA(ShardedEMAMixin, EMAWeightAveraging):
    """`lightning_shard.ShardedEMA`, for `pytorch_lightning.Trainer`."""


class StreamingCheckpointIO(StreamingMixin, TorchCheckpointIO):
    """The strategy's default `CheckpointIO`."""


class GroupShardedStrategy(TrainerStrategyMixin, DDPStrategy):
    """`lightning_shard.GroupShardedStrategy`, with the same arguments, for `pytorch_lightning.Trainer`."""

    precision_class = GroupShardedPrecision
    checkpoint_io_class = StreamingCheckpointIO

    # LightningCLI checks a configured class against the annotation, so these four are declared with this namespace's.
    def __init__(
        self,
        *args: Any,
        accelerator: Accelerator | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(  # type: ignore[misc]
            *args,
            accelerator=accelerator,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            **kwargs,
        )


add_names(StrategyRegistry, GroupShardedStrategy)
teach_conversion(apply_func)
