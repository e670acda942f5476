"""`promote=False`: under autocast, activations return to the half dtype at module inputs and after fp32 layers.

The hooks depend on the model and the settings alone, and do no harm in a copy of the model.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import torch_private
from lightning_shard.engine.hooks.forwards import no_hook
from lightning_shard.engine.plan.settings import PrecisionSettings

_HOOK_KEY = -2


def install_casts(
    root: nn.Module, precision: PrecisionSettings, device: torch.device, half_weights: Collection[Tensor]
) -> list[Callable[[], None]]:
    """`half_weights` are the parameters that the model computes with in the half dtype. Returns what undoes it."""
    if precision.promote or precision.half is None:
        return []
    casts = _BackToHalf(device.type, precision.half)
    removers = []
    hooks: tuple[Callable[..., Any], Callable[..., Any]]
    for module in root.modules():
        if module is root or isinstance(module, torch.jit.ScriptModule):
            continue
        own = [param for param in _own_parameters(module) if param.is_floating_point()]
        if any(param in half_weights for param in own):
            hooks = casts.all_inputs, casts.output if isinstance(module, nn.Embedding) else no_hook
        elif own:
            hooks = no_hook, casts.output
        elif any(param in half_weights for param in module.parameters()):
            hooks = casts.first_input, no_hook
        else:
            continue
        removers.append(torch_private.add_forward_hooks(module, _HOOK_KEY, *hooks))
    return removers


def _own_parameters(module: nn.Module) -> list[Tensor]:
    """Those that the module's own forward reads."""
    if isinstance(module, nn.MultiheadAttention):
        return list(module.parameters())
    containers = [each for each in module.children() if isinstance(each, nn.ParameterList | nn.ParameterDict)]
    return [param for owner in (module, *containers) for param in owner.parameters(recurse=False)]


@dataclass(frozen=True)
class _BackToHalf:
    device_type: str
    half: torch.dtype

    def all_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self._narrowed((args, kwargs))

    def first_input(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Only a block's first input is taken for an activation: later ones may be targets, which must stay exact."""
        return ((self._narrowed(args[0]), *args[1:]), kwargs) if args and isinstance(args[0], Tensor) else None

    def output(self, module: nn.Module, args: Any, output: Any) -> Any:
        return self._narrowed(output)

    def _narrowed(self, values: Any) -> Any:
        if not torch.is_autocast_enabled(self.device_type):
            return values
        if isinstance(values, Tensor):
            return values.to(self.half) if values.dtype == torch.float32 else values
        return torch_private.tree_map_only(Tensor, self._narrowed, values)
