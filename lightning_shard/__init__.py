"""Group-sharded training for PyTorch Lightning. Importing the package registers its strategy names."""

from lightning_shard.description import describe
from lightning_shard.engine.api import shard_optimizer
from lightning_shard.engine.hooks.context_parallel import split_sequence
from lightning_shard.engine.params.state_dict import full_state_dict, gathered
from lightning_shard.engine.params.unsharding import unsharded
from lightning_shard.errors import CheckpointError, KernelFallbackWarning, RankFailure, RanksDiverged
from lightning_shard.hub import context_parallel as _context_parallel  # noqa: F401 (it adds itself to the engine)
from lightning_shard.hub.chunked_loss import chunk_loss
from lightning_shard.hub.loading import from_pretrained, load_pretrained
from lightning_shard.hub.saving import save_pretrained
from lightning_shard.hub.streaming import stream_weights
from lightning_shard.kernels.linear_grad import fused_linear_param_grad_add
from lightning_shard.logits.deferred import deferred_logits
from lightning_shard.meta_init.materializer import recording as record_init
from lightning_shard.optim.lamb import DistributedFusedLamb
from lightning_shard.planner import plan
from lightning_shard.plugin import registry
from lightning_shard.plugin.averaging import ShardedEMA
from lightning_shard.plugin.precision import GroupShardedPrecision
from lightning_shard.plugin.strategy import GroupShardedStrategy
from lightning_shard.step_statistics import StepStatistics

__version__ = "0.3.0"
__all__ = [
    "CheckpointError",
    "DistributedFusedLamb",
    "GroupShardedPrecision",
    "GroupShardedStrategy",
    "KernelFallbackWarning",
    "RankFailure",
    "RanksDiverged",
    "ShardedEMA",
    "StepStatistics",
    "chunk_loss",
    "deferred_logits",
    "describe",
    "from_pretrained",
    "full_state_dict",
    "fused_linear_param_grad_add",
    "gathered",
    "load_pretrained",
    "plan",
    "record_init",
    "save_pretrained",
    "shard_optimizer",
    "split_sequence",
    "stream_weights",
    "unsharded",
]

registry.register()
