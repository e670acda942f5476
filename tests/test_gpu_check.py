"""The GPU check must still work on the day that someone has a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu_checks import parity, report, run
from tests import ranks

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "gpu_check.py"
# torchmetrics and Lightning decide what to import from the installed metadata, so that is hidden too.
HIDE_PACKAGES = """
import sys
from importlib.metadata import Distribution

hidden = "transformers peft jsonargparse safetensors psutil hypothesis matplotlib pandas scipy".split()
sys.modules.update(dict.fromkeys(hidden))
find = Distribution.from_name
Distribution.from_name = lambda name: find(f"absent-{name}" if name in hidden else name)
"""


def gpu_check(folder, *arguments):
    """Runs the script from another folder, with no GPU, and without the packages that it promises not to need."""
    (folder / "sitecustomize.py").write_text(HIDE_PACKAGES)
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(folder)}
    command = [sys.executable, SCRIPT, "--out", folder / "out", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done = gpu_check(tmp_path)
    assert done.returncode == 1 and "needs a CUDA GPU" in done.stderr
    assert not (tmp_path / "out").exists()


def test_the_whole_script_on_cpu(tmp_path):
    done = gpu_check(tmp_path, "--cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    document = json.loads((tmp_path / "out" / "gpu-check.json").read_text())
    assert document["passed"] and document["environment"]["torch"].startswith(torch.__version__.split("+")[0])
    sections = document["sections"]
    assert [len(rows) for rows in sections.values()] == [1, 14, 9, 7]
    assert sections["Kernel tests"][0]["passed"] > 0
    assert all(row["ms"] > 0 for row in sections["Kernel times"] + sections["GPT step"])
    assert "This run used no GPU" in (tmp_path / "out" / "gpu-check.md").read_text()


def compare_with_a_wrong_clip():
    arguments = (torch.device("cpu"), "AdamW", "bf16")
    parity._reference(*arguments)
    parity.MAX_NORM *= 1.1
    return parity._compare(parity._plain_loop, *arguments, {"stage": 2})


def test_parity_notices_a_gradient_that_is_a_tenth_too_large():
    (row,) = ranks.run(1, compare_with_a_wrong_clip)
    assert "update_error" in row["error"]


def troubled_part(device):
    yield report.attempt("fine", dict)
    yield report.attempt("raises on rank 1", lambda: {"value": 1 / (1 - torch.distributed.get_rank())})
    if torch.distributed.get_rank() == 1:
        os._exit(1)


def test_errors_and_crashes_on_any_rank_fail_the_report_and_keep_the_rest(tmp_path):
    rows = run.on_ranks(troubled_part, "cpu", 2, limit=120)
    assert [row["name"] for row in rows if "error" in row] == ["raises on rank 1", "Stopped early"]
    assert not report.write(tmp_path, "cpu", 2, 0, {"GPT step": rows})
    markdown = (tmp_path / "gpu-check.md").read_text()
    assert "FAILED" in markdown and "ZeroDivisionError" in markdown and "| fine |" in markdown
