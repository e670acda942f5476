"""What a rank asks of the others' servers, and what its own answers.

Note [Withdrawal]
A round needs all ranks, but another may be waiting for this one in a collective of the user's. So a request that can do
without the others does not wait for good. Its round runs on a thread, and if that takes long, the rank asks the others:

- A rank that has not entered the round *withdraws* it if it is ahead in the user's collectives, or if the asker has run
  out of patience. When it does enter, its message says so, and all ranks discard the round. So a request is either
  carried out by all ranks or by none.
- If every rank has entered, the round is about to end, and the asker waits.

After a withdrawal the rank goes on alone until that round has ended: it fetches weights (Note [Fetching]), keeps its
gradients staged, and keeps its writes (Note [Local writes]). None of that changes a result.

A rank whose program ends while it holds shards stays until all have ended, so that one may still save the model.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import multiprocessing.util
import queue
import secrets
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from torch import Tensor

from lightning_shard.engine.comm import before_collectives, groups
from lightning_shard.engine.comm.network import Network
from lightning_shard.engine.comm.serving import Offer, Refused, Server, offered
from lightning_shard.errors import RankFailure

_SECONDS_TO_ANSWER = 5.0
_FIRST_PAUSE_PER_RANK = 0.02  # each question goes to every rank, so larger jobs ask later
_LONGEST_PAUSE = 2.0
_PAUSE_AT_EXIT = 0.05
_MOST_RANKS_NAMED = 4

Offers = Callable[[int], dict[str, Callable[..., Offer]]]  # a model's, by the number of its channel


class Peers:
    def __init__(self, network: Network, offers: Offers, has_offers: Callable[[], bool]) -> None:
        self._network = network
        self._offers = offers
        self._has_offers = has_offers
        self._lock = threading.Lock()
        self._entered = 0  # rounds, since the ranks last connected
        self._withdrawn = 0  # the number of the last round that this rank has withdrawn
        self._has_ended = False
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.left_round: Future[Any] | None = None  # one that this rank has entered, and is not waiting for
        self._gave_up_at: tuple[dict[str, int], float] = ({}, 0.0)  # the user's collectives then, and the patience
        self._knows_of_an_end = False

    def connect(self, all_gather_object: Callable[[Any], list[Any]]) -> None:
        """Collective."""
        self._server = Server(self._network.own_address)
        everyone = all_gather_object((self._server.address, socket.gethostname(), secrets.token_hex()))
        self._server.addresses, self._hosts, (self._server.secret, *_) = zip(*everyone, strict=True)
        self._network.describe_absence = self.describe_absence
        self._server.start(self._answer)
        self._thread = threading.Thread(target=_work, args=(self._jobs,), name="lightning_shard rounds", daemon=True)
        self._thread.start()
        weakref.finalize(self, self._jobs.put, None).atexit = False
        # Unlike `atexit`, it also runs as a forked rank ends, and never in a process that was forked later.
        multiprocessing.util.Finalize(None, _at_exit, (weakref.ref(self),), exitpriority=0)

    def enter_round(self) -> bool:
        """Returns whether this rank has withdrawn it."""
        with self._lock:
            self._entered += 1
            return self._entered == self._withdrawn

    def start_afresh(self) -> None:
        with self._lock:
            self._entered = self._withdrawn = 0
        self.left_round = None

    def unless_withdrawn(self, exchange: Callable[[], Any], patience: float) -> Any:
        """Runs the round that this rank has just entered. None if it is withdrawn: see Note [Withdrawal]."""
        future: Future[Any] = Future()
        self.left_round = future
        self._jobs.put((exchange, future))
        if not self._await(future, patience, self._withdraw):
            return None
        self.left_round = None
        return future.result()

    def await_left_round(self, patience: float) -> bool:
        """Whether it has ended. A wait that has just failed is not repeated, so a lone rank goes on quickly."""
        assert self.left_round is not None
        operations, outlasted = self._gave_up_at
        if patience <= outlasted and operations == self._user_operations():
            return self.left_round.done()
        return self._await(self.left_round, patience, lambda insist: insist or self._is_awaited_elsewhere())

    def _await(self, future: Future[Any], patience: float, gives_up: Callable[[bool], bool]) -> bool:
        """`gives_up` is asked now and then, and is told whether the patience has run out."""
        pause = _FIRST_PAUSE_PER_RANK * self._network.size
        deadline = time.monotonic() + patience
        while not _ends_within(future, pause):
            insist = time.monotonic() > deadline
            if gives_up(insist):
                self._gave_up_at = self._user_operations(), patience if insist else math.inf
                return False
            pause = max(pause, min(2 * pause, _LONGEST_PAUSE))
        return True

    def _is_awaited_elsewhere(self) -> bool:
        own = self._user_operations()
        return any(each and (each["has ended"] or _is_ahead(each["operations"], own)) for _, each in self._statuses())

    def fetch(self, rank: int, channel: int, name: Sequence[Any], version: int) -> Tensor:
        if rank == self._network.rank:
            return self._answer({"channel": channel, "name": name, "version": version})
        seconds = None if self._network.timeout is None else self._network.timeout.total_seconds()
        try:
            return self._server.ask(rank, seconds, channel=channel, name=name, version=version)
        except (OSError, Refused) as error:
            raise RankFailure(
                f"Rank {self._network.rank} reads values of which rank {rank} keeps a part, but cannot get it: {error} "
                "Read them while all ranks still have the model, or call lightning_shard.full_state_dict(model) on all."
            ) from error

    def has_a_rank_ended(self) -> bool:
        """Whether one has come to the end of its program, and still serves its shards."""
        if not self._knows_of_an_end:
            self._knows_of_an_end = any(status and status["has ended"] for _, status in self._statuses())
        return self._knows_of_an_end

    def is_alive(self, rank: int) -> bool:
        with contextlib.suppress(OSError, Refused):
            return rank == self._network.rank or not self._server.ask(rank, _SECONDS_TO_ANSWER)["has ended"]
        return False

    def blocked_rank(self) -> int | None:
        """One that is behind this rank, since it waits in a collective of the user's that this rank has not entered."""
        own = self.status()
        for rank, status in self._statuses():
            if status and _is_ahead(own["ours"], status["ours"]) and _is_ahead(status["blocking"], own["entered"]):
                return rank
        return None

    def describe_absence(self) -> str:
        """For a wait that has failed or timed out, when no rank has left a reason."""
        own = self.status()
        gone, late = [], []
        for rank, status in self._statuses():
            if status is None or status["has ended"]:
                gone.append(f"Rank {rank} on {self._hosts[rank]} has ended, been killed or stopped answering.")
            elif _is_ahead(own["ours"], status["ours"]):
                late.append(f"Rank {rank} on {self._hosts[rank]} did not arrive, though its process is alive.")
            if len(gone) == _MOST_RANKS_NAMED:
                break
        if gone:
            remedy = (
                "If a rank that has ended shows no error, look for an out-of-memory kill, or for a call that needs all "
                "ranks and was made on some alone."
            )
        elif late:
            remedy = (
                f"See what it is doing (py-spy dump), or raise the strategy's `timeout` of {self._network.timeout}."
            )
        else:
            remedy = "A transfer between the ranks has failed, though all of them answer."
        return " ".join([*gone, *late[:_MOST_RANKS_NAMED], remedy])

    def status(self) -> dict[str, Any]:
        """How far this rank has come. Each count is by the name of a process group."""
        network, operations = self._network, self._user_operations()
        return {
            "has ended": self._has_ended,
            "has failed": network.cause is not None,
            "ours": {"rounds": self._entered, **{each.name: each.issued for each in network.communicators}},
            "operations": operations,
            "entered": {name: before_collectives.entered[name] for name in operations},
            "blocking": {name: before_collectives.last_blocking.get(name, 0) for name in operations},
        }

    def _statuses(self) -> Iterator[tuple[int, dict[str, Any] | None]]:
        """Those of the other ranks. None stands for one that does not answer."""
        for rank in range(self._network.size):
            if rank != self._network.rank:
                try:
                    yield rank, self._server.ask(rank, _SECONDS_TO_ANSWER)
                except (OSError, Refused):
                    yield rank, None

    def _withdraw(self, insist: bool) -> bool:
        question = {"round": self._entered, "insist": insist, "operations": self._user_operations()}
        for rank in range(self._network.size):
            with contextlib.suppress(OSError, Refused):  # a rank that is gone ends the round by itself
                if rank != self._network.rank and self._server.ask(rank, _SECONDS_TO_ANSWER, **question):
                    return True
        return False

    def _answer(self, question: dict[str, Any]) -> Any:
        """On the server's thread."""
        if "name" in question:
            kind, *arguments = question["name"]
            return offered(self._offers(question["channel"])[kind](*arguments), question["version"])
        if "round" not in question:
            return self.status()
        is_ahead = _is_ahead(self._user_operations(), question["operations"])
        with self._lock:
            if self._entered < question["round"] and (is_ahead or question["insist"] or self._has_ended):
                self._withdrawn = question["round"]
            return self._withdrawn == question["round"]

    def _user_operations(self) -> dict[str, int]:
        return self._network.user_groups.operations() if self._network.current else {}

    def serve_until_all_have_ended(self) -> None:
        network = self._network
        has_failed = network.cause is not None or hasattr(sys, "last_value") or sys.exc_info()[0] is not None
        stays = self._has_offers() and not has_failed
        self._has_ended = True
        if (stays or self.left_round is not None) and network.current:
            groups.close_connections(network.host_group)  # no rank may wait for this one in a round
        if self.left_round is not None:
            _ends_within(self.left_round, _SECONDS_TO_ANSWER)
        # Rank 0 waits for all, and the others for rank 0 to exit.
        for rank in () if not stays else [0] if network.rank else range(1, network.size):
            with contextlib.suppress(OSError, Refused):
                while True:
                    status = self._server.ask(rank, None)
                    if status["has failed"] or _is_ahead(status["operations"], self._user_operations()):
                        return  # it may be waiting for this rank, and is woken when this process ends
                    if status["has ended"] and rank:
                        break
                    time.sleep(_PAUSE_AT_EXIT * (1 if not network.rank else network.size / 2))


def _is_ahead(counts: dict[str, int], others: dict[str, int]) -> bool:
    return any(count > others[name] for name, count in counts.items() if name in others)


def _ends_within(future: Future[Any], seconds: float) -> bool:
    with contextlib.suppress(concurrent.futures.TimeoutError):
        future.exception(seconds)
    return future.done()


def _work(jobs: queue.SimpleQueue[Any]) -> None:
    while (job := jobs.get()) is not None:
        exchange, future = job
        try:
            future.set_result(exchange())
        except Exception as error:
            future.set_exception(error)
        del job, exchange, future


def _at_exit(reference: weakref.ref[Peers]) -> None:
    if (peers := reference()) is not None:
        peers.serve_until_all_have_ended()
