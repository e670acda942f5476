"""Why a step is slow: numbers about communication that can be logged."""

from __future__ import annotations

import weakref
from typing import Any

from lightning_shard.engine.comm.profiling import meter


class StepStatistics:
    """Counts for this rank, over all of its sharded models, for as long as the object lives.

    ```python
    self.statistics = lightning_shard.StepStatistics()  # in `__init__`
    self.log_dict(self.statistics.read())               # in `on_train_batch_end`
    ```
    """

    def __init__(self) -> None:
        meter.acquire()
        weakref.finalize(self, meter.release)
        self._last = _totals()

    def read(self, prefix: str = "shard/") -> dict[str, float]:
        """What has happened since the last call. It needs no other rank, and never waits for the device.

        - `steps`: optimizer steps, the skipped ones included.
        - `skipped_steps`: those left out for a non-finite gradient.
        - `replayed_steps`: those whose transfers all ran in an order known beforehand, with no round to agree on it.
        - `plan_departures`: how often the ranks have left such an order. The logger `lightning_shard.schedule` says
          why, at the DEBUG level.
        - `transfer_wait_seconds`: how long computation stood still for weights or gradients.
        - `rank_wait_seconds`: how long the host waited for other ranks.
        - `bytes_sent`: weights, gradients, buffers and activations that this rank has sent.
        - `bytes_within_nodes` and `bytes_between_nodes`: those of them that went to its own node, and to others. A
          backend's own collective counts as a ring over the ranks in their order.
        """
        before, self._last = self._last, _totals()
        return {prefix + name: float(total - before[name]) for name, total in self._last.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a spawned rank, starts from zero in its own process."""
        return type(self), ()


def _totals() -> dict[str, float]:
    return {
        "steps": meter.steps,
        "skipped_steps": meter.skipped_steps,
        "replayed_steps": meter.replayed_steps,
        "plan_departures": meter.plan_departures,
        "transfer_wait_seconds": meter.seconds("transfers"),
        "rank_wait_seconds": meter.seconds("ranks"),
        "bytes_sent": meter.bytes_within_nodes + meter.bytes_between_nodes,
        "bytes_within_nodes": meter.bytes_within_nodes,
        "bytes_between_nodes": meter.bytes_between_nodes,
    }
