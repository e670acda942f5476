"""Short training runs of a model that maps tokens to a loss, and the run in one process that they must match."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from benchmarks.gpu_checks import devices
from benchmarks.workload import Workload
from lightning_shard import GroupShardedPrecision, GroupShardedStrategy, full_state_dict, shard_optimizer

Weights = dict[str, Tensor]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]

# An odd vocabulary and small buckets give tails, unaligned pieces and tensors that straddle ranks.
ON_GPU = Workload(layers=2, width=128, heads=4, vocabulary=1001, length=64)
WITHOUT_GPU = Workload(layers=2, width=32, heads=2, vocabulary=101, length=8)
STEPS = 4
MAX_NORM = 0.5
LOSS_SCALE = 256.0
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# With an eps this large the update follows the gradient's size, so that a wrongly scaled gradient shows.
HYPERPARAMETERS = {"lr": 0.01, "eps": 0.1, "weight_decay": 0.01}
# Eight roundings. cuDNN multiplies fp32 tensors in TF32, which is as precise as fp16.
TOLERANCES = {"bf16": 8 * 2**-7, "fp16": 8 * 2**-10, "fp32": 8 * 2**-10}


def workload(device: torch.device) -> Workload:
    return ON_GPU if devices.is_real_gpu(device) else WITHOUT_GPU


def batches(device: torch.device, rank: int, count: int = STEPS) -> list[Tensor]:
    return [workload(device).batch(rank, index).to(device) for index in range(count)]


def loader(data: list[Tensor]) -> DataLoader:
    return DataLoader(data, batch_size=None)


def adamw(parameters: Iterable[nn.Parameter]) -> Optimizer:
    return torch.optim.AdamW([param for param in parameters if param.requires_grad], **HYPERPARAMETERS)


def small_buckets(model: nn.Module, stage: int, **options: Any) -> dict[str, Any]:
    """Options under which a tiny model has several buckets, and at stage 3 keeps no parameter whole."""
    options |= {"stage": stage, "bucket_size": sum(param.numel() for param in model.parameters()) // 7}
    return {**options, "persist_below": 0} if stage == 3 else options


def loss_scale(dtype: str) -> dict[str, float]:
    return {"init_scale": LOSS_SCALE} if dtype == "fp16" else {}


def weights_of(model: nn.Module) -> Weights:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def autocast(device: torch.device, dtype: str) -> torch.autocast:
    return torch.autocast(device.type, enabled=False) if dtype == "fp32" else torch.autocast(device.type, DTYPES[dtype])


def in_one_process(
    model: nn.Module,
    device: torch.device,
    dtype: str,
    ranks: int | None = None,
    make_optimizer: MakeOptimizer = adamw,
    one_batch: bool = False,
    after_step: Callable[[nn.Module], object] = id,
) -> Weights:
    """The weights after training with torch alone, on the batches of so many `ranks`, or else of all.

    The loss is the mean of the ranks' losses. With `one_batch` it is the loss of their batches joined.
    """
    ranks = ranks or devices.world_size()
    optimizer = make_optimizer(model.to(device).parameters())
    scaler = torch.amp.GradScaler(device.type, init_scale=LOSS_SCALE, enabled=dtype == "fp16")
    for parts in zip(*(batches(device, rank) for rank in range(ranks)), strict=True):
        with autocast(device, dtype):
            loss = model(torch.cat(parts)) if one_batch else sum(map(model, parts)) / ranks
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), MAX_NORM)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        after_step(model)
    return weights_of(model)


def reference(model: nn.Module, device: torch.device, dtype: str, **options: Any) -> tuple[Weights, Weights]:
    """The weights that a copy of `model` has after `in_one_process`, and those it starts from."""
    return in_one_process(copy.deepcopy(model), device, dtype, **options), weights_of(model)


def shard(model: nn.Module, device: torch.device, dtype: str, stage: int, **options: Any) -> Any:
    options = small_buckets(model, stage, **options, **loss_scale(dtype))
    return shard_optimizer(model, adamw(model.parameters()), dtype=dtype, device=device, **options)


def train(model: nn.Module, optimizer: Any, data: list[Tensor], dtype: str) -> None:
    for tokens in data:
        with autocast(tokens.device, dtype):
            loss = model(tokens)
        optimizer.scale(loss).backward()
        clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()


class Module(LightningModule):
    """Keeps each micro-batch's loss and each step's gradient norm."""

    def __init__(self, model: nn.Module, make_optimizer: MakeOptimizer = adamw) -> None:
        super().__init__()
        self.model = model
        self.make_optimizer = make_optimizer
        self.losses: list[Tensor] = []
        self.norms: list[Tensor] = []

    def training_step(self, tokens: Tensor, index: int) -> Tensor:
        loss = self.model(tokens)
        self.losses.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        grads = [param.grad for param in self.parameters() if param.grad is not None]
        self.norms.append(nn.utils.get_total_norm(grads))

    def configure_optimizers(self) -> Optimizer:
        return self.make_optimizer(self.parameters())


def trainer(device: torch.device, dtype: str, options: dict[str, Any], **arguments: Any) -> Trainer:
    """A quiet Trainer for the ranks that exist already. `options` are the strategy's."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    return Trainer(
        strategy=GroupShardedStrategy(**options),
        plugins=[GroupShardedPrecision(dtype, **loss_scale(dtype)), LightningEnvironment()],
        accelerator=device.type,
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=devices.node_count(),
        gradient_clip_val=MAX_NORM,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 1, "enable_checkpointing": False, **arguments},
    )


def fit_and_compare(
    module: Module, device: torch.device, dtype: str, stage: int, options: dict[str, Any] | None = None
) -> dict[str, Any]:
    """The row for a Trainer's run. It needs no process group: Lightning makes one if there is none."""
    model = module.model
    expected, start = reference(model, device, dtype, make_optimizer=module.make_optimizer)
    fitting = trainer(device, dtype, small_buckets(model, stage, **(options or {})))
    fitting.fit(module, loader(batches(device, int(os.environ["RANK"]))))
    return compare(full_state_dict(model), expected, start, dtype)


def compare(got: Weights, expected: Weights, start: Weights, dtype: str) -> dict[str, Any]:
    """A row with the largest error of any tensor, as a share of how far training moved that tensor.

    A tensor that did not move, such as a frozen weight, must be equal.
    """
    if got.keys() != expected.keys():
        return {"error": f"These tensors are missing or unexpected: {sorted(got.keys() ^ expected.keys())}"}
    errors = {}
    for name, wanted in expected.items():
        error = (got[name].double().cpu() - wanted).norm()
        moved = (start[name].double() - wanted).norm()
        errors[name] = (error / moved).nan_to_num(torch.inf, torch.inf).item() if error != 0 else 0.0
    worst = max(errors, key=errors.__getitem__)
    tolerance = TOLERANCES[dtype]
    row = {"update_error": errors[worst], "tolerance": tolerance}
    return row if errors[worst] <= tolerance else {**row, "error": f"{worst} differs from the reference's."}
