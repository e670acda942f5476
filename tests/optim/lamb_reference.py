"""What DistributedFusedLamb is compared with: PaddlePaddle's results, and the formulas in float64."""

import json
from pathlib import Path

import torch

GOLDEN = json.loads((Path(__file__).parents[1] / "data" / "lamb_golden.json").read_text())


def golden_parameters(device="cpu"):
    return {
        entry["name"]: torch.nn.Parameter(torch.tensor(entry["init"], device=device).view(entry["shape"]))
        for entry in GOLDEN["params"]
    }


def golden_options(params, case):
    hyper = GOLDEN["hyper"]
    excluded = {id(params[entry["name"]]) for entry in GOLDEN["params"] if entry["exclude_from_weight_decay"]}
    return {
        "lr": hyper["lr"],
        "betas": (hyper["beta1"], hyper["beta2"]),
        "eps": hyper["eps"],
        "weight_decay": hyper["weight_decay"],
        "max_grad_norm": case["max_grad_norm"],
        "exclude_from_weight_decay_fn": lambda param: id(param) in excluded,
    }


def assert_golden(values, expected):
    got = {name: values[name].detach().flatten().cpu() for name in expected}
    torch.testing.assert_close(got, {name: torch.tensor(row) for name, row in expected.items()}, rtol=0, atol=2e-6)


def clipped(grads, limit):
    norm = sum(grad.double().square().sum() for grad in grads if grad is not None).sqrt()
    return [grad if grad is None else grad.double() * min(1, limit / (norm + 1e-6)) for grad in grads]


class PlainLamb:
    """LAMB on float64 copies of the parameters. `lr` and `weight_decay` hold one value for each."""

    def __init__(self, params, lr=1e-3, weight_decay=0.01, max_grad_norm=None, norm_dtype=torch.float64):
        self.params = [param.detach().to("cpu", torch.float64, copy=True) for param in params]
        self.lr, self.weight_decay = [lr] * len(self.params), [weight_decay] * len(self.params)
        self.max_grad_norm, self.norm_dtype = max_grad_norm, norm_dtype
        self.states = [(0, 0, 0)] * len(self.params)

    def step(self, grads):
        grads = [grad if grad is None else grad.to("cpu", torch.float64) for grad in grads]
        if self.max_grad_norm:
            grads = clipped(grads, self.max_grad_norm)
        for index, (p, g) in enumerate(zip(self.params, grads, strict=True)):
            if g is None:
                continue
            t, m, v = self.states[index]
            t, m, v = self.states[index] = t + 1, 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + self.weight_decay[index] * p
            size = p.to(self.norm_dtype).double().norm()
            p -= self.lr[index] * (size / u.norm() if size > 0 and u.norm() > 0 else 1) * u

    def assert_matches(self, values, atol=1.5e-7):
        got = [value.detach().to("cpu", torch.float64) for value in values]
        torch.testing.assert_close(got, self.params, rtol=0, atol=atol)
