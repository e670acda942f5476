import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torchmetrics
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.init import orthogonal_

from lightning_shard.meta_init.materializer import Materializer, recording, set_source
from lightning_shard.values import StoredValue, read_box
from tests import ranks
from tests.meta_init.models import FAMILIES, recorded, refusal, tensors, values


def assert_like_eager(found, build):
    """Elements that no seed changes are equal; the others agree in mean and spread, to five standard errors."""
    torch.manual_seed(1)
    first = tensors(build())
    second = tensors(build())
    assert found.keys() == first.keys()
    for name, value in found.items():
        expected = first[name].detach()
        assert (value.dtype, value.shape, value.device.type) == (expected.dtype, expected.shape, "cpu"), name
        fixed = expected == second[name]
        assert torch.equal(value[fixed], expected[fixed]), name
        ours, theirs = value[~fixed].double(), expected[~fixed].double()
        if ours.numel() > 1:
            error = 5 * theirs.std() * (2 / ours.numel()) ** 0.5
            assert abs(ours.mean() - theirs.mean()) < error, name
            assert abs(ours.std() - theirs.std()) < error, name


class Handmade(nn.Module):
    """Every way of setting a value that needs no random numbers."""

    def __init__(self):
        super().__init__()
        self.bare = nn.Parameter(torch.full((3, 4), 0.5))
        self.listed = nn.Parameter(torch.tensor([[1.0, 2.0], [3.0, 4.0]]).t())
        self.scalar = nn.Parameter(torch.tensor(1 / 0.07).log())
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.register_buffer("inv_freq", 1 / 10000 ** (torch.arange(0, 8, 2).float() / 8), persistent=False)
        self.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril())
        self.register_buffer("meant_nan", torch.empty(2))
        self.meant_nan[0], self.meant_nan[1] = float("nan"), 1.0
        self.register_buffer("positions", (torch.arange(9) % 3 == 0).nonzero())
        self.register_buffer("turns", torch.polar(torch.ones(3), torch.arange(3.0)).conj())
        self.layer = nn.Linear(4, 4)
        nn.init.eye_(self.layer.weight)
        self.layer.bias.data = torch.linspace(0, 1, 4)
        self.earlier = copy.deepcopy(self.layer)
        self.layer.weight.data[1:3].mul_(3).add_(self.bare[:2].detach())
        self.layer.weight.data[[0, 3], 1] = 7.0
        self.layer.bias.data.copy_(self.layer.bias.new_tensor([4, 3, 2, 1]))
        self.halves = nn.Parameter(torch.empty(2, 3))
        for row, half in enumerate(self.halves.data):
            half.fill_(row + torch.linspace(0, 1, 5)[1].item())
        self.dirac = nn.Conv1d(2, 2, 3, bias=False)
        nn.init.dirac_(self.dirac.weight)
        self.narrow = copy.deepcopy(self.layer).to(torch.bfloat16)
        self.from_host = nn.Parameter(torch.arange(3.0, device="cpu").to(self.bare.device))
        self.assigned = nn.Parameter(torch.empty(2))
        self.assigned.data = torch.ones(2, device="cpu")
        self.rates = torch.linspace(0, 1, 3).tolist()
        self.plain = torch.arange(3) * 2
        self.nested = {"tables": [torch.ones(2), (self.plain, 5)]}


def test_deterministic_initialisation_equals_eager_construction():
    model, eager = recorded(Handmade), Handmade()
    torch.testing.assert_close(values(model), tensors(eager), rtol=0, atol=0, equal_nan=True)
    assert model.rates == eager.rates


def test_buffers_and_attributes_become_real_and_stay_shared():
    model = recorded(lambda: nn.ModuleList([Handmade(), torchmetrics.MeanMetric()]))
    Materializer(model).materialize_buffers()
    built, eager = model[0], Handmade()
    torch.testing.assert_close(dict(built.named_buffers()), dict(eager.named_buffers()), equal_nan=True)
    torch.testing.assert_close(built.nested, eager.nested)
    assert built.nested["tables"][1][0] is built.plain
    assert "inv_freq" not in built.state_dict()
    assert built.bare.is_meta
    assert model[1].to("cpu")(torch.tensor([1.0, 3.0])) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_recorded_models_are_initialised_like_eager_ones(family):
    assert_like_eager(values(recorded(FAMILIES[family])), FAMILIES[family])


def test_an_unrecorded_model_that_is_loaded_gets_its_other_buffers_from_its_initialisers():
    eager = FAMILIES["llama"]()
    with torch.device("meta"):
        model = FAMILIES["llama"]()
    for name, parameter in model.named_parameters():
        set_source(parameter, eager.get_parameter(name).detach())
    with pytest.warns(UserWarning, match="buffers .* outside `configure_model`"):
        torch.testing.assert_close(values(model), tensors(eager), rtol=0, atol=0)


def test_initialisers_that_skip_meta_tensors_are_replayed():
    def build():
        model = nn.ModuleList(nn.Linear(40, 40, bias=False) for _ in range(3))
        nn.init.trunc_normal_(model[0].weight, mean=5.0, a=4.5, b=6.0)
        orthogonal_(model[1].weight, gain=2)
        nn.init.sparse_(model[2].weight.data, sparsity=0.25)
        return model

    truncated, orthogonal, sparse = values(recorded(build)).values()
    assert 4.5 <= truncated.min() < 4.6 and 5.9 < truncated.max() <= 6
    torch.testing.assert_close(orthogonal @ orthogonal.T, 4 * torch.eye(40))
    assert (sparse == 0).sum(0).tolist() == [10] * 40


def test_edits_after_a_transformers_model_is_built_are_kept():
    def build():
        model = FAMILIES["llama"]()
        model.model.layers[0].mlp.down_proj.weight.data.zero_()
        return model

    assert_like_eager(values(recorded(build)), build)


def test_default_dtype_at_construction_is_replayed():
    def build():
        torch.set_default_dtype(torch.float64)
        try:
            return nn.ParameterList([torch.ones(2) / 3])
        finally:
            torch.set_default_dtype(torch.float32)

    assert values(recorded(build))["0"].tolist() == [1 / 3] * 2


def test_from_pretrained_and_to_empty_are_unaffected(tmp_path):
    FAMILIES["llama"]().save_pretrained(tmp_path)

    def build():
        torch.manual_seed(0)
        loaded = transformers.LlamaForSequenceClassification.from_pretrained(tmp_path)
        with torch.device("meta"):
            emptied = FAMILIES["llama"]()
        emptied.to_empty(device="cpu").init_weights()
        return tensors(nn.ModuleList([loaded, emptied]))

    original = transformers.PreTrainedModel.init_weights
    with recording(), recording():
        found = build()
    assert transformers.PreTrainedModel.init_weights is original
    torch.testing.assert_close(found, build(), rtol=0, atol=0)


def test_lora_on_a_meta_model():
    import peft

    with recording():
        with torch.device("meta"):
            model = FAMILIES["llama"]()
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj"]))
    assert_like_eager(
        values(model),
        lambda: peft.get_peft_model(FAMILIES["llama"](), peft.LoraConfig(r=16, target_modules=["q_proj"])),
    )


def stored(tensor, reads):
    def read(corner, size):
        reads.append(size)
        return read_box(tensor, corner, size)

    return StoredValue(tensor.shape, tensor.dtype, read)


@pytest.mark.filterwarnings("error")
def test_sources_and_loaded_state_stay_on_disk_until_read():
    weight, bias, reads = torch.randn(3, 2).bfloat16(), torch.randn(3), []
    model = recorded(lambda: nn.Linear(2, 3))
    with recording():
        model.load_state_dict({"bias": stored(bias, reads)}, strict=False)
    set_source(model.weight, stored(weight, reads))
    found = values(model)
    assert reads == []
    assert torch.equal(found["bias"].whole(), bias)
    torch.testing.assert_close(found["weight"].read((1, 0), (1, 2)), weight[1:2].float())
    assert reads == [(3,), (1, 2)]
    with pytest.raises(ValueError, match=r"\(2,\) cannot fill .* \(3,\)"):
        set_source(model.bias, torch.ones(2))


def test_a_source_given_after_the_check_counts():
    model = recorded(lambda: nn.Linear(2, 2))
    materializer = Materializer(model)
    materializer.check()
    set_source(model.bias, torch.ones(2))
    assert materializer.value(model.bias).tolist() == [1, 1]


def test_an_edit_after_loading_applies_to_the_loaded_value():
    with recording():
        model = nn.Linear(2, 2, bias=False, device="meta")
        set_source(model.weight, stored(torch.ones(2, 2), []))
        model.weight.data[0].mul_(3)
    assert values(model)["weight"].tolist() == [[3, 3], [1, 1]]


def test_a_copy_keeps_the_value_that_its_source_had():
    source, later = torch.ones(100, 100), torch.ones(100, 100)
    with recording():
        model = nn.ParameterList([source.to("meta"), later.to("meta")])
        source.zero_()
    later.zero_()
    materializer = Materializer(model)
    assert materializer.value(model[0]).eq(1).all()
    with pytest.raises(RuntimeError, match=r"of 1 could not be replayed.*edited since"):
        materializer.value(model[1])


@pytest.mark.parametrize("ending", ["close", "delete"])
def test_history_is_freed(ending):
    source = torch.ones(100, 100)
    with recording():
        model = nn.Linear(100, 100, bias=False, device="meta")
        model.load_state_dict({"weight": source})
    alive = weakref.ref(source.untyped_storage())
    del source
    assert alive() is not None
    if ending == "close":
        Materializer(model).close()
    else:
        del model
    gc.collect()
    assert alive() is None


def test_every_unwritten_tensor_is_named():
    def build():
        model = nn.Sequential(nn.Linear(2, 2))
        model.never = nn.Parameter(torch.empty(3))
        model.partly = nn.Parameter(torch.empty(3))
        model.partly.data[:2] = 1
        model.derived = nn.Parameter(torch.empty(3) * 2)
        model.register_buffer("counts", torch.empty(3, dtype=torch.int64))
        model.counts[0] = 1
        return model

    message = refusal(recorded(build))
    assert "never, partly, derived, counts: its initialisation leaves elements unwritten" in message
    assert "0.weight" not in message
    assert "configure_model" in message


class Aliased(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        nn.init.eye_(self.layer.weight)
        self.layer.bias.data = memory = torch.zeros(3)
        self.register_buffer("scale", torch.ones(3))
        rows = self.layer.weight.data.unbind()
        self.aliases = lambda: (memory, rows)  # where no search of the module finds them


EDITS = {
    "data": lambda model: model.layer.bias.data.fill_(-4.6),
    "a view's data": lambda model: model.layer.weight[1].data.add_(2),
    "assigned data": lambda model: setattr(model.layer.bias, "data", torch.arange(3.0)),
    "a new parameter": lambda model: setattr(model.layer, "bias", nn.Parameter(model.scale * 3)),
    "nn.init": lambda model: nn.init.constant_(model.layer.weight, 0.5),
    "a buffer": lambda model: model.scale.mul_(7),
    "the state dict": lambda model: model.state_dict()["layer.bias"].data.copy_(torch.arange(3.0)),
    "load_state_dict": lambda model: model.load_state_dict({"scale": torch.arange(3.0)}, strict=False),
    "the tensor that was assigned": lambda model: model.aliases()[0].add_(5),
    "a row from the build": lambda model: model.aliases()[1][2].data.fill_(3),
    "a cast": lambda model: model.half(),
    "a copy": lambda model: setattr(model, "twin", copy.deepcopy(model.layer)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_the_recording_is_followed(edit):
    model, eager = recorded(Aliased), Aliased()
    for each in (model, eager):
        EDITS[edit](each)
    torch.testing.assert_close(values(model), tensors(eager), rtol=0, atol=0)
    assert {name: type(tensor) for name, tensor in tensors(model).items()} == {
        name: type(tensor) for name, tensor in tensors(eager).items()
    }


def test_random_edits_after_the_recording_and_between_recordings_are_followed():
    model = recorded(lambda: nn.Linear(30, 30))
    nn.init.trunc_normal_(model.weight, mean=5.0, a=4.5, b=6.0)
    alias = model.bias.data
    with recording():
        alias.uniform_(2, 3)
    alias.neg_()
    found = values(model)
    assert 4.5 <= found["weight"].min() < 4.6 and -3 <= found["bias"].min() < found["bias"].max() <= -2


def test_an_unrecorded_parameter_is_refused_until_all_of_it_is_written():
    model = nn.Linear(2, 2, device="meta")
    model.bias.data.fill_(-4.6)
    assert "weight, bias: it was built on the meta device where" in refusal(model)
    set_source(model.weight, torch.ones(2, 2))
    with recording():
        model.bias.data.fill_(-4.6)
    assert Materializer(model).value(model.weight).eq(1).all()  # a read does not end the recording of edits
    model.weight.data[0].mul_(3)
    torch.testing.assert_close(
        values(model), {"weight": torch.tensor([[3.0, 3], [1, 1]]), "bias": torch.full([2], -4.6)}
    )


def test_a_model_that_is_reset_in_a_recording_is_followed_from_then_on():
    model = nn.Linear(2, 2, device="meta")
    with recording():
        model.reset_parameters()
    model.bias.data.fill_(2)
    assert values(model)["bias"].tolist() == [2, 2]


def test_a_pickled_model_is_refused():
    assert "weight, scale" in refusal(pickle.loads(pickle.dumps(recorded(with_buffer))))


def with_buffer():
    model = nn.Linear(2, 2, bias=False)
    model.register_buffer("scale", torch.ones(2))
    return model


class LeavesItToReset(nn.Module):
    def __init__(self):
        super().__init__()
        self.known, self.real = nn.Linear(4, 4), nn.Linear(4, 4, device="cpu")
        nn.init.constant_(self.known.bias, 3.0)
        self.gain, self.shift = nn.Parameter(torch.empty(4)), nn.Parameter(torch.empty(4))

    def reset_parameters(self):
        self.gain.data = torch.arange(4.0)
        self.shift.data.copy_(self.known.bias)
        self.known.bias.data.zero_()
        self.real.weight.data.zero_()


def test_reset_parameters_fills_what_the_build_left_unwritten_and_nothing_else():
    model = recorded(LeavesItToReset)
    found = values(model)
    assert found["gain"].tolist() == [0, 1, 2, 3] and found["shift"].tolist() == [3] * 4
    assert found["known.bias"].tolist() == [3] * 4 and model.real.weight.all()


def with_assigned_resets():
    """As litgpt's pretraining has it."""
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64), nn.Linear(64, 64))
    model[0].reset_parameters = lambda: nn.init.normal_(model[0].weight, std=0.02)
    model[1].reset_parameters = partial(nn.init.normal_, model[1].weight, std=0.3)
    model[2].reset_parameters = lambda: (nn.init.normal_(model[2].weight, std=0.02), nn.init.zeros_(model[2].bias))
    return model


def test_a_reset_parameters_that_was_assigned_to_a_module_gives_its_weights():
    found = values(recorded(with_assigned_resets))
    assert [found[f"{layer}.weight"].std() for layer in range(3)] == pytest.approx([0.02, 0.3, 0.02], rel=0.1)
    assert not torch.equal(found["0.weight"], found["2.weight"])
    assert found["1.bias"].all() and not found["2.bias"].any()


def test_an_assigned_reset_parameters_undoes_neither_later_edits_nor_loaded_weights():
    model = recorded(with_assigned_resets)
    model[0].reset_parameters()
    model[0].weight.data.mul_(10)
    set_source(model[1].weight, torch.ones(64, 64))
    set_source(model[2].weight, torch.ones(64, 64))
    found = values(model.bfloat16())
    assert found["0.weight"].float().std() == pytest.approx(0.2, rel=0.1)
    assert found["1.weight"].eq(1).all() and found["2.weight"].eq(1).all()


class Gain(nn.Module):
    def __init__(self, start, calls_reset=False):
        super().__init__()
        self.gain = nn.Parameter(torch.full([4], start))
        if calls_reset:
            self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.gain)


def test_a_classs_reset_parameters_that_was_not_run_and_disagrees_with_the_build_is_refused():
    assert values(recorded(partial(Gain, 1.0)))["gain"].tolist() == [1] * 4
    assert "gain: its module's `reset_parameters`, which FSDP would call" in refusal(recorded(partial(Gain, 2.0)))
    model = recorded(partial(Gain, 2.0))
    model.reset_parameters = None
    assert values(model)["gain"].tolist() == [2] * 4


def test_what_a_build_does_after_reset_parameters_stands():
    def build():
        model = nn.Sequential(Gain(2.0, calls_reset=True), Gain(2.0, calls_reset=True))
        nn.init.constant_(model[0].gain, 3)
        model[1].gain = nn.Parameter(torch.full([4], 4.0))
        return nn.Sequential(copy.deepcopy(model[0]), model[1])

    assert [value.tolist() for value in values(recorded(build)).values()] == [[3] * 4, [4] * 4]


def tensor_parallel_values():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    styles = {"0": ColwiseParallel(), "1": RowwiseParallel()}

    def build():
        return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 4))

    def split_then_edit():
        model = parallelize_module(build(), mesh, styles)
        model[0].bias.data.fill_(2)
        nn.init.trunc_normal_(model[1].weight, mean=9.0, a=8.0, b=10.0)
        model[1].bias = nn.Parameter(distribute_tensor(torch.arange(4.0), mesh, [Shard(0)]))
        return model.double()

    def edit_one_part():
        model = parallelize_module(build(), mesh, styles)
        with torch.no_grad():
            model[0].weight.to_local().zero_()
        return model

    whole = values(recorded(build))
    torch.testing.assert_close(values(recorded(lambda: parallelize_module(build(), mesh, styles))), whole)

    edited = values(recorded(split_then_edit))
    assert torch.equal(edited["0.weight"], whole["0.weight"].double())
    assert edited["0.bias"].tolist() == [2] * 5
    assert edited["1.weight"].shape == (4, 5) and edited["1.weight"].min() >= 8
    assert edited["1.bias"].tolist() == [0, 1, 2, 3]
    assert "0.weight: one rank's part" in refusal(recorded(edit_one_part))

    with torch.device("meta"):
        model = build()
    for name, parameter in model.named_parameters():
        set_source(parameter, whole[name])
    torch.testing.assert_close(values(parallelize_module(model, mesh, styles)), whole)

    for model in (
        parallelize_module(recorded(build), mesh, styles),
        recorded(lambda: parallelize_module(build(), mesh, styles)),
    ):
        model[0].bias.data.fill_(2)
        model[1].weight.data.mul_(2)
        expected = {**whole, "0.bias": torch.full([5], 2.0), "1.weight": 2 * whole["1.weight"]}
        torch.testing.assert_close(values(model), expected)
        assert {type(parameter) for parameter in model.parameters()} == {DTensor}


def test_history_follows_parameters_into_dtensors():
    ranks.run(2, tensor_parallel_values)
