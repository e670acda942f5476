"""Each kernel's time beside the same work in separate torch operations, and beside a plain copy."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.gpu_checks.devices import is_real_gpu
from benchmarks.gpu_checks.report import Check
from benchmarks.gpu_checks.timing import median_seconds
from lightning_shard.kernels.accumulate import accumulate, accumulate_many
from lightning_shard.kernels.adamw import AdamHyperparams, Operands, adamw_update
from lightning_shard.kernels.adamw_int8 import adamw_int8_update
from lightning_shard.kernels.edits import absorb_edits
from lightning_shard.kernels.int8_moments import GROUP, GROUP_BYTES, Int8Moments
from lightning_shard.kernels.lamb import lamb_apply, lamb_moments
from lightning_shard.kernels.linear_grad import add_weight_grad
from lightning_shard.kernels.norms import squared_norms

BANDWIDTH_TARGET, PRODUCT_TARGET = 0.85, 1.15
PIECES, SMALL_TENSORS = 16, 64


def checks(device: torch.device) -> Iterator[Check]:
    on_gpu = is_real_gpu(device)
    size, width, tokens = 1 << 14, 64, 32
    if on_gpu:  # Far larger than any cache, and long enough that the host's launches keep ahead.
        room = torch.cuda.mem_get_info(device)[0] // 48
        size, width, tokens = min(1 << 28, 1 << (room.bit_length() - 1)), 4096, 2048

    def seconds(action):
        return median_seconds(action, device, rounds=5, calls=10 if on_gpu else 1)

    def compare(fused, unfused):
        times = {"ms": 1e3 * seconds(fused), "unfused_ms": 1e3 * seconds(unfused)}
        return {**times, "speed": times["unfused_ms"] / times["ms"]}

    def verdict(target, reached):
        return {"target": f"{target}: {'met' if reached else 'missed'}"} if on_gpu else {}

    def element_wise(traffic, fused, unfused):
        row = compare(fused, unfused)
        share = traffic * size / (row["ms"] / 1e3) / bandwidth
        row |= {"bytes_an_element": traffic, "GB/s": share * bandwidth / 1e9, "share_of_copy": share}
        return row | verdict(f"{BANDWIDTH_TARGET:.0%} of copy", share >= BANDWIDTH_TARGET)

    def small_tensors(overwrite):
        """A bucket of biases and norms, where launches cost more than bytes. Unfused is one operation per tensor."""
        targets = list(torch.zeros(SMALL_TENSORS, width, device=device))
        sources = [torch.randn_like(target).bfloat16() for target in targets]
        one = torch.Tensor.copy_ if overwrite else torch.Tensor.add_
        return compare(
            lambda: accumulate_many(targets, sources, overwrite=overwrite), lambda: list(map(one, targets, sources))
        )

    def product():
        x, dout = (torch.randn(tokens, width, device=device).bfloat16() for _ in range(2))
        dweight = torch.zeros(width, width, device=device)
        row = compare(lambda: add_weight_grad(x, dout, dweight, overwrite=False), lambda: dweight.add_(dout.T @ x))
        return row | verdict(f"{PRODUCT_TARGET}x", row["speed"] >= PRODUCT_TARGET)

    source, target = torch.rand(size, device=device), torch.empty(size, device=device)
    copy = seconds(lambda: target.copy_(source))
    bandwidth = 8 * size / copy
    yield f"copy of {size:,} fp32 elements", lambda: {"ms": 1e3 * copy, "GB/s": bandwidth / 1e9}
    for name, forms in _element_wise_forms(source, target.zero_()).items():
        yield name, partial(element_wise, *forms)
    for overwrite in (False, True):
        name = f"accumulate_many, {'overwriting' if overwrite else 'adding to'} {SMALL_TENSORS} small tensors"
        yield name, partial(small_tensors, overwrite)
    yield f"weight_grad, {width} x {width}, {tokens} tokens", product


def _element_wise_forms(master: torch.Tensor, main_grad: torch.Tensor) -> dict[str, tuple]:
    """For each kernel: its bytes an element, a call of it, and a call of its unfused form."""
    weight, exp_avg, exp_avg_sq = master.bfloat16(), torch.zeros_like(master), torch.zeros_like(master)
    half_grad = torch.randn_like(weight)
    half_grads = list(half_grad.chunk(PIECES))
    columns = [list(flat.chunk(PIECES)) for flat in (master, main_grad, exp_avg, exp_avg_sq, weight)]
    masters, grads, exp_avgs, exp_avg_sqs, weights = columns
    operands = Operands(*columns, [AdamHyperparams(10.0, 1e-3, 0.9, 0.999, 1e-6, 0.01)] * PIECES)
    factor, skip, sums = master.new_ones(()), master.new_zeros(()), master.new_ones(PIECES, 2)
    options = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    for piece, grad in zip(masters, grads, strict=True):
        piece.grad = grad
    torch_adamw = torch.optim.AdamW(masters, **options, fused=True)

    def adamw():
        adamw_update(*columns, steps=[10.0] * PIECES, decoupled=True, grad_factor=factor, skip=skip, **options)

    int8_moments = [Int8Moments(len(piece), master.device) for piece in masters]

    def adamw_int8():
        settings = AdamHyperparams(10.0, options["lr"], *options["betas"], options["eps"], options["weight_decay"])
        adamw_int8_update(masters, grads, int8_moments, weights, settings, True, factor)

    def unfused_adamw():
        main_grad.mul_(factor)
        torch_adamw.step()
        weight.copy_(master)

    def direction(p, m, v):
        return (m / 0.65).div_((v / 0.01).sqrt_().add_(1e-6)).add_(p, alpha=0.01)

    def unfused_moments():
        for p, g, m, v in zip(masters, grads, exp_avgs, exp_avg_sqs, strict=True):
            g = g * factor
            m.lerp_(g, 0.1)
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            p.norm(), direction(p, m, v).norm()

    def unfused_apply():
        for p, m, v, half in zip(masters, exp_avgs, exp_avg_sqs, weights, strict=True):
            half.copy_(p.addcmul_(direction(p, m, v), factor, value=-1e-3))

    return {
        "accumulate": (
            10,
            lambda: accumulate(main_grad, half_grad, overwrite=False),
            lambda: main_grad.add_(half_grad),
        ),
        "accumulate_many": (
            10,
            lambda: accumulate_many(grads, half_grads, overwrite=False),
            lambda: torch._foreach_add_(grads, half_grads),
        ),
        "squared_norms": (
            4,
            lambda: squared_norms(grads),
            lambda: (torch._foreach_norm(grads), main_grad.isfinite().all()),
        ),
        "absorb_edits": (
            6,
            lambda: absorb_edits(master, weight),
            lambda: torch.where(master.bfloat16() != weight, weight, master, out=master),
        ),
        "adamw": (30, adamw, unfused_adamw),
        "adamw_int8, beside torch's with fp32 moments": (14 + 2 * GROUP_BYTES / GROUP, adamw_int8, unfused_adamw),
        "lamb_moments": (
            24,
            lambda: lamb_moments(operands, grad_factor=factor, skip=skip, norm_dtype=torch.float32),
            unfused_moments,
        ),
        "lamb_apply": (18, lambda: lamb_apply(operands, sums, skip=skip), unfused_apply),
    }
