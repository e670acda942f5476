"""All that hangs on the model's modules while it is sharded. Nothing is wrapped, and each change can be undone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch
from torch import nn

from lightning_shard._compat import module_private, torch_private
from lightning_shard.engine.grads.backward import Backward
from lightning_shard.engine.hooks.activation_offload import ActivationOffload
from lightning_shard.engine.hooks.casting import install_casts
from lightning_shard.engine.hooks.context_parallel import connect_group, share_sequences
from lightning_shard.engine.hooks.copies import hidden_from_copies, make_copies_ordinary
from lightning_shard.engine.hooks.experts import keep_experts_in_place
from lightning_shard.engine.hooks.layer_scope import give_scope
from lightning_shard.engine.hooks.quantised_layers import adapt_layers
from lightning_shard.engine.hooks.recompute import checkpoint_activations, keep_wanted_caches
from lightning_shard.engine.hooks.recurrent import keep_weights_in_place
from lightning_shard.engine.hooks.stock_layers import take_over_forward
from lightning_shard.engine.hooks.unit_scope import UnitScope
from lightning_shard.engine.params.bucket import ShardedParam, sharded_param_of
from lightning_shard.engine.params.state_dict import load_exactly
from lightning_shard.engine.params.weights import Weights
from lightning_shard.engine.plan.units import UnitPlan


def hook_into_modules(
    root: nn.Module,
    weights: Weights,
    backward: Backward,
    units: UnitPlan,
    recomputed: list[nn.Module],
    quantised: Iterable[list[nn.Module]],
    undo: contextlib.ExitStack,
) -> list[UnitScope]:
    """Returns the scopes of stage 3. Closing `undo` leaves the modules as they were."""
    settings, gatherer, scopes = weights.context.settings, weights.gatherer, []
    for sharded in weights.sharded_params:
        if sharded.is_dtensor or not sharded.is_wrapped:
            make_copies_ordinary(sharded, undo)
    with hidden_from_copies(root, undo):
        adapt_layers(quantised, undo)
        for module in root.modules():
            if torch_private.own_parameters(module) and not isinstance(module, torch.jit.ScriptModule):
                undo.callback(module_private.add_last_load_hook(module, load_exactly))
            keep_weights_in_place(module, undo)
            taken = take_over_forward(module, backward, undo)
            # A stock layer hands its bias to one of torch's operators, which needs no scope.
            if (taken is None or taken.is_dtensor) and (wrapped := _own_wrapped(module)):
                give_scope(module, wrapped, undo)
        halves = {each.param for each in weights.sharded_params if each.copy_dtype == settings.precision.half}
        for remove in install_casts(root, settings.precision, weights.mesh.device, halves):
            undo.callback(remove)
        for module, numbers in units.needs.items():
            scopes.append(UnitScope(module, gatherer, [gatherer.units[number] for number in numbers]))
            undo.callback(scopes[-1].remove)
        if settings.expert_parallel_size > 1:
            keep_experts_in_place(root, weights, backward, undo)
        if settings.context_parallel_size > 1:
            share_sequences(root, connect_group(weights, undo), undo)
        offload = ActivationOffload(weights.mesh.device) if settings.activation_offload else None
        for module in recomputed:
            checkpoint_activations(module, units.enclosing.get(module), offload, undo)
        if recomputed:
            keep_wanted_caches(root, undo)
    return scopes


def _own_wrapped(module: nn.Module) -> list[ShardedParam]:
    found = map(sharded_param_of, module.parameters(recurse=False))
    return [sharded for sharded in found if sharded is not None and sharded.is_wrapped]
