"""The most that the planner takes. Each limit is above anything real, and keeps a typing mistake from costing hours."""

from __future__ import annotations

DEVICES = 2**20
PARAMETERS = 10**15
LAYERS = 2048
BATCH_SIZE = 2**20
SEQUENCE_LENGTH = 2**24
TOKENS = 2**30  # in one batch
LABELS = 2**17  # transformers makes a name for each
LORA_RANK = 2**16
MODULES = 200_000


def require_within(name: str, value: object, most: int, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name}={shortened(value)} is not allowed. Give an integer from {least} to {most:,}.")


def require_parameters(count: int, label: object) -> None:
    if count > PARAMETERS:
        raise ValueError(f"{label} has more than {PARAMETERS:,} parameters, the most that the planner takes.")


def shortened(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
