"""Models come in as transformers' own loading gives them, and go out as the Hub has them."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

from lightning_shard import CheckpointError, from_pretrained, load_pretrained, record_init, save_pretrained
from tests.checkpoint.support import assert_same, listing
from tests.hub.families import FAMILIES, tensors_of, ties_of, weights_in, write

pytestmark = pytest.mark.filterwarnings("ignore:The config ties")


def assert_same_model(ours, theirs):
    assert type(ours) is type(theirs)
    assert_same(tensors_of(ours), tensors_of(theirs))
    assert ties_of(ours) == ties_of(theirs)
    assert not theirs.can_generate() or ours.generation_config == theirs.generation_config


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_comes_in_and_goes_out_unchanged(family, tmp_path):
    kind = write(family, hub := tmp_path / "hub")
    theirs, ours = kind.from_pretrained(hub), from_pretrained(kind, hub)
    assert all(param.is_meta for param in ours.parameters())
    assert_same_model(ours, theirs)
    assert not ours.training and ours.config == theirs.config
    assert [p.requires_grad for p in ours.parameters()] == [p.requires_grad for p in theirs.parameters()]

    for device in ("cpu", "meta"):
        with record_init(), torch.device(device):
            built = kind(kind.config_class.from_pretrained(hub))
            assert load_pretrained(built, hub) == []
        assert_same_model(built, theirs)

    save_pretrained(ours, out := tmp_path / "out")
    assert_same(weights_in(out), weights_in(hub))
    assert_same_model(kind.from_pretrained(out), theirs)


@pytest.mark.parametrize(
    ("family", "fragment"),
    [
        ("mixtral", ".experts.11.w1."),
        ("qwen3_moe", ".experts.3.up_proj."),
        ("vit", ".attention.attention.query."),
        ("flan_t5", "lm_head."),
    ],
)
def test_the_files_of_these_tests_do_differ_from_their_models(family, fragment, tmp_path):
    write(family, tmp_path)
    assert any(fragment in key for key in weights_in(tmp_path))


def rewritten(folder, change):
    weights = change(weights_in(folder))
    for file in folder.glob("model*"):
        file.unlink()
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "today", "old"),
    [("bert", "LayerNorm.weight", "LayerNorm.gamma"), ("wav2vec2", "parametrizations.weight.original0", "weight_g")],
)
def test_old_names_are_read(family, today, old, tmp_path):
    kind = write(family, tmp_path)
    theirs = kind.from_pretrained(tmp_path)
    rewritten(tmp_path, lambda weights: {key.replace(today, old): value for key, value in weights.items()})
    assert any(old in key for key in weights_in(tmp_path))
    load_pretrained(built := kind(theirs.config), tmp_path)
    assert_same_model(built, theirs)


def test_a_tied_weight_under_both_names_stays_tied_and_bin_files_are_read(tmp_path):
    theirs = write("llama", tmp_path).from_pretrained(tmp_path)
    for file in tmp_path.glob("model*"):
        file.unlink()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_model(from_pretrained(hf.AutoModelForCausalLM, tmp_path), theirs)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama", hf.AutoModelForSequenceClassification, {"num_labels": 3}),
        ("llama", hf.AutoModelForCausalLM, {"vocab_size": 40, "ignore_mismatched_sizes": True}),
        ("deepseek_v3", hf.AutoModelForCausalLM, {"dtype": torch.bfloat16}),
        ("vit", hf.AutoModel, {}),
    ],
)
def test_options_mean_what_they_mean_to_transformers(family, kind, options, tmp_path):
    write(family, tmp_path)
    torch.manual_seed(1)
    theirs = kind.from_pretrained(tmp_path, **options)
    torch.manual_seed(1)
    with torch.device("meta"):  # as under `init_module(empty_init=True)`
        ours = from_pretrained(kind, tmp_path, **options)
    assert_same_model(ours, theirs)


def test_what_cannot_be_read_exactly_is_refused(tmp_path):
    kind = write("mixtral", tmp_path)
    with pytest.raises(CheckpointError, match="device_map"):
        from_pretrained(kind, tmp_path, device_map="cpu")
    with pytest.raises(CheckpointError, match="is quantised"):
        from_pretrained(kind, tmp_path, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True))
    whole, built = weights_in(tmp_path), kind.from_pretrained(tmp_path)
    assert not any(param.is_meta for param in built.parameters())  # transformers has its own loading back
    for change, message in (
        (lambda key, value: None if ".experts.3.w1." in key else value, "cannot make .*gate_up_proj"),
        (lambda key, value: value.to(torch.int8) if ".experts.3.w1." in key else value, "of another kind"),
    ):
        changed = {key: new for key, value in whole.items() if (new := change(key, value)) is not None}
        rewritten(tmp_path, lambda _, changed=changed: changed)
        with pytest.raises(CheckpointError, match=message):
            from_pretrained(kind, tmp_path)
        with pytest.raises(CheckpointError, match=message):
            load_pretrained(built, tmp_path, strict=False)


def test_a_half_folder_keeps_what_the_model_keeps_in_fp32(tmp_path):
    kind = write("deepseek_v3", hub := tmp_path / "hub")
    save_pretrained(kind.from_pretrained(hub), out := tmp_path / "out", dtype="bf16")
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert {value.dtype for value in weights_in(out).values()} == {torch.bfloat16, torch.float32}
    assert_same_model(kind.from_pretrained(out), kind.from_pretrained(hub, dtype=torch.bfloat16))


def test_saving_replaces_the_weights_at_once_and_spares_other_files(tmp_path):
    model = write("llama", tmp_path).from_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    for size in (3000, 3000, 10**6, 3000):
        before = {file.name for file in tmp_path.glob("model-*")}
        model.model.norm.weight.data += 1
        save_pretrained(model, tmp_path, max_file_bytes=size)
        assert not before & set(listing(tmp_path))  # No file of the old index was ever overwritten.
        assert (tmp_path / "model.safetensors").exists() != (tmp_path / "model.safetensors.index.json").exists()
        assert_same_model(type(model).from_pretrained(tmp_path), model)
    files = {name: (tmp_path / name).read_bytes() for name in listing(tmp_path)}
    model.model.norm.weight.data += 10**6
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight holds 1e\+06"):
        save_pretrained(model, tmp_path, dtype="fp16", max_file_bytes=1000)
    assert {name: (tmp_path / name).read_bytes() for name in listing(tmp_path)} == files and "tokenizer.json" in files


def test_senseless_arguments_are_refused(tmp_path):
    model = write("llama", tmp_path).from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="dtype must be"):
        save_pretrained(model, tmp_path, dtype="int8")
    with pytest.raises(ValueError, match="max_file_bytes must be"):
        save_pretrained(model, tmp_path, max_file_bytes="5GB")
    with pytest.raises(TypeError, match="has parameters outside"):
        save_pretrained(torch.nn.Sequential(model, torch.nn.Linear(2, 2)), tmp_path)
