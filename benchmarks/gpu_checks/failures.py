"""Injects a fault into rank 1 of a Trainer's run, and sees that rank 0 ends soon, and says why.

Each fault gets ranks of its own, since it may cost them their default group. They keep the default timeout of half an
hour, so a rank that ends in time was woken. Without a GPU the ranks train on the CPU, over the tests' stand-in for
NCCL, since the simulated device's collectives can neither hang nor be aborted.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from benchmarks.gpu_checks import devices, isolation, training
from benchmarks.gpu_checks.training import STEPS, Module
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.engine.comm import collectives, watchdog
from lightning_shard.engine.comm.mesh import MeshAxes
from tests import nccl_like, ranks

SECONDS_TO_END = 40
NOTE = (
    "Rank 1 of two meets the fault at stage 3, in a step that is replayed. Rank 0 must raise an error that names the "
    f"cause, and have an idle device, within {SECONDS_TO_END} s. Where `save_on_exception` can save, its weights are "
    "compared with training in one process."
)
_CAUSE = "the injected fault"
_DTYPE = "bf16"
_SECONDS_A_FAULT = 150


def _raise(module: Module) -> None:
    raise KeyError(_CAUSE)


def _raise_a_transfer_ahead(module: Module) -> None:
    collectives.all_reduce(module.trainer.strategy.engine.mesh, torch.ones(2, device=module.device), MeshAxes.SHARDS)
    _raise(module)


def _read_a_sum(module: Module) -> None:
    total = torch.ones(1, device=module.device)
    dist.all_reduce(total)
    total.item()


@dataclass(frozen=True)
class Fault:
    on_rank_1: Callable[[Module], object]
    named: str  # in rank 0's error
    in_forward: bool = False  # or else between two steps
    on_rank_0: Callable[[Module], object] = id
    saves: bool = False


FAULTS = {
    "An exception in forward": Fault(_raise, _CAUSE, in_forward=True, saves=True),
    "An exception with a transfer that rank 0 never issues": Fault(_raise_a_transfer_ahead, _CAUSE, saves=True),
    "An exception while rank 0 reads the user's all-reduce": Fault(_raise, _CAUSE, on_rank_0=_read_a_sum),
    "A kill in forward": Fault(lambda module: os._exit(1), "has ended, been killed", in_forward=True),
    "A barrier on rank 1 alone": Fault(lambda module: dist.barrier(), "rank 1 waits in a collective"),
}


def inject(name: str, device_type: str, limit: float) -> list[dict]:
    on_gpu = devices.is_real_gpu(device_type)
    backend = None if on_gpu else nccl_like.NAME
    try:
        row, _ = ranks.outcomes(2, _fit, name, on_gpu, backend=backend, limit=min(limit, _SECONDS_A_FAULT))
    except AssertionError as hang:
        row = {"error": str(hang)}
    if isinstance(row, ranks.Failure):
        row = {"error": row.trace or row.message}
    return [{"name": name, **row}]


def _fit(name: str, on_gpu: bool) -> dict:
    """On a GPU, Lightning makes the default group."""
    fault = FAULTS[name]
    rank = int(os.environ["RANK"])
    device = isolation.prepare_rank("cuda" if on_gpu else "cpu")
    if not on_gpu:
        watchdog.TICK_SECONDS = 0.05  # nothing is learnt there from waiting
    model = training.workload(device).build()
    expected, start = training.reference(model, device, _DTYPE)
    module = Module(model)
    injected = []

    def meet_fault(*_: object) -> None:
        if module.global_step == STEPS:
            injected.append(time.monotonic())
            (fault.on_rank_1 if rank else fault.on_rank_0)(module)

    # The ranks share a scratch working directory.
    callbacks = [ModelCheckpoint(Path.cwd(), "kept", every_n_epochs=0, save_on_exception=fault.saves)]
    if fault.in_forward:
        model.blocks[0].register_forward_pre_hook(meet_fault)
    else:
        callbacks.append(LambdaCallback(on_train_batch_end=meet_fault))
    options = training.small_buckets(model, 3)
    trainer = training.trainer(device, _DTYPE, options, callbacks=callbacks, enable_checkpointing=True)
    try:
        trainer.fit(module, training.loader(training.batches(device, rank, STEPS + 1)))
    except Exception as error:
        if not injected or fault.named not in str(error):
            raise
        row = {"raised": type(error).__name__}
    else:
        return {"error": "The run ended as if nothing had happened."}
    if on_gpu:
        torch.cuda.synchronize(device)
    row["seconds"] = time.monotonic() - injected[0]
    if row["seconds"] > SECONDS_TO_END:
        return {**row, "error": f"It took over {SECONDS_TO_END} s to end."}
    if fault.saves and not rank:
        saved = load_checkpoint("kept.ckpt")["state_dict"]
        row |= training.compare({key.removeprefix("model."): saved[key] for key in saved}, expected, start, _DTYPE)
    return row
