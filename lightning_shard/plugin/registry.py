"""The names that `Trainer(strategy=...)` takes."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any, NoReturn

from lightning.pytorch.strategies import StrategyRegistry
from lightning_utilities.core import rank_zero

from lightning_shard.plugin.strategy import GroupShardedStrategy

_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    **{f"_stage_{stage}": {"stage": stage} for stage in (1, 2, 3)},
    **{f"_stage_{stage}_offload": {"stage": stage, "offload": True} for stage in (2, 3)},
    "_spawn": {"start_method": "spawn"},
    "_notebook": {"start_method": "fork"},
}
NAMES = {
    f"group_sharded_{dtype}{suffix}": {"dtype": dtype, **arguments}
    for dtype in ("bf16", "fp16")
    for suffix, arguments in _VARIANTS.items()
}


def register() -> None:
    for name, arguments in NAMES.items():
        description = f"GroupShardedStrategy({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
        StrategyRegistry.register(name, GroupShardedStrategy, description, override=True, **arguments)
    if importlib.util.find_spec("pytorch_lightning") is not None:
        logger = rank_zero.log  # type: ignore[attr-defined]
        other_registry = importlib.import_module("pytorch_lightning.strategies").StrategyRegistry
        rank_zero.log = logger  # type: ignore[attr-defined]  # that import sends Lightning's messages to its own
        for name in NAMES:
            other_registry.register(name, _refuse_other_package, override=True)


def _refuse_other_package() -> NoReturn:
    raise ImportError(
        "lightning_shard works with lightning.pytorch, whose classes are not those of pytorch_lightning. Change "
        "`import pytorch_lightning as pl` to `import lightning.pytorch as pl`, for the Trainer, module and callbacks."
    )
