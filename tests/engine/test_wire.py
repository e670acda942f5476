"""What the half wire costs in error and saves in bytes, and the way of a sum between nodes."""

import contextlib
import os
import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.nn.parallel import DistributedDataParallel

from lightning_shard import StepStatistics, describe, shard_optimizer
from lightning_shard.engine.comm import routes
from tests import ranks
from tests.engine.side_by_side import Ordinary, Sharded, compare, exactly, naming, on_ranks
from tests.marks import slow_except
from tests.training import STAGES, Net, loss_of, sgd, small
from tests.transports import on_nodes, transport

WIDTH = 64


def one_matrix():
    """No other layer adds to DDP's error, so the wire's share is largest here."""
    torch.manual_seed(0)
    return nn.Linear(7, 3 * WIDTH, bias=False)


def gradients(model, no_sync, micro_batches, half):
    """Of data whose gradients partly agree, as in training: rounding errors then cancel less than the terms do."""
    for index in range(micro_batches):
        generator = torch.Generator().manual_seed(1000 * index + dist.get_rank())
        x = torch.randn(16, 7, generator=generator)
        with no_sync() if index < micro_batches - 1 else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled=half):
                output = model(x).float()
            (output - x[:, :1] - torch.randn(output.shape, generator=generator)).square().mean().backward()
    return [param.grad.clone() for param in model.parameters()]


def error_over_ddps(nodes, micro_batches, cases):
    """The largest, over models, cases and tensors."""
    on_nodes(nodes)
    ratios = []
    for build in (one_matrix, lambda: Net(width=WIDTH, depth=1)):
        exact, rounded = (
            gradients(ddp := DistributedDataParallel(build()), ddp.no_sync, micro_batches, half)
            for half in (False, True)
        )
        for options in cases:
            model = build()
            optimizer = shard_optimizer(model, sgd(model.parameters()), dtype="bf16", **options)
            assert "bfloat16" in {bucket.wire_dtype for bucket in describe(model).buckets}
            ours = gradients(model, optimizer.no_sync, micro_batches, half=True)
            for grad, ddps, wanted in zip(ours, rounded, exact, strict=True):
                ratios.append(float((grad - wanted).norm() / (ddps - wanted).norm()))
    return max(ratios)


@pytest.mark.parametrize(
    ("nodes", "micro_batches"),
    slow_except([([2], 4)], [([2], 1), ([2], 4), ([3], 16), ([4], 4), ([2, 2], 4), ([8], 4), ([4, 4], 4)]),
    ids=str,
)
def test_the_gradients_error_is_close_to_ddps(nodes, micro_batches):
    cases = [*map(small, STAGES), {"shard_size": 1}, *([{"shard_size": 2}] if sum(nodes) > 3 else [])]
    assert ranks.run(sum(nodes), error_over_ddps, nodes, micro_batches, cases, limit=300)[0] < 1.5


def fp16_step(gradient, micro_batches, uses=1, **options):
    """Each use of the weight, on each rank, gives all of its elements this gradient. Returns the step that it takes."""
    layer = nn.Linear(1, 4 * WIDTH, bias=False)
    nn.init.zeros_(layer.weight)
    run = Sharded(model=layer, make_optimizer=torch.optim.SGD, dtype="fp16", init_scale=1.0, **options)
    run.optimizer.param_groups[0]["lr"] = 1.0

    def loss(model, _):
        return sum(model(torch.ones(1, 1)).float().sum() for _ in range(uses)) * gradient

    for index in range(micro_batches):
        with run.no_sync() if index < micro_batches - 1 else contextlib.nullcontext():
            run.backward(0, loss)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped an optimizer step")
        run.optimizer.step()
    return run.optimizer.skipped_steps, run.optimizer.loss_scale, run.weights()["weight"].unique().neg().tolist()


@pytest.mark.parametrize("native", [False, True])
@on_ranks(4)
def test_no_partial_sum_overflows_in_fp16(native):
    on_nodes([2, 2])
    largest = torch.finfo(torch.float16).max
    with transport(native):
        for options in ({"stage": 1}, {"stage": 2}, {"stage": 2, "shard_size": 2}, {"stage": 1, "shard_size": 1}):
            with naming(options):
                assert fp16_step(largest, 4, **options) == (0, 1.0, [4 * largest])


@on_ranks(2)
def test_ranks_with_unequal_numbers_of_passes_agree_on_the_fp16_scale():
    assert fp16_step(2.0**15, 1 + 4 * dist.get_rank(), stage=1) == (0, 1.0, [3 * 2.0**15])


@on_ranks(2)
def test_an_overflow_on_the_wire_skips_the_step():
    """Under DDP these two uses overflow too, as autograd adds them in fp16."""
    gradient = 2.0**15 * dist.get_rank()
    for stage in STAGES:
        assert fp16_step(gradient, 1, uses=2, stage=stage) == (1, 0.5, [0.0])
    assert fp16_step(gradient, 1, uses=2, stage=2, reduce_dtype="fp32") == (0, 1.0, [2.0**15])


@on_ranks(2)
def test_an_assigned_gradient_is_not_rounded():
    for options in (*map(small, STAGES), {"stage": 2, "shard_size": 1}):
        run = Sharded(make_optimizer=torch.optim.SGD, dtype="bf16", **options)
        run.train(3)
        run.params[0].grad = torch.full(run.params[0].shape, 1 + 2.0**-20)
        run.optimizer.step()
        exactly(run.params[0].grad.clone(), torch.full(run.params[0].shape, 1 + 2.0**-20))


def bytes_per_parameter(nodes, micro_batches, **options):
    """What this rank sends in a steady step: within its node, and beyond. The norms add a few bytes."""
    on_nodes(nodes)
    layers = [nn.Linear(7, WIDTH, bias=False), *(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8))]
    layers[0].requires_grad_(False)
    model = nn.Sequential(*layers)
    run = Sharded(model=model, dtype="bf16", replicated_classes="0" if options["stage"] == 3 else (), **options)
    statistics = StepStatistics()
    for _ in range(2):
        statistics.read()
        for index in range(micro_batches):
            with run.no_sync() if index < micro_batches - 1 else contextlib.nullcontext():
                run.backward(index, lambda model, data: model(data[0]).float().square().mean())
        passes = statistics.read(prefix="")
        run.optimizer.step()
        run.optimizer.zero_grad()
    update = statistics.read(prefix="")
    return [
        [part[name] / (8 * WIDTH**2) for name in ("bytes_within_nodes", "bytes_between_nodes")]
        for part in (passes, update)
    ]


@pytest.mark.parametrize("micro_batches", [1, 4])
@on_ranks(2)
def test_bytes_per_parameter(micro_batches):
    def sent(**options):
        """For many ranks: of two, each keeps half."""
        return 2 * sum(map(sum, bytes_per_parameter([2], micro_batches, **options)))

    assert sent(stage=1) == pytest.approx(4, abs=0.02)
    assert sent(stage=2) == pytest.approx(2 * micro_batches + 2, abs=0.02)
    assert sent(stage=2, reduce_dtype="fp32") == pytest.approx(4 * micro_batches + 2, abs=0.02)
    assert 5 * micro_batches < sent(stage=3) <= 6 * micro_batches


@pytest.mark.parametrize("nodes", slow_except([[2, 1]], [[2, 1], [2, 2], [4, 4]]), ids=str)
def test_a_gradient_leaves_its_node_once(nodes):
    """In two bytes, unless its owner is on that node."""
    by_rank = ranks.run(sum(nodes), bytes_per_parameter, nodes, 1, stage=2, bucket_size=8 * WIDTH**2, limit=300)
    leaving = [between for (_, between), _ in by_rank]
    assert sum(leaving[: nodes[0]]) == pytest.approx(2 * nodes[1] / sum(nodes), abs=0.01)
    assert sum(leaving[nodes[0] :]) == pytest.approx(2 * nodes[0] / sum(nodes), abs=0.01)


@pytest.mark.parametrize("node_of", ["aaaa", "abcd", "aabb", "abab", "aaab", "abbccc", "aaabbbccc", "abcabb"])
def test_the_hops_bring_each_term_to_its_owner_once(node_of):
    group = range(len(node_of))
    plans = [routes.plan_hops(routes.split_by_node(group, node_of), rank) for rank in group]
    held = {(rank, shard): [rank] for rank in group for shard in group}
    left = Counter()
    for hops in zip(*plans, strict=True):
        sent = {}
        for rank, hop in enumerate(hops):
            assert hop.receivers == sorted(hop.receivers)
            for shard, receiver in zip(hop.sent, hop.receivers, strict=True):
                terms = held.pop((rank, shard))
                assert len(terms) <= hop.terms and hop.leaves_node == (node_of[rank] != node_of[hop.ranks[receiver]])
                sent.setdefault((rank, hop.ranks[receiver]), []).append((shard, terms))
                left[node_of[rank], shard] += hop.leaves_node
        for rank, hop in enumerate(hops):
            for sender in hop.senders:
                for kept, (shard, terms) in zip(hop.kept, sent.pop((hop.ranks[sender], rank)), strict=True):
                    assert kept == shard
                    held[rank, shard] += terms
        assert not sent
    assert {key: sorted(terms) for key, terms in held.items()} == {(rank, rank): list(group) for rank in group}
    assert set((+left).values()) <= {1}


def with_an_unused_layer(model, data):
    """A rank that has no gradient for the block must still take both hops."""
    return loss_of(model, data) if data[0][0, 0] > 0 else model.head(model.stem(data[0])).square().mean()


def train_across_nodes():
    """Under a launcher. Returns the bytes that have left this rank's node."""
    dist.init_process_group("gloo")
    statistics = StepStatistics()
    compare(lambda run: Ordinary.train(run, loss=with_an_unused_layer))
    compare(make_optimizer=torch.optim.Adafactor)  # whole tensors, so some shards are empty
    sent = statistics.read(prefix="")["bytes_between_nodes"]
    dist.barrier()
    return sent


def torchrun_agent(nodes, port):
    node = int(os.environ["RANK"])
    config = LaunchConfig(
        min_nodes=len(nodes),
        max_nodes=len(nodes),
        nproc_per_node=nodes[node],
        rdzv_backend="static",
        rdzv_endpoint=f"127.0.0.1:{port}",
        rdzv_configs={"rank": node},
        local_addr="127.0.0.1",
        run_id="test",
        max_restarts=0,
        start_method="fork",
    )
    return elastic_launch(config, train_across_nodes)()


@pytest.mark.parametrize("nodes", slow_except([[2, 1]], [[2, 1], [2, 2], [1, 3, 2]]), ids=str)
def test_several_launchers_give_the_weights_of_one_process(nodes):
    agents = ranks.run(len(nodes), torchrun_agent, nodes, ranks.free_port(), backend=None, limit=300)
    assert [len(sent) for sent in agents] == nodes
    assert all(sum(sent.values()) > 0 for sent in agents)
