"""scvi-tools prepares its data for several ranks only if the strategy is a `DDPStrategy`, or has "ddp" in its name.

Under any other name Lightning puts a sampler into its loaders, and they then give each batch an extra dimension. The
model takes that without an error, and sums over cells where it should sum over genes.
"""

from __future__ import annotations

import sys

from lightning.pytorch import Trainer

from lightning_shard.plugin import lightning_private


def refuse_a_name_under_scvi(trainer: Trainer) -> None:
    is_scvis = isinstance(trainer, getattr(sys.modules.get("scvi.train"), "Trainer", ()))
    if is_scvis and (name := lightning_private.strategy_name(trainer)) and "ddp" not in name:
        raise ValueError(
            f"scvi-tools does not take {name!r} for a distributed strategy, and would train on wrongly shaped batches. "
            'Pass an instance, such as strategy=lightning_shard.GroupShardedStrategy(dtype="bf16").'
        )
