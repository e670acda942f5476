"""Times a sharded LAMB update beside a per-tensor LAMB that every rank runs in full, on CPU ranks.

    python -m benchmarks.lamb

The contenders take steps in turn, on the same gradients. "Update" is the arithmetic with its all-reduce of norms.
"Step" is all of `optimizer.step()`, which adds the check for non-finite gradients and the gather of the new weights.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.workload import TINY, W
from lightning_shard import DistributedFusedLamb, full_state_dict, shard_optimizer

WARM_UP_STEPS = 2


class PerTensorLamb(torch.optim.Optimizer):
    """LAMB as it is commonly written: tensor by tensor, with the moments updated in place."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
                state["step"] += 1
                state["exp_avg"].lerp_(param.grad, 1 - beta1)
                state["exp_avg_sq"].mul_(beta2).addcmul_(param.grad, param.grad, value=1 - beta2)
                denominator = (state["exp_avg_sq"] / (1 - beta2 ** state["step"])).sqrt_().add_(group["eps"])
                direction = (state["exp_avg"] / (1 - beta1 ** state["step"])).div_(denominator)
                direction.add_(param, alpha=group["weight_decay"])
                size, length = param.norm(), direction.norm()
                param.addcmul_(direction, torch.where((size > 0) & (length > 0), size / length, 1), value=-group["lr"])


class UpdateTimer:
    """Times the call that the engine makes inside `optimizer.step()`."""

    def __init__(self, lamb: DistributedFusedLamb) -> None:
        self.lamb, self.update = lamb, lamb.update_pieces
        lamb.update_pieces = self

    def __call__(self, pieces, **options) -> None:
        self.seconds = timed(lambda: self.update(pieces, **options))
        self.state_bytes = state_bytes(self.lamb)


def timed(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def state_bytes(optimizer) -> int:
    return sum(state[name].nbytes for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq"))


def made_up_gradients(model, seed: int) -> list[torch.Tensor]:
    """Values that bf16 holds exactly, so that every contender gets the same ones."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.empty(param.shape).random_(-64, 65, generator=generator) / 1024 for param in model.parameters()]


def measure(workload, steps: int) -> list[dict]:
    plain_model = workload.build()
    plain = PerTensorLamb(plain_model.parameters())
    sharded = {}
    for dtype in ("fp32", "bf16"):
        model = workload.build()
        lamb = DistributedFusedLamb(model.parameters())
        sharded[dtype] = (model, shard_optimizer(model, lamb, stage=2, dtype=dtype), UpdateTimer(lamb))
    times = {name: [] for name in ("plain", *sharded)}
    for step in range(WARM_UP_STEPS + steps):
        grads = made_up_gradients(plain_model, step)
        for param, grad in zip(plain_model.parameters(), grads, strict=True):
            param.grad = grad
        dist.barrier()
        times["plain"].append([timed(plain.step)] * 2)
        for dtype, (model, optimizer, timer) in sharded.items():
            params = list(model.parameters())
            torch.autograd.backward(
                params, [grad.to(p.dtype, copy=True) for p, grad in zip(params, grads, strict=True)]
            )
            dist.barrier()
            whole = timed(optimizer.step)
            times[dtype].append([timer.seconds, whole])
            optimizer.zero_grad()

    slowest = torch.tensor(list(times.values()))[:, WARM_UP_STEPS:]
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    rows = [row("Per-tensor LAMB, fp32", slowest[0], slowest[0], state_bytes(plain))]
    for (dtype, (model, _, timer)), seconds in zip(sharded.items(), slowest[1:], strict=True):
        weights = full_state_dict(model)
        if dist.get_rank() == 0:
            # The per-tensor norms are the less exact ones: torch sums millions of squares in fp32.
            torch.testing.assert_close(dict(weights), dict(plain_model.state_dict()), rtol=1e-4, atol=1e-5)
        rows.append(row(f"DistributedFusedLamb, stage 2, {dtype}", seconds, slowest[0], timer.state_bytes))
    return rows


def row(name: str, seconds: torch.Tensor, baseline: torch.Tensor, state: int) -> dict:
    update, whole = (baseline / seconds).T.tolist()
    return {
        "name": name,
        "update_ms": 1e3 * statistics.median(seconds[:, 0].tolist()),
        "update_speedup": statistics.median(update),
        "update_speedup_range": [min(update), max(update)],
        "step_ms": 1e3 * statistics.median(seconds[:, 1].tolist()),
        "step_speedup": statistics.median(whole),
        "state_mb": state / 1e6,
    }


def table(rows: list[dict]) -> str:
    lines = ["| Optimizer | Update, ms | Speed (range) | Step, ms | Speed | Moments, MB a rank |", "| --- " * 6 + "|"]
    template = (
        "| {name} | {update_ms:.0f} | {update_speedup:.2f}x ({update_speedup_range[0]:.2f} to "
        "{update_speedup_range[1]:.2f}) | {step_ms:.0f} | {step_speedup:.2f}x | {state_mb:.0f} |"
    )
    return "\n".join(lines + [template.format(**each) for each in rows])


def run_rank(rank: int, options: argparse.Namespace, rendezvous: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=options.ranks)
    rows = measure(TINY if options.tiny else W, options.steps)
    if rank == 0:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "lamb.json").write_text(json.dumps(rows, indent=2) + "\n")
        print(table(rows))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to try the script")
    parser.add_argument("--out", type=Path, default=Path("reports"))
    options = parser.parse_args()
    if min(options.ranks, options.steps) < 1:
        parser.error("--ranks and --steps must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, f"file://{folder}/rendezvous"), options.ranks)


if __name__ == "__main__":
    main()
