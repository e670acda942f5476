"""What stands in each `param.grad`, and what the user has made of it.

During backward it is autograd's own tensor, until its bucket is staged. Between backward passes it is a proxy. The user
may replace that with None, which clears the gradient, or with a tensor, which counts as this rank's own gradient.

Note [Hooked gradients]
A post-accumulate hook must see the sum so far, as under DDP. So under `no_sync` a hooked parameter's gradient stays in
`.grad`. If some of the sum is already in the shards, `.grad` starts from a gathered copy, which is subtracted again.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import compress, repeat
from operator import attrgetter, is_, is_not

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from lightning_shard._compat import torch_private
from lightning_shard._compat.torch_private import GRAD, read_all, set_grads
from lightning_shard.engine.comm.control import Channel
from lightning_shard.engine.comm.requests import Request
from lightning_shard.engine.grads.access import GradAccess
from lightning_shard.engine.grads.main_grad import GradBucket, Gradient
from lightning_shard.engine.grads.proxy import NoSecondOrder, ProxyMaker, gradient_behind, proxies_of
from lightning_shard.engine.grads.reducer import GradPhase, Reducer
from lightning_shard.engine.params.reading import Reader

_BUCKET = attrgetter("bucket")


@dataclass
class _Hooked:
    """See Note [Hooked gradients]. The tensors carry the loss scale."""

    tensor: Tensor | None = None  # what was left in `.grad`
    in_shards: Tensor | None = None  # the part of it that the shards hold already


class GradSlots:
    def __init__(self, reducer: Reducer, channel: Channel, reader: Reader) -> None:
        self._reducer = reducer
        self.access = GradAccess(reducer, channel, reader)
        channel.handlers[Request.FINISH_GRADIENTS] = self._finish_for_a_reader
        self._hooked: dict[Gradient, _Hooked] = {}
        self._installed_for: tuple[int, list[int]] = (-1, [])  # the layout's epoch, and the buckets' masks
        self._maker = ProxyMaker([], self.access)

    @property
    def are_untouched(self) -> bool:
        """Whether each `.grad` is what `install_proxies` left there."""
        if self._hooked or self._installed_for[0] != self._reducer.epoch:
            return False
        grads = read_all(GRAD, self._reducer.params)
        filled = sum(map(is_not, grads, repeat(None)))
        return filled == len(self._maker.shown) and all(map(is_, grads, proxies_of(self._reducer.gradients)))

    def find_hooked(self) -> list[Gradient]:
        """Before a backward pass. It may gather gradients, so it comes before the ranks change any."""
        hooks = read_all(torch_private.POST_ACCUMULATE_HOOKS, self._reducer.params)
        if not any(hooks):
            return []
        hooked = [gradient for gradient, own in zip(self._reducer.gradients, hooks, strict=True) if own]
        for gradient in hooked:
            param = gradient.sharded.param
            if gradient_behind(param.grad) is gradient and self.access.is_present(gradient):
                in_shards = self._scaled(gradient, self.access.full(gradient, keep=False))
                param.grad = in_shards.clone()
                self._hooked[gradient] = _Hooked(param.grad, in_shards)
        return hooked

    def adopt(self, hooked: list[Gradient] | None = None) -> None:
        """Acts on what has become of each `.grad`. Afterwards it is None, or this rank's own gradient, scaled."""
        self.access.refuse_lone_edits()
        reducer, before, tensors = self._reducer, self._hooked, {}
        self._hooked = {gradient: _Hooked() for gradient in hooked or ()}
        grads = read_all(GRAD, reducer.params)
        kept = dict.fromkeys(reducer.buckets, 0)
        if any(map(is_not, grads, repeat(None))):
            for gradient, grad in zip(reducer.gradients, grads, strict=True):
                if grad is None:
                    continue
                if gradient in before and before[gradient].tensor is grad:
                    kept[gradient.bucket] |= gradient.bit
                    tensors[gradient] = before[gradient]
                elif (grad is gradient.proxy() and gradient.bucket.shown & gradient.bit) or (
                    gradient_behind(grad) is gradient
                ):
                    kept[gradient.bucket] |= gradient.bit
                # Zeros that were computed from a missing gradient must not bring the parameter decay and momentum.
                elif gradient not in self.access.read_in_vain or grad.any():
                    tensors[gradient] = _Hooked(self._scaled(gradient, grad))
            set_grads(reducer.params, [None] * len(grads))
        self.access.read_in_vain.clear()
        for bucket, mask in kept.items():
            bucket.clear(bucket.all & ~mask)
        for gradient, own in tensors.items():
            gradient.sharded.param.grad = own.tensor
            if gradient in self._hooked or own.in_shards is not None:
                self._hooked[gradient] = own

    def take(self, bucket: GradBucket, leave_hooked: bool) -> list[Tensor | None]:
        """Empties the bucket's slots, and returns what this rank has to add for each of its parameters, if anything."""
        grads = read_all(GRAD, bucket.params)
        if not any(map(is_not, grads, repeat(None))):  # all came through a link
            return []
        left: list[Tensor | None] = [None] * len(grads)
        if self._hooked:
            for position, gradient in enumerate(bucket.gradients):
                if (own := self._hooked.get(gradient)) is None or (grad := grads[position]) is None:
                    continue
                if leave_hooked:
                    left[position] = own.tensor = grad.to(torch.promote_types(grad.dtype, bucket.dtype))
                    grads[position] = None
                else:
                    grads[position] = grad if own.in_shards is None else grad - own.in_shards
                    del self._hooked[gradient]
        set_grads(bucket.params, left)
        return grads

    def buckets_with_tensors(self) -> list[GradBucket]:
        """Those that have something to `take`."""
        grads = read_all(GRAD, self._reducer.params)
        filled = compress(self._reducer.gradients, map(is_not, grads, repeat(None)))
        return list(dict.fromkeys(map(_BUCKET, filled)))

    def buckets_with_proxies(self) -> set[GradBucket]:
        """Those with a proxy that is still alive, in `.grad` or in the user's hands."""
        alive = map(is_not, proxies_of(self._reducer.gradients), repeat(None))
        return set(map(_BUCKET, compress(self._reducer.gradients, alive)))

    def install_proxies(self, agreed: bool) -> None:
        """Until the ranks have `agreed`, any parameter may have a gradient on another rank, and so gets a proxy."""
        reducer = self._reducer
        shown = {bucket: bucket.present | bucket.used for bucket in reducer.buckets}
        if not agreed:
            for gradient, wanted in zip(
                reducer.gradients, read_all(torch_private.REQUIRES_GRAD, reducer.params), strict=True
            ):
                shown[gradient.bucket] |= gradient.bit if wanted else 0
        if self._installed_for != (reducer.epoch, list(shown.values())):
            self._installed_for = reducer.epoch, list(shown.values())
            self._maker = ProxyMaker([each for each in reducer.gradients if shown[each.bucket] & each.bit], self.access)
        grads = self._maker.proxies_for(reducer.gradients)
        for bucket, mask in shown.items():
            bucket.shown = mask
            if bucket.has_graph & mask:
                with torch.enable_grad():
                    for gradient in bucket.gradients_in(bucket.has_graph & mask):
                        grads[gradient.row] = NoSecondOrder.apply(gradient.sharded.param, gradient)
        self._hooked = {gradient: own for gradient, own in self._hooked.items() if own.tensor is not None}
        for gradient, own in self._hooked.items():
            grads[gradient.row] = own.tensor
        try:
            set_grads(reducer.params, grads)
        except RuntimeError:
            for gradient in reducer.gradients:
                gradient.sharded.memory_elsewhere()  # it explains a parameter that has been resized
            raise

    def make_local(self, gradients: list[Gradient]) -> None:
        """Before a new layout or a local pass: `.grad` becomes a whole tensor, which is adopted like any other."""
        for gradient in gradients:
            param, own = gradient.sharded.param, self._hooked.pop(gradient, None)
            if gradient_behind(param.grad) is gradient and self.access.is_present(gradient):
                param.grad = self.access.full(gradient, keep=False)
            elif own is not None and own.tensor is param.grad and own.tensor is not None:
                param.grad = own.tensor / self._reducer.loss_scale.scale

    def forget(self) -> None:
        self._hooked = {}
        self._installed_for = (-1, [])

    def _scaled(self, gradient: Gradient, grad: Tensor) -> Tensor:
        """An unscaled gradient as backward would have made it."""
        param, dtype = gradient.sharded.param, torch.promote_types(grad.dtype, torch.float32)
        scaled = grad.detach().to_dense().to(self._reducer.mesh.device, dtype) * self._reducer.loss_scale.scale
        if isinstance(param, DTensor) and not isinstance(scaled, DTensor):
            return distribute_tensor(scaled, param.device_mesh, param.placements, src_data_rank=None)
        return scaled

    def _finish_for_a_reader(self, _: int) -> None:
        """Collective. The other ranks may be anywhere outside backward, so their slots are not adopted."""
        assert self._reducer.phase is not GradPhase.IN_BACKWARD
        self._reducer.agree(finish=True, in_step=False)
        for bucket in self._reducer.buckets:
            for gradient in bucket.gradients_in(bucket.shown & ~bucket.present):
                if gradient_behind(gradient.sharded.param.grad) is gradient:
                    gradient.sharded.param.grad = None
