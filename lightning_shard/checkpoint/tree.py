"""Walks the dicts, lists and tuples of a checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

KeyPath = tuple[Any, ...]


def replace_in(value: Any, replace: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """`value`, with every node swapped for `replace(path, node)`. Nodes that stay are searched further.

    Containers are copied only where something in them changes, and keep their class and attributes: a state dict
    carries the versions of its modules in one.
    """
    replacement = replace(path, value)
    if replacement is not value or not isinstance(value, dict | list | tuple):
        return replacement
    children = value.items() if isinstance(value, dict) else enumerate(value)
    changes = {key: new for key, old in children if (new := replace_in(old, replace, (*path, key))) is not old}
    if not changes:
        return value
    if isinstance(value, tuple):
        items = [changes.get(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    changed = copy.copy(value)
    for key, new in changes.items():
        changed[key] = new
    return changed


def nodes_of(value: Any, kind: type) -> list[tuple[KeyPath, Any]]:
    """Every instance of `kind` in `value`, with the keys that lead to it."""
    found = []

    def note(path: KeyPath, node: Any) -> Any:
        if isinstance(node, kind):
            found.append((path, node))
        return node

    replace_in(value, note)
    return found


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def tie_key(tensor: Tensor) -> Hashable:
    """Equal for two live tensors that are the same values in the same memory, as tied weights are."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return *place, tensor.dtype, tensor.is_conj(), tensor.is_neg()
