"""A run with dropout and random data resumes bit for bit, because each rank gets its own state back."""

import os
import random

import lightning.pytorch as pl
import numpy
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from tests import ranks
from tests.checkpoint.models import FORMATS
from tests.training import strategy, trainer

BATCHES = 4


class Noisy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5), nn.Linear(16, 1))
        self.losses = {}

    def on_train_start(self):
        torch.rand(1)  # A resumed run does this once more than an unbroken one.

    def on_train_epoch_start(self):
        # Lightning leaves this hook out when it resumes from the end of an epoch's last batch.
        if not isinstance(self.trainer.train_dataloader, Stream):
            torch.rand(1)

    def training_step(self, rows):
        loss = self.net(rows * random.gauss(0, 1) + numpy.random.randn()).square().mean()
        self.losses[self.global_step] = loss.item()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Stream:
    """Each rank walks through its data at a pace of its own, and adds noise to it."""

    def __init__(self):
        self.pace = 1 + int(os.environ["RANK"])  # Lightning may not have made its group yet
        self.position = self.served = self.epochs = 0

    def __len__(self):
        return BATCHES

    def __iter__(self):
        if self.served % BATCHES == 0:
            self.epochs += 1
        return self

    def __next__(self):
        self.served += 1
        self.position += self.pace
        return torch.rand(2, 3) + self.position + self.epochs

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def shuffled():
    rows = torch.arange(6.0 * BATCHES).view(-1, 3) + dist.get_rank()
    return DataLoader(rows, batch_size=2, shuffle=True)


def losses(kind, data, seed, path=None, module=None, **saving):
    pl.seed_everything(seed + dist.get_rank(), verbose=False)
    module = module or Noisy()
    callbacks = [ModelCheckpoint(data.__name__, "{step}", save_top_k=-1, **saving)] if saving else []
    options = {"callbacks": callbacks, "enable_checkpointing": bool(saving), "use_distributed_sampler": False}
    trainer(strategy(3, checkpoint_format=kind), max_epochs=3, **options).fit(module, data(), ckpt_path=path)
    return module.losses


def _resumes_exactly(kind):
    for data, saving, steps in (
        (Stream, {"every_n_train_steps": 2}, (2, BATCHES, BATCHES + 2)),
        (shuffled, {"every_n_epochs": 1}, (BATCHES,)),
    ):
        unbroken = losses(kind, data, 10, **saving)
        for step in steps:
            resumed = losses(kind, data, 20, f"{data.__name__}/step={step}.ckpt")
            assert resumed == {later: unbroken[later] for later in range(step, 3 * BATCHES)}, (data, step)

    afresh = Noisy()
    afresh.on_load_checkpoint = lambda checkpoint: checkpoint.pop("rank_states")
    assert losses(kind, shuffled, 20, f"shuffled/step={BATCHES}.ckpt", afresh)[BATCHES] != unbroken[BATCHES]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_run_resumes_bit_for_bit_within_an_epoch_and_at_its_end(kind):
    ranks.run(2, _resumes_exactly, kind)


def _resumes_in_one_group():
    losses("full", Stream, 10, every_n_train_steps=2)
    pl.seed_everything(20, verbose=False)
    module = Noisy()
    trainer(strategy(3, tensor_parallel_size=2)).fit(module, Stream(), ckpt_path="Stream/step=2.ckpt")
    return module.losses


def test_ranks_that_now_share_their_batches_do_not_get_their_own_states_back():
    first, second = ranks.run(2, _resumes_in_one_group)
    assert first == second and list(first) == [2, 3]
