"""Measures what a slow link costs each contender, on workload L, and writes a table and JSON.

L is workload W on a throttled loopback. It stands for the link between nodes, and shows who hides transfers behind
compute. The same processes take turns on the slow link and on the fast one, so the machine's drift cancels.
"""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.compare.command import (
    LOSSES_DISAGREE,
    fitting,
    hardware,
    installed,
    positive,
    running_ranks,
    turn_length,
    version,
)
from benchmarks.compare.contenders import CONTENDERS, FLOOR, Contender, parse_contender
from benchmarks.compare.heats import Schedule, plan_heats, preload, run_heat, run_heat_on_link
from benchmarks.compare.link import Link, NoLink, private_link
from benchmarks.compare.models import PRESETS, Model, find_model
from benchmarks.compare.rank import Job
from benchmarks.compare.report import loss_agreement, spread_text, table
from benchmarks.compare.results import Series, Spread
from lightning_shard.kernels.cpu_matmul import cpu_multiplies

# On the slow link, the bytes of stage 2 on an fp32 wire take this share of the floor's step.
WIRE_SHARE = 0.6
# The most that a step on the slow link may take, over the same contender's on the fast one. For W on two ranks.
TARGETS = {"stage2": 1.08, "stage3": 1.12}
_ON_TWO_RANKS = ("ddp", "fsdp2", "fsdp2-reshard", "zero2", "zero3", "stage2", "stage3")
_WITH_REPLICAS = ("fsdp2:shard_size=2", "fsdp2-reshard:shard_size=2", "stage2:shard_size=2", "stage3:shard_size=2")
_CALIBRATION = Schedule(warmup=1, rounds=3, turn=3)


def stage_2_bytes(model: Model, ranks: int) -> int:
    """Of a step, from all ranks together: a reduce-scatter in fp32 and an all-gather in bf16."""
    return (4 + 2) * (ranks - 1) * model.parameters


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_link", description=__doc__)
    add = parser.add_argument
    add("--model", choices=PRESETS, default="W", help="the GPT's size (W)")
    add("--ranks", nargs="+", type=positive, default=[2, 4], metavar="N", help="processes of each contender (2 and 4)")
    add(
        "--contenders",
        nargs="+",
        metavar="NAME",
        help=f"as for benchmarks.compare ({' '.join(_ON_TWO_RANKS)}; on 4, 6, 8... ranks: {' '.join(_WITH_REPLICAS)})",
    )
    add("--rounds", type=positive, default=4, help="timed turns of each contender on each link (4)")
    add("--turn", type=turn_length, default=3, help="steps in a turn, the first untimed (3)")
    add("--warmup", type=positive, default=3, help="steps before the first turn (3)")
    add("--memory", type=positive, metavar="GIB", help="memory for all ranks that are alive at once (what is free)")
    add("--out", type=Path, default=Path("reports"), help="folder for the results (reports)")
    return parser


def _choose(names: list[str] | None, ranks: int) -> list[Contender]:
    if ranks < 2:
        raise ValueError("A link needs 2 ranks or more.")
    names = names or (_WITH_REPLICAS if ranks > 2 and ranks % 2 == 0 else _ON_TWO_RANKS)
    return [parse_contender(name) for name in dict.fromkeys([FLOOR, *names])]


def _measure(series: Series, heats: list[list[Contender]], job: Job, schedule: Schedule, link: Link) -> float:
    """Returns the slow link's rate in bytes per second, which is one for all contenders."""
    floor = Spread.of(run_heat([CONTENDERS[FLOOR]], job, _CALIBRATION)[FLOOR].seconds).median
    rate = stage_2_bytes(job.model, job.ranks) / (WIRE_SHARE * floor)
    for heat in heats:
        print(f"{job.ranks} ranks at {rate / 1e6:.0f} MB/s: {', '.join(one.name for one in heat)}", file=sys.stderr)
        series.heats.append(run_heat_on_link(heat, job, schedule, link, rate))
    return rate


def figures(series: Series, contender: Contender, limit: float | None) -> dict[str, Any]:
    runs = series.runs(contender.name)
    fast = [seconds for run in runs for seconds in run.seconds]
    slow = [seconds for run in runs for seconds in run.slow_seconds]
    cost = Spread.of([one / other for one, other in zip(slow, fast, strict=True)])
    met = limit is not None and cost.median <= limit and contender.name not in series.disagreeing()
    return {
        "label": contender.label,
        "slow_over_fast": asdict(cost),
        "target": limit,
        "outcome": limit and ("met" if met else "missed"),
        "loss_gap": series.loss_gap(contender.name),
        "fast_seconds": fast,
        "slow_seconds": slow,
    }


def _section(series: Series, job: Job, rate: float) -> tuple[dict[str, Any], str]:
    """The results on one number of ranks, for JSON and in Markdown."""
    limits = TARGETS if (job.model.name, job.ranks) == ("W", 2) else {}
    found = {one.name: figures(series, one, limits.get(one.name)) for one in series.contenders if one.name != FLOOR}
    floor = series.seconds(FLOOR).median
    share = stage_2_bytes(job.model, job.ranks) / rate / floor
    rows = [
        [
            one["label"],
            *(spread_text(Spread.of(one[key]), scale=1000, form=",.0f") for key in ("fast_seconds", "slow_seconds")),
            spread_text(Spread(**one["slow_over_fast"])),
            f"at most {one['target']:.2f}: {one['outcome']}" if one["target"] else "",
            f"{one['loss_gap']:.2%}",
        ]
        for one in found.values()
    ]
    blocks = [
        f"## {job.ranks} ranks",
        f"The slow link carries {rate / 1e6:,.0f} MB/s for all ranks together. The floor's step took "
        f"{1000 * floor:,.0f} ms, and stage 2's bytes on an fp32 wire would take {share:.0%} of that.",
        table(["Contender", "Fast link, ms", "Slow link, ms", "Slow over fast", "Target", "Loss gap"], rows),
        loss_agreement(series),
    ]
    section = {"ranks": job.ranks, "bytes_per_second": rate, "floor_seconds": floor, "contenders": found}
    return {**section, "disagreeing": series.disagreeing()}, "\n\n".join(blocks)


def main(arguments: list[str]) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if sys.platform != "linux":
        parser.error("This benchmark makes a network namespace, so it needs Linux.")
    model, plans, notes = find_model(options.model, None, None), {}, []
    budget = options.memory * 2**30 if options.memory else 0.95 * psutil.virtual_memory().available
    try:
        for ranks in options.ranks:
            contenders, left_out = installed(_choose(options.contenders, ranks))
            notes += left_out
            if len(contenders) < 2:
                raise ValueError(" ".join(left_out) or "Name a contender beside the floor.")
            plans[ranks] = Series(1, contenders), plan_heats(contenders, fitting(model, "cpu", ranks, budget))
        options.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    fp32_matmul = not cpu_multiplies(torch.bfloat16)
    if fp32_matmul:
        notes.append("This CPU has no bf16 instructions, so every contender multiplies its matrices in fp32.")
    schedule, sections = Schedule(options.warmup, options.rounds, options.turn), []
    preload([])
    try:
        with running_ranks(), private_link() as link:
            for ranks, (series, heats) in plans.items():
                job = Job(model, "cpu", ranks, accumulate=1, fp32_matmul=fp32_matmul)
                sections.append(_section(series, job, _measure(series, heats, job, schedule, link)))
    except NoLink as error:
        notes.append(
            f"Workload L was not measured: it needs unshare, iproute2, and root or user namespaces. The cause: {error}"
        )

    packages = [one.needs for series, _ in plans.values() for one in series.contenders if one.needs]
    document = {
        "command": shlex.join(["python", "-m", "benchmarks.slow_link", *arguments]),
        "parameters": model.parameters,
        "hardware": hardware("cpu"),
        "versions": {name: version(name) for name in ("torch", "lightning", "lightning_shard", *packages)},
        "schedule": asdict(schedule),
        "notes": list(dict.fromkeys(notes)),
        "series": [section for section, _ in sections],
    }
    _write(document, model, [text for _, text in sections], options.out)
    if any(section["disagreeing"] for section in document["series"]):
        sys.exit(LOSSES_DISAGREE)


def _write(document: dict[str, Any], model: Model, sections: list[str], folder: Path) -> None:
    versions = ", ".join(f"{name} {number}" for name, number in document["versions"].items())
    blocks = [
        f"# {model.name} ({model.parameters / 1e6:.1f}M parameters) on a slow link",
        f"`{document['command']}` on {document['hardware']}; {versions}.",
        f"In each round a contender takes a turn of {document['schedule']['turn']} steps on each link, and the first "
        "step of a turn is dropped. Times and their ratios are medians over rounds, with the quartiles in brackets.",
        *document["notes"],
        *sections,
    ]
    markdown = "\n\n".join(blocks) + "\n"
    (folder / "slow-link.json").write_text(json.dumps(document, indent=1) + "\n")
    (folder / "slow-link.md").write_text(markdown)
    print(markdown)
    print(f"Written to {folder / 'slow-link'}.*", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
