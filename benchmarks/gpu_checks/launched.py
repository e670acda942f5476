"""Runs the checks on the ranks that torchrun has started, on any number of nodes.

These ranks cannot be replaced. So an exception or a hang ends the run, and the report shows how far it came.
"""

from __future__ import annotations

import faulthandler
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from benchmarks.gpu_checks import devices
from benchmarks.gpu_checks.isolation import insist_on_kernels, row_of
from benchmarks.gpu_checks.parts import Part
from benchmarks.gpu_checks.report import Report, gpu_facts

# Seconds. Generous, since the link between nodes may be slow.
CHECK_LIMIT = 600
Value = TypeVar("Value")


def check_all(parts: Mapping[str, Part], device_type: str, out: Path) -> bool:
    """Rank 0 writes the report. All ranks return whether every check passed."""
    device = devices.take_device(device_type)
    insist_on_kernels(device)
    dist.init_process_group(devices.BACKENDS[device_type], device_id=device if device_type == "cuda" else None)
    layout = {"ranks": dist.get_world_size(), "nodes": devices.node_count()}
    gpus = _from_all_ranks(gpu_facts(device.index)) if device_type == "cuda" else []
    report = Report(
        out if dist.get_rank() == 0 else None, layout, gpus, {part.title: part.note for part in parts.values()}
    )
    for part in parts.values():
        assert part.under_torchrun is not None
        rows: list[dict] = []
        for name, check in part.under_torchrun(device):
            report.update(part.title, [*rows, {"name": name, "error": "The run ended in this check. See its output."}])
            faulthandler.dump_traceback_later(CHECK_LIMIT, exit=True)
            results = _from_all_ranks(row_of(check))
            faulthandler.cancel_dump_traceback_later()
            rows.append({"name": name, **next((result for result in results if "error" in result), results[0])})
        report.update(part.title, rows)
    report.show()
    # torchrun ends a node's ranks as soon as one of them exits with 1, so none may leave before the report is out.
    dist.barrier()
    dist.destroy_process_group()
    return report.passed


def _from_all_ranks(value: Value) -> list[Value]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
