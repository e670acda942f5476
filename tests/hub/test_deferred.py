"""Operators on a deferred tensor read nothing, and any box of their result is torch's own."""

import random

import pytest
import torch

from lightning_shard.hub.deferred import Deferred
from lightning_shard.values import read_box

SHAPE = (4, 1, 6, 4)
# Each is given two tensors. For these, a box is read and no more.
EXACT_READS = {
    "stack": lambda a, b: torch.stack([a, b, a], dim=-2),
    "cat": lambda a, b: torch.cat([a[:, :, 1:4], b, a[:, :, :0]], dim=2),
    "transpose": lambda a, b: a.transpose(0, 3).contiguous(),
    "permute": lambda a, b: a.permute(2, 3, 1, 0)[1:, 2],
    "chunk": lambda a, b: a.chunk(3, dim=2)[1].squeeze(1),
    "unbind": lambda a, b: torch.stack(a.unbind(3)[::-1]),
    "cast": lambda a, b: a[...].to("cpu", torch.bfloat16).float(),
    "element": lambda a, b: a[3, 0, 2, 1],
}
WHOLE_READS = {
    "interleave": lambda a, b: a.reshape(2, 2, 24).transpose(0, 1).reshape(4, 24),
    "step": lambda a, b: a[:, :, 1::2],
    "across rows": lambda a, b: a.flatten()[2:6],
    "expand": lambda a, b: a.expand(4, 3, 6, 4),
    "index": lambda a, b: a[:, :, [0, 3]],
    "arithmetic": lambda a, b: (a * 2 + b).sort(0).values,
}


@pytest.mark.parametrize("name", [*EXACT_READS, *WHOLE_READS])
def test_any_box_of_a_result_is_what_torch_computes(name):
    operation, tensors, elements = (EXACT_READS | WHOLE_READS)[name], torch.randn(2, *SHAPE), []

    def deferred(tensor):
        def read(corner, size):
            elements.append(torch.Size(size).numel())
            return read_box(tensor, corner, size)

        return Deferred.of(tensor, read)

    result, expected = operation(*map(deferred, tensors)), operation(*tensors)
    assert not elements and (result.shape, result.dtype) == (expected.shape, expected.dtype)
    draw = random.Random(0)
    for _ in range(20):
        corner = tuple(draw.randrange(extent) for extent in expected.shape)
        size = tuple(draw.randint(1, extent - start) for extent, start in zip(expected.shape, corner, strict=True))
        elements.clear()
        assert torch.equal(result.read(corner, size), read_box(expected, corner, size))
        assert name in WHOLE_READS or sum(elements) == torch.Size(size).numel()


def test_what_needs_values_reads_them_and_an_edit_is_refused():
    value = Deferred.of(tensor := torch.randn(3))
    assert value[1].item() == tensor[1] and torch.equal(torch.empty(3).copy_(value), tensor)
    with pytest.raises(NotImplementedError, match="would edit"):
        value.mul_(2)
