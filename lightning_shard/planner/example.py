"""The user's example input: its batch size, the same input at another, and the loss that a model gives for it."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat.torch_private import tree_leaves, tree_map
from lightning_shard.planner import limits
from lightning_shard.planner.fake_run import keeps_values

LossFunction = Callable[[nn.Module, Any], Tensor]


class Example:
    """A batch. Its size is the first dimension of its first tensor."""

    def __init__(self, given: Any, loss_fn: LossFunction | None) -> None:
        self._given, self._loss_fn = given, loss_fn
        self.assumes_loss = False
        tensors: list[Tensor] = []
        _map_tensors(tensors.append, given)
        first = next((tensor for tensor in tensors if tensor.ndim), None)
        if first is None:
            raise ValueError(
                f"example_input is a {type(given).__name__} with no batch in it. Give one batch as your data loader "
                "does: a tensor, or a tuple or a dict of tensors."
            )
        self.shape, self.size = tuple(first.shape), len(first)
        limits.require_within("The batch size of example_input", self.size, limits.BATCH_SIZE)
        if first.ndim > 1 and not first.is_floating_point():
            limits.require_within("The sequence length of example_input", first.size(1), limits.SEQUENCE_LENGTH)

    def resized(self, size: int) -> Any:
        """A new batch on the CPU. It is to be made inside a `FakeRun`, so that only small tensors get memory."""

        def resize(tensor: Tensor) -> Tensor:
            is_batched = tensor.ndim > 0 and len(tensor) == self.size
            shape = (size, *tensor.shape[1:]) if is_batched else tensor.shape
            new = torch.zeros(shape, dtype=tensor.dtype, device="cpu")
            if not tensor.is_meta and keeps_values(max(new.numel(), tensor.numel()), new.dtype):
                values = tensor.detach().cpu()
                new.copy_(values.index_select(0, torch.arange(size) % self.size) if is_batched else values)
            return new.requires_grad_(tensor.requires_grad)

        return _map_tensors(resize, self._given)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        output = _call(model, batch) if self._loss_fn is None else self._loss_fn(model, batch)
        named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        leaves = [named] if isinstance(named, Tensor) else tree_leaves(output)
        trained = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        if not trained:
            raise ValueError("its output does not depend on any trainable parameter")
        if (loss := next((leaf for leaf in trained if leaf.numel() == 1), None)) is not None:
            return loss
        self.assumes_loss = True
        logits = trained[0].reshape(-1, trained[0].size(-1))
        return nn.functional.cross_entropy(logits.float(), torch.zeros(len(logits), dtype=torch.long))


def _call(model: nn.Module, batch: Any) -> Any:
    step = getattr(model, "training_step", None)
    if step is not None and not step.__qualname__.startswith("LightningModule."):
        return step(batch, 0) if len(inspect.signature(step).parameters) > 1 else step(batch)
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def _map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Also inside dataclasses, and mappings that are no dicts, such as a tokenizer's output."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if isinstance(leaf, MutableMapping):
            changed = copy.copy(leaf)
            changed.update(_map_tensors(function, dict(leaf)))
            return changed
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            record = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(record, field.name, _map_tensors(function, getattr(leaf, field.name)))
            return record
        return leaf

    return tree_map(convert, value)
