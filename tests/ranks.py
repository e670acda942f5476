"""Runs a function on several real processes.

Ranks are forked from a server that has already imported torch and Lightning. `run` borrows long-lived workers, in which
later imports and first calls have been paid for too. They make a new process group for each function, and are thrown
away after any failure, or if the function has left something behind that `_global_state` can see.

`outcomes` and `errors`, which are for faults, start processes of their own. So does `run` with `fresh=True`, `env` or
another backend. Ask for that in a test that changes other global state, or that measures the whole process.

`run_simulated` is `run` on simulated GPUs, with long-lived workers of its own. See `tests/simulated_device`.
"""

import atexit
import contextlib
import faulthandler
import gc
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_only
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import DeviceMesh

from lightning_shard.engine.comm.groups import batch_scheduled_threads
from tests import nccl_like
from tests.simulated_device import build, installation
from tests.simulated_device.checker import checker

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = []
_SECONDS_AFTER_A_FAILURE = 5
_SIMULATED_DEVICES = 4
_WATCHED_MODULES = ("torch", "torch.distributed", "torch.nn.functional", "os", "time")


def preload(*modules):
    """Has the server import these too, if it is called before the first ranks start."""
    _PRELOADED.extend(modules)
    _CONTEXT.set_forkserver_preload(_PRELOADED)


preload("lightning_shard", "torch._dynamo", "torch.distributed.tensor.parallel", "torch.testing", "pytest")


@dataclass
class Failure:
    """How a rank ended when it returned nothing: `kind` is the exception's class name, "died" or "fault"."""

    kind: str
    message: str
    trace: str = ""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def become_a_launcher():
    """For a lone worker in which Lightning is to start ranks by itself."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
        del os.environ[name]
    # A preloaded library may have counted the GPUs. These ranks use none, so they can be forked all the same.
    mock.patch.object(torch.cuda, "_is_in_bad_fork", lambda: False).start()


def _call(rank, world, environment, folder, backend, call):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        function, args, kwargs = pickle.loads(call)
        if backend == "nccl":
            torch.cuda.set_device(rank)
        if backend == nccl_like.NAME:
            nccl_like.install()
        if backend:
            with batch_scheduled_threads():
                dist.init_process_group(backend, rank=rank, world_size=world)
        result = function(*args, **kwargs)
    except BaseException as error:
        return Failure(type(error).__name__, str(error), "\n".join([traceback.format_exc(), *checker.faults]))
    return Failure("fault", "\n".join(checker.faults)) if checker.faults else result


def _global_state():
    state = {
        (name, key): value
        for name, module in list(sys.modules.items())
        if name in _WATCHED_MODULES or name.startswith("lightning")
        for key, value in vars(module).items()
        if callable(value)
    }
    state |= {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    modes = (torch.get_default_dtype, torch.is_grad_enabled, torch.are_deterministic_algorithms_enabled)
    state |= {mode: mode() for mode in (*modes, torch.is_anomaly_enabled, os.getuid)}
    # DTensor's caches keep a mesh, and would take an equal one of the next process group for it.
    state["has a mesh"] = any(type(each) is DeviceMesh for each in gc.get_objects())
    state["has compiled"] = any(counters.values())
    return state


def _serve(rank, pipe, core, simulated):
    if core is not None:
        os.sched_setaffinity(0, [core])
    if simulated:
        installation.install(_SIMULATED_DEVICES)
    gc.freeze()  # or each full collection would walk, and so copy, all that the server has imported
    environment, random_state, first_rank = dict(os.environ), torch.get_rng_state(), rank_zero_only.rank
    with contextlib.suppress(EOFError):
        state = _global_state()
        while True:
            log, *job = pipe.recv()
            with open(log, "a") as stacks, warnings.catch_warnings():
                faulthandler.register(signal.SIGWINCH, file=stacks, all_threads=False)
                payload = io.BytesIO()
                torch.save(_call(rank, *job), payload)
                pipe.send_bytes(payload.getvalue())
                # Stay until every rank has answered: a rank must not need another's exit to get out of a wait.
                pipe.recv()
                faulthandler.unregister(signal.SIGWINCH)
            mock.patch.stopall()
            if dist.is_initialized():
                dist.destroy_process_group()
            os.chdir(Path(log).anchor)
            os.environ.clear()
            os.environ.update(environment)
            torch.set_rng_state(random_state)
            rank_zero_only.rank = first_rank
            gc.collect()
            if simulated:
                installation.reset()
            before, state = state, _global_state()
            pipe.send(all(state.get(key) == value for key, value in before.items()))


def _own_core():
    """Ranks mostly wait for each other. If xdist has a worker on every core, they do so faster on that one core."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if not cores or os.environ.get("PYTEST_XDIST_WORKER_COUNT") != str(len(cores)):
        return None
    return cores[int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw")) % len(cores)]


class _Worker:
    def __init__(self, rank, core, simulated):
        self.pipe, theirs = _CONTEXT.Pipe()
        self.process = _CONTEXT.Process(target=_serve, args=(rank, theirs, core, simulated))
        self.process.start()
        theirs.close()

    def end(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


_idle = {False: [], True: []}  # by whether their device is simulated, and then by rank


@atexit.register
def _end_idle_workers():
    for workers in _idle.values():
        while workers:
            workers.pop().end()


def _stacks(workers, log):
    for worker in workers:
        if worker.process.is_alive():
            os.kill(worker.process.pid, signal.SIGWINCH)
            time.sleep(0.2)
    return log.read_text()


def _answers(workers, limit, log, patient):
    waiting, results = {worker.pipe: rank for rank, worker in enumerate(workers)}, {}
    start = time.monotonic()
    deadline = start + limit
    while waiting:
        ready = wait(list(waiting), max(0, deadline - time.monotonic()))
        traces = "".join(f"{each.trace or each.message}\n" for each in results.values() if isinstance(each, Failure))
        late = sorted(waiting.values())
        assert ready, f"ranks {late} had not ended after {deadline - start:.0f} s\n{traces}{_stacks(workers, log)}"
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                results[rank] = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
            except (EOFError, ConnectionError):
                results[rank] = Failure("died", f"rank {rank} exited without an answer")
            if isinstance(results[rank], Failure) and not patient:
                deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
    return [results[rank] for rank in range(len(workers))]


def _tidy(workers):
    """Whether all are fit for another function."""
    try:
        for worker in workers:
            worker.pipe.send(None)
        return all(worker.pipe.poll(30) and worker.pipe.recv() for worker in workers)
    except (EOFError, ConnectionError):
        return False


def _launch(world, function, args, kwargs, limit, backend, env, fresh, patient, simulated=False):
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(world),
        **(env or {}),
    }
    call = pickle.dumps((function, args, kwargs))
    workers = [] if fresh else _idle[simulated]
    workers += [_Worker(rank, None if fresh else _own_core(), simulated) for rank in range(len(workers), world)]
    reusable = False
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = f"{scratch}/ranks", Path(f"{scratch}/ranks.stack")
        os.mkdir(folder)
        log.touch()
        try:
            for worker in workers[:world]:
                worker.pipe.send((log, world, environment, folder, backend, call))
            results = _answers(workers[:world], limit, log, patient)
            reusable = not fresh and not any(isinstance(r, Failure) for r in results) and _tidy(workers[:world])
        finally:
            while workers and not reusable:
                workers.pop().end()
    return results


def _without_failures(results):
    failures = [
        f"rank {rank}: {result.trace or result.message}"
        for rank, result in enumerate(results)
        if isinstance(result, Failure)
    ]
    assert not failures, "\n".join(failures)
    return results


def outcomes(world, function, *args, limit=120, backend="gloo", env=None, **kwargs):
    """Each rank's return value or `Failure`. Ranks share a scratch working directory. Fails the test on a hang."""
    return _launch(world, function, args, kwargs, limit, backend, env, fresh=True, patient=True)


def run(world, function, *args, limit=120, backend="gloo", env=None, fresh=False, **kwargs):
    """Each rank's return value. An exception on any rank fails the test with its traceback."""
    fresh = fresh or backend != "gloo" or env is not None
    return _without_failures(_launch(world, function, args, kwargs, limit, backend, env, fresh, patient=False))


def need_simulated_device():
    """Skips the test if the device cannot be simulated here. In CI that fails it, so that no run goes without."""
    if obstacle := build.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)
    build.library()


def run_simulated(world, function, *args, limit=120, backend="nccl", env=None, fresh=False, **kwargs):
    """`run`, with a simulated GPU for each rank. A race or another fault that the device finds fails the test.

    With `backend=None` no process group is made and no device is chosen, so that Lightning can do both.
    """
    need_simulated_device()
    results = _launch(world, function, args, kwargs, limit, backend, env, fresh, patient=False, simulated=True)
    return _without_failures(results)


def errors(world, function, *args, **kwargs):
    """The message that each rank raised. A rank that returns fails the test."""
    results = outcomes(world, function, *args, **kwargs)
    assert all(isinstance(result, Failure) for result in results), f"not every rank raised: {results}"
    return [result.message for result in results]
