"""A GPT's step time and peak memory under DDP, FSDP2 and each stage."""

from __future__ import annotations

import copy
import functools
import gc
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.gpu_checks.report import attempt
from benchmarks.gpu_checks.timing import median_seconds
from benchmarks.workload import ADAMW, MAX_GRAD_NORM, TINY, Workload
from lightning_shard import shard_optimizer

# The small model's step is as long as the host takes to launch it. The large one keeps the GPU busy.
SMALL = Workload(layers=12, width=1024, heads=16, vocabulary=32768, batch_size=4, length=1024)
LARGE = Workload(layers=16, width=2048, heads=16, vocabulary=32768, batch_size=8, length=2048)
ROOM_FOR_LARGE = 70 * 2**30
LOSS_TOLERANCE = 0.02


def _adamw(model):
    return torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)


def _ddp(model, device):
    return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), _adamw(model)


def _fsdp2(model, device, reshard):
    options = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
    }
    for block in model.blocks:
        fully_shard(block, reshard_after_forward=reshard, **options)
    return fully_shard(model, reshard_after_forward=False, **options), _adamw(model)


def _ours(model, device, **options):
    return model, shard_optimizer(model, _adamw(model), dtype="bf16", **options)


CONTENDERS = {
    "DDP": _ddp,
    "FSDP2, not resharding": functools.partial(_fsdp2, reshard=False),
    "FSDP2, resharding": functools.partial(_fsdp2, reshard=True),
    **{f"stage {stage}": functools.partial(_ours, stage=stage) for stage in (1, 2, 3)},
    "stage 3, offload": functools.partial(_ours, stage=3, offload=True),
}


def rows(device: torch.device) -> Iterator[dict]:
    if device.type != "cuda":
        yield from _rows(TINY, device, CONTENDERS)
        return
    yield from _rows(SMALL, device, CONTENDERS)
    if torch.cuda.mem_get_info(device)[1] >= ROOM_FOR_LARGE:
        yield from _rows(LARGE, device, [name for name in CONTENDERS if "offload" not in name])


def _rows(workload: Workload, device: torch.device, names: Iterable[str]) -> Iterator[dict]:
    with device:
        template, baseline = workload.build(), None
    size = f"{sum(param.numel() for param in template.parameters()) / 1e6:.0f}M"
    for name in names:
        row = attempt(f"{size}, {name}", _measure, CONTENDERS[name], template, workload, device)
        baseline = baseline or row
        if "error" not in row and "error" not in baseline:
            row["speed_beside_DDP"] = baseline["ms"] / row["ms"]
            if not abs(row["last_loss"] / baseline["last_loss"] - 1) <= LOSS_TOLERANCE:
                row["error"] = f"Its loss is not within {LOSS_TOLERANCE:.0%} of DDP's."
        yield row


def _measure(set_up, template, workload: Workload, device: torch.device) -> dict:
    on_gpu = device.type == "cuda"
    rounds, calls = (5, 3) if on_gpu else (1, 1)
    batches = [workload.batch(dist.get_rank(), index).to(device) for index in range(1 + (1 + rounds) * calls)]
    gc.collect()
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    model, optimizer = set_up(copy.deepcopy(template), device)
    losses = []

    def step():
        # FSDP2 casts by its own policy, and is faster without autocast.
        with torch.autocast(device.type, torch.bfloat16, enabled=not hasattr(model, "reshard")):
            loss = model(batches[len(losses)])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    seconds = median_seconds(step, device, rounds, calls)
    peak = torch.cuda.max_memory_allocated(device) - before if on_gpu else 0
    worst = torch.tensor([seconds, peak, losses[-1].item()], dtype=torch.float64, device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    seconds, peak, loss = worst.tolist()
    return {"ms": 1e3 * seconds, "peak_MiB": round(peak / 2**20) if on_gpu else None, "last_loss": loss}
