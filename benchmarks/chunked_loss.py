"""A head and its cross-entropy, forward and backward in bf16, with whole logits and in chunks.

    python -m benchmarks.chunked_loss [--width 1024] [--tokens 4096] [--vocabulary 128000] [--device cuda]

The peak leaves out the weight and its gradient. On the CPU the time is the process's CPU time, on one thread. Exits
with 1 if chunks need more than a tenth of the bytes, or 1.2 times the time.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.compare.memory import DeviceMeter, HostMeter
from lightning_shard import deferred_logits

MOST_BYTES = 0.1
MOST_TIME = 1.2


def measure(logits_of: Callable[[nn.Module, Tensor], Tensor], options: argparse.Namespace) -> tuple[int, float]:
    """The peak in bytes, and the least time of the rounds."""
    device = torch.device(options.device)
    clock = time.process_time if device.type == "cpu" else lambda: torch.cuda.synchronize() or time.perf_counter()
    with device:
        head = nn.Linear(options.width, options.vocabulary, bias=False, dtype=torch.bfloat16)
        hidden = torch.randn(options.tokens, options.width, dtype=torch.bfloat16, requires_grad=True)
        targets = torch.randint(options.vocabulary, (options.tokens,))
    meter = HostMeter(live=False) if device.type == "cpu" else DeviceMeter(live=True)
    level = 0 if device.type == "cpu" else meter.allocated()
    meter.reset_peak()
    seconds = []
    for _ in range(options.rounds):
        head.zero_grad()
        start = clock()
        F.cross_entropy(logits_of(head, hidden).float(), targets).backward()
        seconds.append(clock() - start)
    return meter.peak() - level, min(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"width": 1024, "tokens": 4096, "vocabulary": 128000, "rounds": 3, "device": "cpu"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    chunked_bytes, chunked_seconds = measure(deferred_logits, options)
    whole_bytes, whole_seconds = measure(nn.Module.__call__, options)
    # With whole logits the peak comes before there is a gradient of the weight.
    chunked_bytes -= 2 * options.width * options.vocabulary
    print(f"Whole logits: {whole_bytes / 1e6:,.0f} MB, {whole_seconds:.3f} s")
    print(f"In chunks:    {chunked_bytes / 1e6:,.0f} MB, {chunked_seconds:.3f} s")
    byte_ratio = chunked_bytes / whole_bytes
    time_ratio = chunked_seconds / whole_seconds
    print(f"Ratios: {byte_ratio:.3f} of the bytes, {time_ratio:.2f} times the time")
    return int(byte_ratio > MOST_BYTES or time_ratio > MOST_TIME)


if __name__ == "__main__":
    sys.exit(main())
