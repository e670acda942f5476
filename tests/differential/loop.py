"""The actions of a scenario, written once for the sharded run and its reference. Nothing of the package is imported."""

import contextlib
import copy
import warnings

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_


def noise(like, seed=0):
    """Multiples of 1/256, which every dtype holds exactly."""
    return torch.randint(-8, 9, like.shape, generator=torch.Generator().manual_seed(seed)).to(like.device) / 256


GRADIENT_READS = {
    "norm": lambda grad: grad.norm(),
    "largest": lambda grad: grad.abs().max(),
    "clone": lambda grad: grad.clone(),
}
GRADIENT_EDITS = {
    "mul_": lambda param: param.grad.mul_(-0.5),
    "div_ of data": lambda param: param.grad.data.div_(3),
    "clamp_": lambda param: param.grad.clamp_(min=-0.02),
    "zero_": lambda param: param.grad.zero_(),
    "add_": lambda param: param.grad.add_(noise(param)),
    "through a view": lambda param: param.grad.unsqueeze(-1)[..., 0].mul_(noise(param) > 0),
    "assign a function of it": lambda param: setattr(param, "grad", torch.tanh(2 * param.grad)),
    "assign None": lambda param: setattr(param, "grad", None),
}
WEIGHT_EDITS = {
    "clamp_": lambda param: param.clamp_(-0.125, 0.125),
    "copy_ to data": lambda param: param.data.copy_(8 * noise(param) + 2**-6),
    "normalize": lambda param: param.copy_(param / param.norm().clamp(min=0.1) * param.numel() ** 0.5 / 4),
    "mirror": lambda param: param.data.copy_((param + param.flatten().flip(0).view(param.shape)) / 2),
    "below the rounding": lambda param: param.mul_(1 - 2**-14),
    "one element": lambda param: param.data[(-1,) * param.ndim].fill_(0.25),
    "assign data": lambda param: setattr(param, "data", torch.empty_like(param).copy_(4 * noise(param) + 2**-7)),
}
HOOKS = {"halve": lambda grad: grad / 2, "not linear": lambda grad: grad.abs(), "look only": lambda grad: None}


def _entries(states):
    return {(i, index): entry for i, state in enumerate(states) for index, entry in state["state"].items() if entry}


class Loop:
    """`model` computes. `trained` has the gradients and is given to the optimizer: when sharded, it is `model` itself.

    An action returns what it has seen. One with a `rank` argument is taken by that rank alone.
    """

    def __init__(self, scenario, model, trained, make_optimizer):
        self.scenario, self.model, self.trained = scenario, model, trained
        self.params, self.weights = dict(trained.named_parameters()), dict(model.named_parameters())
        self.set_requires_grad(scenario.frozen, False)
        groups = [{**group, "params": [self.params[name] for name in group["params"]]} for group in scenario.groups]
        self.optimizers = list(map(make_optimizer, [[each] for each in groups] if scenario.several else [groups]))
        self.lr = self.optimizers[0].defaults["lr"] * scenario.lr_factor
        for group in self.groups():
            group["lr"] = self.lr * group.pop("lr_factor", 1)
        self.handles, self.saved = [], None

    def groups(self):
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def barrier(self):
        if dist.is_initialized():
            dist.barrier()

    def take(self, action):
        arguments = {key: value for key, value in action.arguments.items() if key != "rank"}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad|Skipped an optimizer step")
            return copy.deepcopy(getattr(self, action.name)(**arguments))

    def autocast(self):
        return torch.autocast(
            self.model.device, self.scenario.half, enabled=self.scenario.half is not None, cache_enabled=False
        )

    def losses(self, rank, batch, penalty_on=None, infinite=None, detour=None):
        """The model's loss, and what is differentiated. The extra terms use a parameter outside its module."""
        with self.autocast():
            loss = total = self.model(rank, batch, detour)
        if penalty_on is not None:
            total = total + self.weights[penalty_on].float().square().mean()
        if infinite is not None and infinite[1] == rank:
            total = total + self.weights[infinite[0]].float().flatten()[-1] * torch.inf
        return loss.detach(), total

    def hooked(self, name):
        """Around one backward pass, whose forward pass saw no such hook."""
        return contextlib.nullcontext() if name is None else self.weights[name].register_hook(HOOKS["not linear"])

    def evaluation_loss(self, rank, batch, mode):
        with getattr(torch, mode)():
            loss = self.losses(rank, batch)[0]
        return loss.clone()

    def zero_grad(self, how):
        if how == "by hand":
            for param in self.params.values():
                param.grad = None
        else:
            owners = {"optimizer": self.optimizers, "model": [self.trained], "layers": [self.trained.layers]}
            for owner in owners[how.removesuffix(", to zero")]:
                owner.zero_grad(set_to_none=not how.endswith("to zero"))

    def clip_by_norm(self, limit, norm_type):
        norm = clip_grad_norm_(self.params.values(), limit, norm_type).float()
        return norm if norm.isfinite() else torch.tensor(-1.0)  # inf and NaN are equally right

    def clip_by_value(self, limit):
        if any(param.grad is not None for param in self.params.values()):
            clip_grad_value_(self.params.values(), limit)

    def read_gradient(self, name, how):
        param = self.params[name]
        return GRADIENT_READS[how](torch.zeros(param.shape) if param.grad is None else param.grad)

    def edit_gradient(self, name, how):
        if self.params[name].grad is not None:
            GRADIENT_EDITS[how](self.params[name])

    def read_weight(self, name):
        return self.weights[name].detach().float().clone()

    @torch.no_grad()
    def edit_weight(self, name, how):
        WEIGHT_EDITS[how](self.weights[name])

    def set_requires_grad(self, names, value):
        for name in names:
            self.params[name].requires_grad_(value)
            self.weights[name].requires_grad_(value)

    def add_param_group(self, names):
        self.optimizers[-1].add_param_group({"params": [self.params[name] for name in names], "lr": self.lr})

    def change_lr(self, group, factor):
        groups = self.groups()
        groups[group % len(groups)]["lr"] = factor * self.lr

    def add_hook(self, name, how):
        self.handles.append(self.weights[name].register_hook(HOOKS[how]))

    def remove_hooks(self):
        while self.handles:
            self.handles.pop().remove()

    def read_state(self):
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        self.saved = copy.deepcopy({"model": self.masters(), "optimizer": states})
        return {"weights": dict(self.saved["model"]), "optimizer": _entries(states)}

    def read_optimizers(self):
        return {"optimizer": _entries(optimizer.state_dict() for optimizer in self.optimizers)}

    def load_state(self, parts):
        if "model" in parts:
            self.load_masters(self.saved["model"])
        if "optimizer" in parts:
            for optimizer, state in zip(self.optimizers, self.saved["optimizer"], strict=True):
                optimizer.load_state_dict(copy.deepcopy(state))

    def reload_state_dict(self):
        self.model.load_state_dict(self.model.state_dict())
