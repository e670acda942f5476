"""Reads sizes and parameter counts as people write them."""

from __future__ import annotations

import math
import re
from decimal import Decimal

from lightning_shard.planner import limits

_NUMBER = r"((?:\d{1,3}(?:,\d{3})+|\d[\d_]*)(?:\.\d*)?(?:e\+?\d{1,2})?|\.\d+)"
_POWERS_OF_COUNTS = {"": 0, "k": 3, "m": 6, "b": 9, "t": 12}
_MOST_BYTES = 10**18


def byte_count(name: str, given: float | str) -> int:
    """A number is in bytes. A text needs its unit, since "80" is unlikely to mean 80 bytes."""
    count = Decimal(-1)
    if isinstance(given, str):
        if match := re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i?)b?|b)", given.strip().lower()):
            number, prefix, binary = match.groups()
            count = _decimal(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    elif _is_number(given):
        count = Decimal(given)
    if count < 0:
        raise ValueError(
            f"{name}={limits.shortened(given)} is not a size. Give it with its unit, such as 80GB or 24GiB."
        )
    if count > _MOST_BYTES:
        raise ValueError(f"{name}={limits.shortened(given)} is more than the limit of 1,000,000 TB.")
    return int(count)


def looks_like_count(text: str) -> bool:
    return re.fullmatch(r"[-+]?[\d.,_]*\d[\d.,_]*(e[-+]?\d+)?\s*[a-z]{0,2}", text.strip().lower()) is not None


def parameter_count(given: float | str) -> int:
    count = Decimal(0)
    if isinstance(given, str):
        if match := re.fullmatch(rf"{_NUMBER}\s*([kmbt]?)", given.strip().lower()):
            count = _decimal(match[1]) * 10 ** _POWERS_OF_COUNTS[match[2]]
    elif _is_number(given):
        count = Decimal(given)
    limits.require_parameters(int(count), f"A model of {limits.shortened(given)}")
    if count < 1 or count % 1:
        raise ValueError(f"{limits.shortened(given)} is not a parameter count such as 7B, 135M or 1.5e9.")
    return int(count)


def _is_number(value: object) -> bool:
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int) and not isinstance(value, bool)


def _decimal(text: str) -> Decimal:
    return Decimal(re.sub("[,_]", "", text))
