"""`unsharded`: keeps all of a model's half weights gathered, for the many forward passes of a rollout."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.params.quantised import with_carriers


@contextlib.contextmanager
def unsharded(model: nn.Module) -> Iterator[None]:
    """A context for `generate()`, in which each rank calls the model as often as it likes, without any traffic.

    Enter it on all ranks. It gathers the half weights once, and writes nothing back. Inside it gradients are off, and
    the run's autocast is on, since a layer outside autocast would need its fp32 weights.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"unsharded takes a module, not a {type(model).__name__}. For tensors, use `gathered`.")
    sharded_params = [each for each in map(sharded_param_of, with_carriers(model)) if each is not None]
    sources = dict.fromkeys(each.source for each in sharded_params)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for weights in sources:
            weights.synchronize("unsharded()")
            units = {each.unit for each in sharded_params if each.source is weights and each.unit is not None}
            stack.enter_context(weights.gatherer.holding(sorted(units)))
            if (half := weights.context.settings.precision.half) is not None:
                stack.enter_context(torch.autocast(weights.mesh.device.type, half, cache_enabled=False))
        yield
        # Rollouts differ in length. A rank that went on alone would fetch each unit the slow way.
        for weights in sources:
            weights.synchronize("the end of unsharded()")
