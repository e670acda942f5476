"""Runs the parts on this machine: those that check results side by side, and then each timed one alone."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import torch

from benchmarks.gpu_checks import devices
from benchmarks.gpu_checks.parts import Part, RunJob
from benchmarks.gpu_checks.report import Report, gpu_facts
from tests import ranks

# Seconds for one job. They only end a run that is stuck.
JOB_LIMIT = 600
# A CUDA context, NCCL's buffers and the planner's models, for two ranks that may share a GPU.
_GPU_BYTES_A_JOB = 8 * 2**30


def check_all(parts: Mapping[str, Part], device_type: str, world: int, out: Path) -> bool:
    """Writes the report, and returns whether every check passed."""
    ranks.preload(Part.__module__)
    gpus = [gpu_facts(index) for index in range(world)] if device_type == "cuda" else []
    report = Report(out, {"ranks": world}, gpus, {part.title: part.note for part in parts.values()})
    _run_parts([part for part in parts.values() if not part.timed], jobs_at_once(device_type, world), report)
    _run_parts([part for part in parts.values() if part.timed], 1, report)
    report.show()
    return report.passed


def jobs_at_once(device_type: str, world: int) -> int:
    """Each rank keeps a core busy, also while it waits for its GPU."""
    count = devices.cores() // max(world, 2)
    if devices.is_real_gpu(device_type):
        count = min(count, torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_A_JOB)
    return max(count, 1)


def _run_parts(parts: list[Part], at_once: int, report: Report) -> None:
    with ThreadPoolExecutor(at_once) as pool:
        running = {part.title: [pool.submit(_run_job, part.title, job) for job in part.jobs] for part in parts}
        for _ in as_completed(itertools.chain(*running.values())):
            for title in [title for title, jobs in running.items() if all(job.done() for job in jobs)]:
                report.update(title, _interleaved([job.result() for job in running.pop(title)]))


def _run_job(title: str, job: RunJob) -> list[dict]:
    start = time.monotonic()
    rows = job(JOB_LIMIT)
    failed = [row["name"] for row in rows if "error" in row]
    verdict = f"FAILED: {'; '.join(failed)}" if failed else "none failed"
    print(f"{title}: {len(rows)} checked in {time.monotonic() - start:.0f} s, {verdict}", flush=True)
    return rows


def _interleaved(shares: list[list[dict]]) -> list[dict]:
    """Puts rows back in the order that the checks had before they were dealt out to jobs."""
    return [row for turn in itertools.zip_longest(*shares) for row in turn if row is not None]
