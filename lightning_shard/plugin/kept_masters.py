"""The masters of a model that came in a half dtype, for a checkpoint that is saved after the run.

The module gets its own dtype back, which rounds them. A run that resumed from those weights would lose small updates.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from lightning_shard.engine.engine import Engine
from lightning_shard.engine.params import state_dict as module_state
from lightning_shard.engine.params.bucket import ShardedParam, sharded_param_of


def rounded_by_unwrapping(engine: Engine) -> list[ShardedParam]:
    return [each for each in engine.weights.sharded_params if each.bucket.key.saved_dtype != each.given_dtype]


class KeptMasters:
    """Rank 0, which writes them, has the values on its host. The other ranks have only their shapes and dtypes."""

    def __init__(self) -> None:
        self._masters: dict[Tensor, Tensor] = {}

    def take_from(self, engine: Engine) -> None:
        """Before the module is made whole. An evaluation has no masters, and leaves those of the fit. Collective."""
        self._masters = {param: self._masters[param] for param in engine.root.parameters() if param in self._masters}
        params = [sharded.param for sharded in rounded_by_unwrapping(engine)]
        self._masters.update(zip(params, _whole_values(params), strict=True))

    def replacements(self, module: nn.Module, rank: int) -> dict[int, Tensor]:
        """What to save in place of parameters, by their ids. A weight that has changed since is saved as it is now.

        Collective if a parameter is tensor-parallel.
        """
        params: list[Tensor] = [p for p in module.parameters() if p in self._masters and sharded_param_of(p) is None]
        found: dict[int, Tensor] = {}
        for param, now in zip(params, _whole_values(params), strict=True):
            master = self._masters[param]
            if master.shape != now.shape or master.itemsize <= now.itemsize:
                continue
            if rank == 0 and not torch.equal(master.to(now.dtype), now.cpu()):
                master = now.to("cpu", master.dtype)  # all ranks must announce one dtype
            found[id(param)] = nn.Parameter(master, param.requires_grad)
        return found


def _whole_values(params: list[Tensor]) -> list[Tensor]:
    return list(module_state.collect(nn.ParameterList(params), "rank 0").values())
