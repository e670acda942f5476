"""Measures what a step costs the host, on workload H, and writes a table and JSON.

H is a deep GPT with next to no arithmetic, on one CPU rank. It stands for a GPU step that is bound by Python.
"""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.compare.command import LOSSES_DISAGREE, hardware, positive, running_ranks, turn_length, version
from benchmarks.compare.contenders import CONTENDERS, FLOOR, Contender, parse_contender
from benchmarks.compare.heats import Run, Schedule, preload, run_heat
from benchmarks.compare.models import Model, find_model
from benchmarks.compare.rank import Job
from benchmarks.compare.report import loss_agreement, spread_text, table
from benchmarks.compare.results import Series, Spread

# As in a large model, there are many buckets, and at stage 3 only the biases and norms are kept whole.
BUCKETS, PERSIST_BELOW = 12, 200
TIME_TARGETS = {"stage1": 0.9, "stage2": 0.9, "trainer": 0.9, "stage3": 1.25}  # over DDP's
# On two ranks, since one alone needs no rounds and sends nothing.
CALL_TARGETS = {"stage2": 2200, "stage3": 3600}
_UNTIL_REPLAYED = Schedule(warmup=4, rounds=0, turn=3)


def contenders_for(model: Model) -> dict[str, Contender]:
    def ours(base: str, suffix: str = "", label: str = "", **settings: Any) -> Contender:
        original = CONTENDERS[base]
        settings = {**original.settings, "bucket_size": model.parameters // BUCKETS, **settings}
        return replace(original, name=base + suffix, label=original.label + label, settings=settings)

    contenders = (
        CONTENDERS[FLOOR],
        CONTENDERS["ddp"],
        ours("stage1"),
        ours("stage2"),
        ours("stage2", "-fused", ", every layer fused", fuse_grad_accumulation=True),
        ours("stage2", "-unfused", ", no layer fused", fuse_grad_accumulation=False),
        ours("stage3", persist_below=PERSIST_BELOW),
        CONTENDERS["fsdp2-reshard"],
        CONTENDERS["trainer-ddp"],
        ours("trainer"),
    )
    return {contender.name: contender for contender in contenders}


def baseline(contender: Contender) -> str:
    """DDP in the same kind of loop."""
    return "trainer-ddp" if contender.base.startswith("trainer") else "ddp"


def _choose(names: list[str] | None, known: dict[str, Contender]) -> list[Contender]:
    if names is None:
        return list(known.values())
    baselines = [baseline(parse_contender(name, known)) for name in names]
    return [parse_contender(name, known) for name in dict.fromkeys([*baselines, *names])]


def _parser(names: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    add = parser.add_argument
    add(
        "--contenders",
        nargs="+",
        metavar="NAME",
        help=f"any of {', '.join(names)}, beside their DDP; NAME:key=value,key=value changes its settings",
    )
    add("--rounds", type=positive, default=12, help="timed turns of each contender (12)")
    add("--turn", type=turn_length, default=5, help="steps in a turn, the first untimed (5)")
    add("--warmup", type=positive, default=3, help="steps before the first turn (3)")
    add("--out", type=Path, default=Path("reports"), help="folder for the results (reports)")
    return parser


def _figures(series: Series, contender: Contender, on_two_ranks: dict[str, Run]) -> dict[str, Any]:
    (run,) = series.runs(contender.name)
    return {
        "label": contender.label,
        "settings": contender.settings,
        "step_seconds": asdict(series.seconds(contender.name)),
        "against": baseline(contender),
        "time_ratio": asdict(series.time_ratio(contender.name, baseline(contender))),
        "time_target": TIME_TARGETS.get(contender.name),
        "calls": run.calls,
        "calls_on_two_ranks": on_two_ranks[contender.name].calls if contender.name in on_two_ranks else None,
        "calls_target": CALL_TARGETS.get(contender.name),
        "loss_gap": series.loss_gap(contender.name),
        "seconds": run.seconds,
        "losses": [loss for (loss,) in run.losses],
    }


def _markdown(document: dict[str, Any], series: Series) -> str:
    rows = [
        [
            figures["label"],
            spread_text(Spread(**figures["step_seconds"]), scale=1000, form=".1f"),
            spread_text(Spread(**figures["time_ratio"])),
            f"{figures['calls']:,}",
            f"{figures['calls_on_two_ranks']:,}" if figures["calls_on_two_ranks"] else "",
            f"{figures['loss_gap']:.2%}",
        ]
        for figures in document["contenders"].values()
    ]
    versions = ", ".join(f"{name} {number}" for name, number in document["versions"].items())
    blocks = [
        f"# H ({document['parameters']:,} parameters) on 1 CPU rank",
        f"`{document['command']}` on {document['hardware']}; {versions}.",
        f"Time is the main thread's CPU time, in turns of {document['schedule']['turn']} steps whose first is dropped. "
        "Times and their ratios are medians over rounds, with the quartiles in brackets. "
        'A Trainer is compared with a Trainer that has `strategy="ddp"`.',
        table(["Contender", "Step, ms", "Time over DDP's", "Python calls per step", "On two ranks", "Loss gap"], rows),
        loss_agreement(series),
    ]
    return "\n\n".join(blocks) + "\n"


def main(arguments: list[str]) -> None:
    model = find_model("H", None, None)
    known = contenders_for(model)
    parser = _parser(list(known))
    options = parser.parse_args(arguments)
    if sys.platform != "linux":
        parser.error("This benchmark reads /proc, so it needs Linux.")
    try:
        series = Series(1, _choose(options.contenders, known))
        options.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    # The shared fp32 product is written in Python, so it would add to the very cost that is measured here.
    job = Job(model, "cpu", ranks=1, accumulate=1, fp32_matmul=False, host_time=True)
    schedule = Schedule(options.warmup, options.rounds, options.turn)
    preload([])
    with running_ranks():
        series.heats.append(run_heat(series.contenders, job, schedule, count_calls=True))
        counted = [contender for contender in series.contenders if contender.name in CALL_TARGETS]
        on_two_ranks = run_heat(counted, replace(job, ranks=2), _UNTIL_REPLAYED, count_calls=True)

    document = {
        "command": shlex.join(["python", "-m", "benchmarks.host", *arguments]),
        "parameters": model.parameters,
        "hardware": hardware("cpu"),
        "versions": {name: version(name) for name in ("torch", "lightning", "lightning_shard")},
        "schedule": asdict(schedule),
        "disagreeing": series.disagreeing(),
        "contenders": {one.name: _figures(series, one, on_two_ranks) for one in series.contenders},
    }
    markdown = _markdown(document, series)
    (options.out / "host.json").write_text(json.dumps(document, indent=1) + "\n")
    (options.out / "host.md").write_text(markdown)
    print(markdown)
    print(f"Written to {options.out / 'host'}.*", file=sys.stderr)
    if series.disagreeing():
        sys.exit(LOSSES_DISAGREE)


if __name__ == "__main__":
    main(sys.argv[1:])
