import copy

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import seed_everything
from torch import nn

from lightning_shard.meta_init.materializer import Materializer, recording
from tests import ranks
from tests.meta_init.models import recorded, tensors, values


def test_random_values_follow_the_seed_and_not_the_order_of_replay():
    def build():
        model = nn.ModuleList([nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)])
        return model.append(copy.deepcopy(model[0]))

    first, other_seed = values(recorded(build)), values(recorded(build, seed=1))
    model = recorded(build)
    materializer, state = Materializer(model), torch.get_rng_state()
    for name, tensor in reversed(tensors(model).items()):
        assert torch.equal(materializer.value(tensor), first[name])
        assert not torch.equal(other_seed[name], first[name])
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first["0.weight"], first["2.weight"])
    assert not torch.equal(first["0.weight"], first["1.weight"])


def test_seeding_again_and_own_generators_repeat_values():
    def build():
        drawn = []
        for _ in range(2):
            torch.manual_seed(5)
            generator = torch.Generator("cpu").manual_seed(6)
            drawn += [torch.randn(9), *(torch.empty(9).normal_(generator=generator) for _ in range(2))]
        return nn.ParameterList(drawn)

    drawn = [tuple(value.tolist()) for value in values(recorded(build)).values()]
    assert drawn[:3] == drawn[3:]
    assert len(set(drawn)) == 3


@pytest.mark.parametrize("drawn_before", [0, 1, 623, 624, 625])
def test_a_recording_that_leaves_no_meta_model_leaves_the_random_stream_alone(drawn_before):
    def stream(between):
        torch.manual_seed(3)
        torch.rand(drawn_before)
        between()
        return torch.rand(2000)

    def build():
        with recording(), torch.device("meta"):
            nn.Linear(4, 4).to_empty(device="cpu")

    assert torch.equal(stream(build), stream(lambda: None))


def layer():
    with recording(), torch.device("meta"):
        return nn.Linear(4, 4, bias=False)


def weights(model):
    return [tuple(value.flatten().tolist()) for value in values(model).values()]


def test_the_random_state_keeps_every_byte():
    torch.manual_seed(3)
    state = torch.get_rng_state()
    with recording():
        nn.Linear(4, 4, device="meta")
        torch.empty(3, device="meta").normal_(generator=torch.default_generator)
        assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(torch.get_rng_state(), state)


def test_real_tensors_beside_meta_ones_get_the_numbers_of_an_unrecorded_run():
    def build():
        torch.manual_seed(3)
        return [nn.Linear(4, 4, device=device).weight for device in ("cpu", "meta", "cpu", "meta", "cpu")][::2]

    with recording():
        found = build()
    torch.testing.assert_close(found, build(), rtol=0, atol=0)


@pytest.mark.parametrize(("seed_with", "seed"), [(torch.manual_seed, 7), (torch.manual_seed, -7), (seed_everything, 7)])
def test_models_built_in_turn_differ_until_the_seed_is_set_again(seed_with, seed, monkeypatch):
    monkeypatch.setattr("os.environ", {})  # seed_everything leaves its seed there.
    runs = []
    for _ in range(2):
        seed_with(seed)
        runs.append([weights(layer())[0] for _ in range(3)])
    assert runs[0] == runs[1] and len(set(runs[0])) == 3


def test_the_values_follow_the_stream():
    torch.manual_seed(7)
    at_the_start = weights(layer())
    torch.manual_seed(7)
    torch.rand(1)
    assert weights(layer()) != at_the_start


@pytest.mark.parametrize("inner_seed", [0, 1])
def test_seeding_inside_a_fork_repeats_what_it_would_in_an_ordinary_build(inner_seed):
    def build():
        drawn = [torch.randn(9), torch.randn(9)]
        with torch.random.fork_rng():
            torch.manual_seed(inner_seed)
            drawn.append(torch.randn(9))
        with torch.random.fork_rng():
            drawn.append(torch.randn(9))
        return nn.ParameterList([*drawn, torch.randn(9), torch.randn(9)])

    found = weights(recorded(build))
    torch.manual_seed(0)
    expected = [tuple(param.tolist()) for param in build()]
    assert list(map(found.index, found)) == list(map(expected.index, expected))


def test_another_seed_between_two_recordings_does_not_make_them_equal():
    torch.manual_seed(7)
    first = layer()
    with torch.random.fork_rng():
        torch.manual_seed(8)
    torch.cuda.manual_seed_all(7)
    assert weights(layer()) != weights(first)


def build_after_other_models():
    torch.manual_seed(7)
    for _ in range(dist.get_rank()):
        layer()
    torch.manual_seed(7)
    return weights(layer())


def test_ranks_agree_whatever_they_built_before_seeding():
    first, second = ranks.run(2, build_after_other_models)
    assert first == second
