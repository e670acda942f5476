import re

import pytest

from tests.examples.scripts import run_example

pytestmark = pytest.mark.slow


def test_it_follows_ddp_and_resumes(tmp_path):
    under_ddp = ["--steps=4", "--strategy=ddp", "--checkpoint=ddp.ckpt"]
    printed = run_example("fabric_loop", tmp_path, under_ddp, ["--steps=4"], ["--steps=5"])
    ddp, ours, resumed = (
        {int(k): float(v) for k, v in re.findall(r"step (\d+): loss (\S+)", text)} for text in printed
    )
    assert ours == pytest.approx(ddp, rel=2**-7)  # bf16 against fp32
    assert list(resumed) == [5] and resumed[5] < ours[1] - 0.5
