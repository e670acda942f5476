"""Makes CPU tensors follow CUDA's rules for what an operation computes in, and what it saves for backward.

Backward cannot run on fake CUDA tensors where there is no CUDA, and where there is, they would start a context on the
user's GPU. So the planner runs on fake CPU tensors everywhere, and this file holds what differs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_shard._compat import fake_private
from lightning_shard._compat.torch_private import tree_leaves, tree_map_only

Op = Callable[..., Any]

# torch lists the operators that CUDA's autocast covers, but not their rules. Those not named here run in fp32.
_IN_HALF = frozenset({
    "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "linear", "matmul", "mm", "mv", "bmm", "addmm", "addmv", "addr", "addbmm", "baddbmm", "einsum", "chain_matmul",
    "linalg_vecdot", "linalg_multi_dot", "prelu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell",
    "scaled_dot_product_attention",
})  # fmt: skip
_IN_WIDEST = frozenset({
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put", "tensordot",
    "scatter_add",
})  # fmt: skip
# These give fp32 unless they are told a dtype, which is their last argument. Each has its position.
_INTO_FP32 = {
    "softmax.int": 2,
    "log_softmax.int": 2,
    **dict.fromkeys(("sum", "sum.dim_IntList", "prod", "prod.dim_int", "cumsum", "cumprod"), None),
    **dict.fromkeys(("linalg_vector_norm", "linalg_matrix_norm", "linalg_matrix_norm.str_ord"), None),
}


def cuda_rules() -> contextlib.AbstractContextManager[None]:
    """Inside, the CPU's autocast has CUDA's rules, and attention, dropout and RMSNorm keep what CUDA's kernels keep."""
    on_cpu, on_cuda = map(fake_private.autocast_operators, ("cpu", "cuda"))
    fused: dict[str, Op] = {"scaled_dot_product_attention": _attention, "dropout": _dropout, "rms_norm": _rms_norm}
    kernels = dict.fromkeys(on_cpu - on_cuda, _unchanged) | fused
    del kernels["mkldnn_rnn_layer"]  # It stands for cuDNN's LSTM, which autocast runs in the half dtype too.
    for name in on_cuda:
        base = name.partition(".")[0]
        if base in _IN_HALF and name in on_cpu and name not in fused:
            continue  # torch's own rule also keeps the casts of weights, as CUDA's does
        if name in _INTO_FP32:
            kernels[name] = functools.partial(_into_fp32, _INTO_FP32[name])
        elif not name.startswith("_") or "upsample" in name:
            choose = _half if base in _IN_HALF else _widest if base in _IN_WIDEST else _fp32
            kernels[name] = functools.partial(_cast, choose, fused.get(name, _unchanged))
    return fake_private.before_autocast(kernels)


def _unchanged(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _half(arguments: Any) -> torch.dtype:
    return torch.get_autocast_dtype("cpu")


def _fp32(arguments: Any) -> torch.dtype:
    return torch.float32


def _widest(arguments: Any) -> torch.dtype:
    has_fp32 = any(isinstance(leaf, Tensor) and leaf.dtype == torch.float32 for leaf in tree_leaves(arguments))
    return torch.float32 if has_fp32 else _half(arguments)


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _cast(choose: Callable[[Any], torch.dtype], kernel: Op, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_autocast_enabled("cpu"):
        return kernel(op, *args, **kwargs)
    dtype = choose((args, kwargs))
    args, kwargs = tree_map_only(Tensor, lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        return kernel(op, *args, **kwargs)


def _into_fp32(position: int | None, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    has_dtype = kwargs.get("dtype") is not None or (position is not None and len(args) > position)
    if torch.is_autocast_enabled("cpu") and _is_eligible(args[0]) and not has_dtype:
        kwargs["dtype"] = torch.float32
    return op(*args, **kwargs)


def _dropout(op: Op, x: Tensor, p: float, train: bool) -> Tensor:
    """Its mask takes one byte for each element."""
    return torch.native_dropout(x, p, train)[0] if train and 0 < p < 1 and x.numel() else op(x, p, train)


def _rms_norm(op: Op, x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """One kernel, which keeps its input and a number for each row, as LayerNorm's does."""
    if weight is not None and weight.dtype != x.dtype:
        return op(x, shape, weight, eps)
    with torch.autocast("cpu", enabled=False):  # torch 2.11 widens LayerNorm, and not RMSNorm
        return torch.native_layer_norm(x, shape, weight, None, eps or 1e-6)[0]


def _attention(
    op: Op, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """Fused where one of the kernels that every GPU since Ampere has applies, which is also with dropout."""
    is_half = query.itemsize == 2
    fused = query.ndim == key.ndim == value.ndim == 4 and (is_half or query.dtype == torch.float32)
    if fused and query.size(1) != key.size(1):  # only FlashAttention takes groups of query heads
        fused = is_half and mask is None and query.size(3) == value.size(3) <= 256
    if not fused:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return op(query, key, value, mask, *args, **kwargs)
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_empty(mask.shape)  # it becomes an additive one
    return _FusedAttention.apply(query, key, value, mask)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        batch, heads, length, _ = query.shape
        output = _by_token(query, (batch, heads, length, value.size(3)))
        ctx.save_for_backward(query, key, value, mask, output, query.new_empty(query.shape[:3], dtype=torch.float32))
        return output

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, mask, *_ = ctx.saved_tensors
        sums = query.new_empty(query.shape, dtype=torch.float32)
        grads = [_by_token(each, tuple(each.shape)) for each in (query, key, value)]
        del sums
        if not ctx.needs_input_grad[3]:
            return *grads, None
        return *grads, query.new_empty(*query.shape[:3], key.size(2)).sum_to_size(mask.shape)


def _by_token(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A token's heads lie side by side, so that joining them afterwards copies nothing."""
    _, heads, length, width = shape
    return like.new_empty_strided(shape, (length * heads * width, width, heads * width, 1))
