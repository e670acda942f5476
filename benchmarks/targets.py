"""Prints the targets of all three workloads in one table: the medians over the runs whose folders are given."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.compare.contenders import CONTENDERS
from benchmarks.compare.report import table
from benchmarks.compare.results import SPEED


class Goal(NamedTuple):
    name: str
    limit: float
    is_minimum: bool = False


class Figure(NamedTuple):
    goal: Goal
    value: float
    doubt: str  # why it cannot count, if so


def _doubt(name: str, disagreeing: list[str]) -> str:
    return "missed: losses disagree" if name in disagreeing else ""


def _of_host(document: dict[str, Any]) -> Iterator[Figure]:
    for name, found in document["contenders"].items():
        doubt = _doubt(name, document["disagreeing"])
        if found["time_target"]:
            goal = Goal(f"H, {found['label']}: time over DDP's", found["time_target"])
            yield Figure(goal, found["time_ratio"]["median"], doubt)
        if found["calls_target"]:
            goal = Goal(f"H on two ranks, {found['label']}: Python calls per step", found["calls_target"])
            yield Figure(goal, found["calls_on_two_ranks"], doubt)


def _of_comparison(document: dict[str, Any]) -> Iterator[Figure]:
    for verdict in document["targets"]:
        target, outcome = verdict["target"], verdict["outcome"]
        peers = " or ".join(CONTENDERS[peer].label for peer in target["peers"])
        name = f"W, {CONTENDERS[target['ours']].label}: {target['measure'].lower()} over that of {peers}"
        goal = Goal(name, target["limit"], is_minimum=target["measure"] == SPEED)
        yield Figure(goal, verdict["ratio"]["median"], "" if outcome in ("met", "missed") else outcome)


def _of_slow_link(document: dict[str, Any]) -> Iterator[Figure]:
    for series in document["series"]:
        for name, found in series["contenders"].items():
            if found["target"]:
                goal = Goal(f"L, {found['label']}: time over that on a fast link", found["target"])
                yield Figure(goal, found["slow_over_fast"]["median"], _doubt(name, series["disagreeing"]))


_READERS = {"host.json": _of_host, "compare-W.json": _of_comparison, "slow-link.json": _of_slow_link}


def summary(folders: list[Path]) -> str:
    by_goal = defaultdict(list)
    for file, read in _READERS.items():
        for folder in folders:
            for figure in read(json.loads((folder / file).read_text())) if (folder / file).exists() else ():
                by_goal[figure.goal].append(figure)
    rows = []
    for goal, figures in by_goal.items():
        median = statistics.median(figure.value for figure in figures)
        is_met = median >= goal.limit if goal.is_minimum else median <= goal.limit
        outcome = max(figure.doubt for figure in figures) or ("met" if is_met else "missed")
        form = ",.0f" if goal.limit > 100 else ".2f"
        target = f"at {'least' if goal.is_minimum else 'most'} {goal.limit:{form}}"
        rows.append([goal.name, f"{median:{form}}", str(len(figures)), target, outcome])
    return table(["Measure", "Median", "Runs", "Target", "Outcome"], rows)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path("reports")], help="one for each run (reports)")
    folders = parser.parse_args(arguments).folders
    if not (text := summary(folders)):
        parser.error(f"There are no results with targets in {', '.join(map(str, folders))}. Run `make bench` first.")
    print(text)


if __name__ == "__main__":
    main(sys.argv[1:])
