"""The `context_parallel_size` option: a group of ranks has the same batch, and each computes a part of its positions.

Note [Split sequences]
A sequence is cut into one run of positions for each rank. Around attention the ranks exchange positions for heads
(Ulysses), so any kernel and any mask see whole sequences. What leaves the split region is gathered, so every rank of
the group computes the same loss, that of one process. Each exchange passes its gradient back the way it came, and the
engine's usual mean over all ranks is then the gradient of that loss. Nothing needs a weight or a scale.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_shard._compat.global_hooks import remove_with
from lightning_shard.engine.comm.exchange import Exchange, RankExchange
from lightning_shard.engine.comm.mesh import Mesh
from lightning_shard.engine.comm.network import Network
from lightning_shard.engine.params.transient import Transient
from lightning_shard.engine.params.weights import Weights
from lightning_shard.engine.update.kinds import parameters_of

_ATTRIBUTE = "_lightning_shard_sequence_group"
# Each makes the models that it knows split their sequences, and adds what undoes that. hub/ has one for transformers.
ADAPTERS: list[Callable[[nn.Module, SequenceGroup, contextlib.ExitStack], None]] = []
# Those on which some model has split a sequence. Under Fabric, a run may have other models beside that one.
_IN_USE: weakref.WeakSet[Network] = weakref.WeakSet()


class SequenceGroup(Transient):
    """The ranks that share a model's sequences. The planner has no `weights`, and sends nothing."""

    def __init__(self, exchange: Exchange, weights: Weights | None = None) -> None:
        self.exchange = exchange
        self.trials: list[Callable[[torch.device], None]] = []  # each raises if a model cannot be split
        self._weights = weights

    @property
    def may_be_alone(self) -> bool:
        """Inside `gathered` a rank may call the model by itself."""
        return self._weights is not None and self._weights.open_summons > 0

    def require_same_batch(self, tensors: Iterable[Tensor]) -> None:
        """It compares shapes, and the values of integers such as tokens and labels. That reads the device."""
        if self._weights is None:
            return
        _IN_USE.add(self._weights.mesh.network)
        device = self._weights.mesh.device
        digest = torch.zeros((), dtype=torch.long, device=device)
        for tensor in tensors:
            digest = digest * 1_000_003 + hash(tuple(tensor.shape))
            if not (tensor.is_floating_point() or tensor.is_complex()):
                places = torch.arange(1, tensor.numel() + 1, device=device)
                digest += (tensor.to(device).flatten() * places.square()).sum()
        if len(set(self.exchange.swap_counts(digest.expand(self.exchange.size)).tolist())) > 1:
            raise ValueError(
                f"With context_parallel_size={self.exchange.size}, so many neighbouring ranks "
                "must have the same batch, but theirs differ. Split the data by the strategy's "
                "distributed_sampler_kwargs, and seed all ranks alike if it is masked or augmented at random."
            )


def group_of(module: nn.Module) -> SequenceGroup | None:
    group = vars(module).get(_ATTRIBUTE)
    return None if group is None or group.may_be_alone else group


def share_sequences(root: nn.Module, group: SequenceGroup, undo: contextlib.ExitStack) -> None:
    for module in root.modules():
        vars(module)[_ATTRIBUTE] = group
        undo.callback(vars(module).pop, _ATTRIBUTE, None)
    for adapt in ADAPTERS:
        adapt(root, group, undo)


def require_possible(root: nn.Module, size: int, mesh: Mesh) -> None:
    """It leaves the model as it was."""
    if mesh.tensor_parallel_size > 1:
        raise ValueError("context_parallel_size and tensor parallelism both split attention's heads. Use one of them.")
    if mesh.network.size % size:
        raise ValueError(f"context_parallel_size={size} does not divide the {mesh.network.size} ranks.")
    with contextlib.ExitStack() as undo:
        share_sequences(root, SequenceGroup(Exchange(size)), undo)


def run_trials(root: nn.Module, device: torch.device, half: torch.dtype | None) -> None:
    """For what only a forward pass shows, once the model has its weights. Collective."""
    trials = vars(root)[_ATTRIBUTE].trials
    with torch.no_grad(), torch.autocast(device.type, half, enabled=half is not None, cache_enabled=False):
        while trials:
            trials.pop()(device)


def connect_group(weights: Weights, undo: contextlib.ExitStack) -> SequenceGroup:
    """Neighbouring ranks form a group. Collective."""
    size = weights.context.settings.context_parallel_size
    parts = torch.arange(weights.mesh.network.size, device="cpu").view(-1, size).tolist()
    reference = weakref.ref(weights)  # the hook is global, and must keep no model alive

    def require_use(optimizer: Any, *_: Any) -> None:
        weights = reference()
        if weights is None or not weights.updates or weights.mesh.network in _IN_USE:
            return
        if not set(weights.params).isdisjoint(parameters_of(optimizer)):
            raise ValueError(
                f"With context_parallel_size={size}, a step has split no sequence, so {size} ranks did the same work. "
                "A model that is not from transformers must call lightning_shard.split_sequence in its forward."
            )

    undo.callback(remove_with(weights, register_optimizer_step_post_hook(require_use)))
    return SequenceGroup(RankExchange(weights.mesh, parts), weights)


@torch.compiler.disable
def split_sequence(module: nn.Module, tokens: Tensor, dim: int = 1) -> SequenceSplit:
    """For a model of your own under `context_parallel_size`. Call it in `forward`, on all ranks.

    `tokens` is the whole input, with its positions along `dim`. In any other run the result changes nothing.
    """
    group = group_of(module)
    if group is not None:
        group.require_same_batch([tokens])
    return SequenceSplit(group.exchange if group else Exchange(), tokens.size(dim))


class SequenceSplit:
    """Sequences of one length, as they are shared out. See Note [Split sequences]."""

    def __init__(self, exchange: Exchange, length: int) -> None:
        self.exchange = exchange if length >= exchange.size else Exchange()
        self.length = length
        size, rank = self.exchange.size, self.exchange.rank
        self._counts = [length // size + (each < length % size) for each in range(size)]
        self.start = sum(self._counts[:rank])
        self.count = self._counts[rank]

    def cut(self, whole: Tensor, dim: int = 1) -> Tensor:
        """This rank's positions. They are a copy, so that the whole can be freed."""
        _require_length("cut", whole, dim, self.length)
        return whole if self.exchange.size == 1 else whole.narrow(dim, self.start, self.count).clone()

    @torch.compiler.disable
    def gather(self, part: Tensor, dim: int = 1) -> Tensor:
        """All positions, on every rank."""
        _require_length("gather", part, dim, self.count)
        if (size := self.exchange.size) == 1:
            return part
        copies = torch.cat([part.movedim(dim, 0)] * size)
        return self.exchange.all_to_all(copies, [self.count] * size, self._counts).movedim(0, dim).contiguous()

    @torch.compiler.disable
    def attend(
        self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        """`attention(query, key, value, **kwargs)` over all positions. Tensors are `[batch, heads, positions, width]`.

        A mask among the keywords is that of the whole sequence, and the same for all heads.
        """
        return self.to_positions(attention(*self.to_heads(query, key, value), **kwargs))

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """All positions of this rank's heads. Key heads are repeated until each rank has whole ones."""
        if (size := self.exchange.size) == 1:
            return [query, key, value]
        require_heads(query.size(1), size)
        results = []
        for part in (query, key, value):
            _require_length("attend", part, 2, self.count)
            if (repeats := size // math.gcd(part.size(1), size)) > 1:
                part = part.repeat_interleave(repeats, 1)
            by_rank = part.unflatten(1, (size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
            results.append(self.exchange.all_to_all(by_rank, [self.count] * size, self._counts).movedim(0, 2))
        return results

    def to_positions(self, output: Tensor) -> Tensor:
        """The way back, for attention's result."""
        if (size := self.exchange.size) == 1:
            return output
        by_rank = self.exchange.all_to_all(output.movedim(2, 0), self._counts, [self.count] * size)
        return by_rank.unflatten(0, (size, self.count)).permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)


def require_heads(heads: int, size: int) -> None:
    if heads % size:
        raise ValueError(
            f"context_parallel_size={size} does not divide the {heads} attention heads. Choose one that does."
        )


def _require_length(method: str, tensor: Tensor, dim: int, length: int) -> None:
    if tensor.size(dim) != length:
        raise ValueError(
            f"`{method}` needs {length} positions in dimension {dim}, but got the shape {tuple(tensor.shape)}. "
            "`cut` takes the whole sequence, and `attend` and `gather` take what `cut` has left."
        )
