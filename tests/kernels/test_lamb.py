import pytest
import torch

from lightning_shard.kernels.adamw import AdamHyperparams, Operands
from lightning_shard.kernels.lamb import lamb_apply, lamb_moments
from tests.kernels.operands import SIZES, Pieces, assert_same, exact, rounded

SETTINGS = [
    AdamHyperparams(1.0 + index // 2, 0.01 * (1 + index % 2), 0.8, 0.95, 1e-3, 0.1 * (index % 2)) for index in range(6)
]


def make_operands(device, grad_dtype=torch.float32, weight_dtype=None):
    masters = Pieces(device)
    weights = rounded(masters, weight_dtype) if weight_dtype else None
    squares = Pieces(device, fill=lambda size: torch.rand(size) + 0.1)
    return Operands(masters, Pieces(device, grad_dtype), Pieces(device), squares, weights, SETTINGS)


@pytest.mark.parametrize(
    ("grad_dtype", "weight_dtype", "norm_dtype"),
    [
        (torch.float32, None, torch.float32),
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.float16, torch.float16, torch.float16),
        (torch.bfloat16, None, torch.bfloat16),
    ],
)
def test_both_passes_match_float64(device, grad_dtype, weight_dtype, norm_dtype):
    operands = make_operands(device, grad_dtype, weight_dtype)
    masters, grads, exp_avgs, exp_avg_sqs, weights, _ = operands
    starts, given = [exact(master) for master in masters], grads.buffer.clone()
    expected, expected_sums = [], []
    for index, (step, lr, beta1, beta2, eps, decay) in enumerate(SETTINGS):
        p, g = starts[index], exact(grads[index]) * 0.25
        m = beta1 * exact(exp_avgs[index]) + (1 - beta1) * g
        v = beta2 * exact(exp_avg_sqs[index]) + (1 - beta2) * g * g
        u = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps) + decay * p
        expected_sums.append([p.to(norm_dtype).double().square().sum(), u.square().sum()])
        expected.append([p - lr * 1.5 * u, m, v])

    skip = torch.zeros((), device=device)
    sums = lamb_moments(operands, grad_factor=skip + 0.25, skip=skip, norm_dtype=norm_dtype)
    torch.testing.assert_close(exact(sums), torch.tensor(expected_sums), rtol=2e-6, atol=0)
    lamb_apply(operands, torch.tensor([[9.0, 4.0]] * len(SIZES), device=device), skip=skip)
    got = [[exact(piece) for piece in row] for row in zip(masters, exp_avgs, exp_avg_sqs, strict=True)]
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=1e-7)
    assert all(pieces.intact() for pieces in (masters, exp_avgs, exp_avg_sqs))
    assert_same(grads.buffer, given)
    if weights:
        assert_same(weights.buffer, masters.buffer.to(weight_dtype))


def test_a_skipped_step_changes_nothing(device):
    operands = make_operands(device, weight_dtype=torch.bfloat16)
    operands.grads[0][0] = torch.nan
    before = [pieces.buffer.clone() for pieces in operands[:5]]
    skip = torch.ones((), device=device)
    sums = lamb_moments(operands, grad_factor=skip * torch.nan, skip=skip, norm_dtype=torch.float32)
    lamb_apply(operands, sums.fill_(torch.nan), skip=skip)
    for pieces, buffer in zip(operands[:5], before, strict=True):
        assert_same(pieces.buffer, buffer)
