"""Runs contenders side by side. A heat is a set of them that are alive at once and take turns."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from multiprocessing.connection import wait
from pathlib import Path

from benchmarks.compare.breakdown import Breakdown
from benchmarks.compare.contenders import FLOOR, Contender, pairings
from benchmarks.compare.link import Link
from benchmarks.compare.rank import Job, Reply, Turn
from benchmarks.compare.worker import serve

_CONTEXT = multiprocessing.get_context("forkserver")
_ANSWER_SECONDS = 600
_PROFILED_STEPS = 3
# The first step creates the optimizer's state. In the next three, contenders still learn their buckets and schedules,
# and a sharded Trainer keeps the last gradients on the host. The bytes at the loss are those of the very last step.
_LIVE_TURNS = (3, 2)


class ContenderFailed(Exception):
    pass


@dataclass
class Run:
    """One contender in one heat. Bytes are those of the fullest rank; `losses` is `[step][rank]`, with warm-up.

    `seconds` has the time per step of each timed turn, and `slow_seconds` that of its twin on a slow link.
    `calls` is rank 0's Python calls per step.
    """

    setup_peak: int
    training_peak: int = 0
    at_loss: int = 0
    seconds: list[float] = field(default_factory=list)
    slow_seconds: list[float] = field(default_factory=list)
    losses: list[list[float]] = field(default_factory=list)
    breakdown: Breakdown | None = None
    calls: int | None = None

    @property
    def peak(self) -> int:
        return max(self.setup_peak, self.training_peak)


@dataclass(frozen=True)
class Schedule:
    """After `warmup` steps, each contender takes `rounds` turns of `turn` steps."""

    warmup: int
    rounds: int
    turn: int


def plan_heats(contenders: list[Contender], fits: Callable[[list[Contender]], bool]) -> list[list[Contender]]:
    """As few heats as fit in memory. The floor is in all of them, and every compared pair shares one."""
    if fits(contenders):
        return [contenders]

    def members(names: set[str]) -> list[Contender]:
        return [contender for contender in contenders if contender.name in names | {FLOOR}]

    groups: list[set[str]] = []
    for _, row in groupby(pairings(contenders), key=lambda pair: pair[0].name):
        pairs = [{one.name, other.name} for one, other in row]
        together = set().union(*pairs)
        groups += [together] if fits(members(together)) else pairs
    groups += [{contender.name} for contender in contenders if contender.name != FLOOR]
    heats: list[set[str]] = []
    for group in groups or [{FLOOR}]:
        if any(group <= heat for heat in heats):
            continue
        if not fits(members(group)):
            names = " and ".join(contender.name for contender in members(group))
            raise ValueError(f"There is not enough free memory for {names}. Choose a smaller model, or set --memory.")
        heat = next((heat for heat in heats if fits(members(heat | group))), None)
        if heat is None:
            heats.append(group)
        else:
            heat |= group
    return [members(heat) for heat in heats]


def preload(modules: list[str]) -> None:
    """Ranks are forked from a server that has imported `modules`, which saves seconds for each."""
    _CONTEXT.set_forkserver_preload(["benchmarks.compare.worker", "torch._dynamo", *modules])


class Team:
    """A contender's processes. They are stopped between turns, so that they work only while their clock runs."""

    def __init__(self, contender: Contender, folder: Path) -> None:
        self.contender, self.folder = contender, folder
        self.processes: list = []
        self.pipes: list = []

    def start(self, job: Job) -> None:
        for index in range(job.ranks):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=serve, args=(self.contender, job, index, self.folder, theirs))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)
        self.run = Run(setup_peak=max(reply.peak for reply in self._collect()))

    def train(self, steps: int) -> list[Reply]:
        """Takes a turn, and keeps its losses and its bytes."""
        replies = self._turn(Turn(steps))
        self.run.losses += map(list, zip(*(reply.losses for reply in replies), strict=True))
        self.run.training_peak = max(reply.peak for reply in replies)
        self.run.at_loss = max(reply.at_loss for reply in replies)
        return replies

    def time(self, steps: int, slow: bool = False) -> None:
        """Times a turn, from when the last rank has finished its first step until the last has finished them all."""
        replies = self.train(steps)
        seconds = max(reply.finished for reply in replies) - max(reply.started for reply in replies)
        (self.run.slow_seconds if slow else self.run.seconds).append(seconds / (steps - 1))

    def profile(self, trace: Path) -> None:
        breakdowns = [self._turn(Turn(2, trace))[0].breakdown for _ in range(_PROFILED_STEPS)]
        self.run.breakdown = sorted(breakdowns, key=lambda breakdown: breakdown.step)[_PROFILED_STEPS // 2]

    def count_calls(self, steps: int) -> None:
        self.run.calls = round(self._turn(Turn(steps, count_calls=True))[0].calls / (steps - 1))

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def _turn(self, turn: Turn) -> list[Reply]:
        for pipe in self.pipes:
            with suppress(BrokenPipeError):  # `_collect` names the rank that died.
                pipe.send(turn)
        self._signal(signal.SIGCONT)
        return self._collect()

    def _collect(self) -> list[Reply]:
        replies: dict = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in replies]:
            ready = wait(waiting, _ANSWER_SECONDS)
            if not ready:
                raise self._failure(waiting[0], f"It gave no answer in {_ANSWER_SECONDS} s.")
            for pipe in ready:
                try:
                    replies[pipe] = pipe.recv()
                except (EOFError, ConnectionResetError):
                    process = self.processes[self.pipes.index(pipe)]
                    process.join(5)
                    cause = f"Its process died with code {process.exitcode}. If memory ran out (-9), lower --memory."
                    raise self._failure(pipe, cause) from None
                if isinstance(replies[pipe], str):
                    raise self._failure(pipe, replies[pipe])
        self._signal(signal.SIGSTOP)
        return [replies[pipe] for pipe in self.pipes]

    def _signal(self, number: int) -> None:
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def _failure(self, pipe: object, cause: str) -> ContenderFailed:
        index = self.pipes.index(pipe)
        log = self.folder / f"{index}.log"
        output = log.read_text(errors="replace")[-2000:] if log.exists() else ""
        return ContenderFailed(f"{output}\nRank {index} of {self.contender.name} failed. {cause}")


@contextmanager
def _team(contender: Contender, job: Job) -> Iterator[Team]:
    with tempfile.TemporaryDirectory() as folder:
        team = Team(contender, Path(folder))
        try:
            team.start(job)
            yield team
        finally:
            team.close()


def run_heat(
    contenders: list[Contender], job: Job, schedule: Schedule, traces: Path | None = None, count_calls: bool = False
) -> dict[str, Run]:
    """In a round each contender takes one turn. With `traces`, ours and the floor are profiled afterwards."""
    with ExitStack() as stack:
        teams = [stack.enter_context(_team(contender, job)) for contender in contenders]
        for team in teams:
            team.train(schedule.warmup)
        for number in range(schedule.rounds):
            # Reversing the order every other round cancels a steady drift in the machine's speed.
            for team in reversed(teams) if number % 2 else teams:
                team.time(schedule.turn)
        for team in teams:
            if count_calls:
                team.count_calls(schedule.turn)
            if traces and (team.contender.ours or team.contender.name == FLOOR):
                team.profile(traces / f"trace-{team.contender.name}-{job.accumulate}.json")
        return {team.contender.name: team.run for team in teams}


def run_heat_on_link(
    contenders: list[Contender], job: Job, schedule: Schedule, link: Link, rate: float
) -> dict[str, Run]:
    """In a round each contender takes two turns in a row: one at the link's full speed, and one at `rate`."""
    with ExitStack() as stack:
        link.set_rate(None)
        teams = [
            stack.enter_context(_team(contender, replace(job, link_holder=link.holder))) for contender in contenders
        ]
        for team in teams:
            team.train(schedule.warmup)
        turns = [
            (team, slow) for team in teams for slow in (False, True) if not (slow and team.contender.name == FLOOR)
        ]
        for number in range(schedule.rounds):
            for team, slow in reversed(turns) if number % 2 else turns:
                link.set_rate(rate if slow else None)
                team.time(schedule.turn, slow)
        return {team.contender.name: team.run for team in teams}


def run_live(contender: Contender, job: Job) -> Run:
    """Live bytes, from a run of the contender alone. A third micro-batch would hold nothing new."""
    with _team(contender, replace(job, live=True, accumulate=min(job.accumulate, 2))) as team:
        for steps in _LIVE_TURNS:
            team.train(steps)
        return team.run
