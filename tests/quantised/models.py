"""Small models on a frozen base that the real libraries have quantised."""

import bitsandbytes as bnb
import torch
from torch import nn
from torchao import quantization as ao
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

WIDTH = 128  # more than 256 blocks of 64, so that the scales are sharded too


def _bnb(cls, **options):
    def quantise(linear):
        layer = cls(linear.in_features, linear.out_features, **options)
        layer.load_state_dict(linear.state_dict())
        return layer

    return quantise


def _ao(config):
    def quantise(linear):
        ao.quantize_(linear, config)
        return linear

    return quantise


def _ao_nf4(linear):
    linear.weight = nn.Parameter(to_nf4(linear.weight.detach()), requires_grad=False)
    return linear


KINDS = {
    "nf4": _bnb(bnb.nn.Linear4bit, quant_type="nf4", compress_statistics=False),
    "nf4 twice": _bnb(bnb.nn.Linear4bit, quant_type="nf4", compress_statistics=True),
    "fp4 stored as bf16": _bnb(bnb.nn.Linear4bit, quant_type="fp4", quant_storage=torch.bfloat16),
    "int8": _bnb(bnb.nn.Linear8bitLt, has_fp16_weights=False, threshold=6.0),
    "torchao int8": _ao(ao.Int8WeightOnlyConfig()),
    "torchao int4 groups": _ao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "torchao float8": _ao(ao.Float8WeightOnlyConfig()),
    "torchao nf4": _ao_nf4,
}
MAIN_KINDS = ("nf4 twice", "int8", "torchao int8")


class Adapted(nn.Module):
    def __init__(self, kind, inputs, outputs):
        super().__init__()
        self.base = KINDS[kind](nn.Linear(inputs, outputs)).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Block(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.first, self.second = Adapted(kind, width, 2 * width), Adapted(kind, 2 * width, width)

    def forward(self, x):
        return x + self.second(torch.tanh(self.first(x)))


class Net(nn.Module):
    """bitsandbytes quantises its layers when they are first moved, which `moved=False` leaves to the strategy."""

    def __init__(self, kind, seed=0, width=WIDTH, depth=2, moved=True):
        super().__init__()
        torch.manual_seed(seed)
        self.stem = nn.Linear(7, width)
        self.blocks = nn.Sequential(*(Block(kind, width) for _ in range(depth)))
        self.head = nn.Linear(width, 3)
        if moved:
            self.to("cpu")

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def is_of_base(key):
    return ".base." in key or ".base_layer." in key


def flat(state):
    """A state dict of plain tensors. Codes are given as bytes, since in a float dtype some of them are NaN."""
    plain = {}
    for key, value in state.items():
        names = (
            value.__tensor_flatten__()[0] if is_of_base(key) and type(value).__module__.startswith("torchao") else None
        )
        for name, tensor in {key: value}.items() if names is None else ((key + n, getattr(value, n)) for n in names):
            plain[name] = tensor.clone() if not is_of_base(key) else tensor.clone().reshape(-1).view(torch.uint8)
    return plain
