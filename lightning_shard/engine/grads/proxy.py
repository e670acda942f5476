"""`param.grad` after backward: a sharded tensor whose norm, scaling, clamping and zeroing need no traffic."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter, is_not, methodcaller
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import subclass_private, torch_private
from lightning_shard.engine.grads.access import GradAccess
from lightning_shard.engine.grads.main_grad import Gradient
from lightning_shard.engine.grads.norms import Selection
from lightning_shard.engine.tensor.sharded_tensor import ShardedTensor, dispatch
from lightning_shard.engine.tensor.values import Values

aten = torch.ops.aten


class _GradientValues(Values):
    """A write or a view needs the whole gradient, which then counts in place of the shards until the next step."""

    def __init__(self, proxy: GradientProxy) -> None:
        gradient = proxy._lightning_shard_gradient()
        super().__init__(f"the gradient of {'a deleted model' if gradient is None else gradient.sharded.name}", None)
        self._proxy = weakref.ref(proxy)

    def read(self) -> Tensor:
        return self._whole(keep=False)

    def begin_write(self, overwrites: bool) -> Tensor:
        GradAccess.is_present(*resolve(self._proxy()))  # type: ignore[arg-type]  # a write needs the complete sum
        return self.export()

    def export(self) -> Tensor:
        return self._whole(keep=True)

    def _whole(self, keep: bool) -> Tensor:
        proxy: Any = self._proxy()
        whole = GradAccess.full(*resolve(proxy), keep=keep)
        return whole.as_strided((whole.numel(),), (1,))


class GradientProxy(ShardedTensor):
    """Each backward pass makes new ones, so that one which the user has kept never shows a later step's gradient."""

    _lightning_shard_gradient: weakref.ref[Gradient]
    _lightning_shard_access: weakref.ref[GradAccess]
    _lightning_shard_original: GradientProxy | None = None  # for an alias, such as `.grad.detach()` gives

    @functools.cached_property
    def _lightning_shard_values(self) -> Values:  # type: ignore[override]
        return _GradientValues(self)

    @functools.cached_property
    def _lightning_shard_aliases(self) -> weakref.WeakValueDictionary[int, Tensor]:
        return weakref.WeakValueDictionary()

    def _assign(self, value: Tensor) -> None:
        """As under DDP, an earlier `.data` keeps the old values."""
        if gradient_behind(value) is not resolve(self)[1]:
            for alias in list(_original_of(self)._lightning_shard_aliases.values()):
                if alias is not self:
                    subclass_private.become(alias, alias.clone(), Tensor)
                    del _original_of(self)._lightning_shard_aliases[id(alias)]
                    vars(alias).clear()
            self.detach().copy_(value)

    data = property(Tensor.detach, _assign)  # type: ignore[assignment]

    def share_memory_(self) -> GradientProxy:
        """`module.share_memory()` comes here, and means the weights."""
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        if isinstance(first, cls):
            if func in (aten.detach.default, aten.alias.default):
                return _alias_of(first)
            local_op = _LOCAL_OPS.get(func.overloadpacket)
            result = NotImplemented if local_op is None else local_op(*resolve(first), *args[1:], **kwargs)
            if result is not NotImplemented:
                return first if result is None else result
        elif func.overloadpacket in _PER_TENSOR and list not in map(type, args[1:]):
            if func.overloadpacket is aten._foreach_norm and (norms := _norms(*args, **kwargs)) is not None:
                return norms
            if func.overloadpacket is aten._foreach_mul_ and _multiply_all(*args):
                return None
            if func.overloadpacket in _CLAMPS and not isinstance(args[1], Tensor) and (selected := _select(first)):
                return selected[0].clamp(selected[1].gradients, *_CLAMPS[func.overloadpacket](args[1]))
            results = [_PER_TENSOR[func.overloadpacket](tensor, *args[1:], **kwargs) for tensor in first]
            return results if func.overloadpacket is aten._foreach_norm else None
        return dispatch(func, args, kwargs)


torch_private.allow_foreach(GradientProxy)


class ProxyMaker:
    """Makes the proxies for some gradients, with no Python call for each."""

    def __init__(self, shown: list[Gradient], access: GradAccess) -> None:
        self.shown = shown
        self._access = weakref.ref(access)
        access.last_list = None
        with torch.inference_mode(False):
            self._patterns = [subclass_private.without_memory(GradientProxy, *_layout(each)) for each in shown]

    def proxies_for(self, gradients: list[Gradient]) -> list[Tensor | None]:
        """None for those that are not shown. A proxy stays if it is alive, and its gradient has not been cleared."""
        with torch.inference_mode(False):
            new: list[Any] = subclass_private.as_wrappers(GradientProxy, self._patterns)
        list(map(setattr, new, repeat("_lightning_shard_gradient"), map(attrgetter("reference"), self.shown)))
        list(map(setattr, new, repeat("_lightning_shard_access"), repeat(self._access)))
        if any(map(is_not, proxies_of(gradients), repeat(None))):
            for position, gradient in enumerate(self.shown):
                if gradient.bucket.shown & gradient.bit and (kept := gradient.proxy()) is not None:
                    new[position] = kept
            list(map(setattr, gradients, repeat("proxy"), repeat(type(None))))
        list(map(setattr, self.shown, repeat("proxy"), map(weakref.ref, new)))
        return list(proxies_of(gradients))


def _layout(gradient: Gradient) -> tuple[Any, ...]:
    sharded, bucket = gradient.sharded, gradient.bucket
    return sharded.global_shape, sharded.global_strides, bucket.dtype, bucket.mesh.device


def proxies_of(gradients: Sequence[Gradient]) -> Iterable[Tensor | None]:
    """The latest proxy of each, if it is alive."""
    return map(methodcaller("proxy"), gradients)


class NoSecondOrder(torch.autograd.Function):
    """A proxy for a gradient that has a graph under DDP. Differentiating it raises, where it would give zero."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, gradient: Gradient) -> Tensor:
        ctx.name = gradient.sharded.name
        return _alias_of(gradient.proxy())  # type: ignore[arg-type]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise RuntimeError(
            f"The `.grad` of {ctx.name} has been summed over the ranks, and cannot be differentiated. "
            "Use torch.autograd.grad(loss, parameters, create_graph=True)."
        )


def gradient_behind(tensor: Tensor | None) -> Gradient | None:
    """None unless it is a proxy, and its gradient has not been cleared since it was handed out."""
    if not isinstance(tensor, GradientProxy) or (gradient := tensor._lightning_shard_gradient()) is None:
        return None
    return gradient if gradient.proxy() is _original_of(tensor) and gradient.bucket.shown & gradient.bit else None


def resolve(proxy: Tensor) -> tuple[GradAccess, Gradient]:
    gradient = gradient_behind(proxy)
    access = proxy._lightning_shard_access()  # type: ignore[attr-defined]
    if gradient is None or access is None or access.reducer.gradient_of.get(gradient.sharded) is not gradient:
        raise RuntimeError(
            "This tensor was a parameter's `.grad`, which has since been cleared, and its memory reused. "
            "To keep a gradient, keep `param.grad.clone()`."
        )
    return access, gradient


def _alias_of(proxy: GradientProxy) -> GradientProxy:
    resolve(proxy)
    with torch.inference_mode(proxy.is_inference()), torch_private.below_autograd():
        alias = subclass_private.as_wrapper(GradientProxy, proxy)
    alias._lightning_shard_gradient = proxy._lightning_shard_gradient
    alias._lightning_shard_access = proxy._lightning_shard_access
    alias._lightning_shard_original = original = _original_of(proxy)
    original._lightning_shard_aliases[id(alias)] = alias
    return alias


def _original_of(proxy: GradientProxy) -> GradientProxy:
    return proxy if proxy._lightning_shard_original is None else proxy._lightning_shard_original


def _select(tensors: list[Tensor]) -> tuple[GradAccess, Selection] | None:
    """None unless all are proxies of one model."""
    if set(map(type, tensors)) != {GradientProxy}:
        return None
    access = resolve(tensors[0])[0]
    last = access.last_list
    is_last = last is not None and list(map(id, tensors)) == list(map(id, proxies_of(last.gradients)))
    if last is not None and is_last and last.lies_within("shown"):
        return access, last
    resolved = list(map(resolve, tensors))
    if any(other is not access for other, _ in resolved):
        return None
    access.last_list = Selection([gradient for _, gradient in resolved], access.reducer.norms.size)
    return access, access.last_list


def _norms(tensors: list[Tensor], ord: Any = 2, dtype: Any = None) -> list[Tensor] | None:
    """A list's norms all at once, or None if it has to be taken tensor by tensor."""
    selected = _select(tensors) if ord == 2 else None
    norms = None if selected is None else GradAccess.norms(*selected)
    return None if norms is None else list(norms.to(dtype=dtype).unbind())


def _multiply_all(tensors: list[Tensor], by: Any) -> bool:
    selected = _select(tensors) if _is_scalar(by) else None
    if selected is None or selected[1].has_repeats or not GradAccess.are_present(*selected):
        return False
    selected[0].reducer.multiply(selected[1], by)
    return True


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or (type(value) is Tensor and value.numel() == 1)


# Each of these returns NotImplemented for arguments that need the whole tensor.


def _norm(
    access: GradAccess, gradient: Gradient, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    return access.norm(gradient).to(dtype=dtype) if ord == 2 and dim is None and not keepdim else NotImplemented


def _multiply(access: GradAccess, gradient: Gradient, by: Any) -> Any:
    return access.multiply(gradient, by) if _is_scalar(by) else NotImplemented


def _divide(access: GradAccess, gradient: Gradient, by: Any, **rounding: Any) -> Any:
    usable = _is_scalar(by) and not rounding and (isinstance(by, Tensor) or by != 0)
    return access.multiply(gradient, 1 / by) if usable else NotImplemented


def _clamp(access: GradAccess, gradient: Gradient, min: Any = None, max: Any = None) -> Any:
    return NotImplemented if isinstance(min, Tensor) or isinstance(max, Tensor) else access.clamp([gradient], min, max)


_LOCAL_OPS: dict[Any, Callable[..., Any]] = {
    aten.linalg_vector_norm: _norm,
    aten.mul_: _multiply,
    aten.div_: _divide,
    aten.clamp_: _clamp,
    aten.clamp_min_: _clamp,
    aten.clamp_max_: lambda access, gradient, max: _clamp(access, gradient, None, max),
    aten.zero_: GradAccess.zero,
}
_CLAMPS: dict[Any, Callable[[float], tuple[float | None, float | None]]] = {
    aten._foreach_clamp_min_: lambda low: (low, None),
    aten._foreach_clamp_max_: lambda high: (None, high),
}
_PER_TENSOR: dict[Any, Callable[..., Tensor]] = {
    aten._foreach_norm: lambda tensor, ord=2, dtype=None: torch.linalg.vector_norm(tensor, ord, dtype=dtype),
    aten._foreach_mul_: Tensor.mul_,
    aten._foreach_div_: Tensor.div_,
    aten._foreach_clamp_min_: Tensor.clamp_min_,
    aten._foreach_clamp_max_: Tensor.clamp_max_,
    aten._foreach_zero_: Tensor.zero_,
}
