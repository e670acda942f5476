"""Runs the parts, each in processes of its own and under a time limit, so that one's crash or hang spares the rest."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch
import torch.distributed as dist

from benchmarks.gpu_checks import gpt, kernel_times, parity, report
from lightning_shard.kernels.dispatch import SWITCH, KernelFallbackWarning
from tests import ranks

ROOT = Path(__file__).resolve().parents[2]
# Seconds. The tests run beside the parity checks, so these add up to seven and a half minutes.
CORRECTNESS_LIMIT, KERNEL_TIMES_LIMIT, GPT_LIMIT = 250, 60, 140


def check_all(device_type: str, world: int, out: Path) -> bool:
    """Writes the report, and returns whether every check passed."""
    out.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    print(f"Kernel tests and training parity, on {device_type}...", flush=True)
    with ThreadPoolExecutor(1) as pool:
        tests = pool.submit(kernel_tests, device_type)
        # On a lone GPU two ranks take turns, so that there is something to shard and to send.
        training = on_ranks(parity.rows, device_type, max(world, 2), CORRECTNESS_LIMIT)
    sections = {"Kernel tests": tests.result(), "Training parity": training}
    print("Kernel times...", flush=True)
    sections["Kernel times"] = on_ranks(kernel_times.rows, device_type, 1, KERNEL_TIMES_LIMIT)
    print("GPT step...", flush=True)
    sections["GPT step"] = on_ranks(gpt.rows, device_type, world, GPT_LIMIT)
    return report.write(out, device_type, world, time.monotonic() - start, sections)


def kernel_tests(device_type: str) -> list[dict]:
    # A CPU run only shows that this script works. The suite itself runs all these tests.
    chosen = ["tests/kernels", "tests/optim/test_lamb.py"] if device_type == "cuda" else ["tests/kernels/test_edits.py"]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={results}", *chosen]
        command += ["--confcutdir=tests/kernels", "-k", "not test_compile and not wiring and not ddp"]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        if device_type == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        try:
            done = subprocess.run(
                command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=CORRECTNESS_LIMIT
            )
        except subprocess.TimeoutExpired:
            return [{"name": "pytest", "error": f"did not finish in {CORRECTNESS_LIMIT} s"}]
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    row = {"name": " ".join(chosen), "tests": len(cases), "passed": sum(len(case) == 0 for case in cases)}
    return [row if done.returncode == 0 else {**row, "error": (done.stdout + done.stderr)[-6000:]}]


def on_ranks(part, device_type: str, world: int, limit: float) -> list[dict]:
    """The rows that `part` yields on rank 0, other ranks' failed rows, and a row for whatever ended it early."""
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device_type == "cuda" else "gloo"
        try:
            outcomes = ranks.outcomes(
                world, _record, part, device_type, Path(folder), backend=backend, limit=limit, env={SWITCH: "1"}
            )
            errors = [each.trace or each.message for each in outcomes if isinstance(each, ranks.Failure)]
        except AssertionError as hang:
            errors = [str(hang)]
        rows = []
        for file in sorted(Path(folder).iterdir(), key=lambda file: int(file.name)):
            for row in map(json.loads, file.read_text().splitlines()):
                failed = {each["name"] for each in rows if "error" in each}
                if file.name == "0" or ("error" in row and row["name"] not in failed):
                    rows.append(row)
    return rows + [{"name": "Stopped early", "error": error} for error in errors[:1]]


def _record(part, device_type: str, folder: Path) -> None:
    # Here a kernel that gives way to its torch path is a finding.
    warnings.simplefilter("error", KernelFallbackWarning)
    device = torch.device("cuda", torch.cuda.current_device()) if device_type == "cuda" else torch.device("cpu")
    with (folder / str(dist.get_rank())).open("w") as file:
        for row in part(device):
            print(json.dumps(row), file=file, flush=True)
