"""The manual is checked against the code."""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

import lightning_shard
from tests import ranks

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_code_trains(tmp_path):
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    environment = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "MASTER_PORT": str(ranks.free_port())}
    environment = {**os.environ, **environment, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert "stage 2, bf16 O2, 2 ranks" in done.stdout + done.stderr
    (saved,) = tmp_path.rglob("*.ckpt")
    assert torch.load(saved, weights_only=True)["global_step"] == 32


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_has_every_name_and_argument():
    page = (ROOT / "docs/api.md").read_text()
    classes = (lightning_shard.GroupShardedStrategy, lightning_shard.GroupShardedPrecision)
    for name in (*lightning_shard.__all__, *(name for cls in classes for name in inspect.signature(cls).parameters)):
        assert re.search(rf"(`|# ){name}\b", page), name


def test_the_listed_errors_exist():
    nodes = (
        node for file in (ROOT / "lightning_shard").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))
    )
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    quoted = re.findall(r'^\| "(.*?)" \|', (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    assert len(quoted) > 20 and [words for words in quoted if words not in texts] == []
