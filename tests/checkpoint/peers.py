"""Runs under Lightning's other sharding strategies, on CPU ranks.

`python -m tests.checkpoint.peers FOLDER` needs DeepSpeed, and wrote tests/data/deepspeed.
"""

import json
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from tests import ranks
from tests.training import loader, trainer


class Tied(pl.LightningModule):
    """It has a tie, a frozen layer, buffers, odd sizes, two parameter groups in another order, and a scheduler."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(7, 5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 5))
        self.head = nn.Linear(5, 7, bias=False)
        self.head.weight = self.embed.weight
        self.losses = []

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for part in (self.body, self):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def forward(self, ids):
        return self.head(self.body(self.frozen(self.embed(ids))))

    def training_step(self, ids):
        loss = nn.functional.cross_entropy(self(ids), (ids + 1) % 7)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        trained = [param for param in self.parameters() if param.requires_grad]
        groups = [{"params": trained[:2:-1], "weight_decay": 0.1}, {"params": trained[:3], "lr": 0.02}]
        optimizer = torch.optim.AdamW(groups, lr=0.05, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=6)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Fsdp1OnCpu(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)

    def barrier(self, name=None):
        dist.barrier()


class DeepSpeedOnCpu(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)  # DeepSpeed wants an index.

    def setup_distributed(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # Building it would take minutes.
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def fsdp2():
    return ModelParallelStrategy(data_parallel_size=dist.get_world_size(), tensor_parallel_size=1)


def fsdp1():
    return Fsdp1OnCpu(state_dict_type="sharded")


def losses(strategy, path=None, save=None):
    """This rank's, up to the end of the second epoch. `save` names a checkpoint of the end of the first."""
    data = torch.randint(7, (3, 6), generator=torch.Generator().manual_seed(dist.get_rank()))
    keeper = pl.callbacks.LambdaCallback(
        on_train_epoch_end=lambda runner, _: save and runner.current_epoch == 0 and runner.save_checkpoint(save)
    )
    module = Tied(seed=1 if path else 0)
    trainer(strategy, max_epochs=2, callbacks=[keeper]).fit(module, loader(data), ckpt_path=path)
    return module.losses


def _under_deepspeed(stage, folder):
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero.update(round_robin_gradients=stage == 2, sub_group_size=10)  # Both change where a parameter lies.
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 6}
    return losses(DeepSpeedOnCpu(config=config), save=folder / f"zero{stage}.ckpt")


def write_deepspeed_checkpoints(folder):
    on_cpu = {"DS_ACCELERATOR": "cpu"}
    unbroken = {stage: ranks.run(2, _under_deepspeed, stage, folder, env=on_cpu, limit=500) for stage in (1, 2, 3)}
    (folder / "losses.json").write_text(json.dumps(unbroken) + "\n")
    for script in folder.glob("*/*.py"):
        script.unlink()


if __name__ == "__main__":
    write_deepspeed_checkpoints(Path(sys.argv[1]).resolve())
