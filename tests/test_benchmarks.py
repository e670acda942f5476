"""The benchmarks run, and their verdicts follow from what they measured. Nothing here asserts a time."""

import json
import math
import os
import re
import sys
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from itertools import chain
from unittest import mock

import pytest
import torch

from benchmarks import host, slow_link, targets
from benchmarks.calls import CallCounter
from benchmarks.compare import __main__ as compare
from benchmarks.compare import heats, link, rank
from benchmarks.compare.breakdown import PARTS
from benchmarks.compare.contenders import CONTENDERS, pairings, parse_contender
from benchmarks.compare.heats import Run, Team, plan_heats
from benchmarks.compare.matmul import multiply_bf16_in_fp32
from benchmarks.compare.models import find_model
from benchmarks.compare.results import AT_LOSS, PEAK, SPEED, Series, Target, judge
from benchmarks.workload import TINY, W
from tests import ranks

pytestmark = pytest.mark.slow

TARGETS = [
    Target("stage2", measure, ("ddp", "zero2"), limit)
    for measure, limit in ((SPEED, 1.2), (AT_LOSS, 1.02), (PEAK, 1.05))
]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


def run_command(command, folder, *arguments):
    """In this process, whose ranks are forked from the suite's server, and so import nothing anew."""
    with mock.patch.object(command, "preload"):
        command.main([f"--out={folder}", *arguments])


def series_of(**runs):
    return Series(1, [CONTENDERS[name] for name in runs], heats=[runs], live=dict(runs))


def run_of(seconds=(1.0,), at_loss=50, peak=100, loss=5.0):
    return Run(
        setup_peak=1, training_peak=peak, at_loss=at_loss, seconds=list(seconds), losses=[[6.0, 6.0], [5.0, loss]]
    )


def test_workload():
    with torch.device("meta"):
        assert round(sum(parameter.numel() for parameter in W.build().parameters()) / 1e6, 1) == 48.9
    assert torch.equal(TINY.batch(0, 0), TINY.batch(0, 0))
    assert len({tuple(TINY.batch(rank, index).flatten().tolist()) for rank in (0, 1) for index in (0, 1)}) == 4


@on_linux
def test_a_tiny_comparison(tmp_path):
    names = ["floor", "ddp", "fsdp2-reshard", "zero2", "stage2", "stage3", "stage2-ema", "trainer"]
    options = ["--model=tiny", "--device=cpu", "--accumulate=2", "--rounds=2", "--no-live", "--profile"]
    with mock.patch.object(heats, "_PROFILED_STEPS", 1):
        run_command(compare, tmp_path, *options, "--contenders", *names)
    if not find_spec("deepspeed"):
        assert "ZeRO-2 is left out" in (tmp_path / "compare-tiny.md").read_text()
        names.remove("zero2")

    (series,) = json.loads((tmp_path / "compare-tiny.json").read_text())["series"]
    (runs,) = series["heats"]
    assert list(runs) == names
    expected = torch.tensor(runs["ddp"]["losses"])
    assert expected.shape == (1 + 2 * 2, 2)
    for name in names[1:]:
        torch.testing.assert_close(torch.tensor(runs[name]["losses"]), expected, rtol=2**-9, atol=0)
    assert not torch.allclose(torch.tensor(runs["floor"]["losses"]), expected, rtol=2**-9, atol=0)
    assert all(runs["stage2"]["breakdown"]["parts"][part] > 0 for part in PARTS)
    assert (tmp_path / "compare-tiny.png").read_bytes().startswith(b"\x89PNG")


@on_linux
def test_memory_alone(tmp_path):
    names = ["trainer-fsdp2-reshard", "stage3-int8"]
    run_command(
        compare, tmp_path, "--model=tiny", "--device=cpu", "--accumulate=1", "--no-timing", "--contenders", *names
    )
    document = json.loads((tmp_path / "compare-tiny.json").read_text())
    (series,) = document["series"]
    assert not series["heats"] and not series["disagreeing"] and list(series["live"]) == names
    parameters = document["model"]["parameters"]
    for run in series["live"].values():
        assert run["at_loss"] > 3 * parameters  # half of the masters and of the smallest moments
        assert f"| {run['at_loss'] / parameters:.2f} |" in (tmp_path / "compare-tiny.md").read_text()


@on_linux
def test_untimed_contenders_join_the_report_with_their_bytes(tmp_path):
    options = ["--model=tiny", "--device=cpu", "--accumulate=1", "--rounds=1", "--turn=3"]
    run_command(compare, tmp_path, *options, "--contenders", "floor", "stage2", "--untimed", "ddp")
    (series,) = json.loads((tmp_path / "compare-tiny.json").read_text())["series"]
    assert list(*series["heats"]) == ["floor", "stage2"] and list(series["live"]) == ["floor", "stage2", "ddp"]
    assert "within 1% of DDP" in (tmp_path / "compare-tiny.md").read_text() and not series["disagreeing"]
    assert (tmp_path / "compare-tiny.png").exists()


def bytes_at_the_loss():
    pipe, size = mock.Mock(), 2**23
    pipe.recv.return_value = rank.Turn(2)
    job = rank.Job(find_model("tiny", None, None), "cpu", ranks=1, accumulate=1, fp32_matmul=False, live=True)
    harness = rank.Rank(job, 0, pipe)
    harness.pause()
    for count in (3, 2):
        # One mapped block, and as much again in blocks so small that they come from an arena.
        held = [torch.ones(count * size // 2, dtype=torch.uint8)]
        held += [torch.ones(2**16, dtype=torch.uint8) for _ in range(count * size // 2**17)]
        harness.record(torch.tensor(1.0))
        held.clear()
        torch.ones(8 * size, dtype=torch.uint8)
        harness.pause()
    (reply,) = pipe.send.call_args.args
    assert reply.at_loss == pytest.approx(2 * size, rel=0.05)
    assert 8 * size * 0.9 < reply.peak < 12 * size


@on_linux
def test_bytes_at_the_loss_leave_out_the_first_step_and_what_backward_adds():
    ranks.run(1, bytes_at_the_loss, backend=None, fresh=True)  # it changes malloc's settings for good


@on_linux
def test_the_host_benchmark(tmp_path):
    names = ["stage2-fused", "stage2", "trainer"]
    run_command(host, tmp_path, "--warmup=1", "--rounds=1", "--turn=2", "--contenders", *names)
    document = json.loads((tmp_path / "host.json").read_text())
    found = document["contenders"]
    assert list(found) == ["ddp", "trainer-ddp", *names]
    for name, against in zip(names, ["ddp", "ddp", "trainer-ddp"], strict=True):
        assert found[name]["time_ratio"]["median"] == found[name]["seconds"][0] / found[against]["seconds"][0]
        assert found[name]["losses"] == pytest.approx(found["ddp"]["losses"], rel=2**-9)
        assert f"| {found[name]['calls']:,} |" in (tmp_path / "host.md").read_text()
    assert found["stage2-fused"]["calls"] != found["stage2"]["calls"] < found["stage2"]["calls_on_two_ranks"]
    assert f"Python calls per step | {found['stage2']['calls_on_two_ranks']:,} | 1 |" in targets.summary([tmp_path])


@on_linux
def test_the_slow_link(tmp_path):
    """Each turn's rate is read back from the kernel, with the bytes that went through the throttle."""
    turns, links, time_turn, private_link = [], [], Team.time, link.private_link
    try:
        with private_link():
            pass
    except link.NoLink as error:
        pytest.skip(f"no throttled network namespace can be made here: {error}")

    @contextmanager
    def kept_link():
        with private_link() as made:
            links.append(made)
            yield made

    def time_and_look(team, steps, slow=False):
        time_turn(team, steps, slow)
        if team.contender.name != "floor":
            spaces = {os.readlink(f"/proc/{pid}/ns/net") for pid in (links[0].holder, *(p.pid for p in team.processes))}
            assert len(spaces) == 1 and os.readlink("/proc/self/ns/net") not in spaces
            turns.append((slow, links[0].run("tc -s qdisc show dev lo")))

    with mock.patch.object(slow_link, "private_link", kept_link), mock.patch.object(Team, "time", time_and_look):
        options = ["--model=tiny", "--ranks=2", "--rounds=2", "--turn=2", "--warmup=1"]
        run_command(slow_link, tmp_path, *options, "--contenders", "stage2")
    assert [slow for slow, _ in turns] == [False, True, True, False]
    assert all(("tbf" in shown) == slow for slow, shown in turns)
    assert int(re.search(r"Sent (\d+)", turns[1][1])[1]) > slow_link.stage_2_bytes(find_model("tiny", None, None), 2)
    (series,) = json.loads((tmp_path / "slow-link.json").read_text())["series"]
    number, unit = re.search(r"rate (\d+)([KMG]?)bit", turns[1][1]).groups()
    unit = 1000 ** ["", "K", "M", "G"].index(unit)
    assert int(number) * unit == pytest.approx(8 * series["bytes_per_second"], abs=unit + 8)
    assert len(series["contenders"]["stage2"]["slow_seconds"]) == 2


@on_linux
@pytest.mark.parametrize("script", ["echo Operation not permitted; exit 1", "exec /bin/sh"])
def test_without_a_namespace_the_slow_link_says_so_and_throttles_nothing(tmp_path, monkeypatch, capsys, script):
    for name, text in {"unshare": script, "ip": f"echo >{tmp_path}/ran", "tc": f"echo >{tmp_path}/ran"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    run_command(slow_link, tmp_path, "--model=tiny")
    assert re.search("Workload L was not measured.*(not permitted|no network namespace)", capsys.readouterr().out)
    assert not (tmp_path / "ran").exists()


def test_the_cost_of_the_slow_link_is_taken_within_rounds():
    run = replace(run_of([1.0, 2.0, 4.0]), slow_seconds=[3.0, 2.1, 4.2])
    series = series_of(ddp=run_of(), stage2=run)
    for limit, outcome in ((1.1, "met"), (1.04, "missed")):
        found = slow_link.figures(series, CONTENDERS["stage2"], limit)
        assert (found["slow_over_fast"]["median"], found["outcome"]) == (1.05, outcome)


@on_linux
def test_a_turn_is_timed_from_the_end_of_its_first_step():
    """On a clock that only the steps move, and the first of them by far the most."""
    pipe, clock = mock.Mock(), mock.Mock()
    pipe.recv.return_value = rank.Turn(3)
    job = rank.Job(find_model("tiny", None, None), "cpu", ranks=1, accumulate=1, fp32_matmul=False)
    with mock.patch.object(rank, "time", clock):
        harness = rank.Rank(job, 0, pipe)
        for now in (0.0, 100.0, 102.0, 106.0):
            clock.monotonic.return_value = now
            harness.pause()
            harness.record(torch.tensor(now))
    _, (reply,) = (call.args for call in pipe.send.call_args_list)
    team = Team(CONTENDERS["ddp"], None)
    team.run = Run(setup_peak=0)
    with mock.patch.object(team, "_turn", return_value=[reply]):
        team.time(3)
    assert team.run.seconds == [3] and team.run.losses == [[0], [100], [102]]


def test_a_turn_of_one_step_is_refused(capsys):
    with pytest.raises(SystemExit):
        host.main(["--turn=1"])
    assert "its first is dropped" in capsys.readouterr().err


def test_python_calls_are_counted_and_calls_into_c_are_not():
    def absolute(number):
        return abs(number)

    counter = CallCounter()
    for number in range(7):
        absolute(number)
    assert counter.finish() == 7
    assert sys.getprofile() is None and torch.autograd.is_multithreading_enabled()


def bf16_products():
    torch.manual_seed(0)
    # Small integers make every sum exact in fp32, so there is one right answer. The sizes leave partial tiles.
    x, weight, bias = (torch.randint(-4, 5, shape).bfloat16() for shape in ((770, 780), (800, 780), (800,)))
    multiply_bf16_in_fp32()
    exact = x.double() @ weight.double().T
    assert torch.equal(x @ weight.T, exact.bfloat16())
    assert torch.equal(weight @ x.T.contiguous(), exact.T.bfloat16())
    assert torch.equal(torch.nn.functional.linear(x, weight, bias), (exact + bias).bfloat16())
    assert torch.equal(torch.addmm(bias, x, weight.T, beta=2, alpha=3), (3 * exact + 2 * bias).bfloat16())
    assert torch.equal(exact, torch.einsum("ik,jk->ij", x.double(), weight.double()))


def test_the_shared_product_rounds_once():
    ranks.run(1, bf16_products, backend=None, fresh=True)  # it replaces torch's product for good


def test_speed_is_the_median_of_ratios_within_rounds():
    series = series_of(ddp=run_of([2, 3, 40]), stage2=run_of([1, 10, 20]))
    assert series.time_ratio("ddp", "stage2").median == 2


@pytest.mark.parametrize(
    ("ours", "outcomes"),
    [
        (run_of([1.0], at_loss=51, peak=105), ["met", "met", "met"]),
        (run_of([1.1]), ["missed", "met", "met"]),
        (run_of(at_loss=52), ["met", "missed", "met"]),
        (run_of(peak=106), ["met", "met", "missed"]),
        (run_of(loss=5.1), ["missed: losses disagree"] * 3),
        (run_of(loss=math.nan), ["missed: losses disagree"] * 3),
    ],
)
def test_a_target_is_held_against_the_best_peer_in_its_respect(ours, outcomes):
    series = series_of(ddp=run_of([1.25], at_loss=50, peak=200), zero2=run_of([2.0], at_loss=90), stage2=ours)
    verdicts = [judge(target, series) for target in TARGETS]
    assert [verdict.outcome for verdict in verdicts] == outcomes
    assert [verdict.hardest for verdict in verdicts] == ["ddp", "ddp", "zero2"]


def test_the_summary_gives_the_median_of_several_runs(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    for folder, seconds in zip(folders, (1.0, 1.6, 1.9), strict=True):
        verdict = judge(TARGETS[0], series_of(ddp=run_of([2.0]), zero2=run_of([3.0]), stage2=run_of([seconds])))
        folder.mkdir()
        (folder / "compare-W.json").write_text(json.dumps({"targets": [asdict(verdict)]}))
    assert targets.summary(folders).endswith("speed over that of DDP or ZeRO-2 | 1.25 | 3 | at least 1.20 | met |")
    assert targets.summary(folders[2:]).endswith("| 1.05 | 1 | at least 1.20 | missed |")


def test_a_target_is_not_met_without_all_its_peers():
    series = series_of(ddp=run_of([2.0]), stage2=run_of())
    assert {judge(target, series).outcome for target in TARGETS} == {"open: ZeRO-2 not measured"}


@pytest.mark.parametrize("room", [3, 5, 9, 20])
def test_compared_pairs_share_a_heat_that_fits(room):
    contenders = [*CONTENDERS.values(), parse_contender("stage2:overlap=False")]
    planned = plan_heats(contenders, lambda heat: len(heat) <= room)
    assert all(len(heat) <= room and CONTENDERS["floor"] in heat for heat in planned)
    assert all(contender in chain(*planned) for contender in contenders)
    assert all(any(one in heat and other in heat for heat in planned) for one, other in pairings(contenders))


def test_too_little_memory_is_refused():
    with pytest.raises(ValueError, match="not enough free memory for floor and ddp and stage2"):
        plan_heats(list(CONTENDERS.values()), lambda heat: len(heat) <= 2)


def test_variants():
    settings = parse_contender("stage2:bucket_size=1024,reduce_dtype=bf16").settings
    assert settings == {"stage": 2, "bucket_size": 1024, "reduce_dtype": "bf16"}
    with pytest.raises(ValueError, match="Choose from floor, ddp"):
        parse_contender("stage4")
    with pytest.raises(ValueError, match="key=value"):
        parse_contender("stage2:overlap")
