"""Each contender's training loop, as its users would write it, at the best settings that were found.

All compute in bf16 and keep fp32 masters. Each sends gradients as it usually does: DDP in fp32, and the others in bf16.
They list their parameters once, because walking the modules in every step would double DDP's Python calls on H.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

import lightning_shard
from benchmarks.compare.rank import Rank
from benchmarks.workload import ADAMW, MAX_GRAD_NORM

_EMA_DECAY = 0.999
_ZERO_ON_CPU = {
    1: {},
    2: {"bucket": 5_000_000},
    3: {"bucket": 2_000_000, "contiguous_gradients": False, "stage3_use_all_reduce_for_fetch_params": True},
}


def _adamw(model: nn.Module, rank: Rank) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), **{**ADAMW, "lr": rank.job.model.lr}, fused=True)


def _average(parameters: list[nn.Parameter]) -> Callable[[], None]:
    """What updates an EMA of the weights that is written by hand, and kept whole on every rank."""
    averages = [parameter.detach().clone() for parameter in parameters]

    @torch.no_grad()
    def update() -> None:
        for average, parameter in zip(averages, parameters, strict=True):
            average.mul_(_EMA_DECAY).add_(parameter, alpha=1 - _EMA_DECAY)

    return update


def floor(model: nn.Module, rank: Rank) -> None:
    """Forward and backward alone: no communication, no fp32 sums, no update."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    parameters = list(model.to(rank.device).parameters())
    for step in rank.steps():
        for tokens, _ in step:
            (rank.record(model(tokens)) / rank.accumulate).backward()
        for parameter in parameters:
            parameter.grad = None


def ddp(model: nn.Module, rank: Rank, *, set_to_none: bool | None = None, ema: bool = False, **options: Any) -> None:
    # Under `no_sync`, gradients that were set to None come back beside their buckets: 4 more bytes a parameter.
    set_to_none = rank.accumulate == 1 if set_to_none is None else set_to_none
    options = {"gradient_as_bucket_view": True, "broadcast_buffers": False, **options}
    model = DistributedDataParallel(model.to(rank.device), **options)
    optimizer, parameters = _adamw(model, rank), list(model.parameters())
    update_average = _average(parameters) if ema else None
    for step in rank.steps():
        for tokens, last in step:
            with nullcontext() if last else model.no_sync():
                with torch.autocast(rank.device.type, torch.bfloat16):
                    loss = rank.record(model(tokens))
                (loss / rank.accumulate).backward()
        clip_grad_norm_(parameters, MAX_GRAD_NORM, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        if update_average is not None:
            update_average()


def _fully_shard(model: nn.Module, rank: Rank, reshard: bool, blocks_per_unit: int, shard_size: int | None) -> None:
    if shard_size is None:
        mesh = init_device_mesh(rank.device.type, (rank.job.ranks,))
    else:
        shape = (rank.job.ranks // shard_size, shard_size)
        mesh = init_device_mesh(rank.device.type, shape, mesh_dim_names=("replicate", "shard"))
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16)}
    blocks = max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len)
    for start in range(0, len(blocks), blocks_per_unit):
        fully_shard(list(blocks[start : start + blocks_per_unit]), reshard_after_forward=reshard, **options)
    # Backward starts with the root's weights, so freeing them after forward would save nothing.
    fully_shard(model, reshard_after_forward=False, **options)


def fsdp2(
    model: nn.Module,
    rank: Rank,
    *,
    reshard: bool,
    no_sync: bool = False,
    blocks_per_unit: int = 1,
    shard_size: int | None = None,
) -> None:
    _fully_shard(model, rank, reshard, blocks_per_unit, shard_size)
    optimizer, parameters = _adamw(model, rank), list(model.parameters())
    for step in rank.steps():
        for tokens, last in step:
            if rank.accumulate > 1:
                model.set_reshard_after_backward(reshard or last)
                model.set_requires_gradient_sync(last or not no_sync)
                if shard_size is not None:
                    model.set_requires_all_reduce(last)
            (rank.record(model(tokens)) / rank.accumulate).backward()
        clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()


def zero(model: nn.Module, rank: Rank, *, stage: int, offload: bool = False, **options: Any) -> None:
    import deepspeed
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    if rank.device.type == "cpu":
        # Only inference uses this extension, and building it takes over a minute.
        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
        options = {"overlap_comm": False, **_ZERO_ON_CPU[stage], **options}
    if offload:
        options["offload_optimizer"] = {"device": "cpu", "pin_memory": rank.device.type == "cuda"}
        optimizer = DeepSpeedCPUAdam(model.parameters(), **{**ADAMW, "lr": rank.job.model.lr})
    else:
        optimizer = _adamw(model, rank)
    bucket = options.pop("bucket", 50_000_000)
    sizes = {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket, "stage3_prefetch_bucket_size": bucket}
    config = {
        "train_micro_batch_size_per_gpu": rank.job.model.batch_size,
        "gradient_accumulation_steps": rank.accumulate,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": True, "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "bf16",
        "zero_optimization": {"stage": stage, "overlap_comm": True, **sizes, **options},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in rank.steps():
        for tokens, _ in step:
            engine.backward(rank.record(engine(tokens)))
            engine.step()


def sharded(model: nn.Module, rank: Rank, *, ema: bool = False, **options: Any) -> None:
    model.to(rank.device)
    optimizer = lightning_shard.shard_optimizer(model, _adamw(model, rank), dtype="bf16", **options)
    parameters = list(model.parameters())
    update_average = _average(parameters) if ema else None
    for step in rank.steps():
        for tokens, last in step:
            with nullcontext() if last else optimizer.no_sync():
                with torch.autocast(rank.device.type, torch.bfloat16):
                    loss = rank.record(model(tokens))
                (loss / rank.accumulate).backward()
        clip_grad_norm_(parameters, MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        if update_average is not None:
            update_average()


class _Module(LightningModule):
    def __init__(self, model: nn.Module, rank: Rank) -> None:
        super().__init__()
        self.model, self.rank = model, rank

    def training_step(self, tokens: Tensor, index: int) -> Tensor:
        return self.rank.record(self.model(tokens))

    def configure_optimizers(self) -> torch.optim.AdamW:
        return _adamw(self, self.rank)

    def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
        # With "bf16-mixed", Lightning refuses `gradient_clip_val` for a fused optimizer.
        clip_grad_norm_(self.clipped, MAX_GRAD_NORM)

    def on_train_start(self) -> None:
        self.clipped = list(self.parameters())
        self.rank.pause()

    def on_train_batch_end(self, output: Any, tokens: Tensor, index: int) -> None:
        if (index + 1) % self.rank.accumulate == 0:
            self.rank.pause()


class _FullyShardedModule(_Module):
    def __init__(self, model: nn.Module, rank: Rank, reshard: bool) -> None:
        super().__init__(model, rank)
        self.reshard = reshard

    def configure_model(self) -> None:
        _fully_shard(self.model, self.rank, self.reshard, blocks_per_unit=1, shard_size=None)

    def on_train_batch_start(self, tokens: Tensor, index: int) -> None:
        if self.rank.accumulate > 1:
            self.model.set_reshard_after_backward(self.reshard or (index + 1) % self.rank.accumulate == 0)


def _fit(module: _Module, strategy: Any, precision: str = "bf16-mixed") -> None:
    rank = module.rank
    trainer = Trainer(
        strategy=strategy,
        precision=precision,
        accelerator=rank.device.type,
        devices=rank.job.ranks,
        # The ranks exist already, also inside a SLURM or MPI job.
        plugins=[LightningEnvironment()],
        accumulate_grad_batches=rank.accumulate,
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(module, rank.batches())


def trainer_ddp(model: nn.Module, rank: Rank, **options: Any) -> None:
    _fit(_Module(model, rank), DDPStrategy(**options) if options else "ddp")


def trainer_fsdp2(model: nn.Module, rank: Rank, *, reshard: bool) -> None:
    strategy = ModelParallelStrategy(data_parallel_size=rank.job.ranks, tensor_parallel_size=1)
    # FSDP2's own policy computes in bf16. Autocast on top of it would only save more activations.
    _fit(_FullyShardedModule(model, rank, reshard), strategy, precision="32-true")


def trainer_sharded(model: nn.Module, rank: Rank, **options: Any) -> None:
    _fit(_Module(model, rank), lightning_shard.GroupShardedStrategy(**options) if options else "group_sharded_bf16")
