import pytest
import torch

from lightning_shard.kernels.embedding_grad import add_embedding_grad


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("count", [1, 50, 5000])  # CUDA has another algorithm above 3,072 ids
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rows_are_summed_and_padding_is_left_out(device, dtype, count, overwrite):
    ids = torch.randint(0, 900, (count,)) // torch.randint(1, 30, (count,))
    dout, before = torch.randint(-1, 2, (count, 9)), torch.randint(-9, 9, (1000, 9))  # their sums are exact
    expected = torch.zeros_like(before) if overwrite else before.clone()
    for row, values in zip(ids.tolist(), dout, strict=True):
        expected[row] += values * (row != 7)
    dweight = before.to(device, torch.float32)
    add_embedding_grad(ids.to(device), dout.to(device, dtype), dweight, overwrite=overwrite, padding_idx=7)
    assert torch.equal(dweight.cpu(), expected.float())
