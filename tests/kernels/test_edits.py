import pytest
import torch

from lightning_shard.kernels.edits import absorb_edits
from tests.kernels.operands import HALVES, Pieces, assert_same, rounded


@pytest.mark.parametrize("dtype", HALVES)
def test_only_edited_elements_lose_their_low_bits(device, dtype):
    masters = Pieces(device)
    weights = rounded(masters, dtype)
    for master, weight in zip(masters, weights, strict=True):
        expected = master.clone()
        weight[-1:] = expected[-1:] = 9
        absorb_edits(master, weight)
        assert_same(master, expected)
    assert masters.intact()


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_is_torchs_for_ties_and_extremes(device, dtype):
    """A kernel that rounded otherwise would take these for edits."""
    ulp = torch.finfo(dtype).eps
    ties = [1 + ulp / 2, 1 + 3 * ulp / 2, -1 - ulp / 2, 2 - ulp / 2]
    extremes = [0.0, -0.0, 1e-40, -1e-45, 3e-8, 6.1e-5, 65519.0, 65520.0, 3.4e38, torch.inf, -torch.inf, torch.nan]
    any_bits = torch.randint(-(2**31), 2**31, (4000,), dtype=torch.int32).view(torch.float32)
    master = torch.cat([torch.tensor(ties + extremes), any_bits]).to(device)
    before = master.clone()
    absorb_edits(master, master.to(dtype))
    assert_same(master, before)


@pytest.mark.parametrize("dtype", HALVES)
def test_edits_to_and_from_nan(device, dtype):
    master = torch.tensor([torch.nan, 0.1, 0.1, 0.1], device=device)
    weight = torch.tensor([2, torch.nan, torch.inf, 0.1], device=device).to(dtype)
    absorb_edits(master, weight)
    assert_same(master, torch.tensor([2, torch.nan, torch.inf, 0.1]))
