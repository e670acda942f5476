"""The report, as JSON and as Markdown. A row with an "error" has failed, and one with "left_out" did not run."""

from __future__ import annotations

import importlib.metadata
import json
import platform
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import lightning_shard
from benchmarks.gpu_checks.devices import is_real_gpu

# A name, and what gives the other columns of its row. All ranks run it.
Check = tuple[str, Callable[[], dict]]


def left_out(reason: str) -> Callable[[], dict]:
    """In place of a check that cannot run here."""
    return partial(dict, left_out=reason)


class GPU(NamedTuple):
    identity: str
    description: str


def gpu_facts(index: int) -> GPU:
    if not is_real_gpu("cuda"):
        return GPU(str(index), "simulated")
    gpu = torch.cuda.get_device_properties(index)
    return GPU(str(gpu.uuid), f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB")


class Report:
    """It is written anew at every update, so a run that is killed leaves what it had found, as a failed report.

    `gpus` has one entry for each rank, and `notes` one for each section. With no `folder`, nothing is written or shown.
    """

    def __init__(
        self, folder: Path | None, layout: Mapping[str, int], gpus: Sequence[GPU], notes: Mapping[str, str]
    ) -> None:
        self._folder = folder
        self._facts = {**layout, **_environment(gpus)}
        self._caveat = _caveat(gpus)
        self._notes = notes
        self._sections = {title: [{"name": "Unfinished", "error": "The run ended first."}] for title in notes}
        self._start = time.monotonic()
        self._write()

    @property
    def passed(self) -> bool:
        return all(rows and not any("error" in row for row in rows) for rows in self._sections.values())

    def update(self, title: str, rows: list[dict]) -> None:
        self._sections[title] = rows
        self._write()

    def show(self) -> None:
        if self._folder is not None:
            print(f"\n{self._markdown()}\nWritten to {self._folder / 'gpu-check.md'} and gpu-check.json.", flush=True)

    def _write(self) -> None:
        if self._folder is None:
            return
        self._facts["seconds"] = round(time.monotonic() - self._start)
        document = {"passed": self.passed, "environment": self._facts, "sections": self._sections}
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "gpu-check.json").write_text(json.dumps(document, indent=2) + "\n")
        (self._folder / "gpu-check.md").write_text(self._markdown())

    def _markdown(self) -> str:
        lines = [f"# GPU check: {'passed' if self.passed else 'FAILED'}", ""]
        if self._caveat:
            lines += [self._caveat, ""]
        lines += [f"- {name}: {value}" for name, value in self._facts.items()]
        for title, rows in self._sections.items():
            lines += ["", f"## {title}", "", self._notes[title], "", *_table(rows)]
            for row in rows:
                if "error" in row:
                    lines += ["", f"{row['name']}:", "", "```", row["error"].strip(), "```"]
        return "\n".join(lines) + "\n"


def _environment(gpus: Sequence[GPU]) -> dict[str, object]:
    counts = Counter(gpu.description for gpu in set(gpus))
    facts: dict[str, object] = {
        "GPUs": "; ".join(f"{count} x {description}" for description, count in counts.items()) or "none",
        "platform": platform.platform(),
        "python": platform.python_version(),
        "lightning_shard": lightning_shard.__version__,
    }
    for package in ("torch", "triton", "lightning"):
        try:
            facts[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            facts[package] = "not found"
    if gpus and is_real_gpu("cuda"):
        facts["cuda"] = torch.version.cuda
        facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts


def _caveat(gpus: Sequence[GPU]) -> str | None:
    if not gpus:
        return "**This run used no GPU.** It tries the script, and says nothing about the CUDA paths."
    if not is_real_gpu("cuda"):
        return "**This run used no GPU.** The device is simulated, so times and memory say nothing about a real one."
    if len(set(gpus)) < len(gpus):
        return "**Ranks shared a GPU.** Times and memory say nothing about several GPUs."
    if len(gpus) == 1:
        return "**This run used one GPU.** Checks of several ranks shared it, and the timed parts sharded nothing."
    return None


def _table(rows: list[dict]) -> list[str]:
    columns = list(dict.fromkeys(key for row in rows for key in row if key not in ("error", "left_out")))
    cells = [[*(column.replace("_", " ") for column in columns), "result"], ["---"] * (len(columns) + 1)]
    cells += [[*(_cell(row.get(column)) for column in columns), _result(row)] for row in rows]
    return [f"| {' | '.join(line)} |" for line in cells]


def _result(row: dict) -> str:
    if "error" in row:
        return "FAILED"
    return f"left out: {row['left_out']}" if "left_out" in row else "passed"


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
