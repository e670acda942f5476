"""A setting as the Python source that chooses it."""

from __future__ import annotations

import json
from dataclasses import fields
from typing import Any

from lightning_shard.engine.plan.settings import PrecisionSettings, Settings

_STAGE_3_ONLY = ("unit_classes", "replicated_classes", "persist_below")
_DEVICES_A_NODE = 8


def strategy_source(settings: Settings, **extra_options: Any) -> str:
    """A registered name where one says it all."""
    dtype, options = settings.precision.dtype, _changed(settings, "stage", "precision", "offload")
    options = {
        name: value for name, value in options.items() if settings.shards_parameters or name not in _STAGE_3_ONLY
    } | extra_options
    precision = _changed(settings.precision, "dtype")
    if dtype != "fp32" and not options and not precision:
        return f'"group_sharded_{dtype}_stage_{settings.stage}{"_offload" * settings.offload}"'
    arguments = [f"stage={settings.stage}", *["offload=True"] * settings.offload]
    if precision:
        arguments.append(
            f"precision_plugin=GroupShardedPrecision({', '.join(_arguments({'dtype': dtype, **precision}))})"
        )
    elif dtype != "fp32":
        arguments.append(f'dtype="{dtype}"')
    return f"GroupShardedStrategy({', '.join([*arguments, *_arguments(options)])})"


def trainer_source(
    settings: Settings | PrecisionSettings, devices: int, accumulate_grad_batches: int, extra_options: dict[str, Any]
) -> str:
    """With a precision alone, the arguments are for DDP."""
    devices *= extra_options.get("tensor_parallel_size", 1)
    nodes, left_over = divmod(devices, _DEVICES_A_NODE)
    arguments = [f"devices={devices}" if nodes < 2 or left_over else f"devices={_DEVICES_A_NODE}, num_nodes={nodes}"]
    if isinstance(settings, Settings):
        arguments.append(f"strategy={strategy_source(settings, **extra_options)}")
    else:
        arguments.append("strategy=DDPStrategy(gradient_as_bucket_view=True)")
        arguments += {"bf16": ['precision="bf16-mixed"'], "fp16": ['precision="16-mixed"'], "fp32": []}[settings.dtype]
    if accumulate_grad_batches > 1:
        arguments.append(f"accumulate_grad_batches={accumulate_grad_batches}")
    return ", ".join(arguments)


def _changed(settings: Any, *but: str) -> dict[str, Any]:
    values = {field: getattr(settings, field.name) for field in fields(settings) if field.name not in but}
    return {field.name: value for field, value in values.items() if value != field.default}


def _arguments(values: dict[str, Any]) -> list[str]:
    return [f"{name}={_literal(value)}" for name, value in values.items()]


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return json.dumps([getattr(selector, "__name__", selector) for selector in value])
    return json.dumps(value) if isinstance(value, str) else repr(value)
