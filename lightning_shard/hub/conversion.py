"""Pairs a model's tensors with the weights in its files, and finds out whether tied ones are equal there."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import transformers_private
from lightning_shard._compat.module_private import COMPILED_PREFIX, own_children
from lightning_shard.checkpoint.errors import CheckpointError, some
from lightning_shard.checkpoint.matching import on_stand_ins, saved_tensors, shape_faults
from lightning_shard.checkpoint.parameter_names import plain
from lightning_shard.hub.deferred import Deferred
from lightning_shard.hub.safetensors_files import is_plain_float
from lightning_shard.meta_init.history import real_tensors
from lightning_shard.values import StoredValue

_COMPARED_AT_ONCE = 2**22  # elements


@dataclass
class Match:
    """All names are the module's own."""

    sources: dict[str, StoredValue]
    missing: list[str]  # A tied weight is missing only if the files hold it under none of its names.
    unused: list[str]
    misfits: list[str]
    recast: list[str] = field(default_factory=list)  # buffers that the files hold in another kind of dtype
    report: Any = None  # transformers' own account


def match(module: nn.Module, stored: Mapping[str, Tensor], label: object, load_config: Any = None) -> Match:
    """For a transformers model, its own loader decides. Any other module takes the weights that have its names."""
    tensors = saved_tensors(module)
    deferred = {key: Deferred.of(value) for key, value in stored.items()}
    model = uncompiled(module)
    report = None
    if transformers_private.is_model(model):
        with real_tensors(), on_stand_ins(module):
            with _without_compiled_wrappers(model):
                report = transformers_private.convert_and_load(model, deferred, load_config)
            found = {name: value for name, value in saved_tensors(module).items() if isinstance(value, Deferred)}
        if report.conversion_errors:
            name, cause = next(iter(report.conversion_errors.items()))
            raise CheckpointError(f"transformers cannot make {name} of the weights in {label}: {cause}")
        misfits = [
            f"{name} is {list(theirs)} there and {list(ours)} in the model"
            for name, theirs, ours in sorted(report.mismatched_keys)
        ]
        missing, unused = transformers_private.missing_and_unexpected(model, report)
    else:
        found = {name: deferred[plain(name)] for name in tensors if plain(name) in deferred}
        misfits = shape_faults(tensors, found)
        missing = {plain(name) for name in tensors if name not in found}
        unused = stored.keys() - {plain(name) for name in (*tensors, *dict(module.named_buffers()))}

    other_kind = {
        name: f"{name} ({dtype})"
        for name, value in found.items()
        for dtype in value.stored_dtypes
        if is_plain_float(dtype) != is_plain_float(tensors[name].dtype)
    }
    if quantised := [text for name, text in other_kind.items() if isinstance(tensors[name], nn.Parameter)]:
        raise CheckpointError(
            f"The weights in {label} are of another kind than those of {type(module).__name__}: {some(quantised, 3)}. "
            "Quantised values mean nothing without their scales. Use the weights of the unquantised model."
        )
    loaded = {id(tensors[name]) for name in found}
    return Match(
        sources={name: value.as_stored_value() for name, value in found.items()},
        missing=[name for name, tensor in tensors.items() if plain(name) in missing and id(tensor) not in loaded],
        unused=[*(key for key in stored if key in unused), *sorted(unused - stored.keys())],  # Some were renamed.
        misfits=misfits,
        recast=list(other_kind.values()),
        report=report,
    )


def uncompiled(module: nn.Module) -> Any:
    """The module that `torch.compile` has wrapped, or else this one."""
    return own_children(module).get(COMPILED_PREFIX.removesuffix("."), module)


@contextlib.contextmanager
def _without_compiled_wrappers(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for children in [own_children(owner) for owner in model.modules()]:
            for name, child in children.items():
                if child is not None and uncompiled(child) is not child:
                    undo.callback(children.__setitem__, name, child)
                    children[name] = uncompiled(child)
        yield


def are_equal(first: StoredValue, second: StoredValue) -> bool:
    """It reads a few rows at a time, and stops at the first that differ."""
    if first.shape != second.shape or not first.ndim:
        return first.shape == second.shape and torch.equal(first.whole(), second.whole())
    rows, *rest = first.shape
    step = max(1, _COMPARED_AT_ONCE // max(1, math.prod(rest)))
    boxes = (((row, *[0] * len(rest)), (min(step, rows - row), *rest)) for row in range(0, rows, step))
    return all(torch.equal(first.read(*box), second.read(*box)) for box in boxes)
