"""Runs the suite's tests of the kernels, which take a GPU when there is one."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.gpu_checks.devices import is_real_gpu

ROOT = Path(__file__).resolve().parents[2]
# They need no GPU, or need packages and ranks that this run of pytest does not have.
_NOT_FOR_A_GPU = ("test_compile.py", "test_engine_wiring.py")
PYTEST_OPTIONS = ("-q", "-p", "no:cacheprovider", "--confcutdir=tests/kernels", "-k", "not ddp")
_SHARES = 3


def files() -> list[str]:
    found = sorted(file.name for file in (ROOT / "tests/kernels").glob("test_*.py"))
    return [*(f"tests/kernels/{name}" for name in found if name not in _NOT_FOR_A_GPU), "tests/optim/test_lamb.py"]


def shares(device_type: str) -> list[list[str]]:
    """Lists of files that can run side by side. Without a GPU one file shows that this works: the suite runs all."""
    if not is_real_gpu(device_type):
        return [["tests/kernels/test_embedding_grad.py"]]
    return [files()[first::_SHARES] for first in range(_SHARES)]


def run(chosen: list[str], device_type: str, limit: float) -> list[dict]:
    name = " ".join(Path(path).name for path in chosen)
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.xml"
        command = [sys.executable, "-m", "pytest", *PYTEST_OPTIONS, f"--junitxml={results}", *chosen]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
        if device_type == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        try:
            done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            return [{"name": name, "error": f"pytest did not finish in {limit:.0f} s."}]
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    row = {"name": name, "tests": len(cases), "passed": sum(len(case) == 0 for case in cases)}
    return [row if done.returncode == 0 else {**row, "error": (done.stdout + done.stderr)[-6000:]}]
