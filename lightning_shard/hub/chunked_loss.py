"""`chunk_loss`: a transformers language model defers its logits whenever it is given labels."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_shard._compat.transformers_private import is_model
from lightning_shard.engine.comm.exchange import Exchange
from lightning_shard.logits.deferred import Deferral, deferring, obstacle

M = TypeVar("M", bound=nn.Module)
_MARK = "_lightning_shard_chunks_loss"
_REMEDY = "Leave out chunk_loss for this model."


def chunk_loss(model: M) -> M:
    """Makes a transformers language model compute its usual `loss` without ever holding the logits. Returns `model`.

    It may be inside peft's wrapper or any other module, sharded or not. A call without labels is unchanged. After a
    call with labels, the output's `logits` are computed if and when they are used.
    """
    for each in chunkable_models(model):
        if not isinstance(vars(each).get("forward"), _ChunkedForward):
            vars(each).update({_MARK: True, "forward": _ChunkedForward(each, vars(each).get("forward"))})
    return model


def chunkable_models(module: nn.Module) -> list[Any]:
    """The language models in it. It raises if there is none, or one cannot be chunked."""
    found = [each for each in outermost_models(module) if each.get_output_embeddings() is not None]
    if not found:
        raise ValueError(
            f"{type(module).__name__} holds no transformers model with a language-modelling head. For a head of your "
            "own, give lightning_shard.deferred_logits(head, hidden) to F.cross_entropy."
        )
    for each in found:
        _require_chunkable(each)
    return found


def outermost_models(module: nn.Module) -> Iterator[Any]:
    if is_model(module):
        yield module
    else:
        for child in module.children():
            yield from outermost_models(child)


def is_chunked(module: nn.Module) -> bool:
    return any(_MARK in vars(each) for each in outermost_models(module))


def _require_chunkable(model: Any) -> None:
    if (reason := obstacle(model.get_output_embeddings())) is not None:
        raise ValueError(f"The loss of {type(model).__name__} cannot be computed in chunks: {reason}. {_REMEDY}")


class _ChunkedForward:
    """A class, so that copies and pickles of the model keep it. Spawned ranks get their model as a pickle."""

    def __init__(self, model: nn.Module, inner: Callable[..., Any] | None) -> None:
        self._model = model
        self._inner = inner

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`generate` and peft look at the signature."""
        return self._inner or type(self._model).forward.__get__(self._model)

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_deferring(self._model, self.__wrapped__, args, kwargs)


@torch.compiler.disable(recursive=False)
def call_deferring(
    model: Any, forward: Callable[..., Any], args: Any, kwargs: Any, exchange: Exchange | None = None
) -> Any:
    """The ranks of an `exchange` have the same batch, and share out the tokens of the loss."""
    deferral = _deferral_for(model, forward, args, kwargs)
    if deferral is None:
        return forward(*args, **kwargs)
    try:
        with deferring(model.get_output_embeddings(), deferral) as in_force:
            in_force.exchange = exchange or in_force.exchange
            return forward(*args, **kwargs)
    finally:
        deferral.refusal = None  # whoever reads the output's logits gets them


@torch.compiler.disable
def _deferral_for(model: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Deferral | None:
    given = {**inspect.signature(forward).bind_partial(*args).arguments, **kwargs}
    head = model.get_output_embeddings()
    if given.get("labels") is None or head is None:
        return None
    if _MARK not in vars(model):  # context parallelism defers what it can, and refuses nothing
        return None if obstacle(head) else Deferral()
    _require_chunkable(model)  # its head may have been replaced or split since
    return Deferral(_REMEDY)
