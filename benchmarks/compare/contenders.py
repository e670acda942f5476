"""Who takes part, and who is compared with whom."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.compare import loops


@dataclass(frozen=True)
class Contender:
    """`room` is a generous guess of its bytes a parameter. It only decides how many contenders are alive at once."""

    name: str
    label: str
    loop: Callable[..., None]
    room: int
    settings: dict[str, Any] = field(default_factory=dict)
    needs: str | None = None

    @property
    def base(self) -> str:
        return self.name.partition(":")[0]

    @property
    def ours(self) -> bool:
        return self.base in PEERS


FLOOR = "floor"
CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(FLOOR, "Floor", loops.floor, 7),
        Contender("ddp", "DDP", loops.ddp, 23),
        Contender("fsdp2", "FSDP2, not resharding", loops.fsdp2, 21, {"reshard": False}),
        Contender("fsdp2-no-sync", "FSDP2, whole gradients", loops.fsdp2, 24, {"reshard": False, "no_sync": True}),
        Contender("fsdp2-reshard", "FSDP2, resharding", loops.fsdp2, 22, {"reshard": True}),
        Contender("zero1", "ZeRO-1", loops.zero, 22, {"stage": 1}, needs="deepspeed"),
        Contender("zero2", "ZeRO-2", loops.zero, 18, {"stage": 2}, needs="deepspeed"),
        Contender("zero3", "ZeRO-3", loops.zero, 25, {"stage": 3}, needs="deepspeed"),
        Contender("stage1", "Stage 1", loops.sharded, 17, {"stage": 1}),
        Contender("stage2", "Stage 2", loops.sharded, 16, {"stage": 2}),
        Contender("stage3", "Stage 3", loops.sharded, 14, {"stage": 3}),
        Contender("stage3-int8", "Stage 3, int8 state", loops.sharded, 12, {"stage": 3, "state_dtype": "int8"}),
        Contender("zero2-offload", "ZeRO-2, offload", loops.zero, 24, {"stage": 2, "offload": True}, needs="deepspeed"),
        Contender("stage2-offload", "Stage 2, offload", loops.sharded, 18, {"stage": 2, "offload": True}),
        Contender("ddp-ema", "DDP with an EMA", loops.ddp, 27, {"ema": True}),
        Contender("stage2-ema", "Stage 2 with an EMA", loops.sharded, 22, {"stage": 2, "ema": True}),
        Contender("trainer-ddp", "Trainer, DDP", loops.trainer_ddp, 27),
        Contender("trainer-fsdp2", "Trainer, FSDP2, not resharding", loops.trainer_fsdp2, 21, {"reshard": False}),
        Contender("trainer-fsdp2-reshard", "Trainer, FSDP2, resharding", loops.trainer_fsdp2, 22, {"reshard": True}),
        Contender("trainer", "Trainer, stage 2", loops.trainer_sharded, 16),
        Contender("trainer-stage3", "Trainer, stage 3", loops.trainer_sharded, 14, {"stage": 3}),
    )
}
PEERS = {
    "stage2": ("ddp", "fsdp2", "zero2", "fsdp2-no-sync"),
    "stage1": ("ddp", "zero1", "fsdp2-no-sync"),
    "stage3": ("fsdp2-reshard", "zero3"),
    "stage3-int8": ("fsdp2-reshard", "zero3", "stage3"),
    "stage2-offload": ("zero2-offload",),
    "stage2-ema": ("ddp-ema",),
    "trainer": ("trainer-ddp", "trainer-fsdp2"),
    "trainer-stage3": ("trainer-fsdp2-reshard",),
}


def parse_contender(text: str, known: dict[str, Contender] = CONTENDERS) -> Contender:
    """`NAME`, or `NAME:key=value,key=value` for a variant with other settings."""
    name, _, changes = text.partition(":")
    if name not in known:
        raise ValueError(f"Unknown contender {name!r}. Choose from {', '.join(known)}.")
    contender = known[name]
    if not changes:
        return contender
    settings = dict(contender.settings)
    for change in changes.split(","):
        key, equals, value = change.partition("=")
        if not equals:
            raise ValueError(f"Write the settings in {text!r} as key=value, with commas between them.")
        settings[key] = value
        with contextlib.suppress(ValueError, SyntaxError):
            settings[key] = ast.literal_eval(value)
    return replace(contender, name=text, label=f"{contender.label} ({changes})", settings=settings)


def pairings(contenders: list[Contender]) -> list[tuple[Contender, Contender]]:
    """Each of ours with each of its peers, and each variant with its original."""
    present = {contender.name: contender for contender in contenders}
    pairs = [(one, other) for one in PEERS for other in PEERS[one]]
    pairs += [(one.name, one.base) for one in contenders if one.name != one.base]
    return [(present[one], present[other]) for one, other in pairs if one in present and other in present]
