"""The same training loop under DDP, FSDP2 and each stage, and how one of them is measured."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from benchmarks.gpu_checks.timing import median_seconds
from benchmarks.workload import ADAMW, MAX_GRAD_NORM
from lightning_shard import shard_optimizer

MakeOptimizer = Callable[[nn.Module], Optimizer]


@dataclass
class SetUp:
    model: nn.Module
    optimizer: Optimizer
    no_sync: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    autocast: bool = True


def _ddp(model: nn.Module, adamw: MakeOptimizer, device: torch.device) -> SetUp:
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return SetUp(wrapped, adamw(model), wrapped.no_sync)


def _fsdp2(model: nn.Module, adamw: MakeOptimizer, device: torch.device, reshard: bool, offload: bool = False) -> SetUp:
    """As it is usually run: gradients travel in bf16, after every micro-batch."""
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16),
    }
    if offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    if offload and device.type == "cuda":
        # Clipping sums the norms of gradients that lie on the host, which NCCL cannot do.
        options["mesh"] = DeviceMesh.from_group(dist.new_group(backend="cpu:gloo,cuda:nccl"), "cuda")
    for block in model.blocks:
        fully_shard(block, reshard_after_forward=reshard, **options)
    fully_shard(model, reshard_after_forward=False, **options)
    # FSDP2 casts by its own policy, and is faster without autocast.
    return SetUp(model, adamw(model), autocast=False)


def _ours(model: nn.Module, adamw: MakeOptimizer, device: torch.device, **options: Any) -> SetUp:
    optimizer = shard_optimizer(model, adamw(model), dtype="bf16", **options)
    return SetUp(model, optimizer, optimizer.no_sync)


CONTENDERS = {
    "DDP": _ddp,
    "FSDP2, not resharding": partial(_fsdp2, reshard=False),
    "FSDP2, resharding": partial(_fsdp2, reshard=True),
    "FSDP2, offload": partial(_fsdp2, reshard=True, offload=True),
    "stage 1": partial(_ours, stage=1),
    "stage 2": partial(_ours, stage=2),
    "stage 3": partial(_ours, stage=3),
    "stage 3, fp32 wire": partial(_ours, stage=3, reduce_dtype="fp32"),
    "stage 3, offload": partial(_ours, stage=3, offload=True),
}


class Run:
    """One contender's training, a step at a time. `model` has `blocks`, and maps a batch to its loss."""

    def __init__(
        self,
        contender: str,
        model: nn.Module,
        batches: Sequence[Tensor],
        device: torch.device,
        micro_batches: int = 1,
        lr: float = ADAMW["lr"],
    ) -> None:
        def adamw(model: nn.Module) -> Optimizer:
            return torch.optim.AdamW(model.parameters(), **{**ADAMW, "lr": lr}, fused=True)

        self.device = device
        self.losses: list[Tensor] = []
        self._batches = iter([batch.to(device) for batch in batches])
        self._micro_batches = micro_batches
        self._set_up = CONTENDERS[contender](model, adamw, device)
        self._parameters = list(model.parameters())

    def step(self) -> None:
        for _ in range(self._micro_batches - 1):
            with self._set_up.no_sync():
                self._forward_and_backward()
        self._forward_and_backward()
        nn.utils.clip_grad_norm_(self._parameters, MAX_GRAD_NORM)
        self._set_up.optimizer.step()
        self._set_up.optimizer.zero_grad()

    def _forward_and_backward(self) -> None:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._set_up.autocast):
            loss = self._set_up.model(next(self._batches))
        (loss / self._micro_batches).backward()
        self.losses.append(loss.detach())

    def loss_curve(self) -> Tensor:
        """Each step's mean over the micro-batches and the ranks, on the host. Collective."""
        curve = torch.stack(self.losses).view(-1, self._micro_batches).mean(1)
        dist.all_reduce(curve)
        return curve.cpu() / dist.get_world_size()


def highest(values: list[float], device: torch.device) -> list[float]:
    """Of each value, the highest on any rank."""
    found = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return found.tolist()


def free_memory(device: torch.device) -> int:
    """Frees the contenders that ran before, and returns the bytes that are still in use on the device."""
    if device.type != "cuda":
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(device)


def time_and_peak(run: Run, rounds: int, calls: int, bytes_before: int) -> tuple[float, int | None]:
    """Seconds a step and peak bytes, each the highest of any rank. It takes 1 + (1 + rounds) * calls steps."""
    has_allocator = run.device.type == "cuda"
    run.step()
    if has_allocator:
        torch.cuda.reset_peak_memory_stats(run.device)
    seconds = median_seconds(run.step, run.device, rounds, calls)
    peak = torch.cuda.max_memory_allocated(run.device) - bytes_before if has_allocator else 0
    seconds, peak = highest([seconds, peak], run.device)
    return seconds, round(peak) if has_allocator else None
