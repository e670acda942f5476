"""Runs the real engine as one rank of many: its set-up for large Llamas on meta tensors, and a small model's fit."""

import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader

from benchmarks import scale_peers
from benchmarks.gpu_checks import training
from benchmarks.workload import Workload
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.control import Control
from lightning_shard.engine.comm.mesh import Mesh, Route, grid_from_sizes
from lightning_shard.engine.engine import Engine
from lightning_shard.engine.grads.loss_scale import LossScale
from lightning_shard.engine.plan.footprint import footprint, wire_dtype_of
from lightning_shard.engine.plan.settings import PrecisionSettings, Settings
from lightning_shard.meta_init.materializer import set_source
from lightning_shard.values import StoredValue

# Width, MLP width, layers and heads. All have a vocabulary of 128,256 and 8 key-value heads.
LLAMAS = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64), "405B": (16384, 53248, 126, 128)}
AS_DEEP_AS_8B = Workload(layers=32, width=16, heads=2, vocabulary=64, batch_size=1, length=4)
_STEPS, _STEADY_STEPS = 7, 3


class FakeMesh(Mesh):
    """Rank 0 of `ranks`. Its control is that of a lone rank, since the fake group carries no values to agree on."""

    def __init__(self, control, ranks):
        super().__init__(control, grid_from_sizes(ranks, None, 1), torch.device("meta"))

    def _route(self, over):
        return Route(0, [False] * self.size(over), [], has_relays=False)

    def add_buffer_group(self):
        """The one fake group serves all axes."""

    def group(self, over):
        return dist.group.WORLD if self.size(over) > 1 else None


@dataclass(frozen=True)
class Traffic:
    collectives: int
    sent_bytes: int


def traffic(layouts, settings, shards):
    """What a rank takes part in during a step of one micro-batch. For stage 3 it is an upper bound."""
    units = {layout.key.unit for layout in layouts} - {None}
    # The all-reduces of the norms and of the skip flag. A unit's buckets are gathered in one collective.
    count, moved = 2 + 2 * len(units), 0
    for layout in layouts:
        gathers = 1 if layout.key.unit is None else 2
        count += 1 + (layout.key.unit is None)
        moved += layout.size * (wire_dtype_of(layout.key, settings).itemsize + gathers * layout.key.dtype.itemsize)
    return Traffic(count, moved * (shards - 1) // shards)


def llama(width, mlp_width, layers, heads):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config)


def simulate(model, ranks, stage):
    """`model` is on the meta device, and is used up."""
    for param in model.parameters():
        set_source(param, StoredValue(param.shape, param.dtype, lambda _, size: torch.empty(size, device="meta")))
    for buffer in model.buffers():
        set_source(buffer, torch.zeros_like(buffer, device="cpu"))
    count = sum(param.numel() for param in model.parameters())
    settings = Settings(stage=stage, precision=PrecisionSettings("bf16"))
    optimizer = torch.optim.AdamW(model.parameters())
    control = Control(None)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        start = time.thread_time()
        engine = Engine(model, [optimizer], settings, FakeMesh(control, ranks), LossScale(False))
        set_up = time.thread_time() - start
    finally:
        dist.destroy_process_group()
    layouts = [bucket.layout for bucket in engine.weights.buckets]
    return {
        "parameters": count,
        "bytes": footprint(layouts, settings).device,
        "padding": sum(layout.size for layout in layouts) / count - 1,
        "traffic": traffic(layouts, settings, ranks),
        "set_up": set_up,
    }


class _Module(training.Module):
    on_before_optimizer_step = LightningModule.on_before_optimizer_step  # reading the gradients costs an exchange


def count_fit(count, workload, **options):
    """Fits with clipping. Returns `count(trainer)` as training starts, and what a steady step adds to it."""
    readings = []

    def read(trainer, *_):
        readings.append(Counter(count(trainer)))

    options |= {"persist_below": 0} if options["stage"] == 3 else {}
    callbacks = [LambdaCallback(on_train_start=read, on_train_batch_end=read)]
    trainer = training.trainer(torch.device("cpu"), "bf16", options, callbacks=callbacks)
    batches = [workload.batch(dist.get_rank(), index) for index in range(_STEPS)]
    trainer.fit(_Module(workload.build()), DataLoader(batches, batch_size=None))
    if trainer.precision_plugin.scaling.skipped_steps:
        raise RuntimeError("A step was skipped, so its counts are not those of a usual one.")
    # The least, since a rank that the machine holds up for seconds asks the store whether another has failed.
    steps = [after - before for before, after in pairwise(readings[-1 - _STEADY_STEPS :])]
    return readings[0], min(steps, key=Counter.total)


def network_use(rank, ranks, workload=AS_DEEP_AS_8B, **options):
    """`count_fit` for the counts of scale_peers.py, with the collectives that NCCL would get."""
    with scale_peers.absent(rank, ranks), mock.patch.object(collectives, "uses_native_collectives", lambda _: True):
        return count_fit(lambda _: scale_peers.counts, workload, **options)
