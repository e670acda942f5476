"""A model with tied, frozen and integer weights, buffers and extra state. It must not import lightning_shard."""

import lightning.pytorch as pl
import torch
from torch import nn


class Counter(nn.Module):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls, "as a tensor": torch.tensor([self.calls])}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class PlainModule(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.hparams["seed"] = seed
        torch.manual_seed(seed)
        self.frozen = nn.Linear(7, 10).requires_grad_(False)
        self.codes = nn.Parameter(torch.randint(-3, 4, (10,), dtype=torch.int8), requires_grad=False)
        self.norm = nn.BatchNorm1d(10)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(10, 14), nn.Tanh(), nn.Linear(14, 10)) for _ in range(2))
        self.first, self.second = nn.Linear(10, 3), nn.Linear(10, 3)
        self.second.weight = self.first.weight
        self.counter = Counter()

    def forward(self, x):
        x = self.norm(self.frozen(x) + self.codes / 8)
        for block in self.blocks:
            x = x + block(x)
        return self.first(x) + self.second(x.tanh())
