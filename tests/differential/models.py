"""The models and optimizers that scenarios choose from."""

import random
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

FEATURES, TOKENS = 7, 5


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width + 3), nn.Linear(width + 3, width)

    def forward(self, x):
        return self.down(torch.tanh(self.up(self.norm(x))))


class Bare(nn.Module):
    """Parameters that belong to no layer of torch's: a scalar, and a matrix that is not contiguous."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.75))
        self.weight = nn.Parameter(torch.randn(width, width).t() / width**0.5)

    def forward(self, x):
        return (x @ self.weight).float() * self.gain.float()


class Symmetric(nn.Module):
    def forward(self, weight):
        return (weight + weight.t()) / 2


def symmetric(width):
    layer = nn.Linear(width, width, bias=False)
    nn.utils.parametrize.register_parametrization(layer, "weight", Symmetric())
    return layer


LAYERS = {
    "linear": lambda width: nn.Linear(width, width),
    "no_bias": lambda width: nn.Linear(width, width, bias=False),
    "block": Block,
    "bare": Bare,
    "weight_norm": lambda width: parametrizations.weight_norm(nn.Linear(width, width, bias=False)),
    "symmetric": symmetric,
}
CAN_BE_TIED = ("linear", "no_bias", "bare")
USES = {
    "always": lambda rank, coin: True,
    "never": lambda rank, coin: False,
    "on rank 0": lambda rank, coin: rank == 0,
    "not on rank 0": lambda rank, coin: rank != 0,
    "at random": lambda rank, coin: coin.random() < 0.5,
}


@dataclass(frozen=True)
class Layer:
    kind: str
    used: str = "always"
    calls: int = 1
    checkpoint: str | None = None  # "reentrant" or "non-reentrant"
    tied_to: int | None = None
    second_stream: bool = False  # on a device that has streams


@cache
def _second_stream():
    return torch.Stream("cuda")


def on_second_stream(call, x):
    first, second = torch.accelerator.current_stream(), _second_stream()
    second.wait_stream(first)
    x.record_stream(second)
    with second:
        y = call(x)
    first.wait_stream(second)
    y.record_stream(first)
    return y


def _meet(x):
    """In forward and in backward, even on a rank where nothing before it is trained."""
    zero = x.new_zeros((), requires_grad=True)
    if dist.is_initialized():
        dist.all_reduce(x.new_ones(1))
        zero.register_hook(lambda grad: dist.all_reduce(grad.new_ones(1)))
    return x + zero


DETOURS = {
    "skips": lambda order, at: order.pop(at),
    "skips the rest": lambda order, at: order.__delitem__(slice(at, None)),
    "adds": lambda order, at: order.insert(at, (order[at][0], Layer("added"))),
    "goes back": lambda order, at: order.append(order[at]),
    "reverses": lambda order, at: order.reverse(),
    "runs a collective": lambda order, at: order.insert(at, (_meet, Layer("collective"))),
}


@dataclass(frozen=True)
class Detour:
    """How some ranks leave their usual way through the layers, in one forward pass."""

    kind: str
    layer: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Architecture:
    width: int
    layers: tuple[Layer, ...]
    tied_head: bool
    shuffled: bool  # each rank calls the layers in an order of its own


class Model(nn.Module):
    def __init__(self, architecture, seed, device="cpu"):
        """It is built on the host. `device` is where its batches go."""
        super().__init__()
        torch.manual_seed(seed)
        self.device = device
        self.architecture, width = architecture, architecture.width
        self.embedding, self.stem = nn.Embedding(TOKENS, width), nn.Linear(FEATURES, width)
        self.layers = nn.ModuleList(LAYERS[layer.kind](width) for layer in architecture.layers)
        self.head = nn.Linear(width, TOKENS)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        if architecture.tied_head:
            self.head.weight = self.embedding.weight
        for module, layer in zip(self.layers, architecture.layers, strict=True):
            if layer.tied_to is not None:
                module.weight = self.layers[layer.tied_to].weight

    def forward(self, rank, batch, detour=None):
        """The loss on a batch of one rank. Both its data and its way through the layers depend on the two numbers."""
        coin, generator = random.Random(f"{rank} {batch}"), torch.Generator().manual_seed(1000 * batch + rank)
        shape = (2, 2 + rank)
        drawn = [torch.randn(*shape, size, generator=generator) for size in (FEATURES, TOKENS)]
        drawn.append(torch.randint(TOKENS, shape, generator=generator))
        # A blocking copy would order the host with the device, and so hide races.
        features, target, tokens = (tensor.to(self.device, non_blocking=True) for tensor in drawn)
        x = self.embedding(tokens).float() + self.stem(features)
        order = list(zip(self.layers, self.architecture.layers, strict=True))
        if self.architecture.shuffled:
            coin.shuffle(order)
        if detour is not None and rank in detour.ranks:
            DETOURS[detour.kind](order, detour.layer)
        for module, layer in order:
            for _ in range(layer.calls if USES[layer.used](rank, coin) else 0):
                call = module
                if layer.checkpoint:
                    call = partial(checkpoint, module, use_reentrant=layer.checkpoint == "reentrant")
                y = on_second_stream(call, x) if layer.second_stream and x.is_cuda else call(x)
                x = x + torch.tanh(y) / 2
        return nn.functional.mse_loss(self.head(torch.tanh(x)).float(), target)


class Lars(torch.optim.Optimizer):
    """Each update depends on the norms of a whole tensor, so a tensor that is stepped in pieces goes wrong."""

    def __init__(self, params, lr, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    update = param.grad + group["weight_decay"] * param
                    momentum = self.state[param].setdefault("momentum", torch.zeros_like(param))
                    momentum.mul_(0.8).add_(update * (param.norm() + 0.1) / (update.norm() + 1))
                    param.sub_(momentum, alpha=group["lr"])


class Lamb(torch.optim.Optimizer):
    """The reference for `DistributedFusedLamb`, from the formulas in docs/api.md."""

    def __init__(self, params, lr, eps, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    step = state["step"] = state.get("step", torch.zeros(())) + 1
                    m = state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + 0.1 * param.grad
                    v = state["exp_avg_sq"] = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * param.grad**2
                    update = m / (1 - 0.9 ** int(step)) / ((v / (1 - 0.999 ** int(step))).sqrt() + group["eps"])
                    update += group["weight_decay"] * param
                    trust = param.norm() / update.norm() if param.any() and update.any() else 1
                    param.sub_(group["lr"] * trust * update)


# A large eps keeps the size of a gradient visible in the update, and stops rounding errors from being magnified.
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.05, weight_decay=0.01),
    "SGD with momentum": partial(torch.optim.SGD, lr=0.03, momentum=0.9, weight_decay=0.01),
    "AdamW": partial(torch.optim.AdamW, lr=0.005, eps=0.01, weight_decay=0.1),
    "Adam": partial(torch.optim.Adam, lr=0.005, eps=0.01, weight_decay=0.01),
    "AMSGrad": partial(torch.optim.AdamW, lr=0.005, eps=0.01, amsgrad=True),
    "RMSprop": partial(torch.optim.RMSprop, lr=0.001, eps=0.01, momentum=0.5),
    "Adagrad": partial(torch.optim.Adagrad, lr=0.02, initial_accumulator_value=0.1),
    "LAMB": partial(Lamb, lr=0.01, eps=0.01),
    "Adafactor": partial(torch.optim.Adafactor, lr=0.01, eps=(0.01, 0.001)),
    "LARS": partial(Lars, lr=0.02),
}
