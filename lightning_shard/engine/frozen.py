"""Catches a half parameter that gets no gradient, but is being trained by hand, as a teacher is by averaging.

In a half dtype such small changes round to nothing. The values then show no edit, so versions are watched.
"""

from __future__ import annotations

import functools
from collections import Counter

import torch
from torch import Tensor, nn

from lightning_shard.engine import released, torch_private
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
        self._trained: set[Member] = set()

    def follow(self, member: Member) -> None:
        """Sets the member's resting class by its present kind."""
        self._set(member, watched=not member.bucket.kind.trainable)

    def note_step(self, member: Member, has_gradient: bool) -> None:
        """A teacher may be listed in the optimizer, and only run under `no_grad`. It is watched until it is trained."""
        if member not in self._trained:
            if has_gradient:
                self._trained.add(member)
            if has_gradient == self.watches(member):
                self._set(member, watched=not has_gradient)
                if member.released:
                    released.release(member)
                else:
                    member.become(member.resting_class)

    def watches(self, member: Member) -> bool:
        return member in self._versions

    def excuse(self, member: Member) -> None:
        """The member's latest change was an exact one."""
        if member in self._versions:
            self._versions[member] = None

    def check(self) -> None:
        for member, seen in self._versions.items():
            self._versions[member] = version = member.param._version
            if seen is not None and (version != seen or member.moved is not None):
                self._edits[member] += 1
                if self._edits[member] > _EDITS_ALLOWED:
                    raise RuntimeError(
                        f"{member.name} is frozen or gets no gradient, but it is edited step after step. In "
                        f"{member.bucket.kind.dtype} small changes, such as a moving average's, are lost. Keep its "
                        f"module in fp32: GroupShardedPrecision(keep_fp32=['{member.name.split('.')[0]}'])."
                    )

    def _set(self, member: Member, watched: bool) -> None:
        kind = member.bucket.kind
        self._versions.pop(member, None)
        member.resting_class = member.given_class
        if watched and kind.dtype.itemsize < kind.given_dtype.itemsize:
            self._versions[member] = None
            if issubclass(member.given_class, nn.Parameter):
                member.resting_class = _watched_class(member.given_class)
