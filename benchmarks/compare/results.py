"""The figures drawn from the runs: ratios, agreement of losses, and targets."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

from benchmarks.compare.contenders import CONTENDERS, FLOOR, Contender
from benchmarks.compare.heats import Run

LOSS_TOLERANCE = 0.01
SPEED, AT_LOSS, PEAK = "Speed", "Bytes at the loss", "Peak bytes"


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

    @property
    def timed(self) -> list[Contender]:
        return [contender for contender in self.contenders if self.runs(contender.name)]

    def seconds(self, name: str) -> Spread | None:
        seconds = [seconds for run in self.runs(name) for seconds in run.seconds]
        return Spread.of(seconds) if seconds else None

    def time_ratio(self, name: str, other: str) -> Spread | None:
        """The step time of `name` over that of `other`, round by round, in the heats that both ran in."""
        shared = [(heat[name], heat[other]) for heat in self.heats if name in heat and other in heat]
        ratios = [one / two for first, second in shared for one, two in zip(first.seconds, second.seconds, strict=True)]
        return Spread.of(ratios) if ratios else None

    def fullest(self, name: str) -> Run:
        return max(self.runs(name), key=lambda run: run.peak)

    def live_bytes(self, name: str, measure: str) -> int | None:
        run = self.live.get(name)
        return run and (run.at_loss if measure == AT_LOSS else run.peak)

    def live_ratio(self, name: str, other: str, measure: str) -> float | None:
        if name in self.live and other in self.live:
            return self.live_bytes(name, measure) / self.live_bytes(other, measure)
        return None

    @property
    def reference(self) -> Contender:
        """Whose losses the others must follow: the first peer, if there is one."""
        return min(self.contenders, key=lambda contender: (contender.name == FLOOR, contender.ours))

    def loss_gap(self, name: str) -> float:
        """The largest relative difference from the reference, on any rank at any step. NaN counts as infinite."""
        # The floor never updates its weights, so only its first step can agree.
        steps = 1 if name == FLOOR else None
        runs, references = self.runs(name), self.runs(self.reference.name)
        if not (runs and references):
            runs, references = [self.live[name]], [self.live[self.reference.name]]
        expected = references[0].losses[:steps]
        gaps = [
            abs(loss / wanted - 1)
            for run in runs
            for losses, wanted_losses in zip(run.losses[:steps], expected, strict=True)
            for loss, wanted in zip(losses, wanted_losses, strict=True)
        ]
        return max(gaps) if all(map(math.isfinite, gaps)) else math.inf

    def disagreeing(self) -> list[str]:
        return [contender.name for contender in self.contenders if self.loss_gap(contender.name) > LOSS_TOLERANCE]


@dataclass(frozen=True)
class Target:
    """Against each peer, without accumulation: at least `limit` times its speed, or at most that times its bytes."""

    ours: str
    measure: str
    peers: tuple[str, ...]
    limit: float


# A Trainer clears gradients after forward, so the peers are leanest in a plain loop. Ours is held to that in both.
_SAME_STAGE = {
    "stage1": ("zero1",),
    "stage2": ("fsdp2", "zero2"),
    "trainer": ("fsdp2", "zero2"),
    "stage3": ("fsdp2-reshard", "zero3"),
    "trainer-stage3": ("fsdp2-reshard", "zero3"),
}
TARGETS = (
    Target("stage2", SPEED, ("ddp",), 1.15),
    Target("stage3", SPEED, ("fsdp2-reshard", "zero3"), 1.30),
    Target("stage2-offload", SPEED, ("zero2-offload",), 1.0),
    Target("stage2-ema", SPEED, ("ddp-ema",), 1 / 1.25),
    *(Target(ours, AT_LOSS, peers, 1.02) for ours, peers in _SAME_STAGE.items()),
    *(Target(ours, PEAK, peers, 1.05) for ours, peers in _SAME_STAGE.items()),
)


@dataclass(frozen=True)
class Verdict:
    """`ratio` is against `hardest`, the measured peer that is hardest to beat."""

    target: Target
    hardest: str
    ratio: Spread
    outcome: str


def judge(target: Target, series: Series) -> Verdict | None:
    """None if the series holds nothing of this target."""

    def against(peer: str) -> Spread | None:
        if target.measure == SPEED:
            return series.time_ratio(peer, target.ours)
        ratio = series.live_ratio(target.ours, peer, target.measure)
        return None if ratio is None else Spread.of([ratio])

    ratios = {peer: ratio for peer in target.peers if (ratio := against(peer))}
    if series.accumulate != 1 or not ratios:
        return None
    better = 1 if target.measure == SPEED else -1
    hardest = min(ratios, key=lambda peer: better * ratios[peer].median)
    unmeasured = [CONTENDERS[peer].label for peer in target.peers if peer not in ratios]
    if {target.ours, *ratios} & set(series.disagreeing()):
        outcome = "missed: losses disagree"
    elif better * ratios[hardest].median < better * target.limit:
        outcome = "missed"
    else:
        outcome = f"open: {', '.join(unmeasured)} not measured" if unmeasured else "met"
    return Verdict(target, hardest, ratios[hardest], outcome)
