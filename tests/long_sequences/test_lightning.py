"""All the options at once, through the Trainer, LightningCLI and Fabric, with Lightning's own samplers."""

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.cli import LightningCLI
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_shard import GroupShardedStrategy, chunk_loss, fabric, full_state_dict
from tests import ranks
from tests.engine.side_by_side import on_ranks
from tests.long_sequences.models import FP32, assert_same_weights, batch, build, loss_of, sgd, train
from tests.training import trainer

ALL = {
    "stage": 3,
    "persist_below": 0,
    "activation_checkpointing": ["MixtralDecoderLayer"],
    "activation_offload": True,
    "context_parallel_size": 2,
    "expert_parallel_size": 2,
}


def loader(groups, steps=range(2)):
    """In the order in which a distributed sampler deals it out."""
    data = [batch(source, step) for step in steps for source in range(groups)]
    return DataLoader(data, batch_size=None)


class Language(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = chunk_loss(build("mixtral"))

    def training_step(self, data):
        return loss_of(self.model, data)

    def validation_step(self, data):
        output = self.model(**data)
        self.log("hits", (output.logits.argmax(-1) == data["labels"]).float().sum(), batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return sgd(self)


def trained(groups, steps=2):
    reference = build("mixtral")
    train(reference, sgd(reference), range(groups), steps)
    return reference


def unshuffled(groups, steps):
    data = loader(groups, steps).dataset
    sampler = torch.utils.data.DistributedSampler(
        data, groups, dist.get_rank() * groups // dist.get_world_size(), False
    )
    return DataLoader(data, batch_size=None, sampler=sampler)


@on_ranks(2)
def test_the_trainer_gives_a_group_one_batch():
    """With one step in an epoch, the sampler's shuffling changes nothing. The module is left as it came."""
    module = Language()
    fitting = trainer(GroupShardedStrategy(**ALL), use_distributed_sampler=True)
    fitting.fit(module, loader(1, [0]), loader(1))
    assert fitting.num_val_batches == [2] and "hits" in fitting.callback_metrics
    assert_close(module.model.state_dict(), trained(1, steps=1).state_dict(), **FP32)
    assert not any("_lightning_shard" in name for each in module.model.model.modules() for name in vars(each))


def fit_epoch(path, step, resume, options):
    module = Language()
    fitting = trainer(GroupShardedStrategy(**{**ALL, **options}), max_epochs=1 + step)
    fitting.fit(module, unshuffled(2, [step]), ckpt_path=resume)
    fitting.save_checkpoint(path)
    return full_state_dict(module.model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_a_checkpoint_resumes_with_other_sizes(kind, tmp_path):
    runs = [(4, {"expert_parallel_size": 4}), (2, {"expert_parallel_size": 1, "context_parallel_size": 1}), (4, {})]
    for step, (world, options) in enumerate(runs):
        resume = tmp_path / f"{step - 1}.ckpt" if step else None
        options = {**options, "checkpoint_format": kind}
        weights = ranks.run(world, fit_epoch, tmp_path / f"{step}.ckpt", step, resume, options)[0]
    assert_close(dict(weights), dict(trained(2, steps=3).state_dict()), **FP32)


@pytest.mark.slow
@on_ranks(4)
def test_fabric():
    launcher = Fabric(accelerator="cpu", devices=4, strategy=fabric.GroupShardedStrategy(**ALL))
    launcher.launch()
    model = chunk_loss(build("mixtral"))
    wrapped, optimizer = launcher.setup(model, sgd(model))
    launcher.setup(torch.nn.Linear(2, 2))  # a second model, with no experts and no blocks
    for data in launcher.setup_dataloaders(loader(2)):
        launcher.backward(loss_of(wrapped, data))
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, trained(2))


def test_lightning_cli():
    strategy = {"class_path": "lightning_shard.GroupShardedStrategy", "init_args": ALL}
    arguments = {"trainer": {"strategy": strategy, "accelerator": "cpu", "devices": 2, "logger": False}}
    cli = LightningCLI(pl.LightningModule, args=arguments, run=False, seed_everything_default=False)
    assert cli.trainer.strategy.settings == GroupShardedStrategy(**ALL).settings
