"""An embedding's gradient, added to the rows that were read, with no temporary of the table's size."""

from __future__ import annotations

import torch
from torch import Tensor


def add_embedding_grad(ids: Tensor, dout: Tensor, dweight: Tensor, *, overwrite: bool, padding_idx: int) -> None:
    """`dweight[ids[i]] += dout[i]` for 1-D `ids`, with the bits of autograd's dense gradient. -1 is no padding."""
    ordered = ids.sort().values
    # Each id's rows are summed at its first place in the order, and its other places stay zero. Adding those changes
    # nothing, so atomic adds give the same result in any order, and the host need not read how many ids differ.
    sums = dense_embedding_grad(torch.searchsorted(ordered, ids), dout, len(ids), -1)
    if padding_idx >= 0:
        sums.masked_fill_((ordered == padding_idx)[:, None], 0)
    if overwrite:
        dweight.zero_()
    dweight.index_add_(0, ordered, sums.to(dweight.dtype))


def dense_embedding_grad(ids: Tensor, dout: Tensor, rows: int, padding_idx: int) -> Tensor:
    return torch.ops.aten.embedding_dense_backward.default(dout, ids, rows, padding_idx, False)
