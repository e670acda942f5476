"""Finds out whether weights fit a module before any of them is loaded: torch copies what fits, and only then raises."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Adam, AdamW, Optimizer

from lightning_shard._compat.module_private import EXTRA_STATE_KEY, is_persistent, own_buffers
from lightning_shard._compat.torch_private import own_parameters
from lightning_shard.checkpoint.errors import CheckpointError, some
from lightning_shard.engine.plan import components
from lightning_shard.engine.update.shard import optimizer_shard_of
from lightning_shard.optim.lamb import DistributedFusedLamb
from lightning_shard.values import StoredValue

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
_STAND_IN = "_lightning_shard_stand_in"


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers by key. `state_dict()` would gather those of a sharded module."""
    tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
            if is_persistent(owner, name):
                tensors[f"{path}.{name}" if path else name] = buffer
    return tensors


def shape_faults(tensors: Mapping[str, Tensor], weights: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} is {list(value.shape)} there and {list(tensors[key].shape)} in the model"
        for key, value in weights.items()
        if key in tensors and isinstance(value, Tensor) and not is_lazy(tensors[key]) and not is_lazy(value)
        if value.shape != tensors[key].shape
    ]


def check_fit(module: nn.Module, weights: Mapping[str, Any], strict: bool, label: object) -> None:
    """Raises if `module.load_state_dict(weights, strict)` would."""
    tensors, weights = saved_tensors(module), _without_scales(module, weights)
    extra_states = [
        f"{path}.{EXTRA_STATE_KEY}" if path else EXTRA_STATE_KEY
        for path, owner in module.named_modules(remove_duplicate=False)
        if type(owner).set_extra_state is not nn.Module.set_extra_state
    ]
    expected = dict.fromkeys([*tensors, *extra_states])
    faults = [some(shapes, 3)] if (shapes := shape_faults(tensors, weights)) else []
    if strict and (missing := [key for key in expected if key not in weights]):
        faults.append(f"it lacks {some(missing)}")
    if strict and (unexpected := [str(key) for key in weights if key not in expected]):
        faults.append(f"the model has no place for {some(unexpected)}")
    if not strict and weights and not any(key in expected for key in weights):
        warnings.warn(
            f"No key of {label} is one of {type(module).__name__}'s: {some(map(str, weights))}.", stacklevel=2
        )
    # Hooks and overrides may rename, resize or excuse entries, so only the module can give the verdict.
    if faults and _is_refused(module, weights, strict):
        remedy = "" if shapes else " To load only the keys that match, set strict_loading = False on the module."
        raise CheckpointError(
            f"{label} does not fit {type(module).__name__}: {'; '.join(faults)}. No weight was changed.{remedy}"
        )


def check_state(optimizer: Optimizer, state_dict: Mapping[str, Any], label: object) -> None:
    """Raises if a parameter has only a part of its state. One with none has not been stepped yet, which is no fault.

    An optimizer of another package may keep what it likes for each parameter, and is left to judge for itself.
    """
    stock = shard.stock if (shard := optimizer_shard_of(optimizer)) else type(optimizer)
    is_adam_like = stock in (Adam, AdamW, DistributedFusedLamb)
    if not is_adam_like and stock is not getattr(torch.optim, stock.__name__, None):
        return
    table = state_dict.get("state", {})
    for saved, group in zip(state_dict.get("param_groups", ()), optimizer.param_groups, strict=False):
        pairs = zip(saved["params"], group["params"], strict=False)
        states = {index: (param.ndim, table[index]) for index, param in pairs if table.get(index)}
        # By the number of dimensions, on which the state of Adafactor depends.
        due: dict[int, set[str]] = defaultdict(set)
        for ndim, state in states.values():
            due[ndim].update(_ADAM_STATE if is_adam_like else state, state.keys() & {"max_exp_avg_sq"})
        for index, (ndim, state) in states.items():
            if missing := sorted(due[ndim] - state.keys()):
                raise CheckpointError(
                    f"{label} lacks {some(missing)} in {stock.__name__}'s state of parameter {index}."
                )


def _without_scales(module: nn.Module, weights: Mapping[str, Any]) -> Mapping[str, Any]:
    """bitsandbytes saves a weight's scales under keys that name no parameter. `load_components` takes them."""
    kept: Any = weights
    for path, layer in module.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, weight in own_parameters(layer).items():
            if prefix + name in weights and components.has_saved_scales(layer, name, weights, prefix):
                kept = copy.copy(weights) if kept is weights else kept
                for key in components.extra_keys(layer, name, weights, prefix):
                    del kept[key]
                if components.awaits_quantisation(weight):  # it does not have its final shape yet
                    kept[prefix + name] = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    return kept


def _is_refused(module: nn.Module, weights: Mapping[str, Any], strict: bool) -> bool:
    """A rehearsal, on tensors without memory."""
    outlines: Any = copy.copy(weights)
    for key, value in weights.items():
        if isinstance(value, StoredValue) or components.is_flattenable(value):
            outlines[key] = torch.empty(value.shape, dtype=value.dtype, device="meta")
    misfits: list[str] = []
    verdicts: list[Any] = []  # the missing and the unexpected keys, once all hooks have had their say

    def compare(owner: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        tensors = {**own_parameters(owner), **own_buffers(owner)}
        misfits.extend(shape_faults({prefix + key: each for key, each in tensors.items() if each is not None}, state))

    with on_stand_ins(module), warnings.catch_warnings(), contextlib.ExitStack() as hooks:
        warnings.simplefilter("ignore")
        for owner in module.modules():
            if not isinstance(owner, torch.jit.ScriptModule):
                hooks.enter_context(owner.register_load_state_dict_pre_hook(compare))
                if owner is module:
                    hooks.enter_context(owner.register_load_state_dict_post_hook(lambda _, keys: verdicts.append(keys)))
        try:
            module.load_state_dict(outlines, strict=strict)
        except Exception:  # It may also come from a hook that needs real values, which says nothing about the fit.
            return bool(misfits) or (strict and any(any(keys) for keys in verdicts))
    return False


@contextlib.contextmanager
def on_stand_ins(module: nn.Module) -> Iterator[None]:
    """For a while, the module has tensors without memory, and none is tied."""
    tables = [table for owner in module.modules() for table in (own_parameters(owner), own_buffers(owner))]
    originals = [dict(table.items()) for table in tables]
    try:
        for table, original in zip(tables, originals, strict=True):
            for name, tensor in original.items():
                if tensor is not None:
                    table[name] = _stand_in(tensor)
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            for name, tensor in original.items():
                table[name] = tensor


def is_stand_in(tensor: Tensor) -> bool:
    return _STAND_IN in vars(tensor)


def _stand_in(tensor: Tensor) -> Tensor:
    if is_lazy(tensor):
        return type(tensor)(device="meta", dtype=tensor.dtype)  # type: ignore[call-arg]
    outline = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    outline = nn.Parameter(outline, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else outline
    vars(outline)[_STAND_IN] = True
    return outline
