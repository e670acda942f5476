"""Runs checks on ranks of their own, so that one's exception, crash or hang spares the rest."""

from __future__ import annotations

import faulthandler
import itertools
import json
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.gpu_checks import devices
from benchmarks.gpu_checks.report import Check
from lightning_shard import KernelFallbackWarning
from lightning_shard.kernels.dispatch import SWITCH
from tests import ranks
from tests.simulated_device.checker import checker

Checks = Callable[[torch.device], Iterator[Check]]


@dataclass(frozen=True)
class Job:
    """Some checks, and the ranks that they need."""

    checks: Checks
    device_type: str
    world: int
    check_limit: float = 90  # seconds for one check
    share: tuple[int, int] = (0, 1)  # (i, n) takes every nth check, from the ith on
    make_group: bool = True  # or else the first check makes the default process group

    def run(self, limit: float) -> list[dict]:
        """A row for each check, within `limit` seconds.

        After an exception, a crash or a hang, the ranks may be out of step and their CUDA contexts broken. New ranks
        then take up the checks that are left.
        """
        deadline = time.monotonic() + limit
        rows: list[dict] = []
        while (left := deadline - time.monotonic()) > 0:
            new, cause = _launch(self, left, done={row["name"] for row in rows})
            rows += new
            if cause is None:
                return rows
            if not new:
                return [*rows, {"name": "Stopped early", "error": cause}]
            if not any(row.get("error") == cause for row in new):
                rows.append({"name": f"After {new[-1]['name']}", "error": cause})
        out_of_time = f"The {limit:.0f} s ran out, and any further checks did not run."
        return [*rows, {"name": "Stopped early", "error": out_of_time}]


def prepare_rank(device_type: str) -> torch.device:
    """For a rank that this script has started. Returns its device."""
    if device_type == "cuda" and int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count():
        devices.share_the_first_gpu()
    return devices.take_device(device_type)


def insist_on_kernels(device: torch.device) -> None:
    """Here a kernel that gives way to its torch path is a finding. The simulated device has its own default."""
    if devices.is_real_gpu(device):
        os.environ[SWITCH] = "1"
    warnings.simplefilter("error", KernelFallbackWarning)


def row_of(check: Callable[[], dict]) -> dict:
    """On the simulated device, a race fails the check in which it was found."""
    row = check()
    faults = checker.take_faults()
    return {**row, "error": "\n".join([row.get("error", ""), *faults]).strip()} if faults else row


def _launch(job: Job, limit: float, done: set[str]) -> tuple[list[dict], str | None]:
    """The rows of the checks that these ranks began, and what ended the ranks early, if anything did."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            outcomes = ranks.outcomes(job.world, _record, job, folder, done, backend=None, limit=limit)
            causes = [each.trace or each.message for each in outcomes if isinstance(each, ranks.Failure)]
        except AssertionError as hang:
            causes = [str(hang)]
        logs = [f"Rank {log.stem}: {text}" for log in sorted(folder.glob("*.log")) if (text := log.read_text())]
        cause = "\n".join(logs + causes) if causes else None
        rows: dict[str, dict] = {}
        for file in sorted(folder.glob("*.rows"), key=lambda file: int(file.stem)):
            # A check's last line is its result, or None if it only began.
            for name, result in dict(map(json.loads, file.read_text().splitlines())).items():
                row = {"name": name, **({"error": cause} if result is None else result)}
                if name not in rows or ("error" in row and "error" not in rows[name]):
                    rows[name] = row
    return list(rows.values()), cause


def _record(job: Job, folder: Path, done: set[str]) -> None:
    device = prepare_rank(job.device_type)
    insist_on_kernels(device)
    if job.make_group:
        dist.init_process_group(devices.BACKENDS[device.type])
    rank = os.environ["RANK"]
    first, stride = job.share
    with (folder / f"{rank}.rows").open("w", buffering=1) as rows, (folder / f"{rank}.log").open("w") as log:
        for name, check in itertools.islice(job.checks(device), first, None, stride):
            if name in done:
                continue
            print(json.dumps([name, None]), file=rows)
            faulthandler.dump_traceback_later(job.check_limit, file=log, exit=True)
            try:
                print(json.dumps([name, row_of(check)]), file=rows)
                # Otherwise a rank that is ahead would begin the next check, and share in this one's failure.
                dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)
            except Exception:
                print(traceback.format_exc(), file=log, flush=True)
                print(f"Rank {rank} failed in: {name}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
                # Leaving at once closes this rank's connections, which ends the others' waits on gloo.
                os._exit(1)
            faulthandler.cancel_dump_traceback_later()
