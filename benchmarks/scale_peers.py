"""Stands in for all ranks of a job but one, and counts what that one asks of the network.

The absent ranks always say what this one says, and are never late. So the values that it computes mean nothing, but it
makes the calls that it would make in a real job.
"""

import contextlib
import os
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist

DEVICE_BACKEND, HOST_BACKEND = "absent_device", "absent_host"
RANKS_A_NODE = 8
counts = Counter()


class Store(dist.Store):
    def __init__(self, others):
        super().__init__()
        self._others, self._values = others, {}

    def _answer(self, value=None):
        counts["store_requests"] += 1
        return value

    def set(self, key, value):
        self._values[key] = self._answer(value)

    def get(self, key):
        return self._answer(self._values.get(key, b"written by an absent rank/"))

    def add(self, key, amount):
        """Adding 0 reads a count of the other ranks."""
        return self._answer(amount or self._others)

    def check(self, keys):
        return self._answer(all(key in self._values for key in keys))

    def wait(self, keys, timeout=None):
        self._answer()


class Done(dist.Work):
    def __init__(self, finish=None):
        super().__init__()
        self._finish = finish

    def wait(self, timeout=None):
        if self._finish is not None:
            self._finish()
        return True

    def is_completed(self):
        return True


class Group(dist.ProcessGroup):
    def __init__(self, options, _=None):
        super().__init__(options.group_rank, options.group_size)
        self._name, self._description = options.group_id, ""

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, description):
        self._description = description

    def allgather(self, outputs, tensors, options=None):
        for output in outputs[0]:
            output.copy_(tensors[0])
        return Done()

    def getGroupName(self):  # torch's C++ code asks by these two names
        return self._name

    def getGroupDesc(self):
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
    _device_types = property(lambda self: [torch.device("cpu")])


class DeviceGroup(Group):
    """In NCCL's place. A sum or a broadcast leaves this rank's values as they are."""

    def __init__(self, options, _=None):
        super().__init__(options)
        counts["communicators"] += 1

    def allreduce(self, *_, **__):
        return Done()

    broadcast = barrier = allreduce

    def all_to_all_single(self, output, *_, **__):
        output.zero_()
        return Done()

    alltoall_base = all_to_all_single

    def all_gather_single(self, output, tensor, options=None):
        # The others' weights are zeros. A copy of this shard would make weights of its padding, which may be NaN.
        own = tensor.clone()
        output.zero_().view(self.size(), -1)[self.rank()].copy_(own)
        return Done()

    def all_gather_single_coalesced(self, outputs, tensors, options=None):
        for output, tensor in zip(outputs, tensors, strict=True):
            self.all_gather_single(output, tensor)
        return Done()

    def reduce_scatter_single(self, output, tensor, options=None):
        output.copy_(tensor.view(self.size(), -1)[self.rank()])
        return Done()

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced


class HostGroup(Group):
    """In gloo's place. As gloo does, it leaves its address in the store, and reads that of each rank it connects to."""

    def __init__(self, options, _=None):
        super().__init__(options)
        self._store, self._connected, self._sent = options.store, {self.rank()}, None
        self._store.set(str(self.rank()), "an address")
        if os.environ.get("TORCH_GLOO_LAZY_INIT") != "1":
            self._connect(*range(self.size()))

    def _connect(self, *peers):
        for peer in set(peers) - self._connected:
            self._store.wait([str(peer)])
            self._store.get(str(peer))
            self._connected.add(peer)
            counts["sockets"] += 1

    def send(self, tensors, peer, tag):
        self._connect(peer)
        self._sent = tensors[0].clone()
        # An exchange among all ranks takes several messages, of which one goes to the next rank.
        counts.update(host_messages=1, host_exchanges=int(peer == (self.rank() + 1) % self.size()))
        return Done()

    def recv(self, tensors, peer, tag):
        self._connect(peer)
        return Done(lambda: tensors[0].copy_(self._sent))

    def allgather(self, outputs, tensors, options=None):
        """gloo's goes around a ring."""
        self._connect((self.rank() - 1) % self.size(), (self.rank() + 1) % self.size())
        counts.update(host_messages=self.size() - 1, host_exchanges=1)
        return super().allgather(outputs, tensors)

    def all_gather_single(self, output, tensor, options=None):
        """torch 2.16 gathers objects this way."""
        return self.allgather([output.view(self.size(), *tensor.shape).unbind()], [tensor])


@contextlib.contextmanager
def absent(rank, size):
    """Makes this process a rank of a job, with `counts` at zero once the default group exists, as it does under DDP."""
    for name, kind in [(DEVICE_BACKEND, DeviceGroup), (HOST_BACKEND, HostGroup)]:
        dist.Backend.register_backend(name, kind, extended_api=True, devices=["cpu"])
        # torch 2.16 would attach its flight recorder, which needs a backend in C++.
        getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set()).add(name)
    make_groups, on_a_node = dist.new_subgroups_by_enumeration, min(size, RANKS_A_NODE)

    def without_gloo(parts, timeout, backend, **options):
        return make_groups(parts, timeout, HOST_BACKEND if backend == "gloo" else backend, **options)

    place = {"NODE_RANK": rank // on_a_node, "LOCAL_RANK": rank % on_a_node, "LOCAL_WORLD_SIZE": on_a_node}
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1"),
        mock.patch.object(dist, "new_subgroups_by_enumeration", without_gloo),
        mock.patch.object(dist, "broadcast_object_list"),  # Lightning's, of what every rank has already
    ):
        store = Store(size - 1)
        dist.init_process_group(DEVICE_BACKEND, store=store, rank=rank, world_size=size)
        counts.clear()
        try:
            yield
        finally:
            dist.destroy_process_group()
