import json
import sys

import pytest
import transformers

from lightning_shard.cli import main

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
SMALL = {**LLAMA_8B, "num_hidden_layers": 1}


def planned(capsys, *arguments):
    capsys.readouterr()
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_count_needs_no_transformers(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["plan", "7B", "--devices", "8", "--memory", "40GB"]) == 0
    text = capsys.readouterr().out
    assert 'Trainer(strategy="group_sharded_bf16_stage_2")' in text
    assert "112.0 GB" in text and "Activations are not counted" in text
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    assert main(["plan", str(tmp_path)]) == 1
    assert "pip install transformers" in capsys.readouterr().err


def test_options_reach_the_plan(capsys):
    options = "--devices 2 --memory 8GiB --host-memory 1GB --reserve 1GB --dtype FP32 --optimizer sgd"
    result = planned(capsys, "1B", *options.split())
    assert [result[key] for key in ("devices", "memory", "host_memory", "reserve")] == [2, 2**33, 10**9, 10**9]
    assert result["options"][0]["device_bytes"] == 8 * 10**9
    assert result["recommended"]["strategy"] == "GroupShardedStrategy(stage=2)"


def test_llama_8b(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    result = planned(capsys, tmp_path, "--devices", 8, "--memory", "32GB")
    assert result["parameters"] == 8_030_261_248
    assert result["options"][0]["device_bytes"] == pytest.approx(16 * 8_030_261_248)
    assert result["recommended"]["name"] == "stage 3"


@pytest.mark.parametrize(
    ("encoding", "changes"),
    [
        ("utf-8-sig", {}),
        ("utf-16", {"_name_or_path": "C:\\modèles"}),
        ("utf-8", {"model_type": None}),
        ("utf-8", {"architectures": None}),
        ("utf-8", {"architectures": ["LLaMAForCausalLM"], "_attn_implementation": "flash_attention_2"}),
    ],
)
def test_configs_as_people_save_them(capsys, tmp_path, encoding, changes):
    fields = {key: value for key, value in {**SMALL, **changes}.items() if value is not None}
    path = tmp_path / "my config.txt"
    path.write_bytes(json.dumps(fields, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    layer = 2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336 + 2 * 4096
    assert planned(capsys, path)["parameters"] == 2 * 128256 * 4096 + layer + 4096


@pytest.mark.parametrize(
    "build",
    [
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)),
        lambda: transformers.BertForSequenceClassification(transformers.BertConfig(hidden_size=12, num_labels=5)),
    ],
)
def test_a_saved_model_is_counted_with_its_ties_and_head(capsys, tmp_path, monkeypatch, build):
    model = build()
    model.save_pretrained(tmp_path / "7B")
    monkeypatch.chdir(tmp_path)
    assert planned(capsys, "7B")["parameters"] == model.num_parameters()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "There is no"),
        (b"", "is not JSON"),
        (b'{"model_type": "llama",}', "line 1 column"),
        (b"\x80\x81\x82", "is not JSON"),
        (b'{"peft_type": "LORA"}', "not a model's config"),
        (b"[]", "not a model's config"),
        (b'{"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}', "no model type 'homemade'"),
        (b'{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
    ],
)
def test_a_bad_config_is_explained(capsys, tmp_path, contents, message):
    path = tmp_path / "config.json"
    if contents is not None:
        path.write_bytes(contents)
    assert main(["plan", str(path)]) == 1
    error = capsys.readouterr().err
    assert message in error and str(path) in error
