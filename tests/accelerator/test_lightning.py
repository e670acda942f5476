"""The Trainer and Fabric with `accelerator="cuda"`, in a process group that Lightning makes, against one process."""

import os

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.testing import assert_close

from lightning_shard import ShardedEMA, fabric, full_state_dict
from tests import ranks
from tests.accelerator.support import FP32, assert_equal_weights
from tests.training import Module, Net, adamw, batch, batches, loader, loss_of, one_process, sgd, small, strategy
from tests.training import trainer as trainer_in_a_group

STEPS = 3


def rank_and_world():
    """A Trainer removes WORLD_SIZE when it ends."""
    return int(os.environ["RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])


def own_batches(count):
    return loader(batches(count, rank_and_world()[0]))


def trainer(strategy, **options):
    return trainer_in_a_group(strategy, accelerator="cuda", devices=rank_and_world()[1], **options)


def run(world, function, *args, **kwargs):
    ranks.run_simulated(world, function, *args, backend=None, **kwargs)


class Validating(Module):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def validation_step(self, data):
        loss = loss_of(self, data)
        self.mean.update(loss)
        self.log("metric", self.mean)
        self.log("loss", loss, sync_dist=True, batch_size=1)


def mean_loss(weights, world):
    net = Net()
    net.load_state_dict(weights)
    return torch.stack([loss_of(net, batch(rank, 0)) for rank in range(world)]).mean().detach()


def fit_and_validate(stage, **options):
    _, world = rank_and_world()
    module = Validating()
    fitting = trainer(strategy(stage, **options), accumulate_grad_batches=2)
    fitting.fit(module, own_batches(2 * STEPS), own_batches(1))
    assert dist.get_backend() == "nccl" and dist.group.WORLD.bound_device_id is not None
    expected = one_process(Net(), sgd, world, STEPS, accumulate=2)
    assert_equal_weights(module.net.state_dict(), expected)
    for name in ("metric", "loss"):
        assert_close(fitting.callback_metrics[name].cpu(), mean_loss(expected, world), **FP32)


@pytest.mark.parametrize(
    ("world", "stage", "options"), [(2, 1, {}), (2, 2, {"offload": True}), (2, 3, {}), (4, 3, {"shard_size": 2})]
)
def test_fitting_and_validation(world, stage, options):
    """With replicas, the engine's groups are split from Lightning's."""
    run(world, fit_and_validate, stage, **options)


def fit_with_ema(stage, device):
    module = Validating()
    fitting = trainer(strategy(stage), callbacks=[ShardedEMA(decay=0.5, device=device)])
    fitting.fit(module, own_batches(STEPS), own_batches(1))
    average = one_process(Net(), sgd, 2, 1)
    for steps in range(2, STEPS + 1):
        average = {name: (average[name] + value) / 2 for name, value in one_process(Net(), sgd, 2, steps).items()}
    assert_equal_weights(module.net.state_dict(), average)
    assert_close(fitting.callback_metrics["loss"].cpu(), mean_loss(average, 2), **FP32)


@pytest.mark.parametrize(("stage", "device"), [(2, None), (3, "cpu")])
def test_an_ema(stage, device):
    run(2, fit_with_ema, stage, device)


def save_and_resume(saving, resuming):
    rank, world = rank_and_world()
    checkpoints = ModelCheckpoint("checkpoints", filename="half_way")
    first = trainer(strategy(**saving), enable_checkpointing=True, callbacks=[checkpoints])
    first.fit(Module(make_optimizer=adamw), own_batches(2))
    module = Module(Net(seed=1), adamw)
    later_batches = loader(batches(4, rank)[2:])
    trainer(strategy(**resuming), max_epochs=2).fit(module, later_batches, ckpt_path="checkpoints/half_way.ckpt")
    assert_equal_weights(module.net.state_dict(), one_process(Net(), adamw, world, 4))


@pytest.mark.parametrize(
    ("saving", "resuming"),
    [
        ({"stage": 3}, {"stage": 2, "offload": True}),
        ({"stage": 1, "checkpoint_format": "sharded"}, {"stage": 3}),
        ({"stage": 3, "offload": True, "checkpoint_format": "sharded", "save_in_background": True}, {"stage": 2}),
    ],
)
def test_checkpoints(saving, resuming):
    run(2, save_and_resume, saving, resuming)


def train_with_fabric(stage, checkpoint_format):
    """Each step begins with a new model, and the last step's checkpoint."""
    rank, world = rank_and_world()
    chosen = fabric.GroupShardedStrategy(**small(stage), checkpoint_format=checkpoint_format)
    front = Fabric(accelerator="cuda", devices=world, strategy=chosen)
    front.launch()
    for step in range(2):
        with front.init_module():
            model = Net(seed=step)
        model, optimizer = front.setup(model, sgd(model.parameters()))
        state = {"model": model, "optimizer": optimizer}
        if step:
            front.load(f"{step - 1}.ckpt", state)
        front.backward(loss_of(model, front.to_device(batch(rank, step))))
        optimizer.step()
        front.save(f"{step}.ckpt", state)
    assert_equal_weights(full_state_dict(model.module), one_process(Net(), sgd, world, 2))


@pytest.mark.parametrize(("stage", "checkpoint_format"), [(2, "full"), (3, "sharded")])
def test_fabric(stage, checkpoint_format):
    run(2, train_with_fabric, stage, checkpoint_format)
