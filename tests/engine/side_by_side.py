"""Runs one script twice: on a sharded model, and on an ordinary one that sees all ranks' data."""

import contextlib
import functools
import importlib

import torch
import torch.distributed as dist
from torch.testing import assert_close

from lightning_shard import full_state_dict, shard_optimizer
from lightning_shard.engine.params.bucket import sharded_param_of
from tests import ranks
from tests.training import FP32, STAGES, Net, batch, loss_of, sgd, small

HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


def small_net(seed=0):
    """Three buckets, and three units."""
    return Net(seed, depth=1)


def on_ranks(world, **options):
    """Makes the body of a test run on each of so many ranks. The options are those of `ranks.run`."""

    def decorate(test):
        @functools.wraps(test)
        def start(**parameters):
            ranks.run(world, _call, test.__module__, test.__name__, parameters, **options)

        return start

    return decorate


def _call(module, name, parameters):
    getattr(importlib.import_module(module), name).__wrapped__(**parameters)


class Ordinary:
    """Nothing of the package runs here."""

    sharded = False

    def __init__(self, model, optimizer):
        self.model, self.optimizer, self.params = model, optimizer, list(model.parameters())
        self.first = dist.get_rank() == 0

    def on_each_rank(self, work):
        """`work(rank, share)`, where a rank's loss times `share` is what it must differentiate."""
        for rank in range(dist.get_world_size()):
            work(rank, 1 / dist.get_world_size())

    def backward(self, index, loss=loss_of, **options):
        self.on_each_rank(lambda rank, share: (loss(self.model, batch(rank, index)) * share).backward(**options))

    def no_sync(self):
        return contextlib.nullcontext()

    def train(self, steps=3, between=None, loss=loss_of):
        """Returns what `between`, which runs before each optimizer step, has returned."""
        seen = []
        for index in range(steps):
            self.optimizer.zero_grad()
            self.backward(index, loss)
            seen.append(between and between(self))
            self.optimizer.step()
        return seen

    def weights(self):
        return self.model.state_dict()


class Sharded(Ordinary):
    sharded = True

    def __init__(self, stage, model=None, make_optimizer=sgd, **options):
        model = small_net() if model is None else model
        self.options, self.half = {**small(stage), **options}, HALF.get(options.get("dtype"))
        super().__init__(model, shard_optimizer(model, make_optimizer(model.parameters()), **self.options))

    def on_each_rank(self, work):
        work(dist.get_rank(), 1.0)

    def autocast(self):
        return torch.autocast("cpu", self.half, enabled=self.half is not None)

    def backward(self, index, loss=loss_of, **options):
        with self.autocast():
            value = loss(self.model, batch(dist.get_rank(), index))
        self.optimizer.scale(value).backward(**options)

    def no_sync(self):
        return self.optimizer.no_sync()

    def weights(self):
        return full_state_dict(self.model)


def compare(script=Ordinary.train, make_model=small_net, make_optimizer=sgd, label="", **options):
    """At every stage, `script(run)` must return the same, and leave the same weights, as on the ordinary model."""
    model = make_model()
    reference = Ordinary(model, make_optimizer(model.parameters()))
    expected = script(reference)
    for stage in STAGES:
        with naming(f"stage {stage} {label} {options}"):
            run = Sharded(stage, make_model(), make_optimizer, **options)
            assert_close(script(run), expected)
            assert_close(run.weights(), reference.weights(), **FP32)


@contextlib.contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{case}: {error!r}") from error


def exactly(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


# Layers as small as those of the tests are not fused by default.
Fused = functools.partial(Sharded, fuse_grad_accumulation=True)
compare_fused = functools.partial(compare, fuse_grad_accumulation=True)


def computed_with(param):
    """The weights that the model computes with, in their own dtype."""
    return param.detach().to(sharded_param_of(param).bucket.key.dtype, copy=True)
