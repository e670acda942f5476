"""Gives the memory of cleared gradients back before the next forward pass, in which activations peak.

A rank cannot just free its shards in `zero_grad`: a slower rank may still be reading a whole gradient, alone, and needs
every part of it. So the rank makes a request of low priority, and a bucket is freed if all ranks have offered
it. What is not freed here is freed as the next backward pass begins.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from lightning_shard.engine.comm.control import Channel
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.grads.main_grad import GradBucket
from lightning_shard.engine.grads.reducer import GradPhase, Reducer
from lightning_shard.engine.grads.slots import GradSlots
from lightning_shard.engine.params.weights import Weights, WeightsState


class GradRelease:
    def __init__(self, weights: Weights, reducer: Reducer, slots: GradSlots, channel: Channel) -> None:
        self._weights = weights
        self._reducer = reducer
        self._slots = slots
        self._channel = channel
        channel.handlers[Request.RELEASE_GRADIENTS] = self._free_what_all_offer
        self.paused = False  # backward is about to begin anyway, so a round would gain nothing
        self._offered: set[GradBucket] = set()

    @torch.compiler.disable
    def after_zero_grad(self) -> None:
        if self.paused or not self._is_between_steps():
            return
        cleared = {bucket for bucket in self._reducer.buckets if bucket.holds_device_memory}
        if cleared and (cleared := cleared.difference(self._slots.buckets_with_tensors())):
            # Whether to ask must be the same on all ranks, and what the user holds need not be.
            self._offered = cleared - self._slots.buckets_with_proxies()
            try:
                self._channel.try_request(Request.RELEASE_GRADIENTS, 0, "zero_grad")
            except RuntimeError:
                if self._reducer.mesh.network.current:  # or the process group is gone, and no step will follow
                    raise
            finally:
                self._offered = set()

    def before_zero_grad(self, buckets: Iterable[GradBucket], keep_on_host: bool = False) -> None:
        """For gradients that are going to be cleared. Each `.grad` stays, and so does its norm, but not its values.

        With `keep_on_host` the values stay too, but off the device.
        It is local. The ranks must have met since any of them last read a gradient.
        """
        if self._is_between_steps():
            for bucket in buckets:
                if bucket.holds_device_memory:
                    bucket.release(keep_on_host)

    def _is_between_steps(self) -> bool:
        is_settled = self._reducer.phase is GradPhase.FINAL and self._weights.state is WeightsState.INTACT
        return is_settled and self._reducer.mesh.network.failure is None

    def _free_what_all_offer(self, _: int) -> None:
        """Collective. A rank that has come for another reason offers nothing."""
        buckets = self._reducer.buckets
        own = sum([1 << bucket.index for bucket in buckets if bucket not in self._offered])
        (kept,) = self._reducer.mesh.control.union([own], [len(buckets)])
        for bucket in buckets:
            if not kept >> bucket.index & 1:
                bucket.clear(bucket.all)
