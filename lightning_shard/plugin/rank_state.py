"""What differs between the ranks and decides the next steps: random generators, and the place in the training data.

Lightning saves no random state, and gives every rank the loader state of rank 0.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from lightning.pytorch import Trainer

from lightning_shard.plugin import lightning_private

KEY = "rank_states"


def capture(trainer: Trainer) -> dict[str, Any]:
    """This rank's state, in types that load without running code."""
    device = trainer.strategy.root_device
    version, words, gauss = random.getstate()
    numpy_state = numpy.random.get_state(legacy=False)
    state: dict[str, Any] = {
        "torch": {"cpu": torch.get_rng_state()},
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": _with_lists(numpy_state),
        "loaders": lightning_private.loader_states(trainer),
        "sampler": trainer.distributed_sampler_kwargs,
    }
    if device.type != "cpu":
        state["torch"][device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, numpy.ndarray) else value


def own_of(states: Sequence[dict[str, Any]], trainer: Trainer) -> dict[str, Any] | None:
    """None unless the ranks share out the data as they did. Those that have one batch must not get different states."""
    if len(states) != trainer.world_size:
        return None
    own = states[trainer.global_rank]
    return own if own.get("sampler") == trainer.distributed_sampler_kwargs else None


def resume_loaders(trainer: Trainer, state: dict[str, Any]) -> None:
    """Call it after Lightning has restored its loops, and before it makes the loaders."""
    if state["loaders"]:
        lightning_private.set_loader_states_to_load(trainer, state["loaders"])


def resume_generators(trainer: Trainer, state: dict[str, Any], undo: contextlib.ExitStack) -> None:
    """Call it as training starts, when all that only a new process does has drawn its numbers."""
    device = trainer.strategy.root_device
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"]["cpu"].clone())
    if device.type != "cpu" and device.type in state["torch"]:
        torch.get_device_module(device).set_rng_state(state["torch"][device.type].clone(), device)

    is_first_epoch = True

    def start_epoch(original: Callable[[Any], None], fetcher: Any) -> None:
        # An unbroken run makes an epoch's iterator here, which draws the seeds for shuffling and for the workers.
        # A resumed run made its first one earlier, from other seeds.
        nonlocal is_first_epoch
        if is_first_epoch and lightning_private.keeps_early_iterator_for_new_epoch(trainer):
            lightning_private.load_loader_states(trainer, state["loaders"])
            iter(fetcher)
        is_first_epoch = False
        original(fetcher)

    undo.enter_context(lightning_private.wrapped(*lightning_private.seam(trainer, "start of an epoch"), start_epoch))
