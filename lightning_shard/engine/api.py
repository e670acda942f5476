"""`shard_optimizer`: the engine without a Trainer."""

from __future__ import annotations

import os
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lightning_shard.engine.comm.control import connect
from lightning_shard.engine.comm.groups import backend_for
from lightning_shard.engine.comm.mesh import Mesh, grid_from_device_mesh, grid_from_sizes
from lightning_shard.engine.engine import Engine, engine_of
from lightning_shard.engine.grads.loss_scale import LossScale
from lightning_shard.engine.plan.settings import require_count, settings_from, take_fields
from lightning_shard.engine.update.optimizer import ShardedOptimizer
from lightning_shard.engine.update.shard import optimizer_shard_of


def shard_optimizer(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    mesh: DeviceMesh | None = None,
    shard_size: int | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> ShardedOptimizer:
    """Shards `model` and `optimizer` in place, and returns the optimizer. Call it on all ranks.

    The training loop stays as it was, and supplies autocast. Call it once for each optimizer of a model.

    Args:
        mesh: Its axes are named from "replicate", "shard" (or "data_parallel") and "tensor_parallel". Without one,
            all ranks shard, in groups of `shard_size` if that is given.
        device: Where the model computes. By default the current GPU if the mesh or the backend is for GPUs,
            and otherwise the model's own.
        options: Those of `GroupShardedStrategy` and `GroupShardedPrecision`, such as `stage` and `dtype`. The default
            dtype is "fp32".
    """
    scaling = take_fields(LossScale, options, but="enabled")
    settings = settings_from(options, "shard_optimizer")
    loss_scale = LossScale(settings.precision.dtype == "fp16", **scaling)
    require_count("shard_size", shard_size, 1, [None])
    if mesh is not None and shard_size is not None:
        raise ValueError("Pass either mesh or shard_size: a mesh's 'shard' axis is its shard size.")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("Pass the model itself, not its DistributedDataParallel wrapper: sharding takes DDP's place.")
    if optimizer_shard_of(optimizer) is not None:
        raise ValueError("This optimizer is sharded already. Call shard_optimizer once for each optimizer.")

    control = connect()
    size = control.network.size
    if size == 1 and int(os.environ.get("WORLD_SIZE", "1")) > 1 and not control.network.distributed:
        raise RuntimeError("This process is one of several: call torch.distributed.init_process_group first.")
    try:
        ranks = grid_from_sizes(size, shard_size, 1) if mesh is None else grid_from_device_mesh(mesh, size)
        engine = engine_of(model)
        if engine is None:
            # A tensor's device has an index, which a bare "cuda" lacks.
            chosen = _default_device(model, mesh) if device is None else torch.empty(0, device=device).device
            grid = Mesh(control, ranks, chosen)
            Engine(model, [optimizer], settings, grid, loss_scale, sync_buffers_after_steps=True)
        elif (engine.settings, engine.mesh.ranks, engine.loss_scale) == (settings, ranks.tolist(), loss_scale):
            engine.adopt([*engine.optimizers, optimizer])
        else:
            raise ValueError("This model is sharded already, with other settings. Give all its optimizers the same.")
    except BaseException as error:
        control.network.fail_with(error)
        raise
    return cast(ShardedOptimizer, optimizer)


def _default_device(model: nn.Module, mesh: DeviceMesh | None) -> torch.device:
    own = next((param.device for param in model.parameters() if not param.is_meta), torch.device("cpu"))
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or own.type == accelerator.type:
        return own
    if mesh:
        is_wanted = mesh.device_type == accelerator.type
    else:  # NCCL or its like says so. A backend that serves the CPU as well, such as gloo, does not.
        is_wanted = dist.is_initialized() and backend_for(accelerator.type) not in (None, backend_for("cpu"))
    return torch.device(accelerator.type, torch.accelerator.current_device_index()) if is_wanted else own
