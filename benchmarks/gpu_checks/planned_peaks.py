"""The planner's peak beside the measured one, for a GPT, a Llama and a convolutional model at each stage."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_checks.devices import is_real_gpu
from benchmarks.gpu_checks.report import Check, left_out
from benchmarks.workload import Workload, token_batch
from lightning_shard import plan, shard_optimizer
from lightning_shard._compat.torch_private import without_subclass_overrides
from lightning_shard.kernels import cpu_matmul

TOLERANCE = 0.1
NOTE = (
    "The planned peak of a step beside rank 0's measured one: allocated memory on a GPU, and the bytes of live tensors "
    f"on the CPU. They must agree within {TOLERANCE:.0%}."
)


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    batch: Callable[[int], Any]  # for a rank
    loss: Callable[[nn.Module, Any], Tensor]
    block: str


def gpt(layers: int, width: int, vocabulary: int, batch_size: int, length: int) -> Case:
    size = Workload(layers, width, width // 64, vocabulary, batch_size, length)
    return Case(size.build, lambda rank: size.batch(rank, 0), lambda model, batch: model(batch), "Block")


def llama(layers: int, width: int, vocabulary: int, batch_size: int, length: int) -> Case:
    def build() -> nn.Module:
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=7 * width // 2,
            num_hidden_layers=layers,
            num_attention_heads=width // 32,
            num_key_value_heads=width // 128,
            max_position_embeddings=length,
            use_cache=False,
        )
        return transformers.LlamaForCausalLM(config)

    def batch(rank: int) -> Tensor:
        return token_batch(vocabulary, batch_size, length - 1, rank, 0)

    return Case(build, batch, lambda model, ids: model(input_ids=ids, labels=ids).loss, "LlamaDecoderLayer")


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.batch_norm, self.group_norm = nn.BatchNorm2d(width), nn.GroupNorm(4, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.silu(self.group_norm(self.first(F.relu(self.batch_norm(x))))))


def convolutional(layers: int, width: int, classes: int, batch_size: int, side: int) -> Case:
    def build() -> nn.Module:
        stem = nn.Conv2d(3, width, 3, padding=1), nn.MaxPool2d(2)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)
        return nn.Sequential(*stem, *(Residual(width) for _ in range(layers)), *head)

    def batch(rank: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(rank)
        images = torch.randn(batch_size, 3, side, side, generator=generator)
        return images, torch.randint(classes, (batch_size,), generator=generator)

    return Case(build, batch, lambda model, batch: F.cross_entropy(model(batch[0]).float(), batch[1]), "Residual")


ON_GPU = {
    "GPT": gpt(12, 1024, 32768, 4, 1024),
    "Llama": llama(8, 1024, 32768, 4, 1024),
    "convolutional": convolutional(12, 256, 1000, 32, 64),
}
ON_CPU = {
    "GPT": gpt(4, 128, 1024, 2, 128),
    "Llama": llama(4, 128, 1024, 2, 128),
    "convolutional": convolutional(4, 96, 10, 4, 16),
}


def checks(device: torch.device) -> Iterator[Check]:
    on_gpu = is_real_gpu(device)
    # The simulated device has no fused attention, so a transformer saves more there than the plan for a GPU says.
    small = "convolutional" if device.type == "cuda" else "GPT"
    for name, case in (ON_GPU if on_gpu else {small: ON_CPU[small]}).items():
        if name == "Llama" and importlib.util.find_spec("transformers") is None:
            yield name, left_out("transformers is not installed")
            continue
        variants: dict[str, dict] = {f"stage {stage}": {"stage": stage} for stage in (1, 2, 3)}
        if on_gpu:  # on the CPU, what is offloaded cannot be told from the rest
            variants["stage 3, offload"] = {"stage": 3, "offload": True}
            variants["stage 3, checkpointing"] = {"stage": 3, "activation_checkpointing": [case.block]}
            variants["stage 3, 8-bit moments"] = {"stage": 3, "state_dtype": "int8"}
        for variant, options in variants.items():
            yield f"{name}, {variant}", functools.partial(_row, case, device, options)


def _row(case: Case, device: torch.device, options: dict) -> dict:
    planned, measured = planned_peak(case, device, **options), measured_peak(case, device, **options)
    row = {"planned_MiB": planned / 2**20, "measured_MiB": measured / 2**20, "ratio": planned / measured}
    return row if abs(row["ratio"] - 1) <= TOLERANCE else {**row, "error": f"They differ by over {TOLERANCE:.0%}."}


def planned_peak(case: Case, device: torch.device, stage: int, offload: bool = False, **options: Any) -> int:
    with torch.device("meta"):
        model = case.build()
    options |= {"example_input": case.batch(0), "loss_fn": case.loss, "device_type": device.type}
    return plan(model, dist.get_world_size(), **options)[f"stage {stage}{', offload' * offload}"].peak_bytes


def measured_peak(
    case: Case, device: torch.device, dtype: str = "bf16", accumulate_grad_batches: int = 1, **options: Any
) -> int:
    """Of the second step, when the optimizer has its state and the units know which comes next."""
    with _meter(device) as meter:
        with device:
            model = case.build()
        trained = [param for param in model.parameters() if param.requires_grad]
        optimizer = shard_optimizer(model, torch.optim.AdamW(trained), dtype=dtype, **options)
        given = case.batch(dist.get_rank())
        batch = given.to(device) if isinstance(given, Tensor) else [tensor.to(device) for tensor in given]
        for _ in range(2):
            meter.reset_peak()
            for _ in range(accumulate_grad_batches):
                with torch.autocast(device.type, torch.bfloat16, enabled=dtype == "bf16"):
                    loss = case.loss(model, batch)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return meter.peak


@contextlib.contextmanager
def _meter(device: torch.device) -> Iterator[Any]:
    if device.type == "cuda":
        gc.collect()
        yield _Allocated(device)
        return
    # A CPU without bf16 instructions multiplies through fp32 copies, which are as large as these small layers.
    with mock.patch.object(cpu_matmul, "cpu_multiplies", lambda dtype: True), LiveTensors() as meter:
        yield meter


class _Allocated:
    def __init__(self, device: torch.device) -> None:
        # cuBLAS keeps a workspace for each thread from its first product on, and that is no tensor of the step's.
        weight = torch.ones(64, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
        F.linear(weight, weight, weight[0]).sum().backward()
        self._device, self._level = device, torch.cuda.memory_allocated(device)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    @property
    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self._device) - self._level


class LiveTensors(TorchDispatchMode):
    """The most bytes that the storages used inside it held after any operation. They may be resized meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self.peak = 0

    def reset_peak(self) -> None:
        self.peak = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            # Arguments count too, since the engine turns dispatch modes off while it gathers weights.
            self._storages.update({id(storage): storage for storage in _storages_in((args, kwargs, result))})
            self.peak = max(self.peak, sum(map(torch.UntypedStorage.nbytes, self._storages.values())))
        return result


def _storages_in(values: Any) -> list[torch.UntypedStorage]:
    """Those that own their memory. A slice of another storage cannot be resized."""
    tensors = [leaf for leaf in tree_leaves(values) if type(leaf) is Tensor or isinstance(leaf, nn.Parameter)]
    with without_subclass_overrides():
        return [storage for x in tensors if x.is_cpu and (storage := x.untyped_storage()).resizable()]
