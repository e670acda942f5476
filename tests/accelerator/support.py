"""Training on the simulated device, and the same in one process with plain torch."""

import contextlib
import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from lightning_shard import full_state_dict, shard_optimizer
from tests import training
from tests.training import Block, Net, batch, sgd, small

# Three steps in fp32, whose sums run in another order. A missing or doubled gradient moves a weight by 1e-3.
FP32 = {"rtol": 1e-5, "atol": 1e-6}
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
STEPS = 3
MICRO_BATCHES = 2
CLIP = 0.5


@functools.cache
def side_stream():
    return torch.Stream("cuda")


@contextlib.contextmanager
def aside(*inputs):
    """As torch's manual has it. The caller must wait for the stream before it uses the results."""
    side_stream().wait_stream(torch.accelerator.current_stream())
    for tensor in inputs:
        tensor.record_stream(side_stream())
    with side_stream():
        yield


class TwoTowers(Block):
    def forward(self, x):
        hidden = self.norm(x)
        with aside(hidden):
            first = self.down(self.up(hidden).tanh())
        second = self.down(self.up(hidden).sin())
        torch.accelerator.current_stream().wait_stream(side_stream())
        first.record_stream(torch.accelerator.current_stream())
        return x + first + second


def net_with_two_streams():
    net = Net(depth=0)
    net.blocks.extend(TwoTowers() for _ in range(3))
    return net


def loss_of(model, rank, index, half=None):
    with torch.autocast("cuda", half, enabled=half is not None):
        return training.loss_of(model, [tensor.cuda() for tensor in batch(rank, index)])


def micro_batches_of(step):
    return range(step * MICRO_BATCHES, (step + 1) * MICRO_BATCHES)


def train(stage, make_model=Net, make_optimizer=sgd, **options):
    """Returns the weights. At stage 3 each block is a unit of several buckets."""
    model = make_model()
    optimizer = shard_optimizer(model, make_optimizer(model.parameters()), **small(stage), **options)
    half = HALVES.get(options.get("dtype"))
    for step in range(STEPS):
        for index in micro_batches_of(step):
            with optimizer.no_sync() if index == micro_batches_of(step)[0] else contextlib.nullcontext():
                optimizer.scale(loss_of(model, dist.get_rank(), index, half) / MICRO_BATCHES).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return full_state_dict(model)


def reference(make_model=Net, make_optimizer=sgd, half=None):
    """All ranks' batches in turn. With `half`, a rounded copy computes, and its gradients are summed in fp32."""
    masters = make_model().cuda()
    model = copy.deepcopy(masters)
    for module in model.modules():
        if half is not None and not isinstance(module, nn.LayerNorm):
            for param in module.parameters(recurse=False):
                param.data = param.data.to(half)
    optimizer = make_optimizer(masters.parameters())
    world = dist.get_world_size()
    for step in range(STEPS):
        model.load_state_dict(masters.state_dict())
        for master in masters.parameters():
            master.grad = torch.zeros_like(master)
        for index in micro_batches_of(step):
            for rank in range(world):
                grads = torch.autograd.grad(loss_of(model, rank, index, half), list(model.parameters()))
                for master, grad in zip(masters.parameters(), grads, strict=True):
                    master.grad += grad.float() / (world * MICRO_BATCHES)
        nn.utils.clip_grad_norm_(masters.parameters(), CLIP)
        optimizer.step()
    return masters.cpu().state_dict()


def assert_equal_weights(weights, expected):
    assert_close(dict(weights), dict(expected), check_device=False, **FP32)


def assert_similar_update(weights, expected, untrained, share):
    """For runs that round differently: they may differ by this share of how far training has moved the weights."""

    def flat(state):
        return torch.cat([state[name].cpu().flatten() for name in expected])

    moved = (flat(expected) - flat(untrained.state_dict())).norm()
    difference = float((flat(weights) - flat(expected)).norm() / moved)
    assert difference < share, f"the weights differ by {difference:.1e} of the update"
