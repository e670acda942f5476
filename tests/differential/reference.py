"""A scenario in one process, which goes through each rank's batch in turn. Nothing of the package is imported."""

from functools import partial

import torch

from tests.differential.loop import Loop, noise
from tests.differential.models import OPTIMIZERS, Model


class ByRank(list):
    """What each rank should have seen, where that differs."""


class Reference(Loop):
    """Plain fp32 weights under autocast. One copy of the model computes, and another sums and is stepped."""

    def __init__(self, scenario):
        model, masters = (Model(scenario.architecture, scenario.seed) for _ in range(2))
        super().__init__(scenario, model, masters, OPTIMIZERS[scenario.optimizer])
        self.ranks = range(scenario.world)
        self.scale, self.good_steps, self.skipped_steps = scenario.settings.get("init_scale", 1.0), 0, 0
        for name, weight in self.weights.items():
            required = weight.requires_grad
            weight.requires_grad_(True).register_post_accumulate_grad_hook(partial(self._add, self.params[name]))
            weight.requires_grad_(required)

    def _add(self, master, weight):
        share, weight.grad = weight.grad.float() / (len(self.ranks) * self.scale), None
        master.grad = share if master.grad is None else master.grad + share

    @torch.no_grad()
    def masters(self):
        for name, master in self.params.items():
            master.copy_(self.weights[name])
        return self.trained.state_dict()

    def load_masters(self, state):
        self.trained.load_state_dict(state)
        self.model.load_state_dict(state)

    def backward(self, batch, no_sync=False, hook_after_forward=None, **terms):
        seen = ByRank()
        for rank in self.ranks:
            loss, total = self.losses(rank, batch, **terms)
            with self.hooked(hook_after_forward):
                (total * self.scale).backward()
            seen.append(loss)
        return seen

    def evaluate(self, batch, mode):
        return ByRank(self.evaluation_loss(rank, batch, mode) for rank in self.ranks)

    def assign_gradient(self, name, by_rank):
        param = self.params[name]
        param.grad = sum(noise(param, rank * by_rank) for rank in self.ranks) / len(self.ranks)

    def edit_gathered(self, name, whole_model, first_rank_only):
        self.masters()
        seen = self.params[name].detach().clone()
        self.params[name].data.add_(noise(seen) / 64)
        self.load_masters(self.trained.state_dict())
        return seen

    def step_one(self, optimizer):
        self.masters()
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        finite = all(grad.isfinite().all() for grad in grads)
        if finite:
            optimizer.step()
            self.load_masters(self.trained.state_dict())
        self.skipped_steps += not finite
        if grads and "init_scale" in self.scenario.settings:
            self.good_steps = self.good_steps + 1 if finite else 0
            if not finite:
                self.scale /= 2
            elif self.good_steps % self.scenario.settings["growth_interval"] == 0:
                self.scale *= 2

    def step(self, closure):
        for optimizer in self.optimizers:
            self.step_one(optimizer)
        seen = {"skipped steps": self.skipped_steps, "loss scale": self.scale}
        seen["has a gradient"] = {name: param.grad is not None for name, param in self.params.items()}
        return {**seen, "weights": dict(self.masters())} if self.scenario.half else seen
