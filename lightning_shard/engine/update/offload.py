"""The weights' way to the masters and back around an update, and with offload the threads that the update runs on.

With offload each bucket goes up while the host updates the next. Only plain parameters come down first, as they may
have been edited (Note [Edits]). A sharded tensor's edits are in its masters already.
"""

from __future__ import annotations

import os
import socket
import warnings
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from lightning_shard.engine.comm.mesh import Mesh
from lightning_shard.engine.params.bucket import Bucket
from lightning_shard.engine.params.weights import Publish
from lightning_shard.engine.update.shard import Work


def one_by_one(work: Work, publish: Publish, fused: bool) -> Iterator[Tensor | None]:
    """Yields once for each bucket's update, and then publishes the bucket.

    A `fused` update may get a half shard, to which it must write the rounded masters.
    """
    absorb_edits(each.bucket for each in work.buckets)
    for grad_bucket, entries in work.buckets.items():
        bucket = grad_bucket.bucket
        is_written_whole = fused and len(entries) == len(grad_bucket.gradients)
        if fused and bucket.half_shard_beside_master is not None:
            yield bucket.half_shard_beside_master
        elif is_written_whole and bucket.storage.on_host and bucket.key.dtype != bucket.key.master_dtype:
            staged = bucket.state_pool.take(bucket.exact.numel(), bucket.key.dtype)
            yield staged
            bucket.upload_weights(staged)
        else:
            yield None
            bucket.round_masters()
        publish(bucket)


def absorb_edits(buckets: Iterable[Bucket]) -> None:
    downloads = [(bucket, bucket.download_weights()) for bucket in buckets if bucket.may_hide_edits]
    for bucket, download in reversed(downloads):  # the last one first, so that the host waits only once
        bucket.absorb_edits(download)


def warn_of_idle_cores(mesh: Mesh) -> None:
    """Launchers give each rank one thread, which is enough only while the device does the update. Collective."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    ranks = mesh.control.all_gather_object((socket.gethostname(), cores))
    share = cores_of_a_rank(ranks, mesh.network.rank)
    if mesh.device.type != "cpu" and mesh.network.rank == 0 and torch.get_num_threads() == 1 < share:
        warnings.warn(
            f"offload=True updates the weights on the CPU, but this rank has 1 thread, and {share} cores to itself. "
            f"Set OMP_NUM_THREADS={share}, or call torch.set_num_threads({share}).",
            stacklevel=1,
        )


def cores_of_a_rank(ranks: list[tuple[str, set[int]]], rank: int) -> int:
    """`ranks` has each one's host, and the cores that it may run on."""
    host, cores = ranks[rank]
    return len(cores) // sum(other == host and bool(theirs & cores) for other, theirs in ranks)
