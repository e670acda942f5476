"""The training script of test_launch.py. Its argument is the number of nodes, each with two ranks."""

import sys

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_shard import GroupShardedStrategy

ROWS = torch.randn(24, 33, generator=torch.Generator().manual_seed(1))
BATCH_SIZE = 2


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def train_dataloader(self):
        return DataLoader(ROWS, BATCH_SIZE, sampler=DistributedSampler(ROWS, shuffle=False))

    def training_step(self, rows):
        return nn.functional.mse_loss(self.layers(rows[:, 1:]), rows[:, :1])

    def on_before_optimizer_step(self, optimizer):
        self.main_grad = torch.cat([parameter.main_grad.flatten() for parameter in self.parameters()])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Regression()
    trainer = L.Trainer(
        strategy=GroupShardedStrategy(shard_size="node"),
        accelerator="cpu",
        devices=2,
        num_nodes=int(sys.argv[1]),
        max_epochs=1,
        barebones=True,
    )
    trainer.fit(model)
    result = {"node": trainer.node_rank, "weights": model.state_dict(), "main_grad": model.main_grad}
    torch.save(result, f"rank{trainer.global_rank}.pt")
