"""Stage 3: predicts from the last steps which units are needed next, and how many of them to prefetch.

A unit may be used at several *positions* in a step, each with its own successor.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate, islice

_MOST_AHEAD = 8


class Lookahead:
    def __init__(self) -> None:
        self.position: Hashable = None
        self._sizes: Mapping[int, int] = {}
        self._enough = 0
        self._successor: dict[Hashable, tuple[Hashable, int | None]] = {}  # a position, and its unit
        self._last_successor: dict[Hashable, tuple[Hashable, int | None]] = {}
        self._ahead_of: dict[Hashable, list[int]] = {}

    def track(self, sizes: Mapping[int, int]) -> None:
        """The bytes of each unit."""
        self._sizes = sizes
        self._enough = enough_ahead(sizes.values())
        self._ahead_of = {}

    def move_to(self, position: Hashable, unit: int | None) -> list[int]:
        """Returns the units to prefetch there. Both arguments are None at the end of a pass.

        A successor is replaced once another has come twice, so that one odd step does not upset the next.
        """
        last, new = self.position, (position, unit)
        if self._last_successor.get(last, new) == new and self._successor.get(last) != new:
            self._successor[last] = new
            self._ahead_of = {}
        self._last_successor[last] = new
        self.position = position
        if position not in self._ahead_of:
            self._ahead_of[position] = units_ahead(self._after(position), self._sizes, self._enough)
        return self._ahead_of[position]

    def _after(self, position: Hashable) -> Iterable[int]:
        while True:
            position, unit = self._successor.get(position, (None, None))
            if unit is None:
                return
            yield unit


def enough_ahead(sizes: Iterable[int]) -> int:
    """The bytes that keep the link busy: half a typical unit, so that among equal blocks just one is prefetched.

    Half of the model's bytes lie in units at least as large as the typical one.
    """
    ordered = sorted(sizes)
    total = sum(ordered)
    return next((size for size, below in zip(ordered, accumulate(ordered), strict=True) if 2 * below >= total), 0) // 2


def units_ahead(coming: Iterable[int], sizes: Mapping[int, int], enough: int) -> list[int]:
    """The next unit, and more while they are small. Otherwise the link would idle behind each small unit."""
    chosen: list[int] = []
    for unit in islice(coming, _MOST_AHEAD):
        if unit not in chosen:
            chosen.append(unit)
            enough -= sizes[unit]
            if enough <= 0:
                break
    return chosen
