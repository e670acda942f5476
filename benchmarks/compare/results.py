"""The figures drawn from the runs: ratios, agreement of losses, and targets."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

from benchmarks.compare.contenders import CONTENDERS, FLOOR, Contender
from benchmarks.compare.heats import Run

LOSS_TOLERANCE = 0.01


@dataclass(frozen=True)
class Spread:
    """A median between its quartiles."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> Spread:
        return cls(*statistics.quantiles(values, method="inclusive")) if len(values) > 1 else cls(*values * 3)


@dataclass
class Series:
    """All that was measured at one number of micro-batches a step."""

    accumulate: int
    contenders: list[Contender]
    heats: list[dict[str, Run]] = field(default_factory=list)
    live: dict[str, Run] = field(default_factory=dict)

    def runs(self, name: str) -> list[Run]:
        return [heat[name] for heat in self.heats if name in heat]

    def seconds(self, name: str) -> Spread:
        return Spread.of([seconds for run in self.runs(name) for seconds in run.seconds])

    def time_ratio(self, name: str, other: str) -> Spread | None:
        """The step time of `name` over that of `other`, round by round, in the heats that both ran in."""
        shared = [(heat[name], heat[other]) for heat in self.heats if name in heat and other in heat]
        ratios = [one / two for first, second in shared for one, two in zip(first.seconds, second.seconds, strict=True)]
        return Spread.of(ratios) if ratios else None

    def fullest(self, name: str) -> Run:
        return max(self.runs(name), key=lambda run: run.peak)

    def peak_ratio(self, name: str, other: str) -> float:
        return self.fullest(name).peak / self.fullest(other).peak

    def live_ratio(self, name: str, other: str) -> float | None:
        return self.live[name].peak / self.live[other].peak if self.live else None

    @property
    def reference(self) -> Contender:
        """Whose losses the others must follow: the first peer, if there is one."""
        return min(self.contenders, key=lambda contender: (contender.name == FLOOR, contender.ours))

    def loss_gap(self, name: str) -> float:
        """The largest relative difference from the reference, on any rank at any step. NaN counts as infinite."""
        # The floor never updates its weights, so only its first step can agree.
        steps = 1 if name == FLOOR else None
        expected = self.runs(self.reference.name)[0].losses[:steps]
        gaps = [
            abs(loss / wanted - 1)
            for run in self.runs(name)
            for losses, wanted_losses in zip(run.losses[:steps], expected, strict=True)
            for loss, wanted in zip(losses, wanted_losses, strict=True)
        ]
        return max(gaps) if all(map(math.isfinite, gaps)) else math.inf

    def disagreeing(self) -> list[str]:
        return [contender.name for contender in self.contenders if self.loss_gap(contender.name) > LOSS_TOLERANCE]


@dataclass(frozen=True)
class Target:
    """Against each peer: at least `speed` times as fast, at most `memory` times the peak, and fewer live bytes."""

    ours: str
    accumulate: int
    peers: tuple[str, ...]
    speed: float
    memory: float


TARGETS = (
    Target("stage2", 1, ("ddp",), speed=1.1, memory=0.8),
    Target("stage2", 1, ("ddp", "fsdp2", "zero2"), speed=1.2, memory=0.85),
    Target("stage3", 1, ("fsdp2-reshard",), speed=1.2, memory=0.75),
    Target("stage3", 1, ("fsdp2-reshard", "zero3"), speed=1.35, memory=0.65),
    Target("stage1", 4, ("ddp", "zero1"), speed=1.0, memory=0.85),
    Target("stage2", 4, ("fsdp2", "zero2"), speed=1.2, memory=0.85),
)


@dataclass(frozen=True)
class Verdict:
    """Each ratio is against the peer that is hardest to beat in that respect."""

    target: Target
    speed: Spread
    memory: float
    live: float | None
    missed: list[str]
    unmeasured: list[str]

    @property
    def outcome(self) -> str:
        if self.missed:
            return f"missed: {', '.join(self.missed)}"
        return f"open: {', '.join(self.unmeasured)} not measured" if self.unmeasured else "met"


def judge(target: Target, series: Series) -> Verdict | None:
    """None if the series holds nothing of this target."""
    speeds = {peer: ratio for peer in target.peers if (ratio := series.time_ratio(peer, target.ours))}
    if series.accumulate != target.accumulate or not speeds:
        return None
    speed = min(speeds.values(), key=lambda ratio: ratio.median)
    memory = max(series.peak_ratio(target.ours, peer) for peer in speeds)
    live = max(series.live_ratio(target.ours, peer) for peer in speeds) if series.live else None
    failed = {
        "speed": speed.median < target.speed,
        "memory": memory > target.memory,
        "live bytes": live is not None and live >= 1,
        "losses": bool({target.ours, *speeds} & set(series.disagreeing())),
    }
    unmeasured = [CONTENDERS[peer].label for peer in target.peers if peer not in speeds]
    if live is None:
        unmeasured.append("live bytes")
    return Verdict(target, speed, memory, live, [what for what in failed if failed[what]], unmeasured)
