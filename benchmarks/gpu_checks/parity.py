"""Training at each stage against a hand-written master-weight loop, and the count of a step's reads of the device."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_

from benchmarks.gpu_checks import training
from benchmarks.gpu_checks.report import Check
from benchmarks.gpu_checks.training import DTYPES, HYPERPARAMETERS, LOSS_SCALE, MAX_NORM, workload
from benchmarks.lamb import PerTensorLamb
from lightning_shard import DistributedFusedLamb, full_state_dict, shard_optimizer

NOTE = (
    "Relative errors against a hand-written master-weight loop. Device reads are the most that any step made under "
    "`torch.cuda.set_sync_debug_mode`: none may fall in forward or backward, and one in the update. The wait for the "
    "skip flag's event is not counted. Offload is exempt."
)
STEPS = 3
MICRO_BATCHES = 2
# Ours, and the reference's.
OPTIMIZERS = {"AdamW": (torch.optim.AdamW, torch.optim.AdamW), "LAMB": (DistributedFusedLamb, PerTensorLamb)}


def checks(device: torch.device) -> Iterator[Check]:
    if device.type == "cuda":
        yield "A deliberate read of the device is counted", partial(_control, device)
    for dtype in ("bf16", "fp16"):
        for stage, offload in [(1, False), (2, False), (3, False), (2, True), (3, True)]:
            name = f"AdamW, stage {stage}{', offload' if offload else ''}, {dtype}"
            yield name, partial(_compare, _plain_loop, device, "AdamW", dtype, stage, offload=offload)
    # By default, layers as small as these would not take the fused weight gradient.
    for stage, dtype in [(2, "bf16"), (3, "fp16")]:
        name = f"AdamW, stage {stage}, every layer fused, {dtype}"
        yield name, partial(_compare, _plain_loop, device, "AdamW", dtype, stage, fuse_grad_accumulation=True)
    for stage, dtype in [(2, "bf16"), (3, "fp16")]:
        name = f"AdamW, stage {stage}, gradients travel in fp32"
        yield name, partial(_compare, _plain_loop, device, "AdamW", dtype, stage, reduce_dtype="fp32")
    for stage in (2, 3):
        name = f"AdamW, stage {stage}, gradients are summed in bf16"
        yield name, partial(_compare, _plain_loop, device, "AdamW", "bf16", stage, master_grad=False)
    # Rounding the moments moves the update by about 1%, which is within bf16's tolerance, and not within fp16's.
    for stage, offload in [(2, False), (3, False), (3, True)]:
        name = f"AdamW with 8-bit moments, stage {stage}{', offload' if offload else ''}, bf16"
        yield name, partial(_compare, _plain_loop, device, "AdamW", "bf16", stage, offload=offload, state_dtype="int8")
    for stage, dtype in [(2, "bf16"), (3, "fp16")]:
        yield f"LAMB, stage {stage}, {dtype}", partial(_compare, _plain_loop, device, "LAMB", dtype, stage)
    for stage, dtype in [(2, "fp16"), (3, "bf16")]:
        yield f"Trainer, stage {stage}, {dtype}", partial(_compare, _fit, device, "AdamW", dtype, stage)


def _batches(device: torch.device) -> list[torch.Tensor]:
    return training.batches(device, dist.get_rank(), STEPS * MICRO_BATCHES)


def _flat(weights: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([weights[name].detach().cpu().flatten() for name in sorted(weights)])


@cache
def _reference(device: torch.device, optimizer_name: str, dtype: str) -> dict:
    masters, model = workload(device).build().to(device), workload(device).build().to(device)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            module.to(DTYPES[dtype])
    optimizer = OPTIMIZERS[optimizer_name][1](masters.parameters(), **HYPERPARAMETERS)
    pairs = list(zip(masters.parameters(), model.parameters(), strict=True))
    batches, losses, norms = iter(_batches(device)), [], []
    for _ in range(STEPS):
        for master in masters.parameters():
            master.grad = torch.zeros_like(master)
        for _ in range(MICRO_BATCHES):
            with torch.autocast(device.type, DTYPES[dtype]):
                losses.append(model(next(batches)))
            grads = torch.autograd.grad(losses[-1] / MICRO_BATCHES * LOSS_SCALE, list(model.parameters()))
            for master, grad in zip(masters.parameters(), grads, strict=True):
                master.grad += grad
        for master in masters.parameters():
            dist.all_reduce(master.grad)
            master.grad /= LOSS_SCALE * dist.get_world_size()
        norms.append(clip_grad_norm_(masters.parameters(), MAX_NORM))
        optimizer.step()
        for master, param in pairs:
            param.data.copy_(master)
    return {"loss": losses, "gradient_norm": norms, "weights": masters.state_dict()}


def _compare(train, device: torch.device, optimizer_name: str, dtype: str, stage: int, **options) -> dict:
    expected = _reference(device, optimizer_name, dtype)
    model = workload(device).build()
    start = _flat(model.state_dict())
    make_optimizer = partial(OPTIMIZERS[optimizer_name][0], **HYPERPARAMETERS)
    got, reads = train(model, make_optimizer, device, dtype, training.small_buckets(model, stage, **options))

    pairs = {name: [torch.stack(run[name]).detach() for run in (got, expected)] for name in ("loss", "gradient_norm")}
    pairs["update"] = [_flat(run["weights"]) - start for run in (got, expected)]
    row = {f"{name}_error": ((a.cpu() - b.cpu()).norm() / b.cpu().norm()).item() for name, (a, b) in pairs.items()}
    # The two runs round the same half activations and gradients, but at slightly different points.
    tolerance = 4 * torch.finfo(DTYPES[dtype]).eps
    faults = [f"{name} is above {tolerance:.2g}" for name, error in row.items() if not error <= tolerance]
    if device.type == "cuda" and reads:
        row |= {f"reads_in_{phase}": len(places) for phase, places in reads.items()}
        if (reads["passes"] or len(reads["update"]) > 1) and not options.get("offload"):
            faults.append(f"the device was read too often: {reads}")
    return {**row, "error": "; ".join(faults)} if faults else row


def _plain_loop(model, make_optimizer, device, dtype, options) -> tuple[dict, dict]:
    optimizer = shard_optimizer(
        model, make_optimizer(model.parameters()), dtype=dtype, device=device, **options, **training.loss_scale(dtype)
    )
    batches, losses, norms = iter(_batches(device)), [], []
    reads = {"passes": [], "update": []}
    for _ in range(STEPS):
        with _device_reads(device) as in_passes:
            for _ in range(MICRO_BATCHES):
                with torch.autocast(device.type, DTYPES[dtype]):
                    losses.append(model(next(batches)))
                optimizer.scale(losses[-1] / MICRO_BATCHES).backward()
        with _device_reads(device) as in_update:
            norms.append(clip_grad_norm_(model.parameters(), MAX_NORM))
            optimizer.step()
            optimizer.zero_grad()
        reads = {"passes": max(reads["passes"], in_passes, key=len), "update": max(reads["update"], in_update, key=len)}
    return {"loss": losses, "gradient_norm": norms, "weights": full_state_dict(model)}, reads


def _fit(model, make_optimizer, device, dtype, options) -> tuple[dict, None]:
    module = training.Module(model, make_optimizer)
    trainer = training.trainer(device, dtype, options, accumulate_grad_batches=MICRO_BATCHES)
    trainer.fit(module, training.loader(_batches(device)))
    return {"loss": module.losses, "gradient_norm": module.norms, "weights": model.state_dict()}, None


@contextlib.contextmanager
def _device_reads(device: torch.device) -> Iterator[list[str]]:
    """Yields a list that, after the block, has the file and line of each call that made the host wait for a GPU."""
    places: list[str] = []
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else lambda mode: None
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", message=".*synchronizing CUDA operation")
        set_mode("warn")
        try:
            yield places
        finally:
            set_mode("default")
    places += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing CUDA" in str(w.message)]


def _control(device: torch.device) -> dict:
    value = torch.ones((), device=device)
    with _device_reads(device) as places:
        value.item()
    return (
        {} if len(places) == 1 else {"error": f"One read was counted as {len(places)}, so the counts below are void."}
    )
