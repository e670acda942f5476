"""Training at each stage against a hand-written master-weight loop, and the count of a step's reads of the device."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Iterator

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from benchmarks.gpu_checks.report import attempt
from benchmarks.lamb import PerTensorLamb
from benchmarks.workload import TINY, Workload
from lightning_shard import (
    DistributedFusedLamb,
    GroupShardedPrecision,
    GroupShardedStrategy,
    full_state_dict,
    shard_optimizer,
)

# An odd vocabulary and small buckets give tails, unaligned pieces and tensors that straddle ranks.
ON_GPU = Workload(layers=2, width=128, heads=4, vocabulary=1001, length=64)
STEPS, MICRO_BATCHES, MAX_NORM, LOSS_SCALE = 3, 2, 0.5, 256.0
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# With an eps this large the update follows the gradient's size, so that a wrongly scaled gradient shows.
OPTIMIZERS = {
    "AdamW": (torch.optim.AdamW, torch.optim.AdamW, {"lr": 0.01, "eps": 0.1, "weight_decay": 0.01}),
    "LAMB": (DistributedFusedLamb, PerTensorLamb, {"lr": 0.01, "eps": 0.1, "weight_decay": 0.01}),
}


def rows(device: torch.device) -> Iterator[dict]:
    if device.type == "cuda":
        yield attempt("A deliberate read of the device is counted", _control, device)
    for dtype in HALVES:
        for stage, offload in [(1, False), (2, False), (3, False), (2, True), (3, True)]:
            name = f"AdamW, stage {stage}{', offload' if offload else ''}, {dtype}"
            yield attempt(name, _compare, _plain_loop, device, "AdamW", dtype, {"stage": stage, "offload": offload})
    for stage, dtype in [(2, "bf16"), (3, "fp16")]:
        yield attempt(f"LAMB, stage {stage}, {dtype}", _compare, _plain_loop, device, "LAMB", dtype, {"stage": stage})
    for stage, dtype in [(2, "fp16"), (3, "bf16")]:
        yield attempt(f"Trainer, stage {stage}, {dtype}", _compare, _fit, device, "AdamW", dtype, {"stage": stage})


def _workload(device: torch.device) -> Workload:
    return ON_GPU if device.type == "cuda" else TINY


def _batches(device: torch.device) -> list[torch.Tensor]:
    return [_workload(device).batch(dist.get_rank(), index).to(device) for index in range(STEPS * MICRO_BATCHES)]


def _flat(weights: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.cat([weights[name].detach().cpu().flatten() for name in sorted(weights)])


@functools.cache
def _reference(device: torch.device, optimizer_name: str, dtype: str) -> dict:
    masters, model = _workload(device).build().to(device), _workload(device).build().to(device)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            module.to(HALVES[dtype])
    _, optimizer_class, options = OPTIMIZERS[optimizer_name]
    optimizer, pairs = (
        optimizer_class(masters.parameters(), **options),
        list(zip(masters.parameters(), model.parameters(), strict=True)),
    )
    batches, losses, norms = iter(_batches(device)), [], []
    for _ in range(STEPS):
        for master in masters.parameters():
            master.grad = torch.zeros_like(master)
        for _ in range(MICRO_BATCHES):
            with torch.autocast(device.type, HALVES[dtype]):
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


def _compare(train, device: torch.device, optimizer_name: str, dtype: str, options: dict) -> dict:
    expected = _reference(device, optimizer_name, dtype)
    model = _workload(device).build()
    start = _flat(model.state_dict())
    optimizer_class, _, settings = OPTIMIZERS[optimizer_name]
    options = {**options, "bucket_size": start.numel() // 7, **({"persist_below": 0} if options["stage"] == 3 else {})}
    scale = {"init_scale": LOSS_SCALE} if dtype == "fp16" else {}
    got, reads = train(model, functools.partial(optimizer_class, **settings), device, dtype, options, scale)

    pairs = {name: [torch.stack(run[name]).detach() for run in (got, expected)] for name in ("loss", "gradient_norm")}
    pairs["update"] = [_flat(run["weights"]) - start for run in (got, expected)]
    row = {f"{name}_error": ((a.cpu() - b.cpu()).norm() / b.cpu().norm()).item() for name, (a, b) in pairs.items()}
    # The two runs round the same half activations and gradients, but at slightly different points.
    tolerance = 4 * torch.finfo(HALVES[dtype]).eps
    faults = [f"{name} is above {tolerance:.2g}" for name, error in row.items() if not error <= tolerance]
    if device.type == "cuda" and reads:
        row |= {f"reads_in_{phase}": len(places) for phase, places in reads.items()}
        if (reads["passes"] or len(reads["update"]) > 1) and not options.get("offload"):
            faults.append(f"the device was read too often: {reads}")
    return {**row, "error": "; ".join(faults)} if faults else row


def _plain_loop(model, make_optimizer, device, dtype, options, scale) -> tuple[dict, dict]:
    optimizer = shard_optimizer(
        model, make_optimizer(model.parameters()), dtype=dtype, device=device, **options, **scale
    )
    batches, losses, norms = iter(_batches(device)), [], []
    reads = {"passes": [], "update": []}
    for _ in range(STEPS):
        with _device_reads(device) as in_passes:
            for _ in range(MICRO_BATCHES):
                with torch.autocast(device.type, HALVES[dtype]):
                    losses.append(model(next(batches)))
                optimizer.scale(losses[-1] / MICRO_BATCHES).backward()
        with _device_reads(device) as in_update:
            norms.append(clip_grad_norm_(model.parameters(), MAX_NORM))
            optimizer.step()
            optimizer.zero_grad()
        reads = {"passes": max(reads["passes"], in_passes, key=len), "update": max(reads["update"], in_update, key=len)}
    return {"loss": losses, "gradient_norm": norms, "weights": full_state_dict(model)}, reads


class _Module(LightningModule):
    def __init__(self, model, make_optimizer) -> None:
        super().__init__()
        self.model, self.make_optimizer, self.losses, self.norms = model, make_optimizer, [], []

    def training_step(self, tokens, index):
        loss = self.model(tokens)
        self.losses.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer) -> None:
        self.norms.append(nn.utils.get_total_norm([param.grad for param in self.parameters()]))

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def _fit(model, make_optimizer, device, dtype, options, scale) -> tuple[dict, None]:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    module = _Module(model, make_optimizer)
    trainer = Trainer(
        strategy=GroupShardedStrategy(**options),
        plugins=[GroupShardedPrecision(dtype, **scale), LightningEnvironment()],
        accelerator=device.type,
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=dist.get_world_size() // int(os.environ["LOCAL_WORLD_SIZE"]),
        accumulate_grad_batches=MICRO_BATCHES,
        gradient_clip_val=MAX_NORM,
        max_epochs=1,
        use_distributed_sampler=False,
        barebones=True,
    )
    trainer.fit(module, DataLoader(_batches(device), batch_size=None))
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
