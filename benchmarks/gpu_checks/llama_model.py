"""A model of Llama 3's shapes in plain torch, with activation checkpointing in every block."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

ROPE_BASE = 500_000.0


@dataclass(frozen=True)
class Size:
    """The size of the model and of one rank's micro-batch, and a learning rate that suits them."""

    layers: int
    width: int
    hidden: int
    heads: int
    key_value_heads: int = 8
    vocabulary: int = 128_256
    tied: bool = True
    batch_size: int = 2
    length: int = 2048
    # Low enough to start without a warm-up. If the loss jumped about, rounding alone would part two runs' curves.
    lr: float = 1e-5

    def parameter_count(self) -> int:
        with torch.device("meta"):
            return sum(param.numel() for param in Llama(self).parameters())


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_width = size.width // size.heads
        self.attention_norm = nn.RMSNorm(size.width, eps=1e-5)
        self.query = nn.Linear(size.width, size.width, bias=False)
        self.key = nn.Linear(size.width, size.key_value_heads * self.head_width, bias=False)
        self.value = nn.Linear(size.width, size.key_value_heads * self.head_width, bias=False)
        self.attention_out = nn.Linear(size.width, size.width, bias=False)
        self.mlp_norm = nn.RMSNorm(size.width, eps=1e-5)
        self.gate = nn.Linear(size.width, size.hidden, bias=False)
        self.up = nn.Linear(size.width, size.hidden, bias=False)
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return checkpoint(self._compute, x, cos, sin, use_reentrant=False)

    def _compute(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query = _rotate(self._by_head(self.query(normed)), cos, sin)
        key = _rotate(self._by_head(self.key(normed)), cos, sin)
        value = self._by_head(self.value(normed))
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Llama(nn.Module):
    """Maps `[batch, length + 1]` tokens to the mean next-token loss."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width, eps=1e-5)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        self.loss = _cross_entropy
        nn.init.normal_(self.embedding.weight, std=0.02)
        if size.tied:
            self.head.weight = self.embedding.weight

    def compile_blocks_and_loss(self, backend: str) -> None:
        for block in self.blocks:
            block.compile(backend=backend)
        self.loss = torch.compile(_cross_entropy, backend=backend)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        half = self.blocks[0].head_width // 2
        frequencies = ROPE_BASE ** -(torch.arange(half, device=x.device) / half)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * frequencies
        cos = angles.cos()
        sin = angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.loss(self.head(self.norm(x)), tokens[:, 1:])
