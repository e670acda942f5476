"""The `nccl` backend: gloo, registered for `cuda` alone. torch's own code makes and splits the groups.

`native/collectives.h` gives its collectives NCCL's order, and compares them between the ranks.
"""

import functools
import os
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# torch keeps only the C++ half of a backend, and would later get it back as a plain ProcessGroupGloo.
_communicators = []


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)
        # The default group lists none. gloo's split then reads out of bounds, unless it is the process's first group.
        self.options.global_ranks_in_group = options.global_ranks_in_group or list(range(size))
        self.options.group_name = options.group_name
        _communicators.append(self)

    def perform_nocolor_split(self, device):
        """NCCL needs the ranks outside a new group to take part in the split. gloo does not."""


def forget_communicators():
    _communicators.clear()


def _copy_options(options, memo):
    """`split_group` deep-copies a backend's options, which gloo's do not allow."""
    copy = type(options)()
    copy._devices = options._devices
    copy._timeout = options._timeout
    copy._threads = options._threads
    return copy


def _averaging_integers(stock):
    """NCCL can, and Lightning asks for it when it logs an integer. gloo cannot."""

    def allreduce(group, tensors, *args, **kwargs):
        options = args[0] if args else None
        if getattr(options, "reduceOp", None) != dist.ReduceOp.AVG or tensors[0].is_floating_point():
            return stock(group, tensors, *args, **kwargs)
        options.reduceOp = dist.ReduceOp.SUM
        work = stock(group, tensors, options)
        work.wait()
        tensors[0].floor_divide_(group.size())
        return work

    return allreduce


def _between_synchronizations(stock):
    """Lightning builds DDP on a side stream that it does not order with the default one. That race is not ours."""

    @functools.wraps(stock)
    def __init__(*args, **kwargs):
        torch.cuda.synchronize()
        stock(*args, **kwargs)
        torch.cuda.synchronize()

    return __init__


def install():
    # gloo's threads, which inherit this, would otherwise preempt a sender and then spin on its lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    vars(dist.distributed_c10d).update(_NCCL_AVAILABLE=True, ProcessGroupNCCL=ProcessGroupNCCL)
    dist.distributed_c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    if hasattr(dist.distributed_c10d, "_register_nccl_backend"):  # torch 2.16 would choose another class
        dist.distributed_c10d._NCCL_LEGACY_AVAILABLE = True
        dist.distributed_c10d._register_nccl_backend(use_legacy=True)
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16  # 2.28.0
    torch._C._nccl_version_suffix = bytes
    dist.ProcessGroupGloo._Options.__deepcopy__ = _copy_options
    dist.ProcessGroup.allreduce = _averaging_integers(dist.ProcessGroup.allreduce)
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # this build's DDP has no timer for CUDA
    DistributedDataParallel.__init__ = _between_synchronizations(DistributedDataParallel.__init__)
