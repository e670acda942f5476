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
    assert (
        'Trainer(devices=8, strategy=GroupShardedStrategy(stage=2, dtype="bf16", checkpoint_format="sharded"))' in text
    )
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


@pytest.mark.slow
def test_llama_8b_on_four_small_devices_needs_checkpointing_and_offload(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    question = "--devices 4 --memory 24GB --batch-size 2 --sequence-length 2048"
    result = planned(capsys, tmp_path, *question.split())
    assert result["recommended"] == result["with_checkpointing"] and result["activations_counted"]
    # For each token: three fp32 copies of the logits, and each layer's fp32 input. Offload leaves a quarter of the
    # bf16 weights, and the head is gathered.
    expected = 4096 * (3 * 4 * 128256 + 32 * 4 * 4096) + 2 * 8.03e9 / 4 + 2 * 4096 * 128256
    way_out = result["with_checkpointing"]
    assert way_out["peak_bytes"] == pytest.approx(expected, rel=0.03)
    assert way_out["largest_batch"] == 3
    assert way_out["trainer_arguments"] == (
        'devices=4, strategy=GroupShardedStrategy(stage=3, offload=True, dtype="bf16", '
        'activation_checkpointing=["LlamaDecoderLayer"], checkpoint_format="sharded")'
    )


def test_muon_has_one_moment_for_each_whole_matrix_of_a_block(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**SMALL, "num_hidden_layers": 2}))
    others, largest = 2 * 128256 * 4096, 4096 * 14336
    alone, many = (planned(capsys, tmp_path, "--optimizer", "muon", "--devices", count) for count in (1, 64))
    assert alone["options"][3]["device_bytes"] == pytest.approx(12 * alone["parameters"] + 4 * others, rel=1e-3)
    assert many["options"][3]["device_bytes"] == pytest.approx(12 * largest + 16 * others / 64, rel=1e-3)


def test_tensor_parallelism_splits_what_the_models_plan_names(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**SMALL, "vocab_size": 1024}))
    question = tmp_path, "--devices", 4, "--memory", "80GB", "--sequence-length", 4096
    whole, split = planned(capsys, *question), planned(capsys, *question, "--tensor-parallel-size", 4)
    held = 16 * whole["parameters"] / 4 / 4  # only the norms stay whole
    assert split["parameters"] == whole["parameters"]
    assert split["options"][3]["device_bytes"] == pytest.approx(held, rel=1e-3)
    assert 0.25 < split["options"][3]["activation_bytes"] / whole["options"][3]["activation_bytes"] < 0.75
    assert split["recommended"]["trainer_arguments"] == (
        'devices=8, num_nodes=2, strategy=GroupShardedStrategy(stage=1, dtype="bf16", tensor_parallel_size=4)'
    )
    assert main(["plan", str(tmp_path), "--tensor-parallel-size", "3"]) == 1
    assert "must divide the model's 8 key and value heads" in capsys.readouterr().err


def test_a_head_that_the_file_unties_is_counted(capsys, tmp_path):
    counts = []
    for tied in (True, False):
        fields = {"architectures": ["T5ForConditionalGeneration"], "num_layers": 1, "tie_word_embeddings": tied}
        (tmp_path / "config.json").write_text(json.dumps({**fields, "vocab_size": 100, "d_model": 64}))
        counts.append(planned(capsys, tmp_path)["parameters"])
    assert counts[1] - counts[0] == 100 * 64


def test_a_model_that_also_reads_images_is_said_to_get_text_alone(capsys, tmp_path):
    parts = {"text_config": SMALL, "vision_config": {"num_hidden_layers": 1}}
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LlavaForConditionalGeneration"], **parts}))
    assert "text alone" in planned(capsys, tmp_path, "--sequence-length", 8)["notes"][0]


def test_lora_and_a_quantised_base(capsys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    linear, tables = 2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336, 2 * 128256 * 4096
    adapters = 8 * (4 * 4096 + 2 * (4096 + 1024) + 3 * (4096 + 14336))
    for flags, bytes_a_weight in (("", 2), ("--quantize 8bit", 1), ("--quantize 4bit --sequence-length 8", 4.5 / 8)):
        result = planned(capsys, tmp_path, "--devices", 4, "--lora-rank", 8, *flags.split())
        assert result["trainable_parameters"] == adapters
        assert result["parameters"] == linear + tables + 3 * 4096 + adapters
        held = (bytes_a_weight * linear + 2 * tables + 16 * adapters) / 4
        assert result["options"][3]["device_bytes"] == pytest.approx(held, rel=0.01)


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        ({"model_type": "mixtral", "num_hidden_layers": 1}, "--sequence-length 16 --activation-checkpointing"),
        ({"model_type": "vit", "num_hidden_layers": 1, "architectures": ["ViTForImageClassification"]}, ""),
    ],
)
def test_other_families_take_a_batch(capsys, tmp_path, fields, flags):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    flags = "--batch-size 2 --accumulate-grad-batches 2 " + flags
    result = planned(capsys, tmp_path, *flags.split())
    assert result["batch_shape"][0] == 2 and not result["notes"]
    assert all(option["peak_bytes"] > option["device_bytes"] for option in result["options"])


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--devices 1000000000", "devices=1000000000 is not allowed. Give an integer from 1 to 1,048,576"),
        ({}, "--batch-size 0", "--batch-size=0"),
        ({}, "--batch-size 1 --sequence-length 1000000000", "from 1 to 16,777,216"),
        ({}, "--batch-size 1000000 --sequence-length 1000000", "more than 1,073,741,824 tokens"),
        ({}, "--memory 1e99TB", "more than the limit"),
        ({}, "--memory 80GB --reserve 90GB", "memory='80GB' leaves no room"),
        ({}, "--quantize 4bit", "needs --lora-rank"),
        ({}, "--activation-checkpointing", "needs --batch-size"),
        ({"num_hidden_layers": -1}, "", "num_hidden_layers=-1 is not allowed"),
        ({"num_hidden_layers": 10**9}, "", "from 1 to 2,048"),
        ({"text_config": {"num_decoder_layers": 10**9}}, "", "text_config.num_decoder_layers"),
        ({"hidden_size": 2**25}, "", "more than 1,000,000,000,000,000 parameters"),
        ({"vocab_size": float("nan")}, "", "vocab_size"),
        ({"architectures": "LlamaForCausalLM"}, "", "is not a list"),
        ({"a\x1b[2J": {"n_layer": -1}}, "", "a\\x1b[2J.n_layer"),
    ],
)
def test_a_request_beyond_the_limits_is_refused(capsys, tmp_path, changes, flags, message):
    (tmp_path / "config.json").write_text(json.dumps({**SMALL, **changes}))
    assert main(["plan", str(tmp_path), *flags.split()]) == 1
    error = capsys.readouterr().err
    assert error.startswith("lightning-shard plan: ") and message in error


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--batch-size 2", "needs --sequence-length"),
        ({"architectures": ["pipeline"]}, "", "is not a model class"),
        ({"architectures": ["BertModel"]}, "", "No model could be built"),
    ],
)
def test_what_only_the_model_shows_is_refused_too(capsys, tmp_path, changes, flags, message):
    (tmp_path / "config.json").write_text(json.dumps({**SMALL, **changes}))
    assert main(["plan", str(tmp_path), *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_count_takes_no_batch(capsys):
    assert main(["plan", "7B", "--batch-size", "2"]) == 1 and "Give its config.json" in capsys.readouterr().err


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
        (b'{"model_type": "llama", "hidden_act": "SILU"}', "KeyError: 'SILU'"),
    ],
)
def test_a_bad_config_is_explained(capsys, tmp_path, contents, message):
    path = tmp_path / "config.json"
    if contents is not None:
        path.write_bytes(contents)
    assert main(["plan", str(path)]) == 1
    error = capsys.readouterr().err
    assert message in error and str(path) in error
