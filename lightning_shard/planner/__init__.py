"""Says beforehand what a rank will hold under each setting, with no GPU and no weights."""

from lightning_shard.planner.planning import plan
from lightning_shard.planner.result import Option, Plan

__all__ = ["Option", "Plan", "plan"]
