"""Counts this rank's collectives on the process groups that are not ours: the default group, and the user's own."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import compress
from typing import NamedTuple

import torch.distributed as dist

from lightning_shard._compat.distributed_private import GROUP_NAMES, collectives_entered
from lightning_shard.engine.comm.groups import OWN_GROUP


class _Survey(NamedTuple):
    """It holds no group, so that `destroy_process_group` can free them."""

    names: list[str]
    is_users: list[bool]
    is_beyond_tensor_parallel: list[bool]


class UserGroups:
    """All of it is local, and may be called from any thread."""

    def __init__(self, rank: int) -> None:
        self.set_tensor_parallel_ranks([rank])

    def set_tensor_parallel_ranks(self, ranks: Iterable[int]) -> None:
        self._tensor_parallel_ranks = set(ranks)
        self._survey = _Survey([], [], [])

    def total(self) -> int:
        """How many collectives this rank has entered on them. It is cheap.

        Groups within this rank's tensor-parallel group are left out: those ranks take the same way through the model.
        Only a change of the count has a meaning. It differs between ranks, and falls when a group is destroyed.
        """
        survey = self._survey if self._survey.names == list(GROUP_NAMES.values()) else self._look_again()
        return sum(map(collectives_entered, compress(GROUP_NAMES, survey.is_beyond_tensor_parallel)))

    def is_beyond_tensor_parallel(self, group: dist.ProcessGroup) -> bool:
        """Whether it is one of the user's that `total` counts."""
        if group.group_desc == OWN_GROUP or group not in GROUP_NAMES:
            return False
        return not self._tensor_parallel_ranks.issuperset(dist.get_process_group_ranks(group))

    def by_name(self) -> dict[str, dist.ProcessGroup]:
        survey = self._survey if self._survey.names == list(GROUP_NAMES.values()) else self._look_again()
        return dict(compress(zip(survey.names, list(GROUP_NAMES), strict=True), survey.is_users))

    def operations(self) -> dict[str, int]:
        """For each group. On gloo `send` and `recv` count too."""
        groups = self.by_name()
        return dict(zip(groups, map(collectives_entered, groups.values()), strict=True))

    def _look_again(self) -> _Survey:
        survey = _Survey([], [], [])
        for group, name in list(GROUP_NAMES.items()):
            is_users = group.group_desc != OWN_GROUP and keeps_count(group)
            survey.names.append(name)
            survey.is_users.append(is_users)
            is_within = is_users and self._tensor_parallel_ranks.issuperset(dist.get_process_group_ranks(group))
            survey.is_beyond_tensor_parallel.append(is_users and not is_within)
        self._survey = survey
        return survey


def keeps_count(group: dist.ProcessGroup) -> bool:
    try:
        collectives_entered(group)
    except RuntimeError:
        return False
    return True
