"""A quantised base at stage 3 gives the results of an ordinary model, and each rank holds only its share of it."""

import copy
import gc
import io

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from benchmarks.compare.memory import malloc_bytes
from lightning_shard import describe, full_state_dict, gathered
from lightning_shard.engine.engine import engine_of
from tests.engine.side_by_side import Ordinary, Sharded, exactly, naming, on_ranks
from tests.marks import slow_except
from tests.quantised.models import KINDS, MAIN_KINDS, Block, Net, flat
from tests.training import FP32, batch, loss_of, sgd


def trained(model, steps=2):
    run = Ordinary(model, sgd(model.parameters()))
    run.train(steps)
    return flat(run.weights())


@pytest.mark.slow
@pytest.mark.parametrize("kind", slow_except(MAIN_KINDS, KINDS))
@on_ranks(2)
def test_training_starts_from_rank_0s_base_and_equals_one_process(kind):
    expected = trained(Net(kind))
    for stage, options in [(2, {}), (3, {}), (3, {"activation_checkpointing": [Block]})]:
        with naming(f"stage {stage} {options}"):
            run = Sharded(stage, Net(kind, seed=dist.get_rank(), moved=stage == 2), **options)
            assert ("blocks.0.first.base.weight" in describe(run.model).whole) == (stage == 2)
            run.train(2)
            assert_close(flat(run.weights()), expected, **FP32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*MAIN_KINDS, "torchao nf4"])
@on_ranks(2)
def test_under_autocast_a_sharded_base_computes_what_a_whole_one_does(kind):
    whole, sharded = (Sharded(stage, Net(kind), dtype="bf16") for stage in (2, 3))
    whole.train(2), sharded.train(2)
    exactly(flat(sharded.weights()), flat(whole.weights()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", slow_except(["nf4", "torchao int8"], ["nf4", "int8", "torchao int8", "torchao int4 groups", "torchao nf4"])
)
@on_ranks(2)
def test_a_rank_holds_its_share_of_the_base_in_forward_and_backward_too(kind):
    depth = 12

    def live_bytes(stage):
        """After set-up, at the loss, and halfway through backward."""
        gc.collect()
        before, seen = malloc_bytes(), []
        run = Sharded(stage, Net(kind, width=256, depth=depth), bucket_size=None)

        def note(*_):
            seen.append(malloc_bytes() - before)

        def watch(module, args, output):
            output.register_hook(note)

        note()
        run.model.blocks[depth // 2].register_forward_hook(watch)
        loss = loss_of(run.model, batch(dist.get_rank(), 0, rows=1))
        note()
        loss.backward()
        return seen

    base = sum(each.nbytes for key, each in flat(Net(kind, width=256, depth=1).state_dict()).items() if "base" in key)
    Sharded(3, Net(kind, depth=1)).train(1)  # what a first call allocates is not the model's
    whole, sharded = live_bytes(2), live_bytes(3)
    for held in sharded:  # half of the base is saved, but for the two blocks that may be gathered
        assert held <= whole[0] - (depth / 2 - 2) * base + 2**19


class Recomputed(nn.Module):
    def __init__(self, inner, reentrant):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nf4 twice", "torchao int8"])
@on_ranks(2)
def test_the_users_own_checkpointing_and_compiling(kind):
    def build():
        model = Net(kind)
        for block, reentrant in zip(model.blocks, (True, False), strict=True):
            block.first = Recomputed(block.first, reentrant)
        return model

    def plain_graphs(graph, inputs):
        assert all(type(each) in (torch.Tensor, nn.Parameter, torch.SymInt) or each.requires_grad for each in inputs)
        return graph

    run = Sharded(3, build())
    run.train(2)
    assert_close(flat(run.weights()), trained(build()), **FP32)
    run = Sharded(3, Net(kind, depth=1))
    run.model.compile(backend=plain_graphs)
    run.train(2)
    torch.compiler.reset()
    assert_close(flat(run.weights()), trained(Net(kind, depth=1)), **FP32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*MAIN_KINDS, "torchao nf4"])
@on_ranks(2)
def test_every_way_to_read_a_sharded_weight_gives_its_values(kind):
    ordinary, x = Net(kind), batch(0, 0)[0]
    expected, output = flat(ordinary.state_dict()), ordinary(x)
    run = Sharded(3, Net(kind))
    model, early = run.model, run.model.state_dict()
    model(x).sum().backward()  # its units have now been gathered and freed
    model.to("cpu")
    exactly(flat(early), expected)
    exactly(flat(copy.deepcopy(model).state_dict()), expected)
    exactly(copy.deepcopy(model)(x), output)
    with gathered(model):
        if dist.get_rank() == 0:
            exactly(model(x), output)
    if dist.get_rank() == 1:  # alone
        torch.save(model.state_dict(), stream := io.BytesIO())
        exactly(flat(torch.load(io.BytesIO(stream.getvalue()))), expected)
        if not kind.startswith("torchao"):
            exactly(flat(load(save(model.state_dict()))), expected)
            exactly(model.blocks[1].first.base.weight.numpy(), ordinary.blocks[1].first.base.weight.numpy())
    exactly(flat(full_state_dict(model)), expected)

    # In eval mode bitsandbytes would repack its weights on some CPUs, and compute in bf16.
    for layer in ordinary.modules():
        layer.support_avx512bf16_for_cpu = False
    with torch.inference_mode():
        exactly(model.eval()(x), ordinary.eval()(x))
    engine_of(model).unwrap(torch.device("cpu"))
    exactly(flat(early), expected)
    exactly(model.train()(x), output)


@pytest.mark.parametrize("kind", MAIN_KINDS)
@on_ranks(2)
def test_load_state_dict_replaces_codes_and_scales(kind):
    other, x = Net(kind, seed=1), batch(0, 0)[0]
    for stage in (2, 3):
        run = Sharded(stage, Net(kind))
        run.train(1)
        run.model.load_state_dict(other.state_dict())
        exactly(run.model(x), other(x))
        exactly(flat(run.weights()), flat(other.state_dict()))


@on_ranks(2)
def test_an_evaluation_does_not_change_the_training_that_follows():
    for stage in (2, 3):
        run = Sharded(stage, Net("nf4 twice"))
        with torch.no_grad():
            run.model.eval()(batch(0, 0)[0])
        run.model.train()
        run.train(2)
        assert_close(flat(run.weights()), trained(Net("nf4 twice")), **FP32)


@on_ranks(2)
def test_codes_can_be_edited_and_swapped_by_hand():
    def script(model):
        x, weight = batch(0, 0)[0], model.blocks[0].first.base.weight
        kept, weight.data = weight.data, torch.full_like(weight.data, 3)
        swapped = model(x)
        weight.data = kept
        restored = model(x)
        del kept
        weight[:100] = 7
        weight.quant_state.absmax.mul_(2)
        return swapped, restored, model(x), model(x)

    exactly(script(Sharded(3, Net("nf4")).model), script(Net("nf4")))


@on_ranks(2)
def test_an_edit_between_forward_and_backward_is_refused_where_backward_dequantises_again():
    model = Sharded(3, Net("torchao int8")).model
    loss = loss_of(model, batch(0, 0))
    model.blocks[1].first.base.weight.qdata.zero_()
    with pytest.raises(RuntimeError, match=r"first.base.weight.qdata has been modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_what_cannot_work_says_so():
    model = Sharded(3, Net("nf4")).model
    weight = model.blocks[0].first.base.weight
    with pytest.raises(ValueError, match=r"saved with nested=True.*settings of the run that saved it"):
        model.load_state_dict(Net("nf4 twice").state_dict())
    with pytest.raises(RuntimeError, match="shape, dtype and device cannot change"):
        weight.data = torch.zeros(3)
    with pytest.raises(RuntimeError, match="cannot reshape it"):
        weight.squeeze_()
    with pytest.raises(RuntimeError, match=r"no memory that `.data =` could point at"):
        torch.empty(0, dtype=torch.uint8).data = weight
    with torch.device("meta"):
        empty = Net("nf4", moved=False)
    with pytest.raises(ValueError, match=r"quantised weight on the meta device.*Load the quantised model on the host"):
        Sharded(3, empty)


class Scaled(torch.Tensor):
    """A subclass that does not name its inner tensors."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes, self.settings = codes, {"scale": scale}
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].settings["scale"])
        return func(*[a.codes * a.settings["scale"] if isinstance(a, cls) else a for a in args], **kwargs or {})


@on_ranks(2)
def test_a_subclass_that_cannot_be_sharded_starts_from_rank_0_and_is_reported():
    def build(seed):
        model = Net("nf4", seed)
        model.head.weight = nn.Parameter(Scaled(torch.randint(9, (3, 128), dtype=torch.int8), torch.rand(())), False)
        model.mask = nn.Parameter(torch.eye(4 + seed)[:4, :4].roll(seed, 0).to_sparse(), False)
        return model

    model, first = Sharded(3, build(dist.get_rank())).model, build(0)
    exactly(model(batch(0, 0)[0]), first(batch(0, 0)[0]))
    exactly(model.mask.to_dense(), torch.eye(4))
    description = describe(model)
    assert description.whole["head.weight"] == "a frozen Scaled, which cannot be sharded"
    assert description.whole_subclass_bytes == 3 * 128 + 4 + 4 * (2 * 8 + 4)
    assert "sharded: 4 Params4bit" in description.summary
    assert "in 1 Parameter, 1 Scaled (mask, head.weight)" in description.summary
