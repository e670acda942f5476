import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from lightning_shard.kernels.accumulate import accumulate
from tests.kernels.operands import FLOATS, HALVES, Pieces, assert_same, exact


@pytest.mark.parametrize("dtype", FLOATS)
def test_adds_with_one_rounding_and_stays_in_bounds(device, dtype):
    targets, sources = Pieces(device), Pieces(device, dtype)
    sources[-1][-3:] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    for target, source in zip(targets, sources, strict=True):
        expected = (exact(target) + exact(source)).float()
        accumulate(target, source, overwrite=False)
        assert_same(target, expected)
    assert targets.intact()


@pytest.mark.parametrize("dtype", HALVES)
def test_first_touch_ignores_what_was_there_and_widens_every_value(device, dtype):
    source = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    target = torch.full(source.shape, torch.nan, device=device)
    accumulate(target, source, overwrite=True)
    assert_same(target, source)


def test_small_gradients_are_not_lost(device):
    target = torch.ones(3, device=device)
    for _ in range(8):
        accumulate(target, torch.full((3,), 2**-9, dtype=torch.bfloat16, device=device), overwrite=False)
    assert target.tolist() == [1 + 2**-6] * 3


LAYOUTS = {
    "dense": lambda like: like.clone(),
    "channels_last": lambda like: like.clone(memory_format=torch.channels_last),
    "gaps": lambda like: like.repeat(1, 1, 1, 2)[..., ::2],
}


@pytest.mark.parametrize("source_layout", [*LAYOUTS, "expanded"])
@pytest.mark.parametrize("target_layout", LAYOUTS)
def test_any_strides(device, target_layout, source_layout):
    target = LAYOUTS[target_layout](torch.randn(2, 5, 41, 43, device=device))
    source = torch.randn(target.shape, device=device).bfloat16()
    source = source[:1, :1].expand_as(target) if source_layout == "expanded" else LAYOUTS[source_layout](source)
    expected = (exact(target) + exact(source)).float()
    accumulate(target, source, overwrite=False)
    assert_same(target, expected)


@pytest.mark.parametrize("shape", [(), (20_000,)])
@pytest.mark.parametrize(("into", "source"), [(torch.bfloat16, torch.float32), (torch.float64, torch.bfloat16)])
def test_other_targets(device, shape, into, source):
    target, values = torch.full(shape, 2.0, dtype=into, device=device), torch.ones(shape, dtype=source, device=device)
    accumulate(target, values, overwrite=False)
    assert_same(target, torch.full(shape, 3.0))


def test_a_wrapper_subclass_is_never_read_through_its_pointer(device):
    """Tensor parallelism hands such gradients over, while their collective is still running."""
    target = torch.ones(3, device=device)
    accumulate(target, AsyncCollectiveTensor(torch.ones(3, device=device).bfloat16()), overwrite=False)
    assert target.tolist() == [2, 2, 2]


def test_shapes_must_match():
    with pytest.raises(ValueError, match=r"shape \(1,\) into shape \(3,\)"):
        accumulate(torch.zeros(3), torch.zeros(1), overwrite=False)
