"""Optimizers besides Adam, an average of the weights, Fabric and a quantised base, each against one process."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.gpu_checks import devices, training
from benchmarks.gpu_checks.report import Check, left_out
from benchmarks.gpu_checks.training import MAX_NORM, Module, Weights, batches, compare, weights_of, workload
from lightning_shard import fabric as sharded_fabric
from lightning_shard import full_state_dict

_DTYPE = "bf16"
_DECAY = 0.5
OPTIMIZERS = {
    "SGD with momentum": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    # Each tensor has one owner, so NCCL reduces and broadcasts. With this eps the update follows the gradient's size.
    "Adafactor, on whole tensors": partial(torch.optim.Adafactor, lr=0.1, eps=(0.01, 0.1)),
}


def checks(device: torch.device) -> Iterator[Check]:
    for name, make_optimizer in OPTIMIZERS.items():
        for stage in (2, 3):
            yield f"{name}, stage {stage}", partial(optimizer, device, stage, make_optimizer)
    yield "An EMA on the device, stage 2", partial(average, device, 2, None)
    yield "An EMA on the host, stage 3", partial(average, device, 3, "cpu")
    for stage in (2, 3):
        yield f"Fabric, stage {stage}", partial(under_fabric, device, stage)
    for package, (kind, quantise) in QUANTISERS.items():
        name = f"A frozen base in {package}'s {kind}, stage 3"
        if importlib.util.find_spec(package) is None:
            yield name, left_out(f"{package} is not installed")
        elif package == "bitsandbytes" and device.type == "cuda" and not devices.is_real_gpu(device):
            yield name, left_out("its kernels need a real GPU")
        else:
            yield name, partial(quantised_base, device, quantise)


def optimizer(device: torch.device, stage: int, make_optimizer: training.MakeOptimizer) -> dict:
    return training.fit_and_compare(Module(workload(device).build(), make_optimizer), device, _DTYPE, stage)


def average(device: torch.device, stage: int, lies_on: str | None) -> dict:
    """The callback leaves the average in the model when training ends."""
    model = workload(device).build()
    start = weights_of(model)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(_DECAY))
    training.in_one_process(workload(device).build(), device, _DTYPE, after_step=averaged.to(device).update_parameters)
    callback = EMAWeightAveraging(device=lies_on, decay=_DECAY)
    trainer = training.trainer(device, _DTYPE, training.small_buckets(model, stage), callbacks=[callback])
    trainer.fit(Module(model), training.loader(batches(device, dist.get_rank())))
    return compare(full_state_dict(model), weights_of(averaged.module), start, _DTYPE)


def under_fabric(device: torch.device, stage: int) -> dict:
    model = workload(device).build()
    expected, start = training.reference(model, device, _DTYPE)
    fabric = Fabric(
        accelerator=device.type,
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=devices.node_count(),
        strategy=sharded_fabric.GroupShardedStrategy(dtype=_DTYPE, **training.small_buckets(model, stage)),
        plugins=LightningEnvironment(),
    )
    fabric.launch()
    wrapped, adamw = fabric.setup(model, training.adamw(model.parameters()))
    for tokens in batches(device, dist.get_rank()):
        fabric.backward(wrapped(tokens))
        fabric.clip_gradients(wrapped, adamw, max_norm=MAX_NORM)
        adamw.step()
        adamw.zero_grad()
    return compare(full_state_dict(model), expected, start, _DTYPE)


def _torchao_int8(linear: nn.Linear) -> nn.Module:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(linear, Int8WeightOnlyConfig())
    return linear


def _bitsandbytes_nf4(linear: nn.Linear) -> nn.Module:
    from bitsandbytes.nn import Linear4bit

    layer = Linear4bit(linear.in_features, linear.out_features, compute_dtype=torch.bfloat16, quant_type="nf4")
    layer.load_state_dict(linear.state_dict())
    return layer


QUANTISERS = {"torchao": ("int8", _torchao_int8), "bitsandbytes": ("NF4", _bitsandbytes_nf4)}


def quantised_base(device: torch.device, quantise: Callable[[nn.Linear], nn.Module]) -> dict:
    """The MLPs are quantised, and the rest trains, by gradients that pass through them."""

    def build() -> nn.Module:
        model = workload(device).build()
        for block in model.blocks:
            block.up = quantise(block.up).requires_grad_(False)
            block.down = quantise(block.down).requires_grad_(False)
        return model

    def trained(weights: Weights) -> Weights:
        return {name: weights[name] for name, param in model.named_parameters() if param.requires_grad}

    model = build()
    start = trained(workload(device).build().state_dict())
    expected = training.in_one_process(build(), device, _DTYPE)
    training.train(model, training.shard(model, device, _DTYPE, 3), batches(device, dist.get_rank()), _DTYPE)
    return compare(trained(full_state_dict(model)), trained(expected), start, _DTYPE)
