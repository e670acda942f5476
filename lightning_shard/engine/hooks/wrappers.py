"""Refuses DistributedDataParallel around a sharded model. It would overwrite the sharded gradients."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from lightning_shard._compat.global_hooks import remove_with
from lightning_shard.engine.params.bucket import sharded_param_of


def refuse_ddp_wrappers(user: object) -> Callable[[], None]:
    """The hook stays until `user` has been deleted, or has called what this returns."""
    return remove_with(user, register_module_module_registration_hook(_on_submodule))


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    is_ddp = isinstance(parent, nn.parallel.DistributedDataParallel)
    if is_ddp and child is not None and any(map(sharded_param_of, child.parameters())):
        raise ValueError(
            "This model is sharded, and cannot be wrapped in DistributedDataParallel too: sharding takes DDP's place. "
            "Call the model itself. With Fabric, pass strategy='group_sharded_bf16' in place of shard_optimizer."
        )
