"""The fp16 loss scale, and the record of skipped steps in every dtype."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from lightning_shard.engine.plan.settings import require_choice, require_count

_ALARM_AFTER = 32  # skips in a row: halving takes the default scale from 65,536 to 1 in 16


@dataclass
class LossScale:
    """`GroupShardedPrecision` describes the settings. Unless `enabled`, the scale is 1."""

    enabled: bool = False
    init_scale: float = 65536.0
    growth_interval: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    backoff_after: int = 1
    dynamic_scale: bool = True

    def __post_init__(self) -> None:
        require_count("growth_interval", self.growth_interval, 1)
        require_count("backoff_after", self.backoff_after, 1)
        require_choice("dynamic_scale", self.dynamic_scale, (True, False))
        # The scale and its inverse must both lie well within fp32.
        for name, low, high in (("init_scale", 1e-30, 1e30), ("growth_factor", 1, math.inf), ("backoff_factor", 0, 1)):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not low < value < high:
                raise ValueError(f"{name}={value!r} is not allowed. Pass a number above {low} and below {high}.")
        changed = [name for name, value in vars(self).items() if value != getattr(LossScale, name)]
        if changed and not self.enabled:
            raise ValueError(f"Only fp16 has a loss scale: remove {', '.join(changed)}, or pass dtype='fp16'.")
        self.scale = float(self.init_scale) if self.enabled else 1.0
        self.taken_steps = self.skipped_steps = self._good_in_a_row = self._bad_in_a_row = 0

    def record(self, skipped: bool) -> str | None:
        """Adapts the scale, and returns what the user should be told, if anything."""
        self.taken_steps += not skipped
        self.skipped_steps += skipped
        self._good_in_a_row = 0 if skipped else self._good_in_a_row + 1
        self._bad_in_a_row = self._bad_in_a_row + 1 if skipped else 0
        if self.enabled and self.dynamic_scale:
            # Beyond these bounds the scale, or its inverse, would itself overflow in fp32.
            if skipped and self._bad_in_a_row % self.backoff_after == 0:
                self.scale = max(self.scale * self.backoff_factor, 2.0**-24)
            elif self._good_in_a_row >= self.growth_interval:
                self.scale = min(self.scale * self.growth_factor, 2.0**60)
                self._good_in_a_row = 0
        if skipped and self._bad_in_a_row % _ALARM_AFTER == 0:
            return self.alarm(f"Every one of the last {self._bad_in_a_row} optimizer steps")
        if skipped and self.skipped_steps.bit_count() == 1:  # the 1st, 2nd, 4th, 8th...
            scale = f" The loss scale is now {self.scale:g}." if self.enabled else ""
            return (
                f"Skipped an optimizer step for a non-finite (inf or NaN) gradient: {self.skipped_steps} so far.{scale}"
            )
        return None

    def alarm(self, which: str) -> str:
        remedy = "bf16, or a lower init_scale" if self.enabled else "a lower lr"
        return (
            f"THE MODEL IS NOT LEARNING. {which} was skipped for a non-finite (inf or NaN) gradient. "
            f"Check the data and the loss, with Trainer(detect_anomaly=True), or try {remedy}."
        )

    def state_dict(self) -> dict[str, Any]:
        """A superset of `torch.amp.GradScaler`'s, so that runs can move between DDP and here."""
        return {
            "scale": self.scale,
            "growth_factor": self.growth_factor,
            "backoff_factor": self.backoff_factor,
            "growth_interval": self.growth_interval,
            "_growth_tracker": self._good_in_a_row,
            "bad_in_a_row": self._bad_in_a_row,
            "taken_steps": self.taken_steps,
            "skipped_steps": self.skipped_steps,
            "enabled": self.enabled,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The settings stay as they were given: only what training has changed is restored."""
        if self.enabled and self.dynamic_scale and state.get("enabled", True):
            self.scale = float(state["scale"])
            self._good_in_a_row = int(state["_growth_tracker"])
        self._bad_in_a_row = state.get("bad_in_a_row", 0)
        self.taken_steps = state.get("taken_steps", 0)
        self.skipped_steps = state.get("skipped_steps", 0)
