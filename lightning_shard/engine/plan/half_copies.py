"""Chooses the parameters that get a half copy, and those that become sharded tensors.

The choice changes no result, since a parameter is its exact value either way. A half copy saves memory and traffic for
a large weight that autocast would cast anyway. For one that the model reads exactly, it would cost a gather at each
use.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from lightning_shard._compat import module_private, transformers_private
from lightning_shard.engine.plan.param_info import ParamInfo
from lightning_shard.engine.plan.selection import select_modules
from lightning_shard.engine.plan.settings import Settings
from lightning_shard.kernels.language import HALVES

LARGE_EMBEDDING = 2**16
LARGE_TENSOR = 2**20
LINEAR = ("torch.nn.modules.linear", "Linear.forward")
TRANSPOSED_LINEAR = ("transformers.pytorch_utils", "Conv1D.forward")
EMBEDDING = ("torch.nn.modules.sparse", "Embedding.forward")
# The stock forwards that give their `weight` to one operator, which autocast runs in the half dtype.
PRODUCTS = {
    LINEAR,
    TRANSPOSED_LINEAR,
    *(("torch.nn.modules.conv", f"Conv{kind}{dims}d.forward") for kind in ("", "Transpose") for dims in (1, 2, 3)),
}


def origin_of(function: Any) -> tuple[str | None, str | None]:
    """Its module and name. A patch made with `functools.wraps` copies `__module__`, but not the globals."""
    return getattr(function, "__globals__", {}).get("__name__"), getattr(function, "__qualname__", None)


def stock_forward_of(module: nn.Module) -> tuple[str | None, str | None] | None:
    """The origin of its `forward`, unless that hands the weight on to a method that the user has overridden."""
    if isinstance(module, torch.jit.ScriptModule):
        return None
    origin = origin_of(type(module).forward)
    method = module_private.convolving_method(module)
    return origin if method is None or origin_of(method)[0] == origin[0] else None


def choose_copies(root: nn.Module, params: list[ParamInfo], settings: Settings) -> None:
    """Fills in each parameter's `copy_dtype`, `allows_half` and `is_wrapped`."""
    excluded = dict(exact_parameters(root, settings))
    of_stock_layers = {weight for module in root.modules() for weight in _stock_matrices(module)}
    half = settings.precision.weight_dtype
    for info in params:
        is_stock = info.param in of_stock_layers
        is_large = is_stock or math.prod(info.global_shape) >= LARGE_TENSOR
        info.allows_half = is_large and info.param not in excluded and info.given_dtype in (torch.float32, *HALVES)
        if info.allows_half and half is not None and info.given_dtype == torch.float32:
            info.copy_dtype = half
        # Only a sharded tensor can wait for its new values, so only its all-gather can run on after the step.
        overlaps = settings.overlap and is_stock and info.allows_half and info.param.requires_grad
        info.is_wrapped |= info.copy_dtype != info.given_dtype or (overlaps and not info.is_dtensor)


def exact_parameters(root: nn.Module, settings: Settings) -> Iterator[tuple[Tensor, str]]:
    """Those that get no half copy however large they are, each with the reason."""
    for module in root.modules():
        if (reason := _reason_for_own(module)) is not None:
            yield from ((param, reason) for param in module.parameters(recurse=False))
        for name, param in module.named_parameters(recurse=False):
            if name.endswith(("_orig", "_g", "_v")) and name.rpartition("_")[0] in vars(module):
                yield param, "in a parametrisation"
        if marked := transformers_private.fp32_module_names(module):
            pattern = re.compile(rf"(^|\.)({'|'.join(marked)})(\.|$)")
            reason = "marked for fp32 by its transformers model"
            yield from ((param, reason) for name, param in module.named_parameters() if pattern.search(name))
    for module in select_modules("keep_fp32", root, settings.precision.keep_fp32):
        yield from ((param, "named in keep_fp32") for param in module.parameters())


def is_plain_lookup(embedding: Any) -> bool:
    return not (embedding.sparse or embedding.scale_grad_by_freq or embedding.max_norm is not None)


def _reason_for_own(module: nn.Module) -> str | None:
    if isinstance(module, ParametrizationList):
        return "in a parametrisation"
    if isinstance(module, torch.jit.ScriptModule):
        return "in a TorchScript module"
    if isinstance(module, nn.RNNBase):
        return "in a recurrent layer, whose kernels take the weights' addresses"
    if isinstance(module, nn.Embedding):
        is_small = module.num_embeddings * module.embedding_dim < LARGE_EMBEDDING
        if is_small or not is_plain_lookup(module):
            return "in an embedding that is small, or does more than look rows up"
    return None


def _stock_matrices(module: nn.Module) -> list[Tensor]:
    origin = stock_forward_of(module)
    if origin in PRODUCTS or origin == EMBEDDING or isinstance(module, nn.MultiheadAttention):
        return [param for param in module.parameters(recurse=False) if param.ndim > 1 and param.numel()]
    return []
