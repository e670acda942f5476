"""The same bf16 matrix product for all contenders, on CPUs that have no instructions for it.

There torch's own bf16 product is up to a hundred times slower than its fp32 one. It would take nine tenths of every
peer's step, and the benchmark would measure who avoids it, not who shards well.
"""

from __future__ import annotations

import torch
from torch import Tensor

_TILE = 768
# A registration lasts as long as its library object.
_libraries: list[torch.library.Library] = []


def multiply_bf16_in_fp32() -> None:
    """Replaces `mm` and `addmm` in this process. The arithmetic stays: fp32 sums, rounded once to bf16."""
    tiles = torch.empty(3, _TILE * _TILE)

    def tile(slot: int, like: Tensor) -> Tensor:
        flat = tiles[slot, : like.numel()]
        return flat.view(like.shape) if like.stride(1) == 1 else flat.view(like.T.shape).T

    def addmm(bias: Tensor | None, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        result = left.new_empty(left.size(0), right.size(1))
        if bias is None:
            bias, beta = result, 0
        if left.dtype != torch.bfloat16 or not left.numel() or not right.numel():
            return torch.addmm(bias, left, right, beta=beta, alpha=alpha, out=result)
        for row in range(0, result.size(0), _TILE):
            for column in range(0, result.size(1), _TILE):
                rows, columns = slice(row, row + _TILE), slice(column, column + _TILE)
                total = tile(0, result[rows, columns])
                if beta:
                    total.copy_(bias.expand_as(result)[rows, columns])
                pairs = zip(left[rows].split(_TILE, dim=1), right[:, columns].split(_TILE), strict=True)
                for index, (a, b) in enumerate(pairs):
                    total.addmm_(tile(1, a).copy_(a), tile(2, b).copy_(b), beta=1 if index else beta, alpha=alpha)
                result[rows, columns] = total
        return result

    library = torch.library.Library("aten", "IMPL")
    library.impl("addmm", addmm, "CPU")
    library.impl("mm", lambda left, right: addmm(None, left, right), "CPU")
    _libraries.append(library)
