"""Seeds for recorded random operations.

Inside a recording the global random stream must not move, or real tensors built beside meta ones (`from_pretrained`
builds both) would differ from DDP's. So a seed is the number that the generator would give next, plus a count of the
seeds drawn so far. The count stands in for the movement: seeding restarts it, and restoring a state takes it back.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_shard._compat import dispatch_private, init_private

# The CPU's generator uses only this many different seeds.
_SEEDS = 2**32


class _Count(threading.local):
    drawn: int | None = None  # None outside a recording
    seeding: object = None

    def current(self) -> int | None:
        if self.drawn and self.seeding is not init_private.last_seeding():
            self.drawn = 0
        return self.drawn

    def set(self, drawn: int | None) -> None:
        self.drawn = drawn
        self.seeding = drawn and init_private.last_seeding()


_count = _Count()


def draw_seed(generator: torch.Generator | None) -> int:
    """A seed that follows from the generator's state, and differs at each call."""
    with dispatch_private.without_modes():
        drawn = _count.current()
        if drawn is None or (generator is not None and not init_private.is_default_generator(generator)):
            return _next_number(generator or torch.default_generator)  # It moves, as it would in an ordinary build.
        _count.set(drawn + 1)
        return (_next_number(torch.default_generator.clone_state()) + drawn + 1) % _SEEDS


def _next_number(generator: torch.Generator) -> int:
    return int(torch.randint(_SEEDS, (), generator=generator, device=generator.device))


@contextmanager
def counting(leaves_meta_model: Callable[[], bool]) -> Iterator[None]:
    """Counts for one recording. If that leaves a meta model, the stream then moves, so that the next one differs."""
    get_state, set_state = torch.get_rng_state, torch.set_rng_state
    saved: dict[int, tuple[Tensor, int | None]] = {}

    # The count is saved and restored with the state. Otherwise a constructor that sets a seed inside `fork_rng` would
    # restart it for good, and the layers after it would repeat those before it.
    def get_rng_state() -> Tensor:
        state = get_state()
        if torch.get_rng_state is get_rng_state:  # A module imported meanwhile may keep this function for good.
            saved[id(state)] = state, _count.current()
        return state

    def set_rng_state(new_state: Tensor) -> None:
        set_state(new_state)
        if id(new_state) in saved:
            _count.set(saved[id(new_state)][1])

    is_first = get_state.__module__ != __name__  # Otherwise another thread is recording.
    if is_first:
        torch.get_rng_state, torch.set_rng_state = get_rng_state, set_rng_state
    _count.set(0)
    try:
        yield
    finally:
        if is_first:
            torch.get_rng_state, torch.set_rng_state = get_state, set_state
        saved.clear()
        has_drawn = _count.current()
        _count.set(None)
        if has_drawn and leaves_meta_model():
            draw_seed(None)
