"""Splits a transformers model by its own tensor-parallel plan."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_shard._compat import transformers_private

default_mesh: ContextVar[DeviceMesh | None] = ContextVar("default_mesh", default=None)
_SUMS_GRADIENTS = "replicated_with_grad_allreduce"  # for a module that sees only its rank's heads
_REMEDY = "Use tensor_parallel_size=1, or pass tp_mesh=None and split the model with parallelize_module."


@contextlib.contextmanager
def offered(mesh: DeviceMesh | None) -> Iterator[None]:
    """While a strategy builds the model: `from_pretrained` splits it over this mesh's tensor-parallel axis."""
    token = default_mesh.set(None if mesh is None else mesh["tensor_parallel"])
    try:
        yield
    finally:
        default_mesh.reset(token)


def apply_plan(model: Any, mesh: DeviceMesh) -> None:
    """Call it while the weights are on the meta device, and not tied yet."""
    if not model.tp_plan:
        raise ValueError(f"{type(model).__name__} has no tensor-parallel plan. {_REMEDY}")
    if any(getattr(model.config.get_text_config(), "activation_sparsity_pattern", None) or ()):
        raise ValueError(
            f"{type(model).__name__} compares features that its own plan gives to different ranks. {_REMEDY}"
        )
    summed = transformers_private.apply_tensor_parallel_plan(model, mesh, _NoOtherMeshes(), but=_SUMS_GRADIENTS)
    for name, module in model.named_modules():
        if name in summed:
            _sum_gradients(module, mesh)
    for name, param in model.named_parameters():
        if isinstance(param, DTensor) and type(param.placements[0]) not in (Shard, Replicate):
            raise ValueError(f"The model's plan splits {name} in strides, which cannot be sharded. {_REMEDY}")


def _sum_gradients(module: nn.Module, mesh: DeviceMesh) -> None:
    """transformers' own hook all-reduces `.grad`, and so counts earlier micro-batches again. This one sees a single."""
    hooked: set[nn.Parameter] = set()

    def summed(grad: Tensor | None) -> Tensor | None:
        if grad is not None:
            grad = grad.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(grad, group=mesh.get_group())
        return grad

    def hook_parameters(module: nn.Module, _: Any) -> None:  # Until forward, they may be replaced or unfrozen.
        for param in module.parameters(recurse=False):
            if param.requires_grad and param not in hooked:
                param.register_hook(summed)
                hooked.add(param)

    module.register_forward_pre_hook(hook_parameters)


class _NoOtherMeshes:
    """Stands for transformers' manager of meshes."""

    def get_unit_mesh(self, units: int) -> NoReturn:
        raise ValueError(f"The model's plan splits heads over two axes, which cannot be sharded. {_REMEDY}")
