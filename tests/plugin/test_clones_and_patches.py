"""Code that reaches into modules and parameters in mid-fit: clones from `__dict__`, patches, and assigned memory."""

import copy

import pytest
import torch
from torch import nn

from tests.engine.side_by_side import on_ranks
from tests.plugin.habits import Whole, against_ddp, fit, weights
from tests.training import Net, batch, loss_of

WAYS_TO_COPY = {
    "copy": lambda attributes: attributes.copy(),
    "dict": dict,
    "items": lambda attributes: dict(attributes.items()),
    "names": lambda attributes: {name: attributes[name] for name in attributes},
}


def with_fast_weights(module, way):
    """As meta-learning libraries do: a module of the same class, whose weights are functions of the original's."""
    clone = object.__new__(type(module))
    clone.__dict__ = WAYS_TO_COPY[way](vars(module))
    clone._parameters = {name: param * 0.5 for name, param in module._parameters.items()}
    clone._modules = {name: with_fast_weights(child, way) for name, child in module._modules.items()}
    return clone


class Meta(Whole):
    def training_step(self, data, index):
        return loss_of(self, data) + sum(loss_of(with_fast_weights(self.net, way), data) for way in WAYS_TO_COPY) / 4


class Patched(Whole):
    """Adapters that wrap a layer's `forward` once it is sharded, and stay for inference."""

    is_patched = False

    def on_train_start(self):
        for layer in () if self.is_patched else (self.net.stem, self.net.blocks[0]):
            layer.forward = lambda x, earlier=layer.forward: earlier(x) * 0.7
        self.is_patched = True


class AliasedTeacher(Whole):
    def __init__(self):
        super().__init__()
        self.teacher = Net(1, depth=2).requires_grad_(False)

    def on_train_start(self):
        self.average = [param.detach().clone() for param in self.net.parameters()]
        for param, average in zip(self.teacher.parameters(), self.average, strict=True):
            param.data = average

    def on_train_batch_end(self, *_):
        for average, param in zip(self.average, self.net.parameters(), strict=True):
            average.lerp_(param.detach(), 0.3)

    def training_step(self, data, index):
        return loss_of(self, (data[0], data[1] + self.teacher(data[0])))


class OneFlatVector(Whole):
    def on_train_start(self):
        self.flat = nn.utils.parameters_to_vector(self.parameters()).detach()
        nn.utils.vector_to_parameters(self.flat, self.parameters())

    def on_train_batch_end(self, *_):
        self.flat.mul_(0.9)


class Set(Whole):
    @torch.no_grad()
    def on_train_end(self):
        self.net.stem.weight.set_(self.net.stem.weight * 2)


def _fitted(chosen, kind):
    module = kind()
    return weights(fit(chosen, module, validation=0)), module(batch(0, 9)[0]).detach()


@pytest.mark.parametrize("kind", [Meta, AliasedTeacher, OneFlatVector, Set])
@on_ranks(2)
def test_as_under_ddp(kind):
    against_ddp(_fitted, kind)


def _fitted_twice(chosen):
    module, again = Patched(), copy.deepcopy(chosen)
    return [(weights(fit(each, module, validation=0)), module(batch(0, 9)[0]).detach()) for each in (chosen, again)]


@on_ranks(2)
def test_a_patch_of_forward_outlives_the_fit_and_serves_the_next():
    against_ddp(_fitted_twice, activation_checkpointing=["Block"])


class Swapped(Whole):
    def on_train_batch_start(self, data, index):
        if index == 1:  # torch's quantisation carries a layer's hooks over to its replacement in this way
            for hook in self.net.stem._forward_pre_hooks.values():
                self.net.blocks[0].norm.register_forward_pre_hook(hook)


@on_ranks(2)
def test_a_hook_that_is_copied_to_another_layer_does_nothing():
    against_ddp(_fitted, Swapped)
