"""A backend for CPU tensors that fails as NCCL does, and records each communicator's collectives.

- A collective is only queued. It starts after those before it on its communicator, and after all that this rank had
  awaited, as a kernel waits for its stream.
- A peer that has died, or has entered another collective, is waited for until the timeout.
- `abort` ends the waits without an error, and leaves the outputs undefined. The communicator is then dead for good.
- After `run_ahead()`, `wait` does not block the host. Before it, it does, in place of the read that would follow: the
  CPU computes on the host, and would otherwise never see a right value.

gloo carries the bytes, on connections that nothing else can reach. Pass `backend=NAME` to `tests.ranks`.

It is no part of `tests/simulated_device`, whose operators run at once and so need each collective to have ended: a host
that runs ahead of a collective which never ends cannot be shown there.
"""

import contextlib
import os
import pickle
import queue
import threading

import torch
import torch.distributed as dist

from lightning_shard.engine.comm import before_collectives
from tests.transports import as_on_nccl

NAME = "nccl_like"
records = {}  # for each communicator's name: the kind and size of each collective that this rank has entered
mispaired = []  # the collectives that met another kind or size on some rank
_stream = []  # the works that this rank has awaited, and that may be unfinished
_runs_ahead = threading.Event()
_for_good = contextlib.ExitStack()  # its ranks are never used again


def install():
    dist.Backend.register_backend(NAME, Communicator, extended_api=True, devices=["cpu"])
    # torch 2.16 would attach its flight recorder, which needs a backend in C++.
    getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set()).add(NAME)
    _for_good.enter_context(as_on_nccl())


def run_ahead(on=True):
    _runs_ahead.set() if on else _runs_ahead.clear()


def synchronize():
    """Blocks as `.item()` does."""
    for work in list(_stream):
        work.ended.wait()


class Work(dist.Work):
    def __init__(self, outputs, combine):
        super().__init__()
        self.outputs, self.combine = outputs, combine
        self.ended, self.future = threading.Event(), torch.futures.Future()
        self.after, self.inputs, self.error = [work.ended for work in _stream], None, None

    def wait(self, timeout=None):
        if not _runs_ahead.is_set():
            self.ended.wait()
        _stream[:] = [work for work in (*_stream, self) if not work.ended.is_set()]
        if self.error is not None:
            raise dist.DistBackendError(self.error)
        outputs, self.outputs = self.outputs, []
        for index, output in enumerate(outputs):
            if self.inputs is None:
                output.data.fill_(torch.nan if output.is_floating_point() else 111)
            else:
                output.data.copy_(self.combine(self.inputs, index).view(output.shape))
        return True

    def is_completed(self):
        return self.ended.is_set()

    def get_future_result(self):
        return self.future


class Communicator(dist.ProcessGroup):
    def __init__(self, options, _=None):
        super().__init__(options.group_rank, options.group_size)
        self._name, self._description = options.group_id, ""
        self._timeout, self._is_aborted = options.timeout, threading.Event()
        self._queue, self._unfinished = queue.SimpleQueue(), []
        self.record = records[self._name] = []
        gloo = dist.ProcessGroupGloo._Options()
        gloo._devices = [dist.ProcessGroupGloo.create_device(interface=os.environ.get("NCCL_SOCKET_IFNAME", "lo"))]
        gloo._timeout = options.timeout
        self._gloo = dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, gloo)
        threading.Thread(target=self._run, daemon=True).start()

    def _exchange(self, value):
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        sizes = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size())]
        self._gloo.allgather([sizes], [torch.tensor([len(data)])]).wait()
        padded = [torch.zeros(int(max(sizes)), dtype=torch.uint8) for _ in sizes]
        self._gloo.allgather([padded], [torch.cat([data, padded[0][len(data) :]])]).wait()
        return [pickle.loads(each.numpy().tobytes()) for each in padded]

    def _run(self):
        while True:
            work, signature, value = self._queue.get()
            for earlier in work.after:
                earlier.wait()
            try:
                everyone = [] if self._is_aborted.is_set() else self._exchange((signature, value))
            except RuntimeError as error:
                everyone = []
                if "Timed out" in str(error):
                    work.error = f"{signature} timed out"
            if any(theirs != signature for theirs, _ in everyone):
                mispaired.append((self._name, [theirs for theirs, _ in everyone]))
            elif everyone and not self._is_aborted.is_set():
                work.inputs = [theirs for _, theirs in everyone]
            if work.inputs is None and work.error is None and not self._is_aborted.wait(self._timeout.total_seconds()):
                work.error = f"{signature} timed out"
            work.future.set_result(None)
            work.ended.set()

    def _enter(self, kind, tensor, outputs, combine, extra=None):
        """`combine(inputs, index)` makes an output from all ranks' pairs of a flat input and `extra`."""
        if self._is_aborted.is_set():
            raise dist.DistBackendError("The communicator was aborted.")
        signature, work = (kind, tensor.numel(), str(tensor.dtype)), Work(outputs, combine)
        self.record.append(signature)
        self._unfinished = [*(ended for ended in self._unfinished if not ended.is_set()), work.ended]
        self._queue.put((work, signature, (tensor.data.flatten().clone(), extra)))
        return work

    def allreduce(self, tensors, options=None):
        op = dist.ReduceOp.SUM if options is None else options.reduceOp
        return self._enter("all_reduce", tensors[0], tensors, lambda inputs, _: _reduce(inputs, op))

    def reduce(self, tensors, options):
        outputs = tensors if options.rootRank == self.rank() else []
        return self._enter("reduce", tensors[0], outputs, lambda inputs, _: _reduce(inputs, options.reduceOp))

    def broadcast(self, tensors, options):
        outputs = [] if options.rootRank == self.rank() else tensors
        return self._enter("broadcast", tensors[0], outputs, lambda inputs, _: inputs[options.rootRank][0])

    def allgather(self, outputs, tensors, options=None):
        return self._enter("all_gather", tensors[0], outputs[0], lambda inputs, index: inputs[index][0])

    def all_gather_single(self, output, tensor, options=None):
        return self._enter("all_gather", tensor, [output], lambda inputs, _: torch.cat([each for each, _ in inputs]))

    def all_gather_single_coalesced(self, outputs, tensors, options=None):
        def joined(inputs, index):
            return torch.cat([each.split(sizes)[index] for each, sizes in inputs])

        return self._enter("all_gather", torch.cat(tensors), outputs, joined, [tensor.numel() for tensor in tensors])

    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def reduce_scatter_single(self, output, tensor, options):
        def own_part(inputs, _):
            return _reduce(inputs, options.reduceOp).chunk(self.size())[self.rank()]

        return self._enter("reduce_scatter", tensor, [output], own_part)

    def all_to_all_single(self, output, tensor, output_sizes, sizes, options=None):
        def own_parts(inputs, _):
            return torch.cat([each.split(theirs)[self.rank()] for each, theirs in inputs])

        return self._enter("all_to_all", tensor, [output], own_parts, sizes or tensor.numel() // self.size())

    _allgather_base, _reduce_scatter_base, alltoall_base = all_gather_single, reduce_scatter_single, all_to_all_single

    def barrier(self, opts=None):
        """NCCL's does block the host."""
        work = self._enter("barrier", torch.empty(0), [], None)
        work.ended.wait()
        return work

    def abort(self):
        self._is_aborted.set()
        for ended in self._unfinished:
            ended.set()

    def shutdown(self):
        for ended in self._unfinished:
            ended.wait()

    def set_timeout(self, timeout):
        self._timeout = timeout
        self._gloo.set_timeout(timeout)

    def _get_sequence_number_for_group(self):
        return len(self.record)

    def _set_group_name(self, name):
        self._name = name

    def _set_group_desc(self, description):
        self._description = description

    def getBackendName(self):
        return NAME

    def getGroupName(self):  # torch's C++ code asks by these two names
        return self._name

    def getGroupDesc(self):
        return self._description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
    _device_types = property(lambda self: [torch.device("cpu")])


def _reduce(inputs, op):
    stacked = torch.stack([each for each, _ in inputs])
    for kind, combine in [("SUM", torch.sum), ("AVG", torch.mean), ("MAX", torch.amax), ("MIN", torch.amin)]:
        if op == getattr(dist.ReduceOp, kind):
            return combine(stacked, 0)
    raise NotImplementedError(op)


for _name in ("allreduce", "barrier"):  # NCCL's calls go through the base class's methods, which the package wraps
    setattr(Communicator, _name, before_collectives._wrapped(getattr(Communicator, _name), _name))
