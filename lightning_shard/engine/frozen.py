"""Catches a frozen half parameter that is being trained by hand, as a teacher is by averaging.

In a half dtype such small changes round to nothing. The values then show no edit, so versions are watched.
"""

from __future__ import annotations

import functools
from collections import Counter

import torch
from torch import Tensor, nn

from lightning_shard.engine import torch_private
from lightning_shard.engine.member import Member

_EDITS_ALLOWED = 2  # steps with an edit: a load or a fresh initialisation is no habit


class _Watched(nn.Parameter):
    """Edits through `.data` count in the version too."""

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, memory: Tensor) -> None:
        if memory is not self:
            torch_private.point_at(self, memory)
            torch.autograd.graph.increment_version(self)

    def __reduce_ex__(self, protocol: object) -> object:  # type: ignore[override]
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)  # type: ignore[arg-type]


@functools.cache
def _watched_class(cls: type) -> type:
    return _Watched if cls is nn.Parameter else type(cls.__name__, (_Watched, cls), {})


class FrozenWatch:
    def __init__(self) -> None:
        self._versions: dict[Member, int | None] = {}
        self._edits: Counter[Member] = Counter()

    def follow(self, member: Member) -> None:
        """Sets the member's resting class by its present kind."""
        kind = member.bucket.kind
        self._versions.pop(member, None)
        member.resting_class = member.given_class
        if not kind.trainable and kind.dtype.itemsize < kind.given_dtype.itemsize:
            self._versions[member] = None
            if issubclass(member.given_class, nn.Parameter):
                member.resting_class = _watched_class(member.given_class)

    def excuse(self, member: Member) -> None:
        """The member's latest change was an exact one."""
        if member in self._versions:
            self._versions[member] = None

    def check(self) -> None:
        for member, seen in self._versions.items():
            self._versions[member] = version = member.param._version
            if seen is not None and version != seen:
                self._edits[member] += 1
                if self._edits[member] > _EDITS_ALLOWED:
                    raise RuntimeError(
                        f"{member.name} is frozen, and so has no fp32 master to train, but it is edited step after "
                        f"step. In {member.bucket.kind.dtype} small changes, such as a moving average's, are lost. "
                        f"Keep its module in fp32: GroupShardedPrecision(keep_fp32=['{member.name.split('.')[0]}'])."
                    )
