"""The parts of the check: what each says in the report, and the jobs that it is made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks.gpu_checks import (
    failures,
    features,
    gpt,
    groups,
    kernel_tests,
    kernel_times,
    llama,
    long_sequences,
    parity,
    planned_peaks,
    recipes,
    uneven,
)
from benchmarks.gpu_checks.devices import is_real_gpu
from benchmarks.gpu_checks.isolation import Checks, Job

# Takes a time limit in seconds, and returns rows.
RunJob = Callable[[float], list[dict]]
_AGAINST_ONE_PROCESS = (
    "The update error is the largest of any tensor, against training in one process with torch alone, as a share of "
    "how far that training moved the tensor."
)


@dataclass(frozen=True)
class Part:
    title: str
    note: str
    jobs: Sequence[RunJob]
    timed: bool = False  # then nothing runs beside it
    under_torchrun: Checks | None = None  # None if it needs ranks of its own, or a folder that all ranks share


def all_parts(device_type: str, world: int, llama_size: str | None = None, micro_batches: int = 1) -> dict[str, Part]:
    """In the order in which they start, which puts the long ones first."""

    def jobs(ranks: int, checks: Checks, shares: int = 1, **options: float) -> list[RunJob]:
        # Without a GPU, starting more ranks would cost more than it saves.
        shares = shares if is_real_gpu(device_type) else 1
        job = Job(checks, device_type, ranks, **options)
        return [replace(job, share=(first, shares)).run for first in range(shares)]

    # On a lone GPU two ranks take turns, so that there is something to shard and to send.
    several = max(world, 2)
    llama_table = partial(llama.checks, size_name=llama_size, micro_batches=micro_batches)
    return {
        "compile": Part("torch.compile", _AGAINST_ONE_PROCESS, jobs(several, features.compilation, check_limit=240)),
        "kernels": Part(
            "Kernel tests",
            "Each kernel against float64, on its Triton path and on its torch path.",
            [partial(kernel_tests.run, files, device_type) for files in kernel_tests.shares(device_type)],
        ),
        "planner": Part("The planner", planned_peaks.NOTE, jobs(several, planned_peaks.checks, shares=2)),
        "parity": Part(
            "Training parity", parity.NOTE, jobs(several, parity.checks, shares=2), under_torchrun=parity.checks
        ),
        "models": Part(
            "Meta initialisation, SyncBatchNorm, RNNs and a second stream",
            f"The RNNs call `flatten_parameters` in forward. {_AGAINST_ONE_PROCESS}",
            jobs(several, features.models),
        ),
        "uneven": Part(
            "Ranks that take different paths",
            f"{uneven.NOTE} {_AGAINST_ONE_PROCESS}",
            jobs(several, uneven.checks),
            under_torchrun=uneven.checks,
        ),
        "recipes": Part(
            "Other optimizers, an EMA, Fabric and quantised weights",
            _AGAINST_ONE_PROCESS,
            jobs(several, recipes.checks),
            under_torchrun=recipes.checks,
        ),
        "long-sequences": Part(
            "Long sequences, experts and float8",
            _AGAINST_ONE_PROCESS,
            jobs(several, long_sequences.checks),
            under_torchrun=long_sequences.checks,
        ),
        "groups": Part(
            "Process groups and replicas",
            f"{groups.NOTE} {_AGAINST_ONE_PROCESS}",
            jobs(groups.RANKS, groups.checks, make_group=False),
            under_torchrun=groups.checks,
        ),
        "tensor-parallel": Part(
            "Tensor parallelism",
            f"Two shards by two tensor-parallel ranks. {_AGAINST_ONE_PROCESS}",
            jobs(features.TENSOR_PARALLEL_RANKS, features.tensor_parallelism),
        ),
        "checkpoints": Part(
            "Checkpoints",
            f"A Trainer saves half-way, and another resumes. {_AGAINST_ONE_PROCESS}",
            jobs(several, features.checkpoints),
        ),
        "failures": Part(
            "Failures", failures.NOTE, [partial(failures.inject, name, device_type) for name in failures.FAULTS]
        ),
        "kernel-times": Part(
            "Kernel times",
            "Bandwidth counts the bytes that the fused form must read and write, as a share of a copy's.",
            jobs(1, kernel_times.checks),
            timed=True,
        ),
        "ratios": Part(
            "Step ratios",
            "The two take turns of several steps, whose first is dropped. Speed is the peer's time over ours: the "
            "median of the rounds, and their range.",
            jobs(world, gpt.ratios),
            timed=True,
        ),
        "offload": Part(
            "Offload",
            "Beside FSDP2 with `CPUOffloadPolicy`, timed in the same way. Both get the rank's share of the cores.",
            jobs(world, gpt.offload),
            timed=True,
        ),
        "gpt": Part(
            "GPT step",
            "bf16, AdamW and clipping. The median step, rank 0's calls of Python functions in a step, and the highest "
            "peak of allocated memory on any rank.",
            jobs(world, gpt.steps),
            timed=True,
        ),
        "llama": Part(
            "Llama", llama.NOTE, jobs(world, llama_table, check_limit=300), timed=True, under_torchrun=llama_table
        ),
    }
