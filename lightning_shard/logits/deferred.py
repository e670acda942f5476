"""Logits that are not computed until it is known what they are for.

The head is handed a `HeadInput`, whose `F.linear` returns `DeferredLogits`. These note reshapes and element-wise
operations, and `F.cross_entropy` then works through them in tiles. So the model's own code states the loss, with its
shift, soft cap and normalisation, and no formula is assumed. Any other operation needs the whole logits.
"""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from lightning_shard._compat import torch_private
from lightning_shard.engine.comm.exchange import Exchange
from lightning_shard.engine.hooks import stock_layers
from lightning_shard.engine.hooks.context_parallel import SequenceSplit
from lightning_shard.engine.hooks.forwards import no_hook
from lightning_shard.engine.params.bucket import sharded_param_of
from lightning_shard.engine.plan.components import is_quantised
from lightning_shard.engine.plan.half_copies import LINEAR, origin_of
from lightning_shard.engine.tensor.sharded_tensor import ShardedTensor
from lightning_shard.logits.tiles import Formula, Product, token_losses

_HOOK_KEY = -3
_DEFERRING = "_lightning_shard_deferring"
_ELEMENT_WISE = {"add", "sub", "mul", "div", "tanh", "sigmoid", "clamp", "float", "to", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten", "__getitem__"}


@dataclass
class Deferral:
    """One call of a head."""

    refusal: str | None = None  # what to advise, in place of computing the whole logits
    exchange: Exchange = field(default_factory=Exchange)  # the ranks that have the same logits
    operands: list[tuple[Tensor, Any]] = field(default_factory=list)  # of the products, each with its version


def _version_of(operand: Tensor) -> Any:
    """An average is swapped in through the shards, which autograd's count does not show."""
    sharded = sharded_param_of(operand)
    return torch_private.version_of(operand), sharded and sharded.bucket.version


def deferred_logits(head: nn.Module, hidden: Tensor) -> Any:
    """`head(hidden)`, for `F.cross_entropy` to go through without ever holding it. `head` is a linear layer.

    The result may first be reshaped or sliced along the tokens, scaled, soft-capped and cast. Anything else is refused.
    """
    remedy = "Call the head itself."
    if (reason := obstacle(head)) is not None:
        raise ValueError(f"The logits cannot be computed in chunks: {reason}. {remedy}")
    with deferring(head, Deferral(remedy)):
        return head(hidden)


def obstacle(head: nn.Module) -> str | None:
    layers = _output_layers(head)
    if not layers or any(origin_of(type(layer).forward) != LINEAR for layer in layers):
        return f"the head, a {type(head).__name__}, is no plain torch.nn.Linear"
    if any(isinstance(param, DTensor) or is_quantised(param) for param in head.parameters()):
        return "the head's weight is quantised or tensor-parallel"
    return None


def _output_layers(head: nn.Module) -> list[nn.Linear]:
    """A head with an adapter has several."""
    layers = [module for module in head.modules() if isinstance(module, nn.Linear)]
    widest = max((layer.out_features for layer in layers), default=0)
    return [layer for layer in layers if layer.out_features == widest]


@contextlib.contextmanager
def deferring(head: nn.Module, deferral: Deferral) -> Iterator[Deferral]:
    """In this context the head returns `DeferredLogits`. The outermost such context counts, and gives its deferral."""
    with contextlib.ExitStack() as undo:
        yield _hook(head, deferral, undo)


@torch.compiler.disable
def _hook(head: nn.Module, deferral: Deferral, undo: contextlib.ExitStack) -> Deferral:
    for layer in _output_layers(head):
        if _DEFERRING not in vars(layer):
            vars(layer)[_DEFERRING] = deferral
            undo.callback(vars(layer).pop, _DEFERRING)
            undo.callback(torch_private.add_forward_hooks(layer, _HOOK_KEY, _wrap_input, no_hook))
    return vars(layer)[_DEFERRING]


@torch.compiler.disable
def _wrap_input(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    is_usual = len(args) == 1 and isinstance(args[0], Tensor) and args[0].numel()
    return ((HeadInput(args[0], layer),), kwargs) if is_usual else None


class HeadInput:
    """It meets the weight that the layer really computes with: its gathered half copy, or a parametrised one."""

    def __init__(self, x: Tensor, layer: Any) -> None:
        self.x = x
        self.layer = layer
        self.stock_layer = vars(layer).get(stock_layers.ATTRIBUTE)  # None unless the model is sharded
        self.fusion = self.stock_layer and self.stock_layer.fusion

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        assert func is F.linear, "Only a stock linear layer is given one."
        return cls._linear(*args, **(kwargs or {}))

    def _linear(self, weight: Tensor, bias: Tensor | None = None) -> DeferredLogits:
        x, layer, fusion = self.x, self.layer, self.fusion
        dtype = weight.dtype
        if torch.is_autocast_enabled(x.device.type) and dtype != torch.float64:
            dtype = torch.get_autocast_dtype(x.device.type)
        if fusion is not None and (fusion.was_customised or isinstance(weight, ShardedTensor)):
            fusion = None
        deferral = vars(layer)[_DEFERRING]
        param = weight if self.stock_layer is None else self.stock_layer.weight.param
        deferral.operands += [(each, _version_of(each)) for each in (x, param, bias) if each is not None]
        # A sharded tensor is read once, and not for each tile.
        if isinstance(weight, ShardedTensor):
            weight = weight.to(dtype, copy=True)
        if isinstance(bias, ShardedTensor):
            bias = bias.to(dtype, copy=True)
        return DeferredLogits([Product(x, weight, bias, dtype, fusion)], operator.itemgetter(0), dtype, deferral)


class DeferredLogits:
    """Stands for `formula` of the products. It is no tensor, so nothing can use it unnoticed."""

    def __init__(self, products: list[Product], formula: Formula, dtype: torch.dtype, deferral: Deferral) -> None:
        self._products = products
        self._formula = formula
        self._deferral = deferral
        self._computed: Tensor | None = None
        self._has_graph = torch.is_grad_enabled()  # they are computed as they would have been here, whoever asks
        self._aliases = weakref.WeakValueDictionary({id(self): self})  # those that might be views of one tensor
        self.dtype = dtype
        self.device = products[0].x.device
        self.shape = torch.Size((*products[0].x.shape[:-1], len(products[0].weight)))
        self.ndim = len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeferredLogits(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return partial(self._method, name) if callable(getattr(Tensor, name)) else getattr(self._whole(name), name)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        name = func.__name__
        if isinstance(first, cls) and first._computed is None:
            with first._in_own_grad_mode():
                if func is F.cross_entropy and (loss := first._cross_entropy(*args[1:], **kwargs)) is not None:
                    return loss
            if name in _ELEMENT_WISE | _RESHAPES and func is getattr(torch, name, None):
                return first._method(name, *args[1:], **kwargs)
        args, kwargs = torch_private.tree_map_only(cls, lambda each: each._whole(name), (args, kwargs))
        return func(*args, **kwargs)

    @torch.compiler.disable
    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        result = None
        with self._in_own_grad_mode():
            if self._computed is None and name in _ELEMENT_WISE:
                result = self._element_wise(name, args, kwargs)
            elif self._computed is None and name in _RESHAPES:
                result = self._reshaped(name, args, kwargs)
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_in_place and len(self._aliases) > 1:
            raise RuntimeError(
                "These logits were sliced or reshaped before they were computed, so the one would not show an edit of "
                "the other. Edit them first, or edit a `.clone()`."
            )
        return getattr(self._whole(name), name)(*args, **kwargs) if result is None else result

    __add__ = __radd__ = partialmethod(_method, "add")
    __mul__ = __rmul__ = partialmethod(_method, "mul")
    __sub__ = partialmethod(_method, "sub")
    __truediv__ = partialmethod(_method, "div")
    __neg__ = partialmethod(_method, "mul", -1)
    __getitem__ = partialmethod(_method, "__getitem__")
    __setitem__ = partialmethod(_method, "__setitem__")
    __pow__ = partialmethod(_method, "pow")
    __eq__ = partialmethod(_method, "eq")  # type: ignore[assignment]
    __ne__ = partialmethod(_method, "ne")  # type: ignore[assignment]
    __gt__ = partialmethod(_method, "gt")
    __lt__ = partialmethod(_method, "lt")
    __ge__ = partialmethod(_method, "ge")
    __le__ = partialmethod(_method, "le")
    __rsub__ = partialmethod(_method, "__rsub__")
    __rtruediv__ = partialmethod(_method, "__rtruediv__")
    __matmul__ = partialmethod(_method, "matmul")
    __abs__ = partialmethod(_method, "abs")
    __hash__ = object.__hash__

    def _in_own_grad_mode(self) -> torch.set_grad_enabled:
        """What is made from logits without a graph has none either."""
        return torch.set_grad_enabled(self._has_graph and torch.is_grad_enabled())

    def _element_wise(self, name: str, args: Any, kwargs: Any) -> DeferredLogits | None:
        products, formula = self._products, self._formula
        if len(args) == 1 and not kwargs and isinstance(other := args[0], DeferredLogits):
            if other.shape != self.shape or other._computed is not None:
                return None
            count, second = len(products), other._formula
            products = products + other._products

            def composed(tiles: Sequence[Tensor]) -> Tensor:
                return getattr(formula(tiles[:count]), name)(second(tiles[count:]))
        elif any(isinstance(each, Tensor | DeferredLogits) for each in (*args, *kwargs.values())):
            return None
        else:

            def composed(tiles: Sequence[Tensor]) -> Tensor:
                return getattr(formula(tiles), name)(*args, **kwargs)

        sample = composed([each.x.new_empty((0, 0), dtype=each.dtype) for each in products])
        return (
            DeferredLogits(products, composed, sample.dtype, self._deferral) if sample.device == self.device else None
        )

    def _reshaped(self, name: str, args: Any, kwargs: Any) -> DeferredLogits | None:
        """What leaves the vocabulary's dimension alone is done to the products' inputs instead."""
        change: Callable[[Tensor], Tensor]
        if name == "__getitem__":
            if not self._spares_vocabulary(args[0] if isinstance(args[0], tuple) else args):
                return None
            change = operator.itemgetter(args[0])
        else:
            outline = torch.empty((), dtype=self.dtype, device="meta").expand(self.shape)
            shape = getattr(outline, name)(*args, **kwargs).shape
            if any(isinstance(each, torch.dtype) for each in args) or shape[-1] != self.shape[-1]:
                return None

            def change(x: Tensor) -> Tensor:
                return x.reshape(*shape[:-1], x.size(-1))

        products = [each._replace(x=change(each.x)) for each in self._products]
        alias = DeferredLogits(products, self._formula, self.dtype, self._deferral)
        alias._aliases = self._aliases
        self._aliases[id(alias)] = alias
        return alias

    def _spares_vocabulary(self, index: tuple[Any, ...]) -> bool:
        if isinstance(index[-1], slice) and index[-1] == slice(None):
            return True
        used = sum(each.ndim if isinstance(each, Tensor) and each.dtype == torch.bool else 1 for each in index)
        return used < self.ndim and not any(each is Ellipsis for each in index[:-1])

    def _cross_entropy(self, target: Tensor, ignore_index: int = -100, reduction: str = "mean", **others: Any) -> Any:
        """None for class weights, label smoothing, or targets that are probabilities."""
        is_plain = not others.pop("label_smoothing", 0) and all(each is None for each in others.values())
        is_plain = is_plain and reduction in ("mean", "sum", "none") and target.dtype == torch.long
        if not (is_plain and self.ndim == 2 and target.shape == self.shape[:1] and self.shape.numel()):
            return None
        counts = target != ignore_index
        split = SequenceSplit(self._deferral.exchange, len(target))
        products = [each._replace(x=split.cut(each.x, 0)) for each in self._products]
        losses = token_losses(products, self._formula, split.cut(target.where(counts, 0), 0))
        losses = split.gather(losses, 0).where(counts, 0)
        if reduction != "none":
            losses = losses.sum() / counts.sum() if reduction == "mean" else losses.sum()
        return losses if torch.is_autocast_enabled(self.device.type) else losses.to(self.dtype)

    def _whole(self, operation: str) -> Tensor:
        if self._deferral.refusal is not None:
            raise ValueError(
                f"The logits cannot be computed in chunks: `{operation}` needs all of them. In chunks they can be "
                "scaled, soft-capped, cast, and reshaped or sliced along the tokens, for a cross-entropy without class "
                f"weights or label smoothing. {self._deferral.refusal}"
            )
        if self._computed is None:
            if any(_version_of(operand) != version for operand, version in self._deferral.operands):
                raise RuntimeError(
                    "These logits were never computed, and the head's weight or input has changed since. Read them "
                    "before the optimizer's step, and before any other edit."
                )
            with (
                torch.inference_mode(torch.is_inference_mode_enabled() and not self._has_graph),
                torch.set_grad_enabled(self._has_graph),
                torch.autocast(self.device.type, enabled=False),
            ):
                outputs = [F.linear(each.x.to(each.dtype), *each.part(slice(None))) for each in self._products]
                self._computed = self._formula(outputs)
        return self._computed
