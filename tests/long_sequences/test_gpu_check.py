"""The part of `make gpu-check` for these options, on the simulated device."""

import pytest
import torch

from benchmarks.gpu_checks import long_sequences
from benchmarks.gpu_checks.isolation import row_of
from tests import ranks


def rows():
    device = torch.device("cuda", torch.cuda.current_device())
    return [{"name": name, **row_of(check)} for name, check in long_sequences.checks(device)]


@pytest.mark.slow
def test_every_check_passes():
    for row in ranks.run_simulated(2, rows, limit=280)[0]:
        assert "error" not in row, row
        assert row["error_of_one_step"] < 0.03 if "float8" in row["name"] else 0 < row["update_error"] < 0.03, row
