import pytest
import torch

from lightning_shard.kernels.norms import squared_norms
from tests.kernels.operands import FLOATS, Pieces, exact


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_matches_float64(device, dtype):
    pieces = Pieces(device, dtype)
    result = squared_norms(pieces)
    assert result.dtype == torch.promote_types(dtype, torch.float32)
    expected = torch.tensor([[exact(piece).square().sum(), 0] for piece in pieces], dtype=torch.float64)
    torch.testing.assert_close(exact(result), expected, rtol=1e-13 if dtype == torch.float64 else 1e-6, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_flags_the_piece_that_is_not_finite(device, dtype, value):
    pieces = Pieces(device, dtype)
    pieces[2][0] = pieces[5][0] = pieces[5][-1] = value
    assert squared_norms(pieces)[:, 1].tolist() == [0, 0, 1, 0, 0, 1]


def test_an_overflowing_sum_is_not_flagged(device):
    assert squared_norms([torch.full((3000,), 3e38, device=device)]).tolist() == [[torch.inf, 0]]


def test_half_pieces_are_squared_in_fp32(device):
    piece = torch.full((4,), 2.0**15, dtype=torch.float16, device=device)
    assert squared_norms([piece]).tolist() == [[2.0**32, 0]]


def test_only_empty_pieces(device):
    assert squared_norms([torch.empty(0, device=device)] * 2).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_piece_keeps_its_accuracy(dtype):
    """Equal values are the worst case: torch's own norm of these is off by more than 1e-4."""
    piece = torch.full((3_000_001,), 0.1, dtype=dtype)
    assert squared_norms([piece])[0, 0].item() == pytest.approx(len(piece) * piece[0].item() ** 2, rel=5e-6)


def test_no_pieces():
    with pytest.raises(ValueError, match="at least one piece"):
        squared_norms([])
