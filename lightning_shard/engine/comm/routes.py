"""The ways that the terms of a sum take to the ranks that own it. These are pure values.

Note [Two hops]
In an all-to-all each rank sends its own term of every shard to the owner. That is right within a node, but an element
would cross the network once for each rank. So each node first sums its terms, on one *relay* for each shard, and only
those sums travel on. With ranks 0 and 1 on one node, and 2 and 3 on another:

    first hop     0 sends shards 1 and 3 to rank 1, and gets shards 0 and 2 from it
    second hop    0 sends its node's sum of shard 2 to rank 2, and gets that node's sum of shard 0

An owner is the relay for its own shard, so its own term is never rounded for the wire.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

Node = list[int]  # the ranks of one group that are on one node


class Hop(NamedTuple):
    """One all-to-all, as one rank sees it. Receivers and senders are numbered within `ranks`, its process group."""

    ranks: list[int]
    sent: list[int]  # the shards that this rank gives away, in the order of their receivers
    receivers: list[int]  # of each of those
    kept: list[int]  # the shards that it sums
    senders: list[int]  # each sends its terms of all kept shards
    terms: int  # the most ranks whose values any rank has summed before it sends
    leaves_node: bool


def split_by_node(ranks: Sequence[int], node_of: Sequence[int]) -> list[Node]:
    nodes = defaultdict(list)
    for rank in ranks:
        nodes[node_of[rank]].append(rank)
    return list(nodes.values())


def groups_across(nodes: list[Node]) -> list[list[int]]:
    """For the second hop: the ranks of equal local rank or, if the nodes are unequal, all together."""
    if len(set(map(len, nodes))) == 1:
        return [sorted(rail) for rail in zip(*nodes, strict=True)]
    return [sorted(rank for node in nodes for rank in node)]


def plan_hops(nodes: list[Node], rank: int) -> list[Hop]:
    """Both hops, also if this rank is alone in one of them. A shard's number is its owner's place among all ranks."""
    owners = sorted(owner for node in nodes for owner in node)
    home = next(node for node in nodes if rank in node)
    local_rank = home.index(rank)
    # The ranks of a node take turns as relays. With equal nodes, a shard's relays then have its owner's local rank.
    turn_of = {owner: turn for turn, owner in enumerate(owner for node in nodes for owner in node)}
    relays = [home.index(owner) if owner in home else turn_of[owner] % len(home) for owner in owners]
    kept = [shard for shard, relay in enumerate(relays) if relay == local_rank]
    given = sorted((relay, shard) for shard, relay in enumerate(relays) if relay != local_rank)
    within = Hop(
        ranks=home,
        sent=[shard for _, shard in given],
        receivers=[relay for relay, _ in given],
        kept=kept,
        senders=[other for other in range(len(home)) if other != local_rank],
        terms=1,
        leaves_node=False,
    )

    group = next(group for group in groups_across(nodes) if rank in group)
    place = {member: index for index, member in enumerate(group)}
    own = owners.index(rank)
    sent = [shard for shard in kept if shard != own]
    across = Hop(
        ranks=group,
        sent=sent,
        receivers=[place[owners[shard]] for shard in sent],
        kept=[own],
        senders=sorted(place[node[turn_of[rank] % len(node)]] for node in nodes if node is not home),
        terms=max(map(len, nodes)),
        leaves_node=True,
    )
    return [within, across]
