"""A running average of a model's weights, of which each rank holds the part whose masters it has."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_shard._compat import torch_private
from lightning_shard.engine.params import state_dict
from lightning_shard.engine.params.bucket import Bucket, sharded_param_of
from lightning_shard.engine.params.delivery import Form
from lightning_shard.engine.params.weights import Weights
from lightning_shard.engine.plan.components import is_quantised

# Moves the first tensor towards the second, element by element and in place. The number counts earlier updates.
Rule = Callable[[Tensor, Tensor, int], None]


class Average:
    """It starts as the weights are at its first use, and the first update replaces it, as in torch's `AveragedModel`.

    Buffers, and parameters that are not sharded, are averaged whole on each rank.
    """

    def __init__(self, model: nn.Module, rule: Rule, use_buffers: bool, device: torch.device | int | None) -> None:
        self.model = model
        self._rule = rule
        self._use_buffers = use_buffers
        self._device = device
        self.count = 0
        self._shards: dict[Bucket, Tensor] = {}
        self._whole: dict[Tensor | str, Tensor] = {}  # by the parameter, or by the buffer's name
        self._to_load: Mapping[str, Any] | None = None

    @torch.no_grad()
    def update(self) -> None:
        """Local."""
        for weights in self.follow_layout():
            weights.require_intact()
        for bucket, average in self._shards.items():
            current = bucket.current_shard().to(average.device)
            # The rule's rounding would otherwise move a frozen weight's average off the weight.
            if bucket.key.trainable or not torch.equal(average, current):
                self._move(average, current)
        for key, current in self._unsharded().items():
            if isinstance(key, str) and not self._use_buffers:
                self._whole[key].copy_(current)
            else:
                self._move(self._whole[key], current.to(self._whole[key].device))
        self.count += 1

    @torch.no_grad()
    def apply(self, swap: bool) -> None:
        """Gives the model the average. With `swap`, this object keeps the model's exact weights instead. Collective."""
        for weights in self.follow_layout():
            if weights.open_summons:
                raise RuntimeError("An average cannot be swapped in or out inside gathered(). Swap outside it.")
            weights.synchronize("a swap of the averaged weights", absorb=True)
            for sharded in weights.sharded_params:
                if sharded.first_ranks_values is not None and sharded.bucket in self._shards:
                    raise RuntimeError(
                        f"{sharded.name} has other values on each rank, which a sharded average cannot follow. "
                        "Make it a buffer, or write it alike on all ranks."
                    )
            with weights.updating(frozen_too=True) as publish:
                for bucket in filter(self._shards.__contains__, weights.buckets):
                    kept = bucket.current_shard().clone() if swap else self._shards[bucket]
                    bucket.write_shard(self._shards[bucket])
                    self._shards[bucket].copy_(kept)
                    publish(bucket)
        for key, current in self._unsharded().items():
            kept = current.clone() if swap else self._whole[key]
            current.copy_(self._whole[key])
            self._whole[key].copy_(kept)

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        self.apply(swap=True)
        try:
            yield
        except BaseException:
            # The other ranks may not come, and the error must not be replaced by the news of that.
            with contextlib.suppress(Exception):
                self.apply(swap=True)
            raise
        self.apply(swap=True)

    def state(self, form: Form) -> dict[str, Any]:
        """What the model's `state_dict` would be with the average swapped in. Collective."""
        self.follow_layout()
        tensors, buffers = self._unsharded(), dict(self.model.named_buffers())
        replacements = {}
        for key in tensors:
            live = buffers[key] if isinstance(key, str) else key
            replacements[id(live)] = copy = live.detach().clone()
            with torch.no_grad():
                torch_private.local_tensor(copy).copy_(self._whole[key])
        return state_dict.collect(self.model, form, self._shards, replacements)

    def load(self, state: Mapping[str, Any] | None, count: int) -> None:
        """Takes effect at the next use, by when the model is sharded. With None, the average starts anew."""
        self._shards = {}
        self._whole = {}
        self._to_load = state
        self.count = count

    def follow_layout(self) -> list[Weights]:
        """Gives the average a part for each bucket and tensor that the model has now. Collective only after `load`."""
        buckets = {each.bucket: each.source for each in map(sharded_param_of, self.model.parameters()) if each}
        with torch.inference_mode(False), torch.no_grad():
            for bucket, weights in buckets.items():
                if bucket not in self._shards:
                    assert isinstance(weights, Weights)
                    if weakref.ref(self) not in weights.followers:
                        weights.followers.append(weakref.ref(self))
                    self._shards[bucket] = self._first_shard(bucket)
            for key, current in self._unsharded().items():
                if key not in self._whole or self._whole[key].shape != current.shape:
                    self._whole[key] = self._copy(current)
        if self._to_load is not None:
            state = self._to_load
            self._to_load = None
            with self.swapped():  # so that the model's own hooks for loading apply
                self.model.load_state_dict(state, strict=getattr(self.model, "strict_loading", True))
        return [weights for weights in dict.fromkeys(buckets.values()) if isinstance(weights, Weights)]

    def leave(self, buckets: Collection[Bucket]) -> None:
        """These buckets are about to go, so their averages wait whole on the host. Collective."""
        for bucket in buckets:
            if bucket in self._shards:
                with bucket.all_gathered(self._shards.pop(bucket)) as flat, torch.inference_mode(False):
                    for sharded in bucket.sharded_params:
                        self._whole[sharded.param] = sharded.view(flat).to("cpu", copy=True)

    def _first_shard(self, bucket: Bucket) -> Tensor:
        shard = self._copy(bucket.current_shard())
        for sharded in bucket.sharded_params:
            if (whole := self._whole.pop(sharded.param, None)) is not None:
                sharded.piece_of(shard).copy_(sharded.piece_of_local(whole))
        return shard

    def _unsharded(self) -> dict[Tensor | str, Tensor]:
        # A quantised weight is frozen, and an average of its codes would mean nothing.
        params = [(p, p) for p in self.model.parameters() if sharded_param_of(p) is None and not is_quantised(p)]
        pairs: list[tuple[Tensor | str, Tensor]] = [*params, *self.model.named_buffers()]
        return {key: torch_private.local_tensor(tensor).data for key, tensor in pairs if not tensor.is_meta}

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(tensor.device if self._device is None else self._device, copy=True)

    def _move(self, average: Tensor, current: Tensor) -> None:
        if self.count:
            self._rule(average, current.to(average.dtype), self.count)
        else:
            average.copy_(current)
