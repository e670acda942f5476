"""An embedding whose gradient is summed in fp32, and added to just the rows of `main_grad` that it read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lightning_shard.engine.hooks.fusing import Fusion
from lightning_shard.engine.hooks.links import destination_of_input
from lightning_shard.engine.params.bucket import ShardedParam
from lightning_shard.kernels.embedding_grad import add_embedding_grad, dense_embedding_grad


def look_up(ids: Tensor, weight: ShardedParam, table: Tensor, padding_idx: int | None, fusion: Fusion | None) -> Tensor:
    """`table` is the weight's copy."""
    if not (torch.is_grad_enabled() and weight.param.requires_grad):
        return torch.embedding(table, ids).to(weight.given_dtype)
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    return _Embedding.apply(ids, weight.param, [table], fusion, padding)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, param: Tensor, table: list[Tensor], fusion: Fusion | None, padding: int) -> Any:
        ctx.fusion = fusion
        ctx.padding = padding
        ctx.length = param.shape[0]
        ctx.save_for_backward(ids)
        # It may be a view, and one that is made inside a Function may not be edited in place.
        return torch.embedding(table[0], ids).to(param.dtype).data

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        fusion = ctx.fusion
        ids = ctx.saved_tensors[0].reshape(-1).contiguous()
        destination, dweight = destination_of_input(ctx, 1), None
        terms = dout.reshape(len(ids), dout.shape[-1]).to(torch.promote_types(dout.dtype, torch.float32))
        # With more ids than rows, the dense gradient is smaller than the temporaries of the fused one.
        place = fusion.target(fusion.weight, destination) if fusion and 0 < len(ids) <= ctx.length else None
        if place is not None:
            add_embedding_grad(ids, terms, place[0], overwrite=place[1], padding_idx=ctx.padding)
        elif destination != "unwanted":
            dweight = dense_embedding_grad(ids, terms, ctx.length, ctx.padding).to(dout.dtype)
        return None, dweight, None, None, None
