"""What the user chose, checked once. The strategy, `shard_optimizer` and the planner all describe a run this way."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import torch

from lightning_shard.engine.plan.selection import Selector, as_selectors

DtypeName = Literal["bf16", "fp16", "fp32"]
StateDtype = Literal["fp32", "int8"]
Fusion = bool | Literal["auto"]
DTYPES: dict[str, torch.dtype] = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PERSIST_BELOW = 2**16


def require_choice(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in allowed):
        raise ValueError(f"{name}={value!r} is not allowed. Choose one of: {', '.join(map(repr, allowed))}.")


def require_count(name: str, value: Any, least: int, alternatives: Sequence[Any] = ()) -> None:
    if value not in alternatives and (type(value) is not int or value < least):
        others = "".join(f", or {choice!r}" for choice in alternatives)
        raise ValueError(f"{name}={value!r} is not allowed. Pass an integer of at least {least}{others}.")


@dataclass(frozen=True)
class PrecisionSettings:
    """The dtypes of weights, gradients and activations. `GroupShardedPrecision` describes each field."""

    dtype: DtypeName = "fp32"
    level: Literal["O1", "O2"] = "O2"
    master_grad: bool = True
    promote: bool = True
    keep_fp32: Sequence[Selector] = ()

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, list(DTYPES))
        require_choice("level", self.level, ("O1", "O2"))
        require_choice("master_grad", self.master_grad, (True, False))
        require_choice("promote", self.promote, (True, False))
        object.__setattr__(self, "keep_fp32", as_selectors("keep_fp32", self.keep_fp32))
        if self.dtype == "fp32" and not (self.master_grad and self.promote):
            raise ValueError("master_grad=False and promote=False need a half dtype: pass dtype='bf16' or 'fp16'.")

    @property
    def half(self) -> torch.dtype | None:
        return None if self.dtype == "fp32" else DTYPES[self.dtype]

    @property
    def weight_dtype(self) -> torch.dtype | None:
        """What parameters are cast to, if they are."""
        return self.half if self.level == "O2" else None


@dataclass(frozen=True)
class Settings:
    """How to shard. `GroupShardedStrategy` describes each field."""

    stage: int = 2
    precision: PrecisionSettings = field(default_factory=PrecisionSettings)
    reduce_dtype: DtypeName | None = None
    bucket_size: int | None = None
    overlap: bool = True
    fuse_grad_accumulation: Fusion = "auto"
    sync_buffers: bool = True
    offload: bool = False
    unit_classes: Sequence[Selector] | None = None
    replicated_classes: Sequence[Selector] = ()
    persist_below: int = PERSIST_BELOW
    reshard_after_forward: bool = True
    activation_checkpointing: Sequence[Selector] = ()
    state_dtype: StateDtype = "fp32"
    replay: bool = True
    activation_offload: bool = False
    context_parallel_size: int = 1
    expert_parallel_size: int = 1

    def __post_init__(self) -> None:
        require_choice("stage", self.stage, (1, 2, 3))
        require_choice("reduce_dtype", self.reduce_dtype, [*DTYPES, None])
        require_choice("state_dtype", self.state_dtype, ("fp32", "int8"))
        require_count("bucket_size", self.bucket_size, 1, [None])
        require_count("context_parallel_size", self.context_parallel_size, 1)
        require_count("expert_parallel_size", self.expert_parallel_size, 1)
        require_count("persist_below", self.persist_below, 0)
        require_choice("fuse_grad_accumulation", self.fuse_grad_accumulation, ("auto", True, False))
        for name in ("overlap", "sync_buffers", "offload", "reshard_after_forward", "replay", "activation_offload"):
            require_choice(name, getattr(self, name), (True, False))
        for name in ("unit_classes", "replicated_classes", "activation_checkpointing"):
            if name != "unit_classes" or self.unit_classes is not None:
                object.__setattr__(self, name, as_selectors(name, getattr(self, name)))
        if self.activation_offload and not self.activation_checkpointing:
            raise ValueError(
                "activation_offload=True moves the inputs of checkpointed blocks. Name those in "
                "activation_checkpointing."
            )
        if self.offload and not self.shards_gradients:
            raise ValueError("offload=True needs stage=2 or stage=3: stage 1 keeps whole gradients on the device.")

    # A stage is these two switches. All stages shard the masters and the optimizer's state.
    @property
    def shards_gradients(self) -> bool:
        return self.stage >= 2

    @property
    def shards_parameters(self) -> bool:
        return self.stage == 3

    def check_together(self) -> None:
        """The checks that have to wait until the precision is known."""
        if self.reduce_dtype == "fp16" and self.precision.dtype != "fp16":
            raise ValueError(
                "reduce_dtype='fp16' needs dtype='fp16', whose loss scale keeps gradients in range. "
                "Choose one of: 'fp32', 'bf16'."
            )
        if self.expert_parallel_size > 1 and not self.shards_parameters:
            raise ValueError("expert_parallel_size needs stage=3: the other stages keep every expert on every rank.")
        stage_3_only = ("unit_classes", "replicated_classes", "persist_below", "reshard_after_forward")
        given = [f.name for f in fields(self) if f.name in stage_3_only and getattr(self, f.name) != f.default]
        if given and not self.shards_parameters:
            warnings.warn(
                f"Only stage 3 releases parameters, so {' and '.join(given)} cannot apply at stage {self.stage}.",
                stacklevel=2,
            )

    def bucket_limit(self, shards: int, elements: int = 0) -> int:
        """Elements per bucket, for a model of so many.

        Each bucket costs host time, and buffers in transit cost a few buckets of memory, so the default is a fixed
        share of the model, within bounds. It also grows with the ranks, so that messages stay large and padding small.
        """
        return self.bucket_size or max(2**21, min(elements // 16, 2**25), 2**16 * shards)


def take_fields(kind: Any, options: dict[str, Any], but: str = "") -> dict[str, Any]:
    """Removes and returns the options that are fields of this dataclass."""
    return {each.name: options.pop(each.name) for each in fields(kind) if each.name in options and each.name != but}


def settings_from(options: dict[str, Any], function: str) -> Settings:
    """For a function that takes the options of both classes as keywords."""
    precision = PrecisionSettings(**take_fields(PrecisionSettings, options))
    settings = Settings(precision=precision, **take_fields(Settings, options, but="precision"))
    if options:
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(options))!r}")
    return settings
