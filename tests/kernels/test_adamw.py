import pytest
import torch

from lightning_shard.kernels.adamw import adamw_update
from tests.kernels.operands import SIZES, Pieces, assert_same, exact, rounded

OPTIONS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}


def update(masters, grads, moments, weights, *, steps, factor=1.0, skip=0.0, decoupled=True, **options):
    scalars = {"grad_factor": masters[0].new_tensor(factor), "skip": torch.tensor(skip, device=masters[0].device)}
    adamw_update(masters, grads, *moments, weights, steps=steps, decoupled=decoupled, **scalars, **OPTIONS | options)


def zero_moments(device):
    return Pieces(device, fill=torch.zeros), Pieces(device, fill=torch.zeros)


@pytest.mark.parametrize(
    ("decoupled", "grad_dtype", "weight_dtype"),
    [
        (True, torch.float32, torch.bfloat16),
        (True, torch.float32, None),
        (True, torch.float16, torch.float16),
        (False, torch.bfloat16, None),
    ],
)
def test_follows_torchs_optimizer_in_float64(device, decoupled, grad_dtype, weight_dtype):
    masters, moments = Pieces(device), zero_moments(device)
    weights = rounded(masters, weight_dtype) if weight_dtype else None
    reference = [exact(master) for master in masters]
    optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)(reference, **OPTIONS)
    # Parameters that sat out some steps have counts of their own.
    head_starts = [0, 0, 5, 0, 1000, 2]
    for param, count in zip(reference, head_starts, strict=True):
        zeros = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[param] = {"step": torch.tensor(float(count)), **zeros}
    for step, factor in enumerate([0.25, 0.0, 2**-8], start=1):
        grads = Pieces(device, grad_dtype)
        given = grads.buffer.clone()
        for param, grad in zip(reference, grads, strict=True):
            param.grad = exact(grad) * factor
        optimizer.step()
        steps = [float(count + step) for count in head_starts]
        update(masters, grads, moments, weights, steps=steps, factor=factor, decoupled=decoupled)
        assert_same(grads.buffer, given)
    for index, param in enumerate(reference):
        state = optimizer.state[param]
        got = [exact(pieces[index]) for pieces in (masters, *moments)]
        torch.testing.assert_close(got, [param, state["exp_avg"], state["exp_avg_sq"]], rtol=1e-6, atol=1e-7)
    assert all(pieces.intact() for pieces in (masters, *moments))
    if weights:
        assert_same(weights.buffer, masters.buffer.to(weight_dtype))


@pytest.mark.parametrize("skip", [2.0, True])
def test_a_skipped_step_changes_nothing(device, skip):
    masters, grads, moments = Pieces(device), Pieces(device), (Pieces(device), Pieces(device, fill=torch.rand))
    weights = rounded(masters, torch.bfloat16)
    grads[0][0] = torch.inf
    written = (masters, *moments, weights)
    before = [pieces.buffer.clone() for pieces in written]
    update(masters, grads, moments, weights, steps=[1.0] * len(SIZES), factor=torch.nan, skip=skip)
    for pieces, buffer in zip(written, before, strict=True):
        assert_same(pieces.buffer, buffer)


def test_a_nan_stays_in_its_element(device):
    masters, grads = Pieces(device), Pieces(device)
    weights = rounded(masters, torch.bfloat16)
    grads[0][3], grads[0][2050] = torch.nan, torch.inf
    update(masters, grads, zero_moments(device), weights, steps=[1.0] * len(SIZES))
    assert weights.buffer.isnan().nonzero().flatten().tolist() == [3, 2050]
