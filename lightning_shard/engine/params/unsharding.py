"""`unsharded`: keeps all of a model's half weights gathered, for the many forward passes of a rollout."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from lightning_shard.engine.comm.control import Masks
from lightning_shard.engine.params.bucket import ShardedParam, sharded_param_of
from lightning_shard.engine.params.local_writes import checksum, is_only_exported
from lightning_shard.engine.params.quantised import with_carriers
from lightning_shard.engine.params.weights import Weights


@contextlib.contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """A context for `generate()`, in which each rank calls the model as often as it likes, without any traffic.

    Enter it on all ranks. It gathers the half weights once, and an edit of a weight is an error. Inside it gradients
    are off, and the run's autocast is on, since a layer outside autocast would need its fp32 weights.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unsharded takes a module, not a {type(model).__name__}. For tensors, use `gathered`.")
    by_source: dict[Weights, list[ShardedParam]] = {}
    for sharded in filter(None, map(sharded_param_of, with_carriers(model))):
        by_source.setdefault(sharded.source, []).append(sharded)
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for weights, chosen in by_source.items():
            weights.synchronize("unsharded()")
            units = {each.unit for each in chosen if each.unit is not None}
            stack.enter_context(weights.gatherer.holding(sorted(units)))
            stack.enter_context(_read_only(weights, chosen))
            if (half := weights.context.settings.precision.half) is not None:
                stack.enter_context(torch.autocast(weights.mesh.device.type, half, cache_enabled=False))
        yield


@contextlib.contextmanager
def _read_only(weights: Weights, chosen: list[ShardedParam]) -> Iterator[None]:
    """A write to a sharded tensor is refused at once. Any other edit shows only in the values, and so at the end."""
    before = list(map(_fingerprint, chosen))
    weights.open_rollouts += 1
    try:
        yield
    finally:
        weights.open_rollouts -= 1
    own = sum((_fingerprint(each) != before[position]) << position for position, each in enumerate(chosen))
    # Rollouts differ in length. A rank that went on alone would also fetch each unit the slow way.
    (edited,) = weights.mesh.control.meet("the end of unsharded()", masks=Masks(lambda: [own], [len(chosen)]))[1]
    if edited:
        raise RuntimeError(
            f"{chosen[edited.bit_length() - 1].name} was edited inside `unsharded`, where the weights are read-only. "
            "Do that before or after."
        )


def _fingerprint(sharded: ShardedParam) -> int | None:
    """A checksum of the values that this rank has written to memory of their own, if any."""
    if is_only_exported(sharded):
        return None
    memory = sharded.memory_elsewhere()
    return checksum(sharded, sharded.place if memory is None else memory)
