"""Gives a stock layer the plain copy of its weight, linked to the parameter in autograd's graph.

Note [Links]
One autograd node links all of a bucket's stock weights at once, when the first of its layers is called. Each of its
outputs is used only once. A layer that is called again gets another node, so autograd never sums two half gradients. In
backward the node adds its gradients to `main_grad`. If anyone else is to see them, such as a hook or `autograd.grad`,
it hands them on to the parameters instead, in their own dtype.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import torch_private
from lightning_shard._compat.subclass_private import outside_transforms
from lightning_shard._compat.torch_private import BACKWARD_HOOKS, POST_ACCUMULATE_HOOKS, REQUIRES_GRAD
from lightning_shard.engine.grads.backward import OWN_HOOKS, Backward, on_gradient
from lightning_shard.engine.params.bucket import ShardedParam, sharded_param_of

_PARAM, _PLACE, _SHAPE, _STRIDES, _OFFSET = map(attrgetter, ("param", "place", "shape", "strides", "slot.offset"))
_IS_LINKED = attrgetter("is_linked")


def link(sharded: ShardedParam, backward: Backward) -> Tensor:
    """The parameter's copy, for one use. Copies of its neighbours are left in `bucket.links`."""
    bucket = sharded.bucket
    bucket.is_in_a_graph = True
    sharded.source.reader.kept.clear()  # what was read between two steps is not held while activations peak
    chosen = list(filterfalse(bucket.links.__contains__, filter(_IS_LINKED, bucket.sharded_params)))
    with outside_transforms(), torch_private.without_subclass_overrides():
        if not _only_we_watch(chosen):  # a hook of the user's must not wait for a weight that was not used
            chosen = [each for each in chosen if each is sharded or _only_we_watch([each])]
        bucket.links.update(zip(chosen, _apply_link(chosen, backward, *map(_PARAM, chosen)), strict=True))
    return bucket.links.pop(sharded)


def _only_we_watch(chosen: list[ShardedParam]) -> bool:
    """Whether all are trained, and none has a gradient hook of the user's."""
    for sharded in chosen:
        param = sharded.param
        if len(BACKWARD_HOOKS(param)) != OWN_HOOKS or POST_ACCUMULATE_HOOKS(param) or not REQUIRES_GRAD(param):
            return False
    return True


class Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chosen: list[ShardedParam], backward: Backward, *params: Tensor) -> tuple[Tensor, ...]:
        # Weakly, since the garbage collector cannot see through the graph, which `bucket.links` holds.
        ctx.chosen = list(map(weakref.ref, chosen))
        ctx.pass_of_model = weakref.ref(backward)
        ctx.dtype = chosen[0].given_dtype
        ctx.set_materialize_grads(False)
        bucket = chosen[0].bucket
        if bucket.key.unit is None:
            return tuple(map(Tensor.detach, map(_PLACE, chosen)))
        assert bucket.weights is not None
        views = map(bucket.weights.as_strided, map(_SHAPE, chosen), map(_STRIDES, chosen), map(_OFFSET, chosen))
        return tuple(map(Tensor.detach, views))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        chosen, backward = list(map(weakref.ref.__call__, ctx.chosen)), ctx.pass_of_model()
        if _is_only_accumulated(ctx, chosen, backward) and backward.stage(chosen, grads):
            return (None,) * (2 + len(grads))
        for sharded, grad in zip(chosen, grads, strict=True):
            if grad is None and sharded is not None:
                _spare_hooks_a_missing_gradient(sharded.param)
        return None, None, *(None if grad is None else grad.to(ctx.dtype) for grad in grads)


_apply_link = torch_private.bare_apply(Link)


def _spare_hooks_a_missing_gradient(param: Tensor) -> None:
    """Autograd calls the hooks of a linked but unused weight with None. One added after forward must not see that."""
    hooks = torch_private.read_all(BACKWARD_HOOKS, [param])[0] or {}
    for key, hook in hooks.items():
        if getattr(hook, "func", None) not in (on_gradient, _unless_none):
            hooks[key] = partial(_unless_none, hook)


def _unless_none(hook: Callable[[Tensor], Any], grad: Tensor | None) -> Any:
    return None if grad is None else hook(grad)


def _is_only_accumulated(ctx: Any, chosen: list[Any], backward: Backward | None) -> bool:
    """Whether nobody else is to see the gradients: a hook of the user's, `autograd.grad` or a second derivative."""
    if backward is None or torch.is_grad_enabled() or sharded_param_of(chosen[0].param) is not chosen[0]:
        return False
    if not torch_private.backward_reaches_all_leaves():
        destinations = (torch_private.grad_destination(node) for node, _ in ctx.next_functions)
        if any(destination != "accumulated" for destination in destinations):
            return False
    with torch_private.without_subclass_overrides():
        return _only_we_watch(chosen)


def destination_of_input(ctx: Any, position: int) -> str:
    """What the running backward does with the gradient of a Function's input, which is a parameter or its copy."""
    if not ctx.needs_input_grad[position]:
        return "unwanted"
    node, number = ctx.next_functions[position]
    if hasattr(node, "pass_of_model"):
        node = node.next_functions[number][0]
    return torch_private.grad_destination(node)
