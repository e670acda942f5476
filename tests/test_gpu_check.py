"""The GPU check runs here on the simulated device, so that it works on the day that someone has a GPU."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback

from benchmarks import gpu_check
from benchmarks.gpu_checks import (
    features,
    gpt,
    groups,
    kernel_tests,
    llama,
    parity,
    planned_peaks,
    recipes,
    report,
    run,
    training,
    uneven,
)
from benchmarks.gpu_checks.isolation import Job, row_of
from benchmarks.gpu_checks.parts import Part, all_parts
from lightning_shard import GroupShardedStrategy
from tests import ranks

CPU = torch.device("cpu")
SIMULATED = [sys.executable, "-m", "tests.simulated_device"]
# Runs the script from another folder, and then collects the tests that it would run on a GPU, without the packages that
# it promises not to need. The ranks are forked from this interpreter, so they lack them too.
WITHOUT_PACKAGES = """
import multiprocessing, os, runpy, sys
from importlib.metadata import Distribution
from unittest import mock

hidden = "transformers peft jsonargparse hypothesis matplotlib pandas scipy".split()
sys.modules.update(dict.fromkeys(hidden))
# torchmetrics and Lightning decide what to import from the installed metadata, so that is hidden too.
find = Distribution.from_name
Distribution.from_name = lambda name: find(f"absent-{name}" if name in hidden else name)

os.chdir(os.path.dirname(sys.argv.pop(0)))
try:
    with mock.patch.object(multiprocessing, "get_context", return_value=multiprocessing.get_context("fork")):
        runpy.run_path(sys.argv[0], run_name="__main__")
except SystemExit as stop:
    import pytest
    from benchmarks.gpu_checks import kernel_tests

    os.chdir(kernel_tests.ROOT)
    sys.exit(stop.code or pytest.main(["--collect-only", *kernel_tests.PYTEST_OPTIONS, *kernel_tests.files()]))
"""


def run_script(*command, limit=280):
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=gpu_check.ROOT, env=environment, capture_output=True, text=True, timeout=limit)
    assert done.returncode == 0, done.stdout + done.stderr


def read_report(folder):
    return json.loads((folder / "gpu-check.json").read_text()), (folder / "gpu-check.md").read_text()


def assert_compared(rows):
    """An error of zero would mean that a run was compared with itself."""
    assert rows
    for row in rows:
        assert "error" not in row, row["error"]
        assert 0 < row["update_error"] < 0.03, row


def assert_a_fair_table(rows):
    """The first is DDP's. All start from one model, learn, and round differently; sharding saves memory."""
    ddp, *sharded = rows
    first, last = map(float, ddp["loss"].split(" to "))
    assert last < first - 0.5
    assert sharded
    for row in sharded:
        assert "error" not in row, row["error"]
        assert 0 < row["loss_gap"] < 0.01
        assert row["beside_DDP"] == pytest.approx(row["tokens_a_second"] / ddp["tokens_a_second"], rel=0.1)
        assert row["peak_GiB"] < 0.8 * ddp["peak_GiB"]


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    no_gpu = mock.patch.object(torch.cuda, "device_count", return_value=0)
    with no_gpu, pytest.raises(SystemExit, match="needs a CUDA GPU"):
        gpu_check.main([f"--out={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--parts", "failures"], "choose --parts from"),
        (["--ranks=2"], "leave out"),
        (["--micro-batches=0"], "1 or more"),
    ],
)
def test_what_torchruns_ranks_cannot_do_is_refused(arguments, message, capsys, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(SystemExit):
        gpu_check.main(["--cpu", *arguments])
    assert message in capsys.readouterr().err


def test_the_script_on_one_simulated_gpu_without_optional_packages(tmp_path):
    """Its four tensor-parallel ranks have to share it."""
    ranks.need_simulated_device()
    (tmp_path / "driver.py").write_text(WITHOUT_PACKAGES)
    arguments = [gpu_check.__file__, "--out=out", "--parts", "tensor-parallel", "kernel-times"]
    run_script(*SIMULATED, "--devices=1", tmp_path / "driver.py", *arguments)
    document, markdown = read_report(tmp_path / "out")
    assert document["passed"] and document["environment"]["GPUs"] == "1 x simulated"
    assert "This run used no GPU" in markdown
    assert_compared(document["sections"]["Tensor parallelism"])
    assert all(row["ms"] > 0 and "target" not in row for row in document["sections"]["Kernel times"])


def chosen_rows(*choices):
    """Each choice is a part's checks, and the end of one's name."""
    device = torch.device("cuda", int(os.environ["RANK"]))
    torch.cuda.set_device(device)
    rows = []
    for checks, ending in choices:
        name, check = next(each for each in checks(device) if each[0].endswith(ending))
        rows.append({"name": name, **row_of(check)})
    return rows


@pytest.mark.slow
def test_a_check_of_each_part_that_compares_weights():
    choices = [
        (groups.checks, "stage 3, bf16 wire"),  # the first, so that Lightning makes the group
        (parity.checks, "gradients travel in fp32"),
        (features.models, "late rank, stage 3, bf16"),
        (features.checkpoints, "saved at stage 3 and resumed at stage 1"),
        (uneven.checks, "validation batches, stage 3"),
        (recipes.checks, "Fabric, stage 3"),
    ]
    rows, _ = ranks.run_simulated(2, chosen_rows, *choices, backend=None)
    assert_compared(rows)
    assert rows[1]["reads_in_passes"] == 0


@pytest.mark.slow
def test_a_check_of_each_part_that_measures():
    choices = [(planned_peaks.checks, "stage 3"), (gpt.steps, "stage 2"), (gpt.ratios, "FSDP2, resharding")]
    (peak, step, ratio), _ = ranks.run_simulated(2, chosen_rows, *choices)
    assert not any("error" in row for row in (peak, step, ratio))
    assert peak["planned_MiB"] == pytest.approx(peak["measured_MiB"], rel=0.02)
    assert step["Python_calls"] > 100
    assert ratio["speed"] == pytest.approx(ratio["peer_ms"] / ratio["ms"])


def ddp_and_stage_3():
    device = torch.device("cuda", dist.get_rank())
    return [{"name": name, **check()} for name, check in llama.checks(device) if name.endswith(("DDP", "stage 3"))]


@pytest.mark.slow
def test_the_llama_table():
    assert_a_fair_table(ranks.run_simulated(2, ddp_and_stage_3)[0])


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_whole_script_on_two_simulated_gpus(tmp_path):
    ranks.need_simulated_device()
    run_script(*SIMULATED, gpu_check.__file__, f"--out={tmp_path}", limit=1150)
    sections = read_report(tmp_path)[0]["sections"]
    assert list(sections) == [part.title for part in all_parts("cuda", 2).values()]
    rows = [row for section in sections.values() for row in section]
    assert_compared([row for row in rows if "update_error" in row])
    assert {row["left_out"] for row in rows if "left_out" in row} == {
        "there is no cuDNN here",
        "its kernels need a real GPU",
    }
    assert all(row["raised"] in ("RankFailure", "RanksDiverged") for row in sections["Failures"])
    assert_a_fair_table(sections["Llama"])


@pytest.mark.slow
def test_two_launchers_stand_for_two_nodes(tmp_path):
    ranks.need_simulated_device()
    port = ranks.free_port()

    def start(node):
        place = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        options = [f"--out={tmp_path / str(node)}", "--micro-batches=2", "--parts", "groups", "llama"]
        run_script(*SIMULATED, "--devices=1", "-m", "torch.distributed.run", *place, gpu_check.__file__, *options)

    with ThreadPoolExecutor() as pool:
        list(pool.map(start, range(2)))
    document, _ = read_report(tmp_path / "0")
    assert not (tmp_path / "1").exists()
    assert document["environment"]["nodes"] == 2
    assert_compared(document["sections"]["Process groups and replicas"])
    assert_a_fair_table(document["sections"]["Llama"])


@pytest.mark.slow
@pytest.mark.parametrize("value", [True, False])
def test_kernel_tests_are_counted_and_a_failure_is_quoted(tmp_path, value):
    (tmp_path / "test_two.py").write_text(f"def test_one(): assert 1\ndef test_two(): assert {value}, 'the cause'")
    (row,) = kernel_tests.run([str(tmp_path)], "cpu", limit=120)
    assert (row["tests"], row["passed"]) == (2, 1 + value)
    assert "error" not in row if value else "the cause" in row["error"]


def rows_with_faults():
    sound = training.batches
    parity._reference(CPU, "AdamW", "bf16")
    with mock.patch.object(parity, "MAX_NORM", 1.1 * parity.MAX_NORM):
        wrong_clip = parity._compare(parity._plain_loop, CPU, "AdamW", "bf16", 2)
    # As if gradients were not reduced. The reference reads its batches through `training`, so it is spared.
    with mock.patch.object(features, "batches", lambda device, rank: sound(device, 0)):
        one_ranks_data = features.meta_initialisation(CPU, "bf16", 2)
    with mock.patch.object(GroupShardedStrategy, "load_optimizer_state_dict"):
        lost_moments = features.resume(CPU, "bf16", 2, 2, {})
    with mock.patch.object(recipes, "EMAWeightAveraging", lambda **_: Callback()):
        no_average = recipes.average(CPU, 2, None)
    return wrong_clip, one_ranks_data, lost_moments, no_average


def test_the_checks_notice_faults():
    wrong_clip, *others = ranks.run(2, rows_with_faults)[0]
    assert "update_error" in wrong_clip["error"]
    assert all("differs" in row["error"] for row in others)


def row_with_a_race():
    def check():
        ones = torch.ones(8, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            ones.add_(1)
        torch.cuda.synchronize()
        return {"sum": ones.sum().item()}

    return row_of(check)


def test_a_race_fails_a_check_whose_numbers_are_right():
    (row,) = ranks.run_simulated(1, row_with_a_race)
    assert row["sum"] == 16 and "races with" in row["error"]


@pytest.mark.parametrize(
    ("ddp", "own", "fails"),
    [
        ([5, 4, 3], [5, 4.05, 3], False),
        ([5, 4, 3], [5, 4.2, 3], True),
        ([5, 4, 3], [5, torch.nan, 3], True),
        ([5, 5, 5], [5, 5, 5], True),  # equal, but neither has learnt
    ],
)
def test_a_loss_curve_is_held_to_how_far_ddps_fell(ddp, own, fails):
    row = llama.beside_ddp(
        llama.Measurement(30, None, torch.tensor(own)), llama.Measurement(20, None, torch.tensor(ddp))
    )
    assert ("error" in row) == fails and row["beside_DDP"] == 1.5


def test_the_llamas_have_the_published_sizes_and_fit_their_devices():
    counts = [llama.SIZES[name].parameter_count() for name in ("1B", "3B", "8B")]
    assert counts == [1_235_814_400, 3_212_749_824, 8_030_261_248]
    assert [llama.largest_that_ddp_fits(gib * 2**30) for gib in (15, 39, 79, 178)] == ["400M", "1B", "3B", "8B"]


@pytest.mark.parametrize(
    ("trained", "frozen", "fails"), [(2.01, 1.0, False), (2.1, 1.0, True), (2.0, 1.001, True), (torch.nan, 1.0, True)]
)
def test_each_tensor_is_held_to_how_far_it_moved(trained, frozen, fails):
    def weights(trained, frozen):
        return {
            "large": torch.full((1000,), 50.0),
            "trained": torch.tensor([trained]),
            "frozen": torch.tensor([frozen]),
        }

    start = {**weights(1.0, 1.0), "large": torch.zeros(1000)}
    assert ("error" in training.compare(weights(trained, frozen), weights(2.0, 1.0), start, "bf16")) == fails


def test_checks_run_side_by_side_and_timed_parts_alone(tmp_path):
    both_have_begun = threading.Barrier(2, timeout=60)

    def check(name, limit):
        both_have_begun.wait()
        return [{"name": f"{name}, first"}, {"name": f"{name}, second"}]

    def timed(limit):
        document, markdown = read_report(tmp_path)
        assert not document["passed"] and "Unfinished" in markdown  # what a killed run would leave
        return [{"name": "after", "names": [row["name"] for row in document["sections"]["Checks"]]}]

    parts = {
        "timed": Part("Timed", "", [timed], timed=True),
        "checks": Part("Checks", "", [partial(check, "a"), partial(check, "b")]),
    }
    with mock.patch.object(run, "jobs_at_once", return_value=4), mock.patch.object(ranks, "preload"):
        assert run.check_all(parts, "cpu", 2, tmp_path)
    (row,) = read_report(tmp_path)[0]["sections"]["Timed"]
    assert row["names"] == ["a, first", "b, first", "a, second", "b, second"]


def on_rank_1(action):
    if dist.get_rank() == 1:
        return action()
    return {}


def troubled_checks(device):
    yield "fine", dict
    yield "wrong on rank 1", partial(on_rank_1, lambda: {"error": "too large"})
    yield "raises on rank 1", partial(on_rank_1, lambda: 1 / 0)
    yield "crashes on rank 1", partial(on_rank_1, lambda: os._exit(1))
    yield "still runs", lambda: {"ranks": dist.get_world_size()}
    yield "cannot run", report.left_out("no reason")


def test_a_failure_on_any_rank_is_named_and_spares_the_other_checks(tmp_path):
    rows = Job(troubled_checks, "cpu", 2).run(limit=200)
    assert [row["name"] for row in rows] == [name for name, _ in troubled_checks(CPU)]
    assert ["error" in row for row in rows] == [False, True, True, True, False, False]
    report.Report(tmp_path, {"ranks": 2}, [], {"Checks": "A note."}).update("Checks", rows)
    _, markdown = read_report(tmp_path)
    assert "GPU check: FAILED" in markdown and "ZeroDivisionError" in markdown
    assert "| still runs | 2 | passed |" in markdown and "| cannot run | - | left out: no reason |" in markdown


def hang():
    time.sleep(1000)


def hanging_checks(device):
    yield "hangs", hang
    raise RuntimeError("no more checks")


def test_a_hang_shows_its_stack_and_a_part_that_cannot_go_on_says_so():
    hung, stopped = Job(hanging_checks, "cpu", 1, check_limit=0.5).run(limit=200)
    assert hung["name"] == "hangs" and "in hang" in hung["error"]
    assert stopped["name"] == "Stopped early" and "no more checks" in stopped["error"]
