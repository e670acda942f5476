"""Group-sharded training for PyTorch Lightning. Importing the package registers its strategy names."""

from lightning_shard.checkpoint.pretrained import load_pretrained
from lightning_shard.engine.deferred import recording as record_init
from lightning_shard.engine.module_state import full_state_dict, gathered
from lightning_shard.engine.plain_loop import shard_optimizer
from lightning_shard.kernels.linear_grad import fused_linear_param_grad_add
from lightning_shard.optim.lamb import DistributedFusedLamb
from lightning_shard.planner import plan
from lightning_shard.plugin import registry
from lightning_shard.plugin.precision import GroupShardedPrecision
from lightning_shard.plugin.strategy import GroupShardedStrategy

__version__ = "0.1.0"
__all__ = [
    "DistributedFusedLamb",
    "GroupShardedPrecision",
    "GroupShardedStrategy",
    "full_state_dict",
    "fused_linear_param_grad_add",
    "gathered",
    "load_pretrained",
    "plan",
    "record_init",
    "shard_optimizer",
]

registry.register()
