"""A model that is 90% experts, on 4 CPU ranks: the bytes and time of a step with and without `expert_parallel_size`.

    python -m benchmarks.experts [--rate MB_PER_SECOND] [--rounds 3] [--tokens 256]

The ranks share a throttled loopback of their own, whose counter gives the bytes. Its rate follows workload L's rule,
unless it is given. All contenders train in bf16 with AdamW, and take turns. Exits with 1 if spread experts send more
than a quarter of stage 3's bytes, or are less than twice as fast as resharding FSDP2.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.compare.link import NoLink, join_link, private_link
from benchmarks.slow_link import WIRE_SHARE
from lightning_shard import shard_optimizer

RANKS = 4
MOST_BYTES = 0.25
LEAST_SPEED = 2.0
_WARM_UP = 3
_FSDP2, _STAGE_3, _SPREAD = CONTENDERS = ("FSDP2, resharding", "Stage 3", "Stage 3, experts spread")
_CONFIG = {
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
    "use_cache": False,
}


def _model() -> torch.nn.Module:
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**_CONFIG))


def _rate_of_workload_l(tokens: int) -> float:
    """Six bytes a parameter, from each other rank, take a fixed share of a step that only computes."""
    model, ids = _model().bfloat16(), torch.randint(_CONFIG["vocab_size"], (1, tokens))
    seconds = []
    for _ in range(3):
        start = time.process_time()
        model(ids, labels=ids).loss.backward()
        seconds.append(time.process_time() - start)
    floor = min(seconds) * max(1, RANKS / len(os.sched_getaffinity(0)))
    return 6 * (RANKS - 1) * model.num_parameters() / (WIRE_SHARE * floor)


def _step_of(name: str, tokens: torch.Tensor) -> Callable[[], None]:
    model = _model()
    if name == _FSDP2:
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=name == _FSDP2)
    if name != _FSDP2:
        # With bf16 weights and fp32 masters, every contender multiplies in bf16. Autocast leaves experts in fp32.
        shard_optimizer(
            model.bfloat16(), optimizer, stage=3, dtype="bf16", expert_parallel_size=RANKS if name == _SPREAD else 1
        )

    def step() -> None:
        with torch.autocast("cpu", enabled=name != _FSDP2):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _sent() -> int:
    """By all ranks, once all have come here."""
    dist.barrier()
    line = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    dist.barrier()
    return int(line.partition(":")[2].split()[8])


def _rank(rank: int, holder: int, options: argparse.Namespace, results: torch.Tensor) -> None:
    join_link(holder)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=RANKS)
    tokens = torch.randint(_CONFIG["vocab_size"], (1, options.tokens), generator=torch.Generator().manual_seed(rank))
    steps = [_step_of(name, tokens) for name in CONTENDERS]
    for turn in range(-_WARM_UP, options.rounds):
        for number, step in enumerate(steps):
            before = _sent()
            start = time.perf_counter()
            step()
            sent = _sent() - before
            if turn >= 0 and rank == 0:
                results[number, turn] = torch.tensor([sent / RANKS, time.perf_counter() - start])
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"rate": 0, "rounds": 3, "tokens": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    results = torch.zeros(len(CONTENDERS), options.rounds, 2).share_memory_()
    torch.set_num_threads(1)
    rate = 1e6 * options.rate or _rate_of_workload_l(options.tokens)
    print(f"The link carries {rate / 1e6:.0f} MB/s")
    try:
        with private_link() as link:
            link.set_rate(rate)
            torch.multiprocessing.start_processes(_rank, (link.holder, options, results), RANKS, start_method="fork")
    except NoLink as error:
        sys.exit(f"No throttled loopback can be made here: {error}")
    sent, seconds = (
        {name: statistics.median(results[row, :, column].tolist()) for row, name in enumerate(CONTENDERS)}
        for column in (0, 1)
    )
    for name in CONTENDERS:
        print(f"{name}: a rank sends {sent[name] / 1e6:.1f} MB, in a step of {seconds[name]:.2f} s")
    share = sent[_SPREAD] / sent[_STAGE_3]
    speed = seconds[_FSDP2] / seconds[_SPREAD]
    print(f"Spread experts: {share:.3f} of stage 3's bytes, and {speed:.2f} times FSDP2's speed")
    return int(share > MOST_BYTES or speed < LEAST_SPEED)


if __name__ == "__main__":
    sys.exit(main())
