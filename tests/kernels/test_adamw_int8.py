import math

import pytest
import torch

from lightning_shard.kernels import slices
from lightning_shard.kernels.adamw import AdamHyperparams
from lightning_shard.kernels.adamw_int8 import adamw_int8_update
from lightning_shard.kernels.int8_moments import Int8Moments
from tests.kernels.operands import Pieces, rounded

CPU = torch.device("cpu")


def packed(first, second, device=CPU):
    moments = Int8Moments(len(first), device)
    moments.write(False, first)
    moments.write(True, second)
    return moments


def step(master, grad, moments, count, betas=(0.9, 0.999), eps=1e-8):
    settings = AdamHyperparams(count, 1e-3, *betas, eps, 0.0)
    adamw_int8_update([master], [grad], [moments], None, settings, True, master.new_ones(()))


@pytest.mark.parametrize(("decoupled", "weight_dtype"), [(True, torch.bfloat16), (False, None)])
def test_a_step_is_torchs_and_its_moments_are_a_level_off_at_most(device, decoupled, weight_dtype):
    masters, grads = Pieces(device), Pieces(device)
    weights = rounded(masters, weight_dtype) if weight_dtype else None
    moments = [packed(torch.randn(len(each)), torch.rand(len(each)) + 0.01, device) for each in masters]
    reference = [master.to("cpu", torch.float64) for master in masters]
    optimizer = (torch.optim.AdamW if decoupled else torch.optim.Adam)(reference, 0.01, (0.8, 0.95), 1e-3, 0.1)
    for param, grad, own in zip(reference, grads, moments, strict=True):
        param.grad = grad.to(param) / 4
        state = {"exp_avg": own.read(False).double(), "exp_avg_sq": own.read(True).double()}
        optimizer.state[param] = {"step": torch.tensor(6.0), **state}
    optimizer.step()
    settings = AdamHyperparams(7.0, 0.01, 0.8, 0.95, 1e-3, 0.1)
    adamw_int8_update(masters, grads, moments, weights, settings, decoupled, torch.tensor(0.25, device=device))
    for index, (param, own) in enumerate(zip(reference, moments, strict=True)):
        torch.testing.assert_close(masters[index].to(param), param, rtol=1e-5, atol=1e-6)
        state = optimizer.state[param]
        torch.testing.assert_close(own.read(False).double(), state["exp_avg"], rtol=1 / 8, atol=1e-4)
        torch.testing.assert_close(own.read(True).double(), state["exp_avg_sq"], rtol=1 / 8, atol=0)
        assert weights is None or torch.equal(weights[index], masters[index].to(weight_dtype))


def test_a_skipped_step_changes_no_bit(device):
    masters, grads = Pieces(device), [piece.fill_(torch.nan) for piece in Pieces(device)]
    weights = rounded(masters, torch.bfloat16)
    moments = [packed(torch.randn(len(each)), torch.rand(len(each)) ** 20, device) for each in masters]
    operands = [*masters, *weights, *(each.data for each in moments)]
    before = [each.clone() for each in operands]
    one = torch.ones((), device=device)
    settings = AdamHyperparams(7.0, 0.01, 0.8, 0.95, 1e-3, 0.1)
    adamw_int8_update(masters, grads, moments, weights, settings, True, one, one)
    torch.testing.assert_close(operands, before, rtol=0, atol=0)


def test_where_a_tensor_is_cut_changes_no_bit(device):
    start, grads, results = torch.randn(5003, device=device), torch.randn(3, 5003, device=device), []
    for sizes in ([5003], [64, 192, 4096, 640, 11]):
        master, moments = start.clone(), [Int8Moments(size, device) for size in sizes]
        for count, grad in enumerate(grads, 1):
            settings = AdamHyperparams(count, 0.01, 0.9, 0.999, 1e-8, 0.1)
            adamw_int8_update(master.split(sizes), grad.split(sizes), moments, None, settings, True, grad.new_ones(()))
        results.append([master, *(torch.cat([each.read(second) for each in moments]) for second in (False, True))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_decoded_values_encode_to_the_same_codes():
    torch.manual_seed(0)
    values = torch.randn(300, 64) * 10 ** (torch.rand(300, 64) * 12 + torch.linspace(-56, 25, 300)[:, None])
    values[5], values[100, ::3], values[7, 7], values[9, 9] = 0, -0.0, torch.inf, torch.nan
    moments = packed(values.flatten()[:-5], values.flatten()[:-5].abs())
    assert torch.equal(packed(moments.read(False), moments.read(True)).data, moments.data)
    assert moments.read(True)[7 * 64 + 7].isinf() and moments.read(False)[9 * 64 + 9].isnan()


@pytest.mark.parametrize("size", [1e-30, 1e-8, 1e30])
def test_scales_have_the_range_of_fp32(size):
    values = torch.linspace(0.01, 1, 100) * size
    moments = packed(-values, values)
    torch.testing.assert_close([-moments.read(False), moments.read(True)], [values, values], rtol=1 / 16, atol=0)


@pytest.mark.parametrize("beta", [0.999, 0.95])
def test_moments_decay_beside_one_that_holds_the_scale(beta):
    master, grad, moments = torch.zeros(64), torch.zeros(64), packed(torch.full((64,), 1.5), torch.full((64,), 1.5))
    grad[0], count = 1.5, round(1 / (1 - beta))
    for index in range(count):
        step(master, grad, moments, 1 + index, betas=(beta, beta))
    for second in (False, True):
        # Each moment's rate of decay over the true one, which is 0 if it has stuck. See Note [Codes] for the bias.
        rates = (moments.read(second)[1:] / 1.5).log() / math.log(beta**count)
        assert 0.95 < rates.mean() < 1.15 and rates.min() > 2 / 3 and rates.max() < 4 / 3


def test_a_tiny_second_moment_never_leaves_eps_alone_in_the_denominator(device):
    first, second = torch.full((64,), 1e-6), torch.full((64,), 1e-12)
    second[0] = 1e6
    master, moments = torch.zeros(64, device=device), packed(first, second, device)
    for count in (10_000, 10_001):
        step(master, torch.zeros_like(master), moments, count, eps=1e-12)
    assert moments.read(False).min() > 0 and moments.read(True).min() > 0
    assert 0 < master.abs().max() < 2e-3


def test_fp32_scratch_is_no_larger_than_a_slice(monkeypatch):
    monkeypatch.setattr(slices, "HOST_SLICE", 1024)
    master, grad, moments = torch.zeros(8192), torch.ones(8192), Int8Moments(8192, CPU)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step(master, grad, moments, 1)
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 4 * 1024
