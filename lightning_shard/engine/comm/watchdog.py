"""A thread that ends the waits that nothing else would, and says whom a rank is waiting for. See Note [Failures].

While its rank makes progress it only reads counters. It sends nothing, and does not ask the store.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading

from lightning_shard.engine.comm import groups
from lightning_shard.engine.comm.network import Network
from lightning_shard.engine.comm.peers import Peers
from lightning_shard.errors import RankFailure

TICK_SECONDS = 1.0
_TICKS_BEFORE_READING_NOTES = 2
_TICKS_BEFORE_ASKING_RANKS = 8  # and again whenever the wait has doubled
_TICKS_BEFORE_ABORTING = 10  # after a stop: transfers that all ranks have issued may finish, and the ranks recover


class Watchdog:
    def __init__(self, network: Network, peers: Peers) -> None:
        self.waiting_for: str | None = None  # the purpose of the round that this rank is in
        self._network = network
        self._peers = peers
        self._owner = threading.current_thread()
        self._counters: object = None
        self._ticks_stalled = 0
        self._ticks_stopped = 0
        self._ended = threading.Event()
        if network.size > 1:
            self._thread = threading.Thread(target=self._run, name="lightning_shard watchdog", daemon=True)
            self._thread.start()
            atexit.register(self._end)

    def _end(self) -> None:
        self._ended.set()
        self._thread.join(TICK_SECONDS)
        if self._network.cause is not None and self._network.current:
            # Or destroying the groups would wait for kernels that never finish.
            self._network.abort([g for g in self._network.user_groups.by_name().values() if not groups.is_gloo(g)])

    def _run(self) -> None:
        while not self._ended.wait(TICK_SECONDS) and self._network.current:
            # Groups may come and go at any moment.
            with self._network.lock, contextlib.suppress(RuntimeError, ValueError, KeyError):
                self._tick()

    def _tick(self) -> None:
        network = self._network
        counters = network.notes, network.waits, self.waiting_for, self._peers.status()
        self._ticks_stalled = self._ticks_stalled + 1 if counters == self._counters else 0
        self._counters = counters
        self._ticks_stopped = 0 if network.cause is None else self._ticks_stopped + 1
        if self._ticks_stopped == _TICKS_BEFORE_ABORTING:
            self._abort()
        elif network.cause is None and self._ticks_stalled >= _TICKS_BEFORE_READING_NOTES:
            # The store usually ends with rank 0, and torch prints a stack trace for each question that comes later.
            has_store = bool(self.waiting_for or network.awaited or network.unfinished) or self._peers.is_alive(0)
            reason = (network.notes.read("failure") if has_store else None) or self._reason_to_give_up()
            if reason is not None:
                network.stop(reason, logged=True)

    def _reason_to_give_up(self) -> str | None:
        network = self._network
        times, rest = divmod(self._ticks_stalled, _TICKS_BEFORE_ASKING_RANKS)
        waits_for_a_transfer = network.unfinished is not None or network.awaited is not None
        if not (times and (waits_for_a_transfer or self.waiting_for)):
            return None
        # NCCL does not notice that a rank was killed, and such a rank leaves no note.
        if waits_for_a_transfer and not network.is_on_gloo and groups.has_lost_a_peer(network.host_group):
            return self._peers.describe_absence()
        rank = None if rest or times.bit_count() > 1 else self._peers.blocked_rank()
        if rank is None:
            return None
        return (
            f"Rank {network.rank} needs all ranks for {self.waiting_for or 'a transfer of weights or gradients'}, but "
            f"rank {rank} waits in a collective outside lightning_shard (a barrier, or a metric's sync). Backward "
            "passes, optimizer steps, and calls such as full_state_dict and lightning_shard.gathered need all ranks. "
            "If ranks have different numbers of training batches, use drop_last or limit_train_batches."
        )

    def _abort(self) -> None:
        network = self._network
        has_heard = network.failure is not None
        # A gloo group that is closed cannot be used for saving, so that is only done to a rank that is stuck.
        is_stuck = not has_heard and self._ticks_stalled >= _TICKS_BEFORE_ASKING_RANKS
        unmatched = [group for group in network.unmatched_user_groups() if is_stuck or not groups.is_gloo(group)]
        if not has_heard and (network.unfinished is not None or not all(map(groups.is_gloo, unmatched))):
            # The program would otherwise wake with undefined values, and no error until its next collective.
            _raise_in(self._owner, network.cause or "")
        network.abort(unmatched)


def _raise_in(thread: threading.Thread, reason: str) -> None:
    """The thread raises `RankFailure` as soon as it runs Python code again. Python takes only a class for this."""
    kind = type(RankFailure.__name__, (RankFailure,), {"__init__": lambda self: RankFailure.__init__(self, reason)})
    if thread.ident is not None and thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(kind))
