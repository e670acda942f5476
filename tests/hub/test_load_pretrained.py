import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2ForSequenceClassification, GPT2LMHeadModel, GPT2Model

from lightning_shard.checkpoint.errors import CheckpointError
from lightning_shard.hub.loading import load_pretrained
from lightning_shard.hub.safetensors_files import open_weights
from lightning_shard.meta_init.materializer import Materializer, recording
from lightning_shard.values import StoredValue, read_box
from tests.checkpoint.support import assert_same, truncate
from tests.hub.families import write


def gpt2(kind=GPT2LMHeadModel, **changes):
    sizes = {"n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 16, "n_positions": 8, **changes}
    return kind(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))


@pytest.fixture
def original(tmp_path):
    model = gpt2()
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    return model


def test_several_files_and_a_tied_head(original, tmp_path):
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = gpt2()
    assert load_pretrained(model, tmp_path) == []
    assert_same(model.state_dict(), original.state_dict())


def test_a_base_model_takes_its_part_of_a_model_with_a_head(original, tmp_path):
    model = gpt2(GPT2Model)
    load_pretrained(model, str(tmp_path))
    assert_same(model.state_dict(), original.transformer.state_dict())


@pytest.mark.filterwarnings("error")
def test_the_hubs_gpt2_layout_in_another_dtype(tmp_path):
    weights = gpt2(GPT2Model).bfloat16().state_dict()
    save_file({**weights, "h.0.attn.bias": torch.ones(1, 1, 8, 8)}, tmp_path / "model.safetensors")
    model = gpt2()
    load_pretrained(model, tmp_path)
    assert_same(dict(model.transformer.state_dict()), {key: value.float() for key, value in weights.items()})


def test_any_other_module_takes_the_weights_and_buffers_that_have_its_names(tmp_path):
    model = torch.nn.Linear(2, 2, bias=False)
    model.register_buffer("count", torch.tensor(0))
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    weights = {"weight": torch.randn(2, 2), "count": torch.tensor(5)}
    save_file({**weights, "cache": torch.ones(1)}, tmp_path / "plain.safetensors")
    load_pretrained(model, tmp_path / "plain.safetensors")
    assert_same([model.weight.data, model.count], list(weights.values()))
    assert model.cache == 0


def test_compiled_blocks_and_a_compiled_model_are_seen_through(original, tmp_path):
    model = gpt2()
    model.transformer.h[1] = torch.compile(model.transformer.h[1])
    load_pretrained(torch.compile(model), tmp_path)
    assert_same([param.data for param in model.parameters()], [param.data for param in original.parameters()])


def test_a_tie_that_the_files_contradict_is_refused_where_it_cannot_be_undone(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(2, 2), torch.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    save_file({"0.weight": torch.ones(2, 2), "1.weight": torch.eye(2)}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"1\.weight is tied to 0\.weight .* other values"):
        load_pretrained(model, tmp_path)


def test_no_advice_leaves_the_body_of_a_model_random(original, tmp_path):
    with pytest.raises(CheckpointError, match=r"lack transformer\.h\.2\.") as caught:
        load_pretrained(gpt2(n_layer=3), tmp_path)
    assert "strict" not in str(caught.value)


def test_files_that_are_replaced_before_they_are_read_are_noticed(original, tmp_path):
    stored = open_weights(tmp_path)
    for file in tmp_path.glob("*.safetensors"):
        save_file(load_file(file), tmp_path / "new", {"moves": "every value further back"})
        (tmp_path / "new").replace(file)
    with pytest.raises(CheckpointError, match="was replaced while it was in use"):
        stored["transformer.wte.weight"].whole()


def test_a_meta_model_only_learns_where_its_values_lie(original, tmp_path):
    with torch.device("meta"), recording():
        model = gpt2()
        load_pretrained(model, tmp_path)
    values = Materializer(model)
    for name, parameter in model.named_parameters():
        assert parameter.is_meta
        assert isinstance(values.value(parameter), StoredValue)
        assert_same(values.value(parameter), original.get_parameter(name).data)


def test_boxes_of_stored_weights(tmp_path):
    weights = {"matrix": torch.randn(5, 4), "empty": torch.zeros(0, 2), "scalar": torch.tensor(3)}
    save_file(weights, tmp_path / "model.safetensors")
    stored = open_weights(tmp_path)
    assert_same(stored, weights)
    for corner, size in (((1, 1), (3, 2)), ((4, 0), (1, 4)), ((5, 0), (0, 4))):
        assert_same(stored["matrix"].read(corner, size), read_box(weights["matrix"], corner, size))


def test_a_new_head_needs_strict_false(original, tmp_path):
    model = gpt2(GPT2ForSequenceClassification)
    head = model.score.weight.clone()
    with pytest.raises(CheckpointError, match=r"lack score\.weight.*strict=False"):
        load_pretrained(model, tmp_path)
    assert load_pretrained(model, tmp_path, strict=False) == ["score.weight"]
    assert torch.equal(model.score.weight, head)
    assert_same(model.transformer.state_dict(), original.transformer.state_dict())


def test_weights_without_a_place_are_reported(original, tmp_path):
    with pytest.warns(UserWarning, match=r"no place for transformer\.h\.1\."):
        load_pretrained(gpt2(n_layer=1), tmp_path)


def test_a_wrong_shape_changes_nothing(original, tmp_path):
    model = gpt2(n_positions=4)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(CheckpointError, match=r"transformer.wpe.weight is \[8, 8\] there and \[4, 8\] in the model"):
        load_pretrained(model, tmp_path)
    assert_same(dict(model.state_dict()), before)


def test_a_wrapper_that_matches_nothing_is_refused(original, tmp_path):
    with pytest.raises(CheckpointError, match="Pass the Hugging Face model itself"):
        load_pretrained(torch.nn.ModuleDict({"model": gpt2()}), tmp_path, strict=False)


def test_broken_folders_are_named(original, tmp_path):
    first, second = sorted(tmp_path.glob("*.safetensors"))[:2]
    index = tmp_path / "model.safetensors.index.json"
    key = next(iter(load_file(first)))
    homes = json.loads(index.read_text())["weight_map"]
    for damage, message in (
        (lambda: index.write_text(json.dumps({"weight_map": {**homes, key: second.name}})), f"places {key} in"),
        (lambda: truncate(second), f"{second.name} is truncated"),
        (second.unlink, f"{second.name} is missing"),
        (lambda: truncate(index), "index.json is not JSON"),
        (index.unlink, "holds neither model.safetensors"),
    ):
        damage()
        with pytest.raises((CheckpointError, FileNotFoundError), match=message):
            load_pretrained(gpt2(), tmp_path)
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        load_pretrained(gpt2(), "someone/some-model")


def test_a_broken_generation_config_changes_no_weight(tmp_path):
    kind = write("llama", tmp_path)
    (tmp_path / "generation_config.json").write_text("{,}")
    model = kind(kind.config_class.from_pretrained(tmp_path))
    before = model.lm_head.weight.detach().clone()
    with pytest.raises(OSError, match=r"generation_config\.json"):
        load_pretrained(model, tmp_path)
    assert torch.equal(model.lm_head.weight, before)
