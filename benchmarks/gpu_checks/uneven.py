"""A Trainer whose ranks do different things. At stage 3 one rank then holds or needs a unit that the others do not."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist
import torchmetrics
from torch import Tensor, nn

from benchmarks.gpu_checks import training
from benchmarks.gpu_checks.report import Check
from benchmarks.gpu_checks.training import Module, batches, compare, loader, reference, workload
from lightning_shard import full_state_dict

NOTE = "Each unit has several buckets, as the blocks of a large model do."
_DTYPE = "bf16"


def checks(device: torch.device) -> Iterator[Check]:
    for stage in (2, 3):
        yield f"Unequal numbers of validation batches, stage {stage}", partial(validation, device, stage)
    yield "A forward pass on rank 0 alone, stage 3", partial(habit, device, 3, _SamplesOnRankZero)
    yield "Rank 0 keeps a weight, stage 3", partial(habit, device, 3, _KeepsAWeightOnRankZero)
    for stage in (2, 3):
        yield (
            f"Rank 0 reads while the others wait in a barrier, stage {stage}",
            partial(habit, device, stage, _ReadsAlone),
        )
        yield f"Each rank skips other layers, stage {stage}", partial(layer_drop, device, stage)


class _Validates(Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.mean_loss = torchmetrics.MeanMetric()

    def validation_step(self, tokens: Tensor) -> None:
        self.mean_loss.update(self.model(tokens))
        self.log("mean_loss", self.mean_loss)


class _SamplesOnRankZero(Module):
    def on_train_batch_end(self, outputs: object, tokens: Tensor, index: int) -> None:
        if self.global_rank == 0:
            with torch.no_grad(), training.autocast(self.device, _DTYPE):
                self.model(tokens)


class _KeepsAWeightOnRankZero(Module):
    def on_train_batch_start(self, tokens: Tensor, index: int) -> None:
        if self.global_rank == 0:
            self.kept = self.model.blocks[0].up.weight.detach()


class _ReadsAlone(Module):
    """What rank 0 fetches from the others' servers must equal what all ranks gather together."""

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        alone = self._read(optimizer) if self.global_rank == 0 else None
        dist.barrier()
        together = self._read(optimizer)
        if alone is not None:
            torch.testing.assert_close(alone, together, rtol=0, atol=0)

    def _read(self, optimizer: torch.optim.Optimizer) -> list:
        with torch.no_grad(), training.autocast(self.device, _DTYPE):
            loss = self.model(batches(self.device, 0, 1)[0])
        grads = [param.grad.clone() for param in self.parameters()]
        return [loss, training.weights_of(self.model), grads, optimizer.state_dict()["state"]]


class _DropsLayers(nn.Module):
    """Skips one block, which the batch's first token chooses. So the reference makes the same choices."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        model = self.model
        skipped = int(tokens[0, 0]) % len(model.blocks)
        x = model.embedding(tokens[:, :-1])
        for index, block in enumerate(model.blocks):
            if index != skipped:
                x = block(x)
        return nn.functional.cross_entropy(model.head(model.norm(x)).flatten(0, 1).float(), tokens[:, 1:].flatten())


def habit(device: torch.device, stage: int, module_class: type[Module]) -> dict:
    return training.fit_and_compare(module_class(workload(device).build()), device, _DTYPE, stage)


def layer_drop(device: torch.device, stage: int) -> dict:
    model = _DropsLayers(workload(device).build())
    count = len(model.model.blocks)
    skipped = {tuple(int(tokens[0, 0]) % count for tokens in batches(device, rank)) for rank in (0, 1)}
    if len(skipped) == 1:
        return {"error": "The ranks would skip the same layers, so nothing was checked."}
    return training.fit_and_compare(Module(model), device, _DTYPE, stage)


def validation(device: torch.device, stage: int) -> dict:
    """Twice in the epoch, so that training goes on after it. The last mean loss must be the reference's too."""

    def held_out(rank: int) -> list[Tensor]:
        return batches(device, rank, 3 if rank == 0 else 1)

    model = workload(device).build()
    expected, start = reference(model, device, _DTYPE)
    options = training.small_buckets(model, stage)
    trainer = training.trainer(device, _DTYPE, options, val_check_interval=0.5, num_sanity_val_steps=0)
    trainer.fit(_Validates(model), loader(batches(device, dist.get_rank())), loader(held_out(dist.get_rank())))
    row = compare(full_state_dict(model), expected, start, _DTYPE)

    trained = workload(device).build().to(device)
    trained.load_state_dict(expected)
    with torch.no_grad(), training.autocast(device, _DTYPE):
        losses = [trained(tokens) for rank in range(dist.get_world_size()) for tokens in held_out(rank)]
    error = abs(trainer.callback_metrics["mean_loss"].item() / torch.stack(losses).mean().item() - 1)
    row["validation_loss_error"] = error
    # Rounding errors of the logits average out, so a mean loss is far more precise than bf16.
    return row if error <= 1e-3 else {**row, "error": "The validation loss differs from the reference's."}
