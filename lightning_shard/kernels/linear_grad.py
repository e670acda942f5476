"""A linear layer's weight and bias gradients, added straight into their buffers."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from lightning_shard.kernels.accumulate import accumulate
from lightning_shard.kernels.dispatch import Kernel, Sampler, addressable, worth_a_launch
from lightning_shard.kernels.language import FLOATS, HALVES, jit, narrow, tl, widen
from lightning_shard.kernels.slices import HOST_SLICE, scratch, slice_size

# Elements of a weight gradient that one CPU product makes. Each product packs its inputs again, so not too few.
_PRODUCT_BLOCK = 1 << 20
_TILE_ROWS, _TILE_COLUMNS = 32, 128
# Enough programs to fill a large GPU.
_PROGRAMS = 1024


@torch.no_grad()
def fused_linear_param_grad_add(
    x: Tensor,
    dout: Tensor,
    dweight: Tensor | None = None,
    dbias: Tensor | None = None,
    *,
    multi_precision: bool = True,
    has_bias: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`dweight += doutᵀ·x` and `dbias += dout` summed over its rows, for `x[..., in]` and `dout[..., out]`.

    Args:
        x: The layer's input.
        dout: The gradient of its output, of the same dtype and leading sizes.
        dweight: `[out, in]`, updated in place. Allocated if missing.
        dbias: `[out]`, updated in place. Allocated if missing.
        multi_precision: Half inputs give fp32 results, with no rounding to half on the way. No effect on other inputs.
        has_bias: If False, `dbias` is left alone and None is returned for it.
    """
    if x.dtype != dout.dtype or x.dtype not in (*HALVES, torch.float32, torch.float64):
        raise ValueError(f"x and dout must share one floating-point dtype, but are {x.dtype} and {dout.dtype}.")
    if x.dim() == 0 or dout.dim() == 0 or x.shape[:-1] != dout.shape[:-1]:
        shapes = f"{tuple(x.shape)} and {tuple(dout.shape)}"
        raise ValueError(f"x[..., in] and dout[..., out] must have equal leading sizes, but have shapes {shapes}.")
    if x.device != dout.device:
        raise ValueError(f"x and dout must be on one device, but are on {x.device} and {dout.device}.")
    dtype = torch.float32 if multi_precision and x.dtype in HALVES else x.dtype
    rows, inputs, outputs = math.prod(x.shape[:-1]), x.size(-1), dout.size(-1)
    # Both buffers are checked before either changes.
    weight = _buffer("dweight", dweight, (outputs, inputs), dtype, x.device)
    bias = _buffer("dbias", dbias, (outputs,), dtype, x.device) if has_bias else None
    dout = dout.reshape(rows, outputs)
    add_weight_grad(x.reshape(rows, inputs), dout, weight, overwrite=dweight is None, may_round=False)
    if bias is not None:
        add_bias_grad(dout, bias, overwrite=dbias is None)
        torch.autograd.graph.increment_version(bias)  # Triton writes through a pointer.
    return weight, bias


def _buffer(
    name: str, given: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if given is None:
        return torch.empty(shape, dtype=dtype, device=device)
    if given.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {tuple(given.shape)}.")
    if given.dtype != dtype:
        raise ValueError(f"{name} must have dtype {dtype} for these inputs and multi_precision, but has {given.dtype}.")
    if given.device != device:
        raise ValueError(f"{name} must be on the inputs' device, {device}, but is on {given.device}.")
    return given


def add_weight_grad(x: Tensor, dout: Tensor, dweight: Tensor, *, overwrite: bool, may_round: bool = True) -> None:
    """`dweight[out, in] += dout[rows, out]ᵀ·x[rows, in]`. `dweight` is fp32 or of the inputs' dtype, with any strides.

    With `may_round`, the torch path may round a product of half inputs to their dtype before adding it, like autograd.
    """
    if x.numel() == 0 or dout.numel() == 0:
        if overwrite:
            dweight.zero_()
        return
    if not dweight.is_contiguous() and dweight.T.is_contiguous():
        x, dout, dweight = dout, x, dweight.T
    # Products with out= are exempt from autocast, so none of them needs a guard.
    if dweight.dtype == x.dtype and not (x.is_cpu and x.dtype in HALVES):
        torch.addmm(dweight, dout.T, x, beta=0 if overwrite else 1, out=dweight)
    elif x.is_cuda and dweight.dtype == torch.float32 and addressable(x, dout, dweight):
        _WEIGHT.run(x.device, x.dtype, x, dout, dweight, overwrite, may_round)
    else:
        _weight_with_torch(x, dout, dweight, overwrite, may_round)


def _weight_with_cublas(x: Tensor, dout: Tensor, dweight: Tensor, overwrite: bool, may_round: bool) -> None:
    torch.addmm(dweight, dout.T, x, out_dtype=torch.float32, beta=0 if overwrite else 1, out=dweight)


def _weight_with_torch(x: Tensor, dout: Tensor, dweight: Tensor, overwrite: bool, may_round: bool) -> None:
    dtype = x.dtype
    # Where the product is made in fp32 anyway, rounding it would only cost two more passes.
    if (not may_round or gains_from_fp32(x, dweight)) and dweight.dtype != dtype:
        x, rows = x.to(dweight.dtype), max(256, slice_size(x) // len(dout))
        for block, columns in zip(dweight.split(rows), dout.split(rows, dim=1), strict=True):
            torch.addmm(block, _widened(columns).T, x, beta=0 if overwrite else 1, out=block)
        return
    working = torch.float32 if _faster_in_fp32(x) else dtype
    x = x.to(working)
    count = math.ceil(dweight.numel() / _PRODUCT_BLOCK) if x.is_cpu else 1
    rows = 64 * math.ceil(dweight.size(0) / count / 64)
    for block, columns in zip(dweight.split(rows), dout.split(rows, dim=1), strict=True):
        product = scratch("product", block.numel(), working, x.device).view(block.shape)
        torch.mm(columns.to(working).T, x, out=product)
        if working != dtype:
            product = scratch("product", block.numel(), dtype, x.device).view(block.shape).copy_(product)
        accumulate(block, product, overwrite=overwrite)


def _weight_example(sampler: Sampler, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, bool, bool]:
    return (
        sampler.values(24, 16, dtype=dtype),
        sampler.values(24, 40, dtype=dtype),
        sampler.values(40, 16),
        False,
        False,
    )


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has matrix instructions for the half dtype. Without them fp32 is several times faster."""
    if dtype == torch.float16:
        return torch.cpu._is_amx_fp16_supported()
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _faster_in_fp32(operand: Tensor) -> bool:
    return operand.is_cpu and operand.dtype in HALVES and not cpu_multiplies(operand.dtype)


def gains_from_fp32(left: Tensor, weight: Tensor) -> bool:
    """Whether their product is faster by way of fp32. For a few rows, or a small weight, the casts cost more."""
    return _faster_in_fp32(left) and weight.numel() >= 2**14 and left.numel() >= 8 * left.size(-1)


def half_matmul(left: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left[rows, k] @ weight[k, n] + bias`, of one dtype, by way of fp32 on a CPU that is slow at theirs."""
    records = torch.is_grad_enabled() and (left.requires_grad or weight.requires_grad)
    if records or not gains_from_fp32(left, weight):
        return left @ weight if bias is None else torch.addmm(bias, left, weight)
    # The weight is widened a run of its memory at a time.
    if weight.stride(1) == 1:
        total = left.new_zeros(left.size(0), weight.size(1), dtype=torch.float32)
        rows = max(64, _PRODUCT_BLOCK // weight.size(1))
        for columns, block in zip(left.split(rows, dim=1), weight.split(rows), strict=True):
            torch.addmm(total, columns.float(), _widened(block), out=total)
        return (total if bias is None else total.add_(bias)).to(left.dtype)
    result, left = left.new_empty(left.size(0), weight.size(1)), left.float()
    width = max(64, _PRODUCT_BLOCK // weight.size(0))
    for start in range(0, weight.size(1), width):
        span = slice(start, start + width)
        block = _widened(weight.T[span]).T
        total = scratch("widened", len(left) * block.size(1), torch.float32, left.device).view(len(left), -1)
        torch.mm(left, block, out=total)
        result[:, span] = total if bias is None else total.add_(bias[span].float())
    return result


def _widened(block: Tensor) -> Tensor:
    return scratch("product", block.numel(), torch.float32, block.device).view(block.shape).copy_(block)


def add_bias_grad(dout: Tensor, dbias: Tensor, *, overwrite: bool) -> None:
    """`dbias[out] +=` the rows of `dout[rows, out]`, summed in fp32 or better, in a fixed order."""
    if worth_a_launch(dout) and dbias.dtype in FLOATS and dbias.shape == dout.shape[1:] and addressable(dout, dbias):
        _BIAS.run(dout.device, dout.dtype, dout, dbias, overwrite)
    else:
        _bias_with_torch(dout, dbias, overwrite)


def _bias_with_torch(dout: Tensor, dbias: Tensor, overwrite: bool) -> None:
    dtype = torch.promote_types(dout.dtype, torch.float32)
    if dout.is_cpu and dout.dtype != dtype and dout.numel() > HOST_SLICE:
        # On CPU a widening sum first casts its whole operand.
        total = dout.new_zeros(dout.size(1), dtype=dtype)
        for part in dout.split(max(8, HOST_SLICE // dout.size(1))):
            total += scratch("widened", part.numel(), dtype, part.device).view(part.shape).copy_(part).sum(0)
    elif overwrite and dbias.dtype == dtype:
        torch.sum(dout, 0, dtype=dtype, out=dbias)
        return
    else:
        total = dout.sum(0, dtype=dtype)
    if overwrite:
        dbias.copy_(total)
    else:
        dbias.add_(total)


def _bias_with_triton(dout: Tensor, dbias: Tensor, overwrite: bool) -> None:
    rows, columns = dout.shape
    # A layer has too few columns to keep a GPU busy, so bands of rows are summed apart first. Atomic adds would save
    # the second launch, but not give the same result twice.
    bands = min(rows // (4 * _TILE_ROWS), _PROGRAMS // math.ceil(columns / _TILE_COLUMNS))
    if bands > 1:
        band_sums = dout.new_empty(bands, columns, dtype=torch.float32)
        _sum_bands(dout, band_sums, overwrite=True)
        dout = band_sums
    _sum_bands(dout, dbias[None], overwrite)


def _sum_bands(source: Tensor, sums: Tensor, overwrite: bool) -> None:
    bands, columns = sums.shape
    _column_sum_kernel[(math.ceil(columns / _TILE_COLUMNS), bands)](
        source,
        sums,
        *source.shape,
        _TILE_ROWS * math.ceil(len(source) / bands / _TILE_ROWS),
        *source.stride(),
        sums.stride(1),
        OVERWRITE=overwrite,
        ROWS=_TILE_ROWS,
        COLUMNS=_TILE_COLUMNS,
    )


@jit
def _column_sum_kernel(
    source: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    band_height: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    sum_stride: tl.tensor,
    OVERWRITE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    band = tl.program_id(1).to(tl.int64)
    row = band * band_height
    end = tl.minimum(row + band_height, height)
    tile = tl.zeros((ROWS, COLUMNS), tl.float32)
    while row < end:
        rows = row + tl.arange(0, ROWS)[:, None]
        inside = (rows < end) & (columns[None, :] < width)
        tile += widen(tl.load(source + rows * row_stride + columns[None, :] * column_stride, mask=inside, other=0.0))
        row += ROWS
    total = tl.sum(tile, axis=0)
    targets = sums + (band * width + columns) * sum_stride
    if not OVERWRITE:
        total += widen(tl.load(targets, mask=columns < width))
    tl.store(targets, narrow(total, sums.dtype.element_ty), mask=columns < width)


def _bias_example(sampler: Sampler, dtype: torch.dtype) -> tuple[Tensor, Tensor, bool]:
    return sampler.values(272, 144, dtype=dtype), sampler.values(144), False


_WEIGHT = Kernel("weight_grad", _weight_with_torch, _weight_with_cublas, _weight_example, HALVES, needs_triton=False)
_BIAS = Kernel("bias_grad", _bias_with_torch, _bias_with_triton, _bias_example)
