"""Measures step time and memory beside DDP, FSDP2 and DeepSpeed, and writes a table, JSON and a chart."""

from __future__ import annotations

import argparse
import json
import os
import platform
import shlex
import signal
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from benchmarks.compare.contenders import CONTENDERS, FLOOR, Contender, parse_contender
from benchmarks.compare.heats import ContenderFailed, plan_heats, preload, run_heat, run_live
from benchmarks.compare.models import PRESETS, Model, find_model
from benchmarks.compare.rank import Job
from benchmarks.compare.report import Report
from benchmarks.compare.results import Series
from lightning_shard.kernels.linear_grad import cpu_multiplies

# Without --contenders, who runs is cut to keep a run on two cores within minutes.
_ACCUMULATING = (FLOOR, "ddp", "fsdp2", "fsdp2-no-sync", "zero1", "zero2", "stage1", "stage2")
_PRETRAINED = (FLOOR, "ddp", "fsdp2-reshard", "stage2", "stage3")
_BYTES_A_PROCESS = {"cpu": 2**27, "cuda": 2**30}
_FP32_MATMUL = "Every contender, the floor too, multiplies its bf16 matrices in fp32 and rounds the result."
_STOCK_MATMUL = "The times mostly show torch's slow bf16 product, which our fused linear layer avoids."


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--model", default="W", help="W (the default), tiny, smollm2, or a Hugging Face causal model or its folder")
    add(
        "--contenders",
        nargs="+",
        metavar="NAME",
        help=f"'all', or any of {', '.join(CONTENDERS)}; NAME:key=value,key=value changes its settings",
    )
    add("--accumulate", nargs="+", type=_positive, metavar="N", help="micro-batches a step (1 and 4; pretrained: 1)")
    add("--rounds", type=_positive, help="timed steps of each contender (5; accumulating or pretrained: 3; GPUs: 30)")
    add("--warmup", type=_positive, help="steps before the timed ones (2; accumulating: 1)")
    add("--no-live", dest="live", action="store_false", help="leave out the second pass, which measures live bytes")
    add("--profile", action="store_true", help="break our step down into its parts, and write traces (CPU)")
    add("--stock-matmul", action="store_true", help="keep torch's slow product on a CPU without bf16 instructions")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--ranks", type=_positive, help="processes of each contender (2; on GPUs, one for each)")
    add("--batch-size", type=_positive, help="sequences in a rank's micro-batch (2)")
    add("--length", type=_positive, help="tokens in a sequence (128)")
    add("--memory", type=_positive, metavar="GIB", help="memory for all ranks that are alive at once (what is free)")
    add("--out", type=Path, default=Path("reports"), help="folder for the results (reports)")
    return parser


def _choose(names: list[str] | None, model: Model, accumulate: int) -> list[Contender]:
    if names is None and model.name not in PRESETS:
        names = list(_PRETRAINED)
    elif names is None and accumulate > 1:
        names = list(_ACCUMULATING)
    elif names in (None, ["all"]):
        names = [name for name in CONTENDERS if accumulate > 1 or name != "fsdp2-no-sync"]
    return [parse_contender(name) for name in dict.fromkeys(names)]


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return f"{len(os.sched_getaffinity(0))} cores of {names[0].partition(': ')[2] if names else platform.machine()}"


def _plan(options: argparse.Namespace) -> tuple[Report, list[list[list[Contender]]]]:
    """An empty report, and the heats of each of its series. Raises before anything runs if the options are wrong."""
    device, gpus = options.device, torch.cuda.device_count()
    ranks = options.ranks or (max(gpus, 1) if device == "cuda" else 2)
    if sys.platform != "linux":
        raise ValueError("This benchmark reads /proc, so it needs Linux.")
    if device == "cuda" and ranks > gpus:
        raise ValueError(f"Each rank needs a GPU: {ranks} asked for, {gpus} found. Lower --ranks or use --device cpu.")
    if device == "cuda" and options.profile:
        raise ValueError("--profile times the host, which on a GPU only launches kernels. Use it with --device cpu.")
    model = find_model(options.model, options.batch_size, options.length)
    free = torch.cuda.mem_get_info()[0] * ranks if device == "cuda" else psutil.virtual_memory().available
    budget = options.memory * 2**30 if options.memory else 0.95 * free

    def fits(heat: list[Contender]) -> bool:
        return ranks * sum(one.room * model.parameters + _BYTES_A_PROCESS[device] for one in heat) <= budget

    series, absent = [], {}
    for accumulate in dict.fromkeys(options.accumulate or ((1, 4) if model.name in PRESETS else (1,))):
        chosen = _choose(options.contenders, model, accumulate)
        absent |= {one.label: one.needs for one in chosen if one.needs and not find_spec(one.needs)}
        series.append(Series(accumulate, [one for one in chosen if one.label not in absent]))
    notes = [f"{label} is left out: {package} is not installed." for label, package in absent.items()]
    if not all(each.contenders for each in series):
        raise ValueError(" ".join(notes))
    slow_bf16 = device == "cpu" and not cpu_multiplies(torch.bfloat16)
    fp32_matmul = slow_bf16 and not options.stock_matmul
    if slow_bf16:
        notes.append(f"This CPU has no bf16 instructions. {_FP32_MATMUL if fp32_matmul else _STOCK_MATMUL}")
    packages = ["torch", "lightning", "lightning_shard", *(["transformers"] if model.folder else [])]
    packages += [one.needs for each in series for one in each.contenders if one.needs]
    versions = {name: _version(name) for name in packages}
    command = shlex.join(["python", "-m", "benchmarks.compare", *sys.argv[1:]])
    report = Report(command, model, device, ranks, fp32_matmul, _hardware(device), versions, notes, series)
    return report, [plan_heats(each.contenders, fits) for each in series]


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "from source"


def _measure(report: Report, plans: list[list[list[Contender]]], options: argparse.Namespace) -> None:
    started = time.monotonic()

    def say(text: str) -> None:
        print(f"{time.monotonic() - started:4.0f} s  {text}", file=sys.stderr)

    preload(["transformers.modeling_utils", "transformers.models.llama.modeling_llama"] if report.model.folder else [])
    for series, heats in zip(report.series, plans, strict=True):
        job = Job(report.model, report.device, report.ranks, series.accumulate, report.fp32_matmul)
        slow = series.accumulate > 1 or report.model.folder
        rounds = options.rounds or (30 if report.device == "cuda" else 3 if slow else 5)
        warmup = options.warmup or (2 if series.accumulate == 1 else 1)
        for heat in heats:
            say(f"Accumulating {series.accumulate}, timing {', '.join(contender.name for contender in heat)}")
            series.heats.append(run_heat(heat, job, warmup, rounds, options.out.resolve() if options.profile else None))
        if options.live:
            say(f"Accumulating {series.accumulate}, live bytes")
            series.live = {contender.name: run_live(contender, job) for contender in series.contenders}
    say("Done")


def _write(report: Report, folder: Path) -> None:
    stem = f"compare-{Path(report.model.name).name}"
    chart = folder / f"{stem}.png"
    chart.unlink(missing_ok=True)
    has_floor = all(series.runs(FLOOR) for series in report.series)
    can_draw = has_floor and find_spec("matplotlib")
    if not can_draw:
        report.notes.append("There is no chart: it needs matplotlib, and the floor among the contenders.")
    (folder / f"{stem}.json").write_text(json.dumps(report.as_json(), indent=1) + "\n")
    (folder / f"{stem}.md").write_text(report.as_markdown())
    print(report.as_markdown())
    if can_draw:
        from benchmarks.compare.chart import draw

        draw(report, chart)
    print(f"Written to {folder / stem}.*", file=sys.stderr)


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    try:
        report, plans = _plan(options)
        options.out.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    # Stopped ranks cannot notice that this process has gone, so it must live to end them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        _measure(report, plans, options)
    except ContenderFailed as error:
        sys.exit(str(error))
    _write(report, options.out)
    if any(series.disagreeing() for series in report.series):
        sys.exit("Losses disagree, so the contenders did not do the same work.")


if __name__ == "__main__":
    main()
