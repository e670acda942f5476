"""Small models, data that differs by rank, and references that share no code with the package."""

import copy

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn

from lightning_shard import GroupShardedStrategy

STAGES = (1, 2, 3)
FP32 = {"rtol": 1e-6, "atol": 1e-7}


class Block(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, seed=0, width=12, depth=3):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Linear(7, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batch(rank, index, rows=4):
    generator = torch.Generator().manual_seed(1000 * index + rank)
    return torch.randn(rows, 7, generator=generator), torch.randn(rows, 3, generator=generator)


def batches(count, rank=None):
    return [batch(dist.get_rank() if rank is None else rank, index) for index in range(count)]


def loss_of(model, data):
    return nn.functional.mse_loss(model(data[0]).float(), data[1])


def sgd(params):
    """Unlike Adam, it shows a gradient that is wrongly scaled."""
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(params):
    return torch.optim.AdamW(params, lr=1e-3, eps=1e-4)


def small(stage):
    """Options that give a tiny model several buckets, and at stage 3 release all of it."""
    return {"stage": stage, "bucket_size": 400, **({"persist_below": 0} if stage == 3 else {})}


class Module(pl.LightningModule):
    def __init__(self, net=None, make_optimizer=sgd):
        super().__init__()
        self.net, self.make_optimizer = Net() if net is None else net, make_optimizer

    def forward(self, x):
        return self.net(x)

    def training_step(self, data, index):
        return loss_of(self, data)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def strategy(stage, **options):
    return GroupShardedStrategy(**{**small(stage), **options})


def trainer(strategy, **options):
    """A quiet Trainer for ranks that `tests.ranks` has started."""
    defaults = {
        "accelerator": "cpu",
        "devices": options.get("devices") or dist.get_world_size(),
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "num_sanity_val_steps": 0,
    }
    return pl.Trainer(strategy=strategy, **{**defaults, **options})


def loader(data):
    return torch.utils.data.DataLoader(data, batch_size=None)


def one_process(model, make_optimizer, world, steps, accumulate=1, before_step=None, loss=loss_of):
    """Trains on all ranks' batches together, and returns the weights."""
    optimizer = make_optimizer(model.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        for index in range(step * accumulate, (step + 1) * accumulate):
            for rank in range(world):
                (loss(model, batch(rank, index)) / (world * accumulate)).backward()
        if before_step is not None:
            before_step(model)
        optimizer.step()
    return model.state_dict()


def master_weight_loop(model, make_optimizer, world, steps, dtype, scale=1.0, exact=nn.LayerNorm):
    """O2 by hand: a half copy computes, and its gradients are summed in fp32 for the fp32 model's optimizer."""
    half = copy.deepcopy(model)
    for module in half.modules():
        if not isinstance(module, exact):
            for param in module.parameters(recurse=False):
                param.data = param.data.to(dtype)
    optimizer = make_optimizer(model.parameters())
    for step in range(steps):
        half.load_state_dict(model.state_dict())
        sums = [torch.zeros_like(param) for param in model.parameters()]
        for rank in range(world):
            with torch.autocast("cpu", dtype):
                loss = loss_of(half, batch(rank, step))
            for total, grad in zip(sums, torch.autograd.grad(loss * scale, list(half.parameters())), strict=True):
                total += grad
        for param, total in zip(model.parameters(), sums, strict=True):
            param.grad = total / (world * scale)
        optimizer.step()
    return model.state_dict()
