"""A short training through the engine on the Triton kernels, against the same training on the torch paths."""

import pytest
import torch
from torch import nn

from lightning_shard import DistributedFusedLamb, full_state_dict, shard_optimizer
from lightning_shard.kernels.dispatch import KERNELS
from tests import ranks
from tests.kernels.paths import counting_launches, interpreted

COMMON = {"_norms_kernel", "_sum_by_piece_kernel"}


def train(optimizer_class, stage):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 48), nn.LayerNorm(48), nn.Linear(48, 97), nn.Tanh(), nn.Linear(97, 3))
    start = torch.cat([value.flatten() for value in model.state_dict().values()])
    # With a large eps the update follows the gradient's size, and noise in a tiny gradient stays tiny.
    optimizer = optimizer_class(model.parameters(), lr=0.01, eps=0.1)
    released = {"persist_below": 0} if stage == 3 else {}
    optimizer = shard_optimizer(model, optimizer, stage=stage, dtype="bf16", **released)
    checked = {name: set(kernel.passed) for name, kernel in KERNELS.items()}
    torch.manual_seed(1 + torch.distributed.get_rank())
    with counting_launches() as launches:
        for micro_batches in torch.randint(11, (2, 2, 5)):
            for tokens in micro_batches:
                with torch.autocast("cpu", torch.bfloat16):
                    model(tokens).float().square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    assert checked == {name: kernel.passed for name, kernel in KERNELS.items()}, "a self-check ran inside a step"
    return torch.cat([value.flatten() for value in full_state_dict(model).values()]) - start, set(launches)


def train_both_ways(optimizer_class, stage):
    expected, none = train(optimizer_class, stage)
    KERNELS["weight_grad"].dtypes = ()  # cuBLAS has no interpreter.
    with interpreted():
        update, launched = train(optimizer_class, stage)
    assert not none and [kernel.failure for kernel in KERNELS.values()] == [None] * len(KERNELS)
    return ((update - expected).norm() / expected.norm()).item(), launched


@pytest.mark.parametrize(
    ("optimizer_class", "stage", "own_kernels"),
    [
        (torch.optim.AdamW, 1, {"_adamw_kernel", "_accumulate_kernel"}),
        (DistributedFusedLamb, 3, {"_moments_kernel", "_apply_kernel", "_accumulate_kernel"}),
    ],
)
def test_training_on_interpreted_kernels(optimizer_class, stage, own_kernels):
    for error, launched in ranks.run(2, train_both_ways, optimizer_class, stage):
        assert launched - {"_absorb_kernel"} == COMMON | own_kernels
        # An update is a thousandth of a weight, whose last fp32 bit may differ.
        assert error < 1e-3
