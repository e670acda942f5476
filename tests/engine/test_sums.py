"""How gradients are summed: in which dtype, what travels, and how often the device is read."""

import contextlib
import itertools
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_shard import DistributedFusedLamb
from lightning_shard.engine.comm import collectives
from lightning_shard.engine.engine import engine_of
from tests import ranks
from tests.engine.side_by_side import Sharded, exactly, naming, on_ranks, small_net
from tests.kernels.paths import taking
from tests.training import FP32, STAGES, adamw, batch, loss_of, sgd
from tests.transports import NATIVE_REDUCTIONS, spying, transport


def one_layer():
    layer = nn.Linear(1, 1)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    return layer


def summed(stage, terms, **options):
    """The mean over the ranks of a gradient that is given term by term, as the weight and the bias receive it."""
    run = Sharded(stage, one_layer(), lambda params: torch.optim.SGD(params, lr=1), dtype="bf16", **options)
    for index, term in enumerate(terms):
        with run.no_sync() if index < len(terms) - 1 else contextlib.nullcontext():
            run.backward(0, lambda model, data, term=term: model(torch.ones(1, 1)).float().sum() * term)
    run.optimizer.step()
    return [-value.item() for value in run.weights().values()]


@pytest.mark.slow
@on_ranks(2)
def test_small_terms_are_not_lost_over_micro_batches():
    size = 1 + 2 * dist.get_rank()  # 2 on average
    for stage in STAGES:
        assert summed(stage, [size, *[size * 2**-9] * 256]) == [2 * 1.5, 2 * 1.5]
        unfused = summed(stage, [size, *[size * 2**-9] * 8], fuse_grad_accumulation=False, reduce_dtype="bf16")
        assert unfused == [2 + 2**-5] * 2


@on_ranks(2)
def test_without_master_grad_they_are():
    for stage in STAGES:
        assert summed(stage, [1, *[2**-9] * 8], master_grad=False) == [1, 1 + 2**-6]  # a bias stays fp32


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
@on_ranks(4)
def test_small_terms_are_not_lost_over_ranks(native):
    with transport(native):
        for stage in STAGES:
            for options in ({}, {"reduce_dtype": "bf16"}, {"shard_size": 2, "reduce_dtype": "fp32"}):
                assert summed(stage, [2**-9 if dist.get_rank() else 1], **options) == [(1 + 3 * 2**-9) / 4] * 2
            # What travels between replicas is a shard group's sum. These two are exact in bf16, and their sum is not.
            terms = [[0.5], [0.5], [2**-9], [2**-10]][dist.get_rank()]
            assert summed(stage, terms, reduce_dtype="bf16", shard_size=2) == [(1 + 3 * 2**-10) / 4] * 2
            # In bf16 each of these small terms would be lost.
            terms = [[1], [3 * 2**-10], [3 * 2**-10], [2**-9]][dist.get_rank()]
            assert summed(stage, terms, reduce_dtype="bf16", shard_size=1) == [(1 + 2**-7) / 4] * 2


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
@on_ranks(4)
def test_replicas_use_the_half_wire_and_get_the_same_bits(native):
    carriers = ["send", "all_reduce", "all_gather_single", "all_gather_into_tensor", *NATIVE_REDUCTIONS]
    with transport(native):
        for shard_size in (1, 2):
            exact, run = (Sharded(2, shard_size=shard_size, reduce_dtype=wire) for wire in ("fp32", "bf16"))
            sent = []
            with spying(carriers, lambda tensor, *_, sent=sent: sent.append((tensor.dtype, tensor.dim()))):
                run.train(2)
            assert (torch.float32, 1) not in sent and (torch.bfloat16, 1) in sent  # norms and flags are not 1-D
            exact.train(2)
            assert_close(run.weights(), exact.weights(), rtol=0, atol=2**-8)
            everyone = [None] * 4
            dist.all_gather_object(everyone, run.model.state_dict())
            exactly(everyone[0], run.model.state_dict())


@on_ranks(2)
def test_the_half_wire_does_not_round_the_sum_of_earlier_micro_batches():
    run = Sharded(2, one_layer(), lambda params: torch.optim.SGD(params, lr=1), shard_size=1, reduce_dtype="bf16")
    for term in (1, *[2**-10] * 4):
        run.backward(0, lambda model, data, term=term: model(torch.ones(1, 1)).sum() * term)
    run.optimizer.step()
    assert run.weights()["bias"].item() == -(1 + 2**-8)


def operations_of_a_bucket(shard_size):
    run = Sharded(2, nn.Linear(7, 3), shard_size=shard_size, reduce_dtype="bf16")
    native = mock.patch.object(collectives, "uses_native_collectives", lambda device: True)
    with native, mock.patch.object(collectives, "accumulate", wraps=collectives.accumulate) as add:
        run.backward(0)
    return add.call_count


def test_additions_for_a_bucket_do_not_grow_with_the_ranks():
    for shard_size in (None, 1):
        on_two, on_four = (ranks.run(world, operations_of_a_bucket, shard_size)[0] for world in (2, 4))
        assert 0 < on_four <= on_two


@pytest.mark.parametrize("native", [False, True])
@on_ranks(2)
def test_the_dtype_on_the_wire(native):
    cases = [({}, torch.bfloat16), ({"reduce_dtype": "fp32"}, torch.float32), ({"master_grad": False}, torch.bfloat16)]
    cases += [({"dtype": "fp16", "init_scale": 8.0}, torch.float16), ({"level": "O1"}, torch.float32)]
    cases += [({"keep_fp32": nn.Linear}, torch.float32), ({"dtype": "fp32", "reduce_dtype": "bf16"}, torch.bfloat16)]
    with transport(native):
        for (options, wire), stage in itertools.product(cases, STAGES):
            torch.manual_seed(0)
            layers = nn.Linear(7, 60, bias=False), nn.Linear(60, 3, bias=False)
            run = Sharded(stage, nn.Sequential(*layers), **{"dtype": "bf16", **options})
            sent = set()
            with spying(["send", *NATIVE_REDUCTIONS], lambda tensor, *_, sent=sent: sent.add(tensor.dtype)):
                run.backward(0)
            assert sent - {torch.uint8} == {wire}, (stage, options)  # weights travel as bytes


@on_ranks(2)
def test_stage_1_reduces_once_a_step_and_the_others_in_each_backward_pass():
    for stage in STAGES:
        run = Sharded(stage)
        with mock.patch.object(collectives, "reduce_scatter", wraps=collectives.reduce_scatter) as reduce:
            with run.no_sync():
                run.backward(0)
            early = reduce.call_count
            run.backward(1)
            run.optimizer.step()
        buckets = len(engine_of(run.model).weights.buckets)
        assert (early, reduce.call_count) == ((0, buckets) if stage == 1 else (buckets, 2 * buckets))


class DeviceReads(TorchDispatchMode):
    """On the CPU, a tensor counts as the device's if it was computed from a batch, a weight or a gradient."""

    READS = ("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "allclose", "masked_select")

    def __init__(self):
        super().__init__()
        self.reads, self._on_device = [], weakref.WeakSet()

    def add(self, values):
        self._on_device.update(value.untyped_storage() for value in tree_leaves(values) if type(value) is torch.Tensor)

    def holds(self, values):
        tensors = [value for value in tree_leaves(values) if type(value) in (torch.Tensor, nn.Parameter)]
        return any(tensor.untyped_storage() in self._on_device for tensor in tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # so that what `.grad` does in turn is seen
        result = func(*args, **(kwargs or {}))
        if self.holds((args, kwargs)):
            self.add(args[0] if result is None else result)  # the `_foreach_` ops that write return nothing
            if func.overloadpacket.__name__ in self.READS:
                self.reads.append(str(func))
        return result

    @contextlib.contextmanager
    def counting(self):
        """Yields the list of reads. `tolist` goes round the dispatcher."""
        self.reads, tolist = [], torch.Tensor.tolist

        def counted(tensor):
            self.reads += ["tolist"] * self.holds(tensor)
            return tolist(tensor)

        with self, mock.patch.object(torch.Tensor, "tolist", counted):
            yield self.reads


@pytest.mark.parametrize(
    ("make_optimizer", "options"),
    [(adamw, {"dtype": "fp16", "init_scale": 8.0}), (sgd, {"dtype": "bf16"}), (DistributedFusedLamb, {})],
)
@on_ranks(2)
def test_the_device_is_read_once_a_step(make_optimizer, options):
    for stage in STAGES:
        with taking("unread"), naming(f"stage {stage}"):
            run, watch = Sharded(stage, small_net(), make_optimizer, **options), DeviceReads()
            watch.add([[b.weights, b.weight_shard, b.master] for b in engine_of(run.model).weights.buckets])
            for index in range(2):
                with watch.counting() as reads:
                    with run.no_sync():
                        run.backward(index, lambda model, data, watch=watch: watch.add(data) or loss_of(model, data))
                    run.backward(index)
                    clip_grad_value_(run.params, 0.1)
                    norm = clip_grad_norm_(run.params, 0.1)
                assert reads == []
                with watch.counting() as reads:
                    run.optimizer.step()
                    run.optimizer.zero_grad()
                assert len(reads) == 1, reads
                assert watch.holds(norm)


@on_ranks(2)
def test_fp32_equals_ddp_with_and_without_overlap():
    model = small_net()
    ddp, optimizer = DistributedDataParallel(model), sgd(model.parameters())
    for index in range(5):
        optimizer.zero_grad()
        loss_of(ddp, batch(dist.get_rank(), index)).backward()
        optimizer.step()
    for stage in STAGES:
        for overlap in (True, False):
            run = Sharded(stage, overlap=overlap)
            run.train(5)
            assert_close(run.weights(), model.state_dict(), **FP32)


@on_ranks(2)
def test_stage_3_equals_stage_2():
    for options in ({}, {"dtype": "bf16"}, {"dtype": "fp16", "init_scale": 512.0}):
        second, third = (Sharded(stage, make_optimizer=adamw, **options) for stage in (2, 3))
        second.train(3), third.train(3)
        exactly(third.weights(), second.weights())
        assert not torch.equal(third.weights()["stem.weight"], small_net().stem.weight)


@on_ranks(2)
def test_accumulation_equals_one_large_batch():
    def in_parts(run, parts):
        for step in range(2):
            x, target = batch(dist.get_rank(), step, rows=20)
            for data in zip(x.chunk(parts), target.chunk(parts), strict=True):
                (loss_of(run.model, data) / parts).backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run.weights()

    for stage in STAGES:
        assert_close(in_parts(Sharded(stage), 5), in_parts(Sharded(stage), 1), rtol=1e-5, atol=1e-7)
