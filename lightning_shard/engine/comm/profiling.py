"""Named ranges for `torch.profiler`, and this rank's counters. Neither costs anything while nobody is looking."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch.profiler import record_function

from lightning_shard._compat import torch_private
from lightning_shard.kernels.host import is_accelerator

# A rank waits either for weights and gradients, or for the other ranks to come to a round.
Wait = Literal["transfers", "ranks"]
Context = contextlib.AbstractContextManager[Any]

_NO_RANGE = contextlib.nullcontext()


class Meter:
    """Totals for this process. Times and bytes are counted only while there are `users`."""

    def __init__(self) -> None:
        self.users = 0
        self.observers: list[Callable[[Wait], Context]] = []  # each is entered around every wait
        self.steps = self.skipped_steps = self.replayed_steps = self.plan_departures = 0
        self.bytes_within_nodes = self.bytes_between_nodes = 0
        self.negotiated = False  # since the last step, the ranks have needed a round to choose a collective
        self._seconds: dict[Wait, float] = {"transfers": 0.0, "ranks": 0.0}
        # Around waits that the device may not have reached yet.
        self._events: deque[tuple[torch.Event, torch.Event]] = deque()

    def acquire(self) -> None:
        self.users += 1
        self.negotiated = False  # an earlier model's rounds must not count against the next step

    def release(self) -> None:
        self.users -= 1

    def count_step(self, skipped: bool, may_replay: bool) -> None:
        self.steps += 1
        self.skipped_steps += skipped
        self.replayed_steps += may_replay and not self.negotiated
        self.negotiated = False

    def count_sent(self, nbytes: int, leaves_node: bool) -> None:
        if leaves_node:
            self.bytes_between_nodes += nbytes
        else:
            self.bytes_within_nodes += nbytes

    def seconds(self, wait: Wait) -> float:
        """It never waits for the device: what that has not finished is counted by a later call."""
        self._collect_events()
        return self._seconds[wait]

    @contextlib.contextmanager
    def timing(self, wait: Wait, subject: str, device: torch.device | None) -> Iterator[None]:
        """On a GPU a wait for a transfer holds up the stream and not the host, so two events on the stream time it."""
        with contextlib.ExitStack() as stack:
            for observer in self.observers:
                stack.enter_context(observer(wait))
            stack.enter_context(named_range("wait", subject))
            if device is not None and is_accelerator(device):
                first = _event_on(device)
                yield
                self._events.append((first, _event_on(device)))
                self._collect_events()
            else:
                start = time.perf_counter()
                yield
                self._seconds[wait] += time.perf_counter() - start

    def _collect_events(self) -> None:
        while self._events and self._events[0][1].query():
            first, last = self._events.popleft()
            self._seconds["transfers"] += first.elapsed_time(last) / 1000


meter = Meter()


def named_range(name: Literal["gather", "reduce", "update", "wait"], subject: str = "") -> Context:
    """`subject` is a bucket's name, or what else the range is for."""
    return record_function(f"lightning_shard::{name} {subject}".rstrip()) if torch_private.profiling() else _NO_RANGE


@contextlib.contextmanager
def unrecorded_on_gloo(is_on_gloo: bool) -> Iterator[None]:
    """Around the start of a transfer that may outlast the profiler, as a prefetch or the gather after a step does.

    gloo writes to the profiler's record when a transfer ends, also if that record has been freed. NCCL's ends at once.
    """
    torch_private.record_operations(not is_on_gloo)
    try:
        yield
    finally:
        torch_private.record_operations(True)


def waiting(wait: Wait, subject: str, device: torch.device | None = None) -> Context:
    """The range "wait", which the meter times too."""
    if meter.users:
        return meter.timing(wait, subject, device)
    return named_range("wait", subject) if torch_private.profiling() else _NO_RANGE


def _event_on(device: torch.device) -> torch.Event:
    event = torch.Event(device, enable_timing=True)
    event.record(torch.accelerator.current_stream(device))
    return event
