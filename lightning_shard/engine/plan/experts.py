"""Which weights `expert_parallel_size` keeps in place, and whether it can. See Note [Experts]."""

from __future__ import annotations

from torch import nn
from torch.nn.utils import parametrize

from lightning_shard._compat import torch_private, transformers_private
from lightning_shard.engine.plan.layout import ALIGNMENT
from lightning_shard.engine.plan.settings import Settings

COMPUTED_WEIGHTS = (
    "computes its weights, as with peft's target_parameters, which needs all experts on one rank. "
    "Use expert_parallel_size=1."
)
NO_OWN_GRADIENT = (
    "No rank has a gradient of its own for {}, as a gradient hook, autograd.grad and create_graph=True need. "
    "Read `.grad` after backward, or use expert_parallel_size=1."
)


def expert_layers(root: nn.Module, settings: Settings) -> dict[str, nn.Module]:
    """By name. Each stacks its experts' weights along their first dimension."""
    if settings.expert_parallel_size == 1:
        return {}
    return {name: module for name, module in root.named_modules() if transformers_private.is_experts(module)}


def stacked_matrices(layer: nn.Module) -> dict[str, nn.Parameter]:
    """Biases are small, and stay ordinary parameters."""
    return {name: param for name, param in layer.named_parameters(recurse=False) if param.ndim == 3}


def require_expert_parallelism(root: nn.Module, settings: Settings, shards: int) -> None:
    size = settings.expert_parallel_size
    layers = expert_layers(root, settings)
    if not layers:
        raise ValueError(f"expert_parallel_size={size} needs a transformers model with experts, and there is none.")
    if shards % size:
        raise ValueError(f"expert_parallel_size={size} does not divide the {shards} ranks that share the shards.")
    adapted = {getattr(module, "base_layer", None) for module in root.modules()}  # where peft keeps what it wraps
    for name, layer in layers.items():
        if layer in adapted or parametrize.is_parametrized(layer):
            raise ValueError(f"{name} {COMPUTED_WEIGHTS}")
        count, matrices = layer.num_experts, stacked_matrices(layer)
        if count % size:  # type: ignore[operator]
            raise ValueError(f"expert_parallel_size={size} does not divide the {count} experts of {name}.")
        are_stacked = all(param.shape[:1] == (count,) for param in layer.parameters(recurse=False))
        # Only the layer's own parameters are cut to a rank's experts.
        others = [*layer.buffers(), *(param for child in layer.children() for param in child.parameters())]
        are_stacked &= all(each.shape[:1] != (count,) for each in others)
        are_plain = all(type(each).__torch_dispatch__ is nn.Parameter.__torch_dispatch__ for each in matrices.values())
        if not (matrices and are_stacked and are_plain and all(each.is_contiguous() for each in matrices.values())):
            raise ValueError(f"The weights of {name} are no plain stacks of experts. Use expert_parallel_size=1.")
        for own_name, matrix in matrices.items():
            if matrix.requires_grad and not torch_private.is_trained_with_hooks(matrix, 0):
                raise ValueError(NO_OWN_GRADIENT.format(f"{name}.{own_name}"))
            if matrix.numel() % (ALIGNMENT * shards):
                raise ValueError(
                    f"{name}.{own_name} cannot be cut between experts into {shards} equal shards, each a multiple of "
                    f"{ALIGNMENT} elements. Use a smaller shard_size, or expert_parallel_size=1."
                )
