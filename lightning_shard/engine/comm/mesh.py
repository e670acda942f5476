"""The ranks as a grid: replicas by shards by tensor-parallel ranks."""

from __future__ import annotations

import math
from enum import Enum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_shard.engine.comm import routes
from lightning_shard.engine.comm.control import Control
from lightning_shard.engine.comm.groups import backend_for
from lightning_shard.engine.comm.model_streams import ModelStreams
from lightning_shard.engine.comm.network import GroupHandle

_AXIS_OF_NAME = {
    **dict.fromkeys(("replicate", "dp_replicate"), 0),
    **dict.fromkeys(("shard", "data_parallel", "dp", "dp_shard"), 1),
    **dict.fromkeys(("tensor_parallel", "tp"), 2),
}


class MeshAxes(Enum):
    """The axes that a collective runs along."""

    REPLICAS = (0,)
    SHARDS = (1,)
    DATA_PARALLEL = (0, 1)
    BUFFERS = (1, 0)  # the same ranks, and the same communicator until `Mesh.add_buffer_group`
    REPLICAS_AND_TENSOR_PARALLEL = (0, 2)
    ALL = (0, 1, 2)

    __hash__ = object.__hash__  # Enum's own is a Python function, and each collective looks its axes up


_SUMS_GRADIENTS = (MeshAxes.SHARDS, MeshAxes.REPLICAS, MeshAxes.REPLICAS_AND_TENSOR_PARALLEL)


class Route(NamedTuple):
    """This rank's group along some axes, and how a sum travels in it. See Note [Two hops]."""

    rank: int  # within the group
    is_remote: list[bool]  # whether each of its ranks is on another node
    hops: list[tuple[routes.Hop, GroupHandle]]  # those in which this rank is not alone
    has_relays: bool  # some of its ranks take two hops


class Mesh:
    def __init__(self, control: Control, ranks: Tensor, device: torch.device) -> None:
        """`ranks` is the grid of global ranks. Collective."""
        self.control = control
        self.network = control.network
        self.device = device
        self.streams = ModelStreams(device)
        self.can_coalesce = self.network.distributed and can_coalesce(device)
        self.ranks: list[list[list[int]]] = ranks.tolist()
        self.shape = self.replicas, self.shards, self.tensor_parallel_size = tuple(ranks.shape)
        self.position: list[int] = (ranks == self.network.rank).nonzero()[0].tolist()
        self.replica, self.shard, _ = self.position
        self.network.user_groups.set_tensor_parallel_ranks(self.ranks[self.replica][self.shard])
        self.routes: dict[MeshAxes, Route] = {}
        self._groups: dict[MeshAxes, GroupHandle] = {}
        for over in MeshAxes:
            # A lone rank still goes through its backend, so that one GPU runs the code that many do.
            alone = self.network.size == 1 and MeshAxes.SHARDS.value[0] in over.value
            if self.network.distributed and (self.size(over) > 1 or alone):
                self._groups[over] = self.network.add(self._partition(over), device.type)
            self.routes[over] = self._route(over)

    def add_buffer_group(self) -> None:
        """Gives `BUFFERS` a communicator of its own, so that it waits for no gather of weights. Collective."""
        if self.size(MeshAxes.BUFFERS) > 1:
            partition = self._partition(MeshAxes.BUFFERS)
            self._groups[MeshAxes.BUFFERS] = self.network.add(partition, self.device.type, lane="buffers")

    def _partition(self, over: MeshAxes) -> list[list[int]]:
        others = [axis for axis in range(3) if axis not in over.value]
        ranks = torch.tensor(self.ranks, device="cpu").permute(*others, *over.value)
        return ranks.reshape(-1, self.size(over)).sort().values.tolist()

    def _route(self, over: MeshAxes) -> Route:
        """Collective, as the hops of a sum may need groups of their own."""
        rank, node_of = self.network.rank, self.network.node_of
        partition = self._partition(over)
        own_group = next(group for group in partition if rank in group)
        nodes = routes.split_by_node(own_group, node_of)
        hops = []
        if over in _SUMS_GRADIENTS:
            nodes_by_group = [routes.split_by_node(group, node_of) for group in partition]
            within = [node for each in nodes_by_group for node in each]
            across = [group for each in nodes_by_group for group in routes.groups_across(each)]
            for hop, groups in zip(routes.plan_hops(nodes, rank), (within, across), strict=True):
                if len(groups) < len(node_of):  # or every rank is alone in its group
                    handle = self.network.add(groups, self.device.type)
                    hops += [(hop, handle)] if hop.senders else []
        is_remote = [node_of[member] != node_of[rank] for member in own_group]
        return Route(own_group.index(rank), is_remote, hops, has_relays=1 < len(nodes) < len(own_group))

    def size(self, over: MeshAxes) -> int:
        return math.prod(self.shape[axis] for axis in over.value)

    def is_first(self, over: MeshAxes) -> bool:
        return not any(self.position[axis] for axis in over.value)

    def group(self, over: MeshAxes) -> dist.ProcessGroup | None:
        """Call it once for each transfer, on all of the group's ranks alike: transfers are counted here."""
        handle = self._groups.get(over)
        return None if handle is None else self.network.issue(handle)

    @property
    def data_parallel_size(self) -> int:
        return self.replicas * self.shards


def can_coalesce(device: torch.device) -> bool:
    """Whether several all-gathers can be one. gloo also carries CUDA's tensors, but only singly."""
    return backend_for(device.type) == "nccl"


def grid_from_sizes(world_size: int, shard_size: int | None, tensor_parallel_size: int) -> Tensor:
    """Tensor-parallel ranks are neighbours, as they talk most, and the ranks of a shard group come next."""
    if world_size % tensor_parallel_size:
        raise ValueError(f"tensor_parallel_size={tensor_parallel_size} does not divide the {world_size} ranks.")
    data_parallel_size = world_size // tensor_parallel_size
    if data_parallel_size % (shard_size or data_parallel_size):
        raise ValueError(
            f"shard_size={shard_size} does not divide the {data_parallel_size} data-parallel ranks "
            f"({world_size} ranks, tensor_parallel_size={tensor_parallel_size})."
        )
    return torch.arange(world_size, device="cpu").view(-1, shard_size or data_parallel_size, tensor_parallel_size)


def grid_from_device_mesh(device_mesh: DeviceMesh, world_size: int) -> Tensor:
    names = device_mesh.mesh_dim_names or (("shard",) if device_mesh.ndim == 1 else ())
    axes = [_AXIS_OF_NAME.get(name, -1) for name in names]
    if not axes or -1 in axes or len(set(axes)) < len(axes):
        raise ValueError(
            f"The mesh's axes are named {device_mesh.mesh_dim_names}. Pass mesh_dim_names with at most one each of "
            "'replicate', 'shard' (or 'data_parallel') and 'tensor_parallel'."
        )
    ranks = device_mesh.mesh.cpu()
    if ranks.numel() != world_size:
        raise ValueError(f"The mesh has {ranks.numel()} of the {world_size} ranks. Pass the whole mesh, not a slice.")
    if any((ranks.diff(dim=axis) < 0).any() for axis in range(ranks.ndim)):
        raise ValueError("Ranks must rise along each axis of the mesh, as they do in init_device_mesh.")
    missing = [axis for axis in range(3) if axis not in axes]
    return ranks.reshape(*ranks.shape, *[1] * len(missing)).movedim([0, 1, 2], axes + missing)
