"""The `expert_parallel_size` option: experts stay where their shards are, and tokens travel to them.

Note [Experts]
A stack of experts is a stage-3 parameter with a bucket of its own, so the even cut gives each rank a run of experts.
With 8 experts on 4 ranks:

    shards                     rank 0   rank 1   rank 2   rank 3
    experts                     0 1      2 3      4 5      6 7
    expert_parallel_size=4     |0 1|    |2 3|    |4 5|    |6 7|     tokens travel among all; no weight does
    expert_parallel_size=2     |0 1      2 3|    |4 5      6 7|     tokens between 0 and 2, and 1 and 3

In the last row two *holders* join their shards for each use, and share out the gradient. So only forward and backward
know of the option. Checkpoints, optimizers, norms and reads see an ordinary sharded parameter. An expert's gradient is
the sum over all ranks' tokens, as any shard's is, and so needs no scale of its own.

A pass without gradients gathers the experts like any other weight, since ranks may evaluate or generate unequally.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from torch.nn.utils import parametrize

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm.exchange import Exchange, RankExchange
from lightning_shard.engine.grads.backward import OWN_HOOKS, Backward
from lightning_shard.engine.hooks.forwards import set_attributes, view_with, wrap_forward
from lightning_shard.engine.hooks.links import destination_of_input
from lightning_shard.engine.params.bucket import ShardedParam, sharded_param_of
from lightning_shard.engine.params.saved_weights import saves_notes, saving_notes
from lightning_shard.engine.params.transient import Transient
from lightning_shard.engine.params.weights import Weights
from lightning_shard.engine.plan.experts import COMPUTED_WEIGHTS, NO_OWN_GRADIENT, expert_layers, stacked_matrices

_ATTRIBUTE = "_lightning_shard_experts"


def keep_experts_in_place(root: nn.Module, weights: Weights, backward: Backward, undo: contextlib.ExitStack) -> None:
    """Collective."""
    mesh, settings = weights.mesh, weights.context.settings
    grid = torch.tensor(mesh.ranks, device="cpu").view(mesh.replicas, settings.expert_parallel_size, -1)
    tokens = RankExchange(mesh, grid.transpose(1, 2).flatten(0, 1).tolist())
    holders = RankExchange(mesh, grid.flatten(0, 1).tolist())
    for layer in expert_layers(root, settings).values():
        stacks = {name: _ShardedStack(param, holders, backward) for name, param in stacked_matrices(layer).items()}
        route_tokens(layer, tokens, stacks, undo)


class Stack:
    """One weight of all of a layer's experts. This class has no values, which serves the planner."""

    def __init__(self, param: Tensor, holders: Exchange) -> None:
        self.param = param
        self.holders = holders

    def is_whole(self) -> bool:
        return False

    def dtype(self) -> torch.dtype:
        """In which the experts compute now."""
        return self.param.dtype

    def own_shard(self, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def add_gradient(self, ctx: Any, terms: Tensor) -> None:
        """Each row is one holder's gradient for this rank's shard."""
        raise NotImplementedError

    def fetch(self, dtype: torch.dtype) -> Tensor:
        """This rank's experts. Collective over the holders."""
        ones = [1] * self.holders.size
        shards = self.own_shard(dtype).expand(self.holders.size, -1)
        return self.holders.all_to_all(shards, ones, ones).view(-1, *self.param.shape[1:])


class _ShardedStack(Stack):
    def __init__(self, param: Tensor, holders: Exchange, backward: Backward) -> None:
        super().__init__(param, holders)
        self._sharded: ShardedParam = sharded_param_of(param)  # type: ignore[assignment]
        self._backward = backward

    def is_whole(self) -> bool:
        return self._sharded.is_summoned

    def dtype(self) -> torch.dtype:
        sharded, device_type = self._sharded, self.param.device.type
        is_cast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) == sharded.copy_dtype
        return sharded.copy_dtype if is_cast else sharded.given_dtype

    def own_shard(self, dtype: torch.dtype) -> Tensor:
        bucket = self._sharded.bucket
        if self._sharded.memory_elsewhere() is not None:  # the user has assigned or edited it
            shard = bucket.current_shard()
        else:
            shard = bucket.copy_shard if dtype == bucket.key.dtype else bucket.exact
        return shard.to(bucket.mesh.device, dtype)

    def add_gradient(self, ctx: Any, terms: Tensor) -> None:
        destination = destination_of_input(ctx, 0)
        if destination == "unwanted":
            return
        is_watched = not torch_private.is_trained_with_hooks(self.param, OWN_HOOKS)
        if destination == "returned" or is_watched or torch.is_grad_enabled():
            raise RuntimeError(NO_OWN_GRADIENT.format(self._sharded.name))
        self._backward.add_to_shard(self._sharded, terms)


class _Experts(torch.autograd.Function):
    """From a stack's parameter to this rank's experts."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, stack: Stack) -> Tensor:
        ctx.stack = stack
        return stack.fetch(stack.dtype()).data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:  # type: ignore[override]
        holders = ctx.stack.holders
        parts = grad.reshape(holders.size, -1)
        ctx.stack.add_gradient(ctx, holders.all_to_all(parts, [1] * holders.size, [1] * holders.size))
        return None, None


class _Routing(Transient):
    def __init__(self, tokens: Exchange, stacks: dict[str, Stack]) -> None:
        self.tokens = tokens
        self.stacks = stacks


def route_tokens(layer: nn.Module, tokens: Exchange, stacks: dict[str, Any], undo: contextlib.ExitStack) -> None:
    set_attributes(layer, {_ATTRIBUTE: _Routing(tokens, stacks)}, undo)
    wrap_forward(layer, _call, undo)


@torch.compiler.disable
def _call(layer: nn.Module, inner: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    routing = getattr(layer, _ATTRIBUTE)
    if routing is None or not torch.is_grad_enabled() or any(stack.is_whole() for stack in routing.stacks.values()):
        return inner(*args, **kwargs)
    if parametrize.is_parametrized(layer):
        raise ValueError(f"{type(layer).__name__} {COMPUTED_WEIGHTS}")
    if kwargs:
        args = inspect.signature(type(layer).forward).bind(layer, *args, **kwargs).args[1:]
    return _routed(layer, routing, *args)


def _routed(layer: Any, routing: _Routing, hidden: Tensor, choices: Tensor, scores: Tensor) -> Tensor:
    """`hidden` is `[tokens, width]`, and the others are `[tokens, choices of each]`."""
    exchange, (count, per_token) = routing.tokens, choices.shape
    local = layer.num_experts // exchange.size
    experts, order = choices.flatten().sort(stable=True)
    leaving = experts.new_zeros(layer.num_experts).scatter_add_(0, experts, torch.ones_like(experts)).view(-1, local)
    arriving = exchange.swap_counts(leaving)
    sent, received = exchange.totals(leaving, arriving, len(order))
    own = torch.arange(local, device=hidden.device).repeat(exchange.size)
    own = own.repeat_interleave(arriving.flatten(), output_size=sum(received))

    weights = {name: _Experts.apply(stack.param, stack) for name, stack in routing.stacks.items()}
    dtype = min(hidden.dtype, *(each.dtype for each in weights.values()), key=lambda each: each.itemsize)
    rows = exchange.all_to_all(hidden.to(dtype)[order // per_token], sent, received)
    first = exchange.rank * local
    small = {name: each for name, each in layer.named_parameters(recurse=False) if name not in weights}
    changes = {name: each[first : first + local].clone() for name, each in small.items()}
    with _fetched_again(routing.stacks, weights):
        # One row of zeros is added, so that a rank without tokens has the same graph, and makes the same exchanges.
        rows, own = F.pad(rows, (0, 0, 0, 1)), F.pad(own, (0, 1))[:, None]
        view = view_with(layer, {**changes, **weights, "num_experts": local})
        results = type(layer).forward(view, rows, own, torch.ones_like(own, dtype=dtype))[:-1]
    results = exchange.all_to_all(results, received, sent)[order.argsort()].unflatten(0, (count, per_token))
    return (results * scores[..., None]).sum(1).to(hidden.dtype)


@contextlib.contextmanager
def _fetched_again(stacks: dict[str, Stack], weights: dict[str, Tensor]) -> Iterator[None]:
    """Autograd keeps no copy of the experts until backward. A checkpoint does that by itself."""
    fetchers = {torch_private.storage_id(weights[name]): _fetcher(stacks[name], weights[name].dtype) for name in stacks}
    with saving_notes():
        hooks = torch_private.saved_tensor_hooks()
        if hooks is None or not saves_notes():
            yield
            return

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            fetch = fetchers.get(torch_private.storage_id(tensor)) if torch_private.has_storage(tensor) else None
            if fetch is None:
                return functools.partial(hooks[1], hooks[0](tensor))
            layout = tensor.shape, tensor.stride(), tensor.storage_offset()
            return lambda: fetch().as_strided(*layout)

        with saved_tensors_hooks(pack, lambda restore: restore()):
            yield
    fetchers.clear()  # autograd keeps the hooks with each saved tensor


def _fetcher(stack: Stack, dtype: torch.dtype) -> Callable[[], Tensor]:
    version = torch_private.version_of(stack.param)

    @functools.cache
    def fetch() -> Tensor:
        if torch_private.version_of(stack.param) != version:
            raise RuntimeError(
                "The experts' weights have been modified by an inplace operation since the forward pass."
            )
        return stack.fetch(dtype)

    return fetch
