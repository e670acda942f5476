"""An optimizer's state by its parameters' positions, as torch saves it, or by their names, as other strategies do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_shard._compat.module_private import CHECKPOINTED_PREFIX, COMPILED_PREFIX
from lightning_shard.checkpoint.errors import CheckpointError, some

KEY = "optimizer_param_names"


def plain(name: str) -> str:
    """The name without the wrappers of `torch.compile` and of `checkpoint_wrapper`."""
    return name.replace(COMPILED_PREFIX, "").replace(CHECKPOINTED_PREFIX, "")


def record(module: nn.Module, optimizers: Iterable[Optimizer]) -> list[list[str | None]]:
    """For a checkpoint's `KEY`: the name at each position, or None for a parameter outside the module."""
    names = {id(param): plain(name) for name, param in module.named_parameters()}
    return [[names.get(id(param)) for group in each.param_groups for param in group["params"]] for each in optimizers]


def by_name(checkpoint: Mapping[str, Any], label: object) -> list[dict[str, Any]]:
    """The states of the checkpoint's optimizers."""
    named = []
    for number, saved in enumerate(checkpoint.get("optimizer_states", ())):
        if not _has_names(saved):
            if KEY not in checkpoint:
                raise CheckpointError(
                    f"{label} does not name its optimizer's parameters. Resume from it, and save it again."
                )
            names = checkpoint[KEY][number]
            if None in names or saved.keys() != {"state", "param_groups"}:
                raise CheckpointError(f"An optimizer in {label} wraps another, or has parameters outside the module.")
            groups = [
                {**group, "params": [names[index] for index in group["params"]]} for group in saved["param_groups"]
            ]
            saved = {"state": {names[index]: state for index, state in saved["state"].items()}, "param_groups": groups}
        named.append(saved)
    return named


def by_position(saved: dict[str, Any], optimizer: Optimizer, module: nn.Module, label: object) -> dict[str, Any]:
    """`saved` as `optimizer` would have saved it. Its parameters may be in any order, and frozen ones may be absent."""
    if not _has_names(saved):
        return saved
    if len(saved["param_groups"]) != len(optimizer.param_groups):
        counts = f"{len(saved['param_groups'])} parameter groups, and the optimizer has {len(optimizer.param_groups)}"
        raise CheckpointError(f"{label} has {counts}.")
    params = {plain(name): id(param) for name, param in module.named_parameters(remove_duplicate=False)}
    table = {}
    groups: list[dict[str, Any]] = []
    start = 0
    for saved_group, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        positions = {id(param): start + offset for offset, param in enumerate(group["params"])}
        found = {name: positions.get(params.get(plain(name), 0)) for name in saved_group["params"]}
        if strangers := [name for name, position in found.items() if position is None]:
            raise CheckpointError(f"{label} has {some(strangers)} in group {len(groups)}, and the optimizer does not.")
        table.update({position: saved["state"][name] for name, position in found.items() if saved["state"].get(name)})
        # Another package's Adam may lack settings that this optimizer needs.
        groups.append({**group, **saved_group, "params": list(positions.values())})
        start += len(positions)
    return {"state": table, "param_groups": groups}


def _has_names(saved: Mapping[str, Any]) -> bool:
    return any(isinstance(key, str) for group in saved.get("param_groups", ()) for key in group["params"])
