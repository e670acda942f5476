"""Adds gradients into main_grad, or overwrites main_grad on first touch: one tensor, or a whole bucket at once."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter

import torch
from torch import Tensor

from lightning_shard.kernels import dispatch
from lightning_shard.kernels.dispatch import Kernel, Sampler, addressable
from lightning_shard.kernels.host import current_stream, upload
from lightning_shard.kernels.language import HALVES, jit, tl, triton_dtype, widen
from lightning_shard.kernels.slices import HOST_SLICE, blocks
from lightning_shard.kernels.tables import BLOCK, WARPS, lanes, locate, pointers, table_of

# On CPU an add of two dtypes first casts its whole operand. Above this many elements, the copy lands in fresh pages.
_SMALL = HOST_SLICE // 32
_kind_of = attrgetter("__class__", "dtype", "device")

Tensors = Sequence[Tensor]


def accumulate(target: Tensor, source: Tensor, *, overwrite: bool) -> None:
    """`target += source`, or `target = source` whatever `target` held. Same shape, any strides and float dtypes."""
    if target.shape != source.shape:
        raise ValueError(f"Cannot accumulate shape {tuple(source.shape)} into shape {tuple(target.shape)}.")
    size = target.numel()
    if size >= dispatch.WORTH_A_LAUNCH and _suits_the_kernel(target, source) and _laid_out_alike(target, source):
        _KERNEL.run(target.device, source.dtype, [_flat(target)], [_flat(source)], overwrite)
    elif overwrite:
        target.copy_(source)
    elif size <= _SMALL or target.dtype == source.dtype:
        target.add_(source)
    else:
        _with_torch([target], [source], False)


def accumulate_many(targets: Tensors, sources: Tensors, *, overwrite: bool) -> None:
    """`accumulate` for each pair. The targets share one dtype and device, and do not overlap.

    On CUDA the sources of one dtype take one launch together, apart from those with other strides than their targets.
    The usual call runs no Python code per tensor, which is why the lists are walked with `map`.
    """
    if list(map(Tensor.size, targets)) != list(map(Tensor.size, sources)):
        shapes = [[tuple(tensor.shape) for tensor in tensors] for tensors in (sources, targets)]
        raise ValueError(f"Cannot accumulate shapes {shapes[0]} into shapes {shapes[1]}.")
    kinds = list(map(_kind_of, sources))
    if not kinds or kinds.count(kinds[0]) != len(kinds):
        for kind in dict.fromkeys(kinds):
            chosen = list(map(kind.__eq__, kinds))
            accumulate_many(list(compress(targets, chosen)), list(compress(sources, chosen)), overwrite=overwrite)
        return
    device = targets[0].device
    if device.type not in dispatch.FUSED_DEVICE_TYPES:
        _with_torch(targets, sources, overwrite)
    elif not overwrite and _suits_the_kernel(targets[0], sources[0]):
        contiguous = all(map(Tensor.is_contiguous, targets)) and all(map(Tensor.is_contiguous, sources))
        if not contiguous or any(map(Tensor.is_neg, sources)):
            targets, sources = _accumulate_odd_pairs(targets, sources, overwrite)
        if targets:
            _KERNEL.run(device, sources[0].dtype, targets, sources, overwrite)
    else:
        # torch copies between any two dtypes, and adds within one, in one launch. One pair with different strides would
        # make it launch once per tensor.
        if list(map(Tensor.stride, targets)) != list(map(Tensor.stride, sources)):
            targets, sources = _accumulate_odd_pairs(targets, sources, overwrite)
        if targets:
            _with_torch(targets, sources, overwrite)


def try_copy_many(targets: Tensors, sources: Sequence[Tensor | None]) -> bool:
    """`accumulate_many` with `overwrite`, unchecked. False if a source is None or sparse, whatever was written."""
    try:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError):
        return False
    return True


def _suits_the_kernel(target: Tensor, source: Tensor) -> bool:
    widens = target.dtype == torch.float32 and source.dtype in HALVES
    return widens and target.device == source.device and addressable(target, source)


def _accumulate_odd_pairs(targets: Tensors, sources: Tensors, overwrite: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Accumulates, one by one, the pairs that a shared launch cannot take. Returns the others as flat views."""
    flat_targets, flat_sources = [], []
    for target, source in zip(targets, sources, strict=True):
        if addressable(target, source) and _laid_out_alike(target, source):
            flat_targets.append(_flat(target))
            flat_sources.append(_flat(source))
        else:
            accumulate(target, source, overwrite=overwrite)
    return flat_targets, flat_sources


def _laid_out_alike(target: Tensor, source: Tensor) -> bool:
    """Whether both fill one run of memory, in the same order."""
    if target.is_contiguous():
        return source.is_contiguous()
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    return target.permute(order).is_contiguous() and source.permute(order).is_contiguous()


def _flat(dense: Tensor) -> Tensor:
    """The elements in the order of their memory."""
    return dense.as_strided((dense.numel(),), (1,))


def _with_torch(targets: Tensors, sources: Tensors, overwrite: bool) -> None:
    first = targets[0]
    if overwrite:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]
    elif first.dtype == sources[0].dtype or not first.is_cpu or max(map(Tensor.numel, targets)) <= _SMALL:
        torch._foreach_add_(targets, sources)  # type: ignore[call-overload]
    else:
        _add_through_scratch(targets, sources)


def _add_through_scratch(targets: Tensors, sources: Tensors) -> None:
    """Casts each source, a slice at a time, into one buffer that stays in the CPU's cache, and adds it from there."""
    sizes = list(map(Tensor.numel, targets))
    if max(sizes) > HOST_SLICE:
        pairs: list[tuple[Tensor, Tensor]] = []
        for target, source, size in zip(targets, sources, sizes, strict=True):
            pairs += blocks(target, source) if size > HOST_SLICE else [(target, source)]
        targets, sources = zip(*pairs, strict=True)
        sizes = list(map(Tensor.numel, targets))
    common = torch.promote_types(targets[0].dtype, sources[0].dtype)
    buffer = torch.empty(max(sizes), dtype=common, device=targets[0].device)
    views = map(Tensor.view, map(buffer.narrow, repeat(0), repeat(0), sizes), map(Tensor.size, sources))
    # The maps are lazy, so each source is added before the next one is cast. The deque only drives them.
    deque(map(Tensor.add_, targets, map(Tensor.copy_, views, sources)), maxlen=0)


def _with_triton(targets: Tensors, sources: Tensors, overwrite: bool) -> None:
    # Autograd's gradients move from step to step, and the targets do not. Keeping the sources out of the table means
    # that a move costs one upload of 8 bytes per tensor, and not a new table.
    table, device = table_of(targets), targets[0].device
    if table.blocks:
        addresses = _uploaded(tuple(map(Tensor.data_ptr, sources)), device, current_stream(device))
        _accumulate_kernel[(table.blocks,)](
            table.rows,
            table.owners,
            addresses,
            SOURCE=triton_dtype(sources[0].dtype),
            OVERWRITE=overwrite,
            BLOCK=BLOCK,
            num_warps=WARPS,
        )


@functools.lru_cache(maxsize=1024)  # The caching allocator often hands out the same addresses again.
def _uploaded(addresses: tuple[int, ...], device: torch.device, stream: int | None) -> Tensor:
    return upload(addresses, torch.int64, device)


@jit
def _accumulate_kernel(
    rows: tl.tensor,
    owners: tl.tensor,
    addresses: tl.tensor,
    SOURCE: tl.constexpr,
    OVERWRITE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    piece, row, start, count, whole = locate(rows, owners, BLOCK)
    address = tl.load(addresses + piece)
    for ALIGNED in tl.static_range(2):
        if (whole & (address % 16 == 0)) == ALIGNED:
            inside = lanes(count, BLOCK, ALIGNED)
            targets = pointers(row, start, 0, tl.float32, BLOCK, ALIGNED)
            first = address.to(tl.pointer_type(SOURCE))
            if ALIGNED:
                first = tl.multiple_of(first, 16)
            values = widen(tl.load(first + start + tl.arange(0, BLOCK), mask=inside))
            if not OVERWRITE:
                values += tl.load(targets, mask=inside)
            tl.store(targets, values, mask=inside)


def _example(sampler: Sampler, dtype: torch.dtype) -> tuple[list[Tensor], list[Tensor], bool]:
    return sampler.pieces(), sampler.pieces(dtype), False


_KERNEL = Kernel("accumulate", _with_torch, _with_triton, _example, HALVES)
