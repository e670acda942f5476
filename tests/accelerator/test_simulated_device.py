"""The simulated device objects to each kind of fault, and not to the correct form of the same code."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests import ranks
from tests.simulated_device import build
from tests.simulated_device.checker import checker


def read_on_another_stream(careful):
    values = torch.ones(4, device="cuda")
    side = torch.Stream("cuda")
    if careful:
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        values.sum()


def reuse_freed_memory(careful):
    values = torch.ones(4, device="cuda")
    side = torch.Stream("cuda")
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        values.sum()
    if careful:
        values.record_stream(side)
    del values
    torch.zeros(4, device="cuda")


def read_a_download(careful):
    on_host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    if careful:
        torch.accelerator.synchronize()
    on_host.sum()


def read_a_sum(careful):
    values = torch.ones(4, device="cuda")
    work = dist.all_reduce(values, async_op=True)
    if careful:
        work.wait()
    values.sum()


def read_released_storage(careful):
    values = torch.ones(4, device="cuda")
    values.untyped_storage().resize_(16 if careful else 0)
    values.sum()


def send_from_the_host(careful):
    dist.all_gather_single(torch.empty(2, device="cuda"), torch.ones(1, device="cuda" if careful else "cpu"))


def send_nan(careful):
    with mock.patch.dict(os.environ, TORCH_NCCL_NAN_CHECK="1"):
        dist.all_reduce((torch.zeros if careful else torch.empty)(4, device="cuda"))


def pair_other_kinds(careful):
    values = torch.ones(4, device="cuda")
    if careful or dist.get_rank() == 0:
        dist.all_reduce(values)
    else:
        dist.broadcast(values, 0)


def pair_other_sizes(careful):
    dist.all_reduce(torch.ones(4 if careful else 4 + dist.get_rank(), device="cuda"))


def pair_other_groupings(careful):
    sizes = [2, 4] if careful or dist.get_rank() == 0 else [4, 2]
    with dist._coalescing_manager():
        for size in sizes:
            dist.all_gather_single(torch.empty(2 * size, device="cuda"), torch.ones(size, device="cuda"))


def faults_of_both_forms(program):
    program(careful=True)
    torch.accelerator.synchronize()
    of_careful = checker.take_faults()
    try:
        program(careful=False)
    except RuntimeError:
        assert checker.faults
    return of_careful, checker.take_faults()


@pytest.mark.parametrize(
    ("program", "fault"),
    [
        (read_on_another_stream, "sum [test_simulated_device.py"),
        (reuse_freed_memory, "since freed"),
        (read_a_download, "the host's sum"),
        (read_a_sum, "races with allreduce_"),
        (read_released_storage, "storage was released"),
        (send_from_the_host, "host tensor"),
        (send_nan, "NaN"),
        (pair_other_kinds, "mispaired"),
        (pair_other_sizes, "mispaired"),
        (pair_other_groupings, "mispaired"),
    ],
)
def test_only_the_careless_form_is_a_fault(program, fault):
    for of_careful, of_careless in ranks.run_simulated(2, faults_of_both_forms, program):
        assert not of_careful
        assert of_careless and all(fault in each for each in of_careless)


def test_a_fault_fails_the_test():
    with pytest.raises(AssertionError, match="races with"):
        ranks.run_simulated(1, read_on_another_stream, careful=False, fresh=True)


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_without_a_compiler_a_test_is_skipped_but_fails_in_ci(ci, outcome):
    with mock.patch.dict(os.environ, CXX="no-such-compiler", CI=ci), pytest.raises(outcome, match="simulated device"):
        ranks.need_simulated_device()


def test_the_command_reports_a_fault_in_a_process_that_the_script_starts(tmp_path):
    ranks.need_simulated_device()
    child = "import torch\nones = torch.ones(4, device='cuda:2')\nwith torch.Stream('cuda:2'): ones.sum()"
    script = tmp_path / "launcher.py"
    script.write_text(f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {child!r}], check=True)")
    command = [sys.executable, "-m", "tests.simulated_device", "--devices", "3", script]
    run = subprocess.run(command, cwd=Path(build.__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert run.returncode == 1
    assert "sum [<string>:3] races with" in run.stderr
