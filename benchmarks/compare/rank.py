"""One rank of one contender: a process that takes an optimizer step each time it is asked."""

from __future__ import annotations

import faulthandler
import importlib
import itertools
import os
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.compare.breakdown import Breakdown, StepProfile
from benchmarks.compare.matmul import multiply_bf16_in_fp32
from benchmarks.compare.memory import DeviceMeter, HostMeter
from benchmarks.compare.models import Model

if TYPE_CHECKING:
    from benchmarks.compare.contenders import Contender

# Imported only once training starts, these would count as some 45 MB of the contender's memory.
_LATE_IMPORTS = {"deepspeed": ("module_inject.auto_ep_layer", "runtime.zero.muon.muon_optimizer")}


@dataclass(frozen=True)
class Job:
    """What all contenders of a heat have in common."""

    model: Model
    device: str
    ranks: int
    accumulate: int
    fp32_matmul: bool
    live: bool = False


@dataclass
class Reply:
    """The outcome of set-up or of one step. `peak` covers set-up in the first reply, and all steps in later ones."""

    peak: int
    loss: float | None
    breakdown: Breakdown | None


class Rank:
    """What a training loop sees of the harness. The loop calls `pause` after set-up and after each step."""

    def __init__(self, job: Job, index: int, pipe: Connection) -> None:
        self.job, self.index, self.accumulate = job, index, job.accumulate
        self.device = torch.device("cuda", index) if job.device == "cuda" else torch.device("cpu")
        self._pipe = pipe
        self._losses: list[Tensor] = []
        self._profile: StepProfile | None = None
        self._meter = DeviceMeter(job.live) if job.device == "cuda" else HostMeter(job.live)

    def batches(self) -> Iterator[Tensor]:
        return (self.job.model.batch(self.index, index) for index in itertools.count())

    def steps(self) -> Iterator[list[tuple[Tensor, bool]]]:
        """For each step, its micro-batches and whether each is the last."""
        batches = self.batches()
        while True:
            self.pause()
            yield [(next(batches).to(self.device), count == 1) for count in range(self.accumulate, 0, -1)]

    def record(self, loss: Tensor) -> Tensor:
        self._losses.append(loss.detach())
        return loss

    def pause(self) -> None:
        """Reports what has happened since the last pause, and blocks until the next turn."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        breakdown = self._profile.finish() if self._profile else None
        loss = torch.stack(self._losses).mean().item() if self._losses else None
        reply = Reply(self._meter.peak(), loss, breakdown)
        if loss is None:
            self._meter.reset_peak()
        self._losses.clear()
        self._pipe.send(reply)
        trace = self._pipe.recv()
        self._profile = StepProfile(trace if self.index == 0 else None) if trace else None


def _import(package: str) -> None:
    importlib.import_module(package)
    for module in _LATE_IMPORTS.get(package, ()):
        with suppress(ImportError):
            importlib.import_module(f"{package}.{module}")


def serve(contender: Contender, job: Job, index: int, folder: Path, pipe: Connection) -> None:
    """Trains until it is killed. A failure is sent back as text."""
    with open(folder / f"{index}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(2)
    os.environ.update(
        RANK=str(index),
        LOCAL_RANK=str(index),
        WORLD_SIZE=str(job.ranks),
        GLOO_SOCKET_IFNAME="lo",
        DS_ACCELERATOR=job.device,
    )
    try:
        torch.set_num_threads(1)
        if job.fp32_matmul:
            multiply_bf16_in_fp32()
        if contender.needs:
            _import(contender.needs)
        if job.device == "cuda":
            torch.cuda.set_device(index)
        backend = "nccl" if job.device == "cuda" else "gloo"
        dist.init_process_group(backend, init_method=(folder / "store").as_uri(), rank=index, world_size=job.ranks)
        rank = Rank(job, index, pipe)
        contender.loop(job.model.build(), rank, **contender.settings)
    except BaseException:
        pipe.send(traceback.format_exc())
