"""The table to read before switching: a Llama that fills the devices, under DDP, FSDP2 and each stage."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._dynamo import config as dynamo_config

from benchmarks.gpu_checks.contenders import Run, free_memory, highest, time_and_peak
from benchmarks.gpu_checks.devices import compile_backend, is_real_gpu
from benchmarks.gpu_checks.llama_model import Llama, Size
from benchmarks.gpu_checks.report import Check
from benchmarks.workload import token_batch

# From the smallest to the largest.
SIZES = {
    "tiny": Size(layers=2, width=64, hidden=128, heads=4, key_value_heads=2, vocabulary=1024, length=16, lr=1e-2),
    "400M": Size(layers=16, width=1024, hidden=4096, heads=16),
    "1B": Size(layers=16, width=2048, hidden=8192, heads=32),
    "3B": Size(layers=28, width=3072, hidden=8192, heads=24),
    "8B": Size(layers=32, width=4096, hidden=14336, heads=32, tied=False),
}
NAMES = ("DDP", "FSDP2, not resharding", "FSDP2, resharding", "stage 1", "stage 2", "stage 3", "stage 3, fp32 wire")
# DDP holds 16 bytes a parameter, and a second set of gradients while it lays out its buckets.
_DDP_BYTES_A_PARAMETER = 20
_ACTIVATIONS_AND_RESERVE = 7 * 2**30
GAP_TOLERANCE = 0.05
NOTE = (
    "Llama 3's shapes, in bf16 with AdamW and clipping. Each block is checkpointed and compiled. FSDP2 sends its "
    "gradients in bf16, and the others in fp32 unless the row says otherwise. Tokens are those of all ranks, in the "
    "median step. The peak is the highest of allocated memory on any rank. The loss gap is the largest distance from "
    f"DDP's loss at any step, and must stay within {GAP_TOLERANCE:.0%} of how far that loss fell."
)


class Measurement(NamedTuple):
    tokens_a_second: float
    peak_bytes: int | None
    losses: Tensor


def largest_that_ddp_fits(device_bytes: float) -> str:
    room = (device_bytes - _ACTIVATIONS_AND_RESERVE) / _DDP_BYTES_A_PARAMETER
    return max((name for name in SIZES if SIZES[name].parameter_count() <= room), key=list(SIZES).index, default="tiny")


def checks(device: torch.device, size_name: str | None = None, micro_batches: int = 1) -> Iterator[Check]:
    size_name = size_name or _size_for(device)
    size = SIZES[size_name]
    measure = functools.cache(functools.partial(_measure, size=size, device=device, micro_batches=micro_batches))

    def row(name: str) -> dict:
        return beside_ddp(ddp=measure("DDP"), own=measure(name))

    for name in NAMES:
        title = f"{size_name}, {micro_batches * size.batch_size} x {size.length} tokens a rank, {name}"
        yield title, functools.partial(row, name)


def beside_ddp(own: Measurement, ddp: Measurement) -> dict:
    gap = (own.losses - ddp.losses).abs().max().item()
    fall = (ddp.losses[0] - ddp.losses[-1]).item()
    row = {
        "tokens_a_second": round(own.tokens_a_second),
        "beside_DDP": own.tokens_a_second / ddp.tokens_a_second,
        "peak_GiB": None if own.peak_bytes is None else own.peak_bytes / 2**30,
        "loss": f"{own.losses[0]:.3f} to {own.losses[-1]:.3f}",
        "loss_gap": gap,
    }
    return row if gap < GAP_TOLERANCE * fall else {**row, "error": f"DDP's loss fell by {fall:.3g}."}


def _size_for(device: torch.device) -> str:
    if not is_real_gpu(device):
        return "tiny"
    (negated_least,) = highest([-torch.cuda.get_device_properties(device).total_memory], device)
    return largest_that_ddp_fits(-negated_least)


# Each block is compiled alone, so DDP need not split graphs. A block that fell back to eager would spoil its row.
@dynamo_config.patch(optimize_ddp=False, fail_on_recompile_limit_hit=True)
def _measure(name: str, size: Size, device: torch.device, micro_batches: int) -> Measurement:
    rounds, calls = (4, 2) if is_real_gpu(device) else (1, 2)
    count = micro_batches * (1 + (1 + rounds) * calls)
    rank = dist.get_rank()
    batches = [token_batch(size.vocabulary, size.batch_size, size.length, rank, index) for index in range(count)]
    torch.compiler.reset()
    before = free_memory(device)
    torch.manual_seed(0)
    with device:
        model = Llama(size)
    model.compile_blocks_and_loss(compile_backend(device))
    run = Run(name, model, batches, device, micro_batches, lr=size.lr)
    seconds, peak = time_and_peak(run, rounds, calls, before)
    tokens = dist.get_world_size() * micro_batches * size.batch_size * size.length
    return Measurement(tokens / seconds, peak, run.loss_curve())
