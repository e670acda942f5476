"""A scenario on one rank of several, through the public API."""

import contextlib
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from lightning_shard import DistributedFusedLamb, StepStatistics, full_state_dict, gathered, shard_optimizer
from lightning_shard.kernels import cpu_matmul
from tests.differential.loop import Loop, noise
from tests.differential.models import OPTIMIZERS, Model
from tests.differential.scenarios import STEPS_TO_LEARN


class Sharded(Loop):
    def __init__(self, scenario, device):
        self.rank = dist.get_rank()
        model = Model(scenario.architecture, scenario.seed + self.rank, device)  # all must start from rank 0's weights
        make_optimizer = OPTIMIZERS[scenario.optimizer]
        if scenario.optimizer == "LAMB":
            make_optimizer = partial(DistributedFusedLamb, **make_optimizer.keywords)
        super().__init__(scenario, model, model, make_optimizer)
        for optimizer in self.optimizers:
            self.optimizer = shard_optimizer(model, optimizer, **scenario.settings)

    def masters(self):
        return full_state_dict(self.model)

    def load_masters(self, state):
        self.model.load_state_dict(state)

    def backward(self, batch, no_sync=False, hook_after_forward=None, **terms):
        with self.optimizer.no_sync() if no_sync else contextlib.nullcontext():
            loss, total = self.losses(self.rank, batch, **terms)
            with self.hooked(hook_after_forward):
                self.optimizer.scale(total).backward()
        return loss

    def evaluate(self, batch, mode):
        return self.evaluation_loss(self.rank, batch, mode)

    def assign_gradient(self, name, by_rank):
        param = self.params[name]
        param.grad = noise(param, self.rank * by_rank)

    @torch.no_grad()
    def edit_gathered(self, name, whole_model, first_rank_only):
        """The edit is smaller than a half weight's rounding."""
        param = self.params[name]
        with gathered(self.model if whole_model else param):
            seen = param.detach().clone()
            if self.rank == 0 or not first_rank_only:
                param.add_(noise(param) / 64)
        return seen

    def step(self, closure):
        for optimizer in self.optimizers:
            optimizer.step(*[lambda: None] if closure else [])
        seen = {"skipped steps": self.optimizer.skipped_steps, "loss scale": self.optimizer.loss_scale}
        seen["has a gradient"] = {name: param.grad is not None for name, param in self.params.items()}
        return {**seen, "weights": dict(self.masters())} if self.scenario.half else seen


def play(scenario, device="cpu"):
    """What this rank has seen at each action that it took."""
    # Products by way of fp32 sum in another order than the reference's, and one rounding that differs changes the loss.
    mock.patch.object(cpu_matmul, "cpu_multiplies", lambda dtype: True).start()
    loop, seen, statistics = Sharded(scenario, device), {}, StepStatistics()
    for index, action in enumerate(scenario.actions):
        if action.arguments.get("rank", loop.rank) == loop.rank:
            try:
                seen[index] = loop.take(action)
            except Exception as error:
                raise AssertionError(f"action {index}, {action}, raised {error!r}") from error
        if scenario.late and index == 3 * STEPS_TO_LEARN - 1:
            replayed = statistics.read(prefix="")["replayed_steps"]
            assert bool(replayed) == scenario.settings.get("replay", True), f"{replayed} steps were replayed"
    return _on_host(seen)


def _on_host(seen):
    if isinstance(seen, dict):
        return {key: _on_host(value) for key, value in seen.items()}
    return seen.cpu() if isinstance(seen, torch.Tensor) else seen
