"""What each strategy costs the host: a GPT whose step is as long as Python takes to launch it."""

from __future__ import annotations

import functools
import os
import statistics
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist

from benchmarks.calls import CallCounter
from benchmarks.gpu_checks import devices
from benchmarks.gpu_checks.contenders import Run, free_memory, highest, time_and_peak
from benchmarks.gpu_checks.report import Check
from benchmarks.gpu_checks.timing import turn_seconds
from benchmarks.workload import TINY, Workload

ON_GPU = Workload(layers=12, width=1024, heads=16, vocabulary=32768, batch_size=4, length=1024)
LOSS_TOLERANCE = 0.02
NAMES = ("DDP", "FSDP2, not resharding", "FSDP2, resharding", "stage 1", "stage 2", "stage 3", "stage 3, offload")
# Ours, its peer, and the speed beside that peer that we aim at.
AIMS = (("stage 2", "DDP", 1.0), ("stage 3", "FSDP2, resharding", 1.25))
OFFLOAD_AIM = ("stage 3, offload", "FSDP2, offload", 1.0)


def steps(device: torch.device) -> Iterator[Check]:
    _take_share_of_cores()
    measure = functools.cache(functools.partial(_measure, device=device))

    def beside_ddp(name: str) -> dict:
        ddp = measure("DDP")
        row = measure(name)
        fault = _loss_fault(row["last_loss"], ddp["last_loss"], "DDP")
        return {**row, "speed_beside_DDP": ddp["ms"] / row["ms"], **fault}

    for name in NAMES:
        yield f"{_size(device)}, {name}", functools.partial(beside_ddp, name)


def ratios(device: torch.device, aims: Iterable[tuple[str, str, float]] = AIMS, rounds: int = 8) -> Iterator[Check]:
    for name, peer, aim in aims:
        yield f"{_size(device)}, {name} against {peer}", functools.partial(_take_turns, name, peer, aim, device, rounds)


def offload(device: torch.device) -> Iterator[Check]:
    threads = _take_share_of_cores()
    for title, check in ratios(device, [OFFLOAD_AIM], rounds=3):
        yield f"{title}, CPU threads: {threads}", check


def _take_share_of_cores() -> int:
    """An offloaded update runs on the CPU, and the ranks start with one thread."""
    torch.set_num_threads(max(1, devices.cores() // int(os.environ["LOCAL_WORLD_SIZE"])))
    return torch.get_num_threads()


def _workload(device: torch.device) -> Workload:
    return ON_GPU if devices.is_real_gpu(device) else TINY


def _size(device: torch.device) -> str:
    with torch.device("meta"):
        model = _workload(device).build()
    return f"{sum(param.numel() for param in model.parameters()) / 1e6:.0f}M"


def _start(name: str, device: torch.device, steps: int) -> Run:
    workload = _workload(device)
    with device:
        model = workload.build()
    return Run(name, model, [workload.batch(dist.get_rank(), index) for index in range(steps)], device)


def _loss_fault(loss: float, expected: float, peer: str) -> dict:
    agrees = abs(loss / expected - 1) <= LOSS_TOLERANCE
    return {} if agrees else {"error": f"Its loss is not within {LOSS_TOLERANCE:.0%} of that of {peer}."}


def _measure(name: str, device: torch.device) -> dict:
    rounds, calls = (5, 3) if devices.is_real_gpu(device) else (1, 1)
    before = free_memory(device)
    run = _start(name, device, steps=2 + (1 + rounds) * calls)
    seconds, peak = time_and_peak(run, rounds, calls, before)
    counter = CallCounter()
    run.step()
    python_calls = counter.finish()
    return {
        "ms": 1e3 * seconds,
        "Python_calls": python_calls,
        "peak_MiB": None if peak is None else round(peak / 2**20),
        "last_loss": run.loss_curve()[-1].item(),
    }


def _take_turns(name: str, peer: str, aim: float, device: torch.device, rounds: int) -> dict:
    """Both are alive at once and alternate, so that a change in the host's speed reaches both."""
    rounds, turn = (rounds, 4) if devices.is_real_gpu(device) else (1, 2)
    runs = [_start(each, device, steps=1 + rounds * turn) for each in (name, peer)]
    seconds: dict[Run, list[float]] = {run: [] for run in runs}
    for run in runs:
        run.step()
    for number in range(rounds):
        for run in reversed(runs) if number % 2 else runs:
            seconds[run] += highest([turn_seconds(run.step, device, turn)], device)
    ours, theirs = seconds.values()
    speeds = [other / own for own, other in zip(ours, theirs, strict=True)]
    row = {
        "ms": 1e3 * statistics.median(ours),
        "peer_ms": 1e3 * statistics.median(theirs),
        "speed": statistics.median(speeds),
        "range": f"{min(speeds):.2f} to {max(speeds):.2f}",
    }
    if devices.is_real_gpu(device):
        row["target"] = f"{aim}x: {'met' if row['speed'] >= aim else 'missed'}"
    return row | _loss_fault(*(run.loss_curve().mean().item() for run in runs), peer)
