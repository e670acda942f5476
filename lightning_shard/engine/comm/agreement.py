"""Makes sure that all ranks have the same model, and gives them the first one's buffers."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.comm.control import Control
from lightning_shard.engine.comm.mesh import Mesh, MeshAxes


def require_same(control: Control, facts: Mapping[str, str]) -> None:
    """Raises on every rank, naming the first fact that differs. Collective."""
    digests = control.all_gather_object(hashlib.sha256(repr(list(facts.items())).encode()).hexdigest())
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return
    everyone = control.all_gather_object(dict(facts) if control.network.rank in (0, other) else {})
    first, second = everyone[0], everyone[other]
    differing = [name for name in (*first, *second) if first.get(name) != second.get(name)]
    if differing:
        name = differing[0]
        problem = f"{name} is {first.get(name, 'missing')} on rank 0, but {second.get(name, 'missing')} on rank {other}"
    else:
        name, other_name = next(pair for pair in zip(first, second, strict=True) if pair[0] != pair[1])
        problem = f"rank 0 registers {name} where rank {other} registers {other_name}"
    raise ValueError(f"The ranks differ: {problem}. Every rank must build the same model, with the same settings.")


def shared_buffers(root: nn.Module) -> dict[str, Tensor]:
    ignored = torch_private.ddp_ignored_names(root)
    return {name: buffer for name, buffer in root.named_buffers() if name not in ignored}


@torch.no_grad()
def broadcast_tensors(mesh: Mesh, tensors: Iterable[Tensor], over: MeshAxes) -> None:
    """In place, and without a new version, as a graph may have saved them. Collective."""
    kinds: dict[tuple[torch.dtype, MeshAxes], list[Tensor]] = {}
    for tensor in tensors:
        local = torch_private.local_tensor(tensor)
        if local.layout == torch.strided and type(local) in (Tensor, nn.Parameter) and not local.is_quantized:
            along = MeshAxes.DATA_PARALLEL if isinstance(tensor, DTensor) else over
            kinds.setdefault((local.dtype, along), []).append(local)
    for (_, along), alike in kinds.items():
        flat = torch.cat([tensor.reshape(-1).to(mesh.device) for tensor in alike])
        collectives.broadcast(mesh, flat, along)
        if not mesh.is_first(along):
            for tensor, values in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
                distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())  # it may be expanded
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data[distinct].copy_(values.view(tensor.shape)[distinct])


class BufferSync:
    """Gives all ranks the first one's buffers, as DDP does before a forward pass."""

    def __init__(self, root: nn.Module, mesh: Mesh, enabled: bool) -> None:
        self._root = root
        self._mesh = mesh
        # As under DDP, a model that has no buffer now is not searched again at every step.
        self._enabled = enabled and mesh.data_parallel_size > 1 and bool(shared_buffers(root))

    def __call__(self, before_forward: bool = False) -> None:
        """Collective. `before_forward` says that a forward pass comes next, whose gathers can then be replayed."""
        buffers = list(shared_buffers(self._root).values()) if self._enabled else []
        if buffers:
            size = sum(buffer.numel() for buffer in buffers)
            label = f"the broadcast of {size} elements of buffers (sync_buffers=False leaves it out)"
            self._mesh.control.meet(label, is_head=before_forward)
            broadcast_tensors(self._mesh, buffers, MeshAxes.BUFFERS)
