"""What Lightning is told on import, such as the names that `Trainer(strategy=...)` and `Fabric(strategy=...)` take."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import lightning
from lightning.fabric.strategies import STRATEGY_REGISTRY
from lightning.fabric.utilities import apply_func
from lightning.pytorch.strategies import StrategyRegistry

from lightning_shard.logits.deferred import DeferredLogits
from lightning_shard.plugin.after_import import after_import
from lightning_shard.plugin.fabric.strategy import GroupShardedStrategy as FabricStrategy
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
    """`pytorch_lightning` takes a second to import and most programs never do, so its names wait for its import."""
    add_names(StrategyRegistry, GroupShardedStrategy)
    add_names(STRATEGY_REGISTRY, FabricStrategy)
    teach_conversion(apply_func)
    after_import("pytorch_lightning", _register_with_pytorch_lightning)


def teach_conversion(apply_func: Any) -> None:
    """Lightning's `all_gather` and `all_reduce` would pass over logits that are no tensor yet, and return them."""
    apply_func.CONVERSION_DTYPES.append((DeferredLogits, lambda logits, device: logits.clone().to(device)))


def add_names(registry: Any, strategy: Callable[..., Any]) -> None:
    for name, arguments in NAMES.items():
        description = f"GroupShardedStrategy({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
        registry.register(name, strategy, description, override=True, **arguments)


def _register_with_pytorch_lightning() -> None:
    """A release that the plugins were not written for must still import, so only the use of a name is refused."""
    found = getattr(sys.modules["pytorch_lightning"], "__version__", "of an unknown version")
    if found.split(".")[:2] == lightning.__version__.split(".")[:2]:
        # That module adds the names itself, as it may be the one that is importing pytorch_lightning right now.
        importlib.import_module("lightning_shard.pytorch_lightning")
    elif registry := getattr(sys.modules.get("pytorch_lightning.strategies"), "StrategyRegistry", None):
        add_names(registry, partial(_refuse_release, found))


def _refuse_release(found: str, **arguments: Any) -> NoReturn:
    raise ImportError(
        f"pytorch_lightning {found} is installed, and lightning_shard needs the same release as that of lightning. "
        f"Run `pip install pytorch-lightning=={lightning.__version__}`."
    )
