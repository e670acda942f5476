"""What user code has done to one gradient, and the shard does not show yet. See Note [Scale factors]."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.tensor.values import Export


@dataclass
class UserEdit:
    factor: Tensor | None = None  # applies on top of the bucket's
    full: Tensor | None = None  # a copy of the whole mean gradient. The user may write to it, so it is what counts.
    export: Export | None = None  # an earlier `full`, which counts again if the user still has a view of it
    piece: Tensor | None = None  # a copy of this rank's piece of the mean gradient
    main_grad: Tensor | None = None  # `piece` as it was handed out, with a version of its own
    clean_version: int = 0  # of `main_grad`, when the shard last had its values

    @property
    def main_grad_is_edited(self) -> bool:
        return self.main_grad is not None and torch_private.version_of(self.main_grad) != self.clean_version

    @property
    def overrides_shard(self) -> bool:
        return self.full is not None or self.main_grad_is_edited

    @property
    def is_only_scaled(self) -> bool:
        return self.factor is not None and not self.overrides_shard

    @property
    def copies(self) -> list[Tensor]:
        return [copy for copy in (self.full, self.piece) if copy is not None]
