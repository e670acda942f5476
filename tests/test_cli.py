import argparse
import ctypes
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from lightning_shard.checkpoint.full import save_full
from lightning_shard.checkpoint.sharded_writer import save_sharded
from lightning_shard.checkpoint.version import stamped
from lightning_shard.cli import main
from tests import ranks
from tests.checkpoint.support import RunsCode, assert_same, cut, disk_limit, listing, memory_added, sample, truncate


@pytest.fixture(params=["full", "sharded"])
def save(request, tmp_path, monkeypatch):
    """Writes in.ckpt in a scratch working directory, from a function of the way to share a tensor."""
    monkeypatch.chdir(tmp_path)

    def save(build=lambda share: sample(3, share)):
        if request.param == "full":
            save_full(stamped(build(lambda tensor, dim=0: tensor)), "in.ckpt")
        else:
            save_sharded(build(lambda tensor, dim=0: cut(tensor, dim=dim)), "in.ckpt")
        return tmp_path / "in.ckpt" if request.param == "full" else next(tmp_path.glob("in.ckpt/*.distcp"))

    save.format = request.param
    return save


@pytest.fixture
def command(capsys):
    def command(line, status=0):
        assert main(line.split()) == status
        printed = capsys.readouterr()
        return printed.out + printed.err

    return command


def test_inspect(save, command):
    save()
    found = json.loads(command("inspect in.ckpt --json --verify"))
    assert [found[key] for key in ("format", "format_version", "complete", "global_step")] == [save.format, 1, True, 3]
    dtypes = {"float32": 9, "int64": 1, "bfloat16": 1, "int8": 1, "bool": 1}
    assert found["weights"] == {"tensors": 13, "elements": 128, "bytes": 417, "dtypes": dtypes}
    assert found["optimizers"] == [{"tensors": 2, "elements": 36, "bytes": 144, "dtypes": {"float32": 2}}]
    lines = [" ".join(line.split()) for line in command("inspect in.ckpt").splitlines()]
    assert {"complete yes", "step 3 (epoch 0)", "head.weight [7, 5] float32 tied to embed.weight"} <= set(lines)


def test_inspect_says_what_is_incomplete(save, command):
    file = save()
    truncate(file)
    found = json.loads(command("inspect in.ckpt --json", status=1))
    assert not found["complete"]
    assert f"{file.name} is truncated" in found["problems"][0]
    assert "truncated" in command("export in.ckpt out", status=1)
    assert "nowhere.ckpt does not exist" in command("inspect nowhere.ckpt", status=1)


def test_verify_finds_a_flipped_bit(save, command):
    file = save(lambda share: {"state_dict": {"w": share(torch.full((64,), 0x41, dtype=torch.uint8))}})
    file.write_bytes(file.read_bytes().replace(b"A" * 8, b"A" * 7 + b"@", 1))
    command("inspect in.ckpt")
    assert "does not match its checksum" in command("inspect in.ckpt --verify", status=1)
    for out in ("out", "out.ckpt"):
        assert "does not match its checksum" in command(f"export in.ckpt {out}", status=1)


def test_foreign_objects_are_skipped_unless_trusted(save, command):
    hyper_parameters = {"options": argparse.Namespace(a=1), "kind": RunsCode, "trap": RunsCode("ran")}
    save(lambda share: {**sample(3, share), "hyper_parameters": hyper_parameters})
    command("inspect in.ckpt")
    command("export in.ckpt out")
    assert "hyper_parameters.options in" in command("export in.ckpt out.ckpt", status=1)
    assert "left out hyper_parameters" in command("export in.ckpt out.ckpt --only-weights")
    assert_same(torch.load("out.ckpt"), {key: sample(3)[key] for key in ("epoch", "global_step", "state_dict")})
    assert not os.path.exists("ran")
    command("export in.ckpt trusted.ckpt --trust")
    assert torch.load("trusted.ckpt", weights_only=False)["hyper_parameters"]["options"].a == 1


def test_export_to_a_full_checkpoint(save, command):
    save()
    command("export in.ckpt out.ckpt")
    exported = torch.load("out.ckpt", weights_only=True)
    assert_same(exported, sample(3))
    assert exported["state_dict"]["head.weight"].data_ptr() == exported["state_dict"]["embed.weight"].data_ptr()

    command("export in.ckpt norm --format full --strip-prefix norm --dtype bf16")
    exported = torch.load("norm", weights_only=True)
    assert_same(dict(exported["state_dict"]), dict(torch.nn.BatchNorm1d(3).bfloat16().state_dict()))
    assert_same(exported["optimizer_states"], sample(3)["optimizer_states"])


def test_export_to_one_safetensors_file(save, command):
    save()
    assert "left out block._extra_state" in command("export in.ckpt out.safetensors --dtype float16")
    weights = {key: value for key, value in sample(3)["state_dict"].items() if isinstance(value, torch.Tensor)}
    assert_same(load_file("out.safetensors"), {k: v.half() if v.is_floating_point() else v for k, v in weights.items()})


@pytest.mark.parametrize("options", ["", "--max-file-size 2kB", "--dtype bf16"])
def test_from_pretrained_gives_the_same_logits(save, command, options):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes))
    LlamaConfig(**{**model.config.to_dict(), "dtype": "float16"}).save_pretrained("base")
    weights = {**model.state_dict(prefix="net._orig_mod."), "teacher.weight": torch.ones(2)}
    save(lambda share: {"state_dict": {key: share(value) for key, value in weights.items()}})
    command(f"export in.ckpt out --strip-prefix net. --config base {options}")
    assert os.path.exists("out/model.safetensors.index.json") == ("--max-file-size" in options)

    loaded, report = AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    if "bf16" in options:
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
    tokens = torch.arange(12).view(2, 6)
    assert_same(loaded(tokens).logits, model(tokens).logits)


def test_keys_that_do_not_match_the_config_are_an_error(save, command):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    weights = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).state_dict(prefix="net.")
    save(lambda share: {"state_dict": {key: share(value) for key, value in weights.items()}})
    for changes, prefix, fault in (
        ({}, "", "no place for net.model.embed_tokens.weight"),
        ({"num_hidden_layers": 1}, "net", "no place for model.layers.1."),
        ({"num_hidden_layers": 3}, "net", "it lacks model.layers.2."),
        ({"vocab_size": 33}, "net", "model.embed_tokens.weight is [32, 16] there and [33, 16] in the model"),
    ):
        LlamaConfig(**{"num_hidden_layers": 2, **sizes, **changes}).save_pretrained("base")
        assert fault in command(f"export in.ckpt out --strip-prefix={prefix} --config base", status=1)
    assert not os.path.exists("out")
    with open("own.json", "w") as file:
        json.dump({"model_type": "my own"}, file)
    assert "keys were not compared with the config" in command("export in.ckpt out --config own.json")


def test_an_average_is_exported_unless_the_trained_weights_are_asked_for(save, command):
    average, trained = torch.arange(4.0), -torch.arange(4.0)
    state = {"averaging_state": {"n_averaged": torch.tensor(3)}}
    save(lambda share: {"state_dict": {"m.w": share(average)}, "current_model_state": {"m.w": share(trained)}, **state})
    for option, expected, said in (
        ("", average, "averaged"),
        ("ema", average, "averaged"),
        ("trained", trained, "trained"),
    ):
        options = "--overwrite --strip-prefix m" + (option and f" --weights {option}")
        assert f"exported the {said}" in command(f"export in.ckpt out {options}")
        assert_same(load_file("out/model.safetensors"), {"w": expected})
        command(f"export in.ckpt out.ckpt {options}")
        rest = {} if option else {"current_model_state": {"w": trained}, **state}
        assert_same(torch.load("out.ckpt"), {"state_dict": {"w": expected}, **rest})
    save()
    assert "no average beside it" in command("export in.ckpt other --weights ema", status=1)


def test_a_checkpoint_with_keys_of_the_users_own(save, command):
    def build(share):
        return {"net": {"a.w": share(torch.arange(4.0)), "b": torch.ones(1)}, "step": torch.tensor(3)}

    save(build)
    assert "Name its weights with --strip-prefix: net" in command("export in.ckpt out", status=1)
    command("export in.ckpt out --strip-prefix net.a")
    assert_same(load_file("out/model.safetensors"), {"w": torch.arange(4.0)})
    command("export in.ckpt out.ckpt")
    assert_same(torch.load("out.ckpt"), build(lambda tensor: tensor))


def test_nothing_is_overwritten_unasked(save, command):
    save()
    for out in ("out.ckpt", "out.safetensors", "out"):
        command(f"export in.ckpt {out}")
        assert "--overwrite" in command(f"export in.ckpt {out} --dtype bf16", status=1)
    assert load_file("out/model.safetensors")["columns"].dtype == torch.float32
    assert "--overwrite" in command("export in.ckpt out --max-file-size 400", status=1)
    command("export in.ckpt out --max-file-size 400 --overwrite")
    files = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]
    assert listing("out") == files
    command("export in.ckpt out --overwrite")
    assert listing("out") == ["model.safetensors"]
    assert "the checkpoint itself" in command("export in.ckpt in.ckpt --overwrite", status=1)


def test_a_failed_export_keeps_the_earlier_one(save, command):
    save(lambda share: {"state_dict": {"a": share(torch.ones(4)), "b": share(torch.full((400,), 1e6))}})
    command("export in.ckpt out --max-file-size 20")
    before = listing("out")
    assert "b holds 1e+06" in command("export in.ckpt out --max-file-size 20 --dtype fp16 --overwrite", status=1)
    with disk_limit(500):
        message = command("export in.ckpt out --max-file-size 20 --dtype bf16 --overwrite", status=1)
    assert "Cannot write" in message
    assert listing("out") == before
    assert load_file(f"out/{before[0]}")["a"].dtype == torch.float32


def test_wrong_arguments_are_explained(save, command, capsys):
    save()
    assert "They start with: norm, embed" in command("export in.ckpt out --strip-prefix model", status=1)
    assert "--config takes a config.json" in command("export in.ckpt out --config nowhere", status=1)
    assert "name a folder" in command("export in.ckpt a.safetensors --max-file-size 1GB", status=1)
    for options, message in (
        ("out --max-file-size 1,5GB", "not a size"),
        ("out --dtype int8", "none of fp32, bf16, fp16"),
        ("out.ckpt --config base", "apply to safetensors"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(f"export in.ckpt {options}".split())
        assert message in capsys.readouterr().err
    assert os.listdir() == ["in.ckpt"]


def test_urls_at_both_ends(save, command, tmp_path):
    save()
    command(f"inspect bucket://{tmp_path}/in.ckpt --verify")
    command(f"export bucket://{tmp_path}/in.ckpt bucket://{tmp_path}/out")
    assert_same(load_file("out/model.safetensors")["columns"], sample(3)["state_dict"]["columns"])


def _memory_of_export(path):
    # Left to itself, glibc keeps up to seven freed blocks that it cannot align again, whatever the program holds.
    # With a fixed threshold, each tensor is a mapping of its own, which goes when the tensor does.
    mmap_threshold = -3
    ctypes.CDLL(None).mallopt(mmap_threshold, 2**17)
    assert main(["export", path, "warm", "--strip-prefix", "small"]) == 0
    return memory_added(lambda: main(["export", path, "out", "--max-file-size", "16MiB"]))


def test_export_holds_no_more_than_a_file(save, tmp_path):
    weights = {"small.w": torch.ones(2), **{str(key): torch.ones(2**20) for key in range(24)}}
    save(lambda share: {"state_dict": {key: share(value) for key, value in weights.items()}})
    [added] = ranks.run(1, _memory_of_export, str(tmp_path / "in.ckpt"), backend=None, fresh=True)
    # A folder is read a tensor at a time. A file is mapped, and its pages stay until the mapping is renewed.
    assert added < (2 * 2**22 if save.format == "sharded" else 2 * 2**24)


@pytest.mark.slow
def test_the_installed_command(tmp_path):
    save_full(sample(), tmp_path / "a.ckpt")
    program = os.path.join(os.path.dirname(sys.executable), "lightning-shard")
    done = subprocess.run([program, "inspect", tmp_path / "a.ckpt", "--json"], capture_output=True, check=True)
    assert json.loads(done.stdout)["format_version"] is None
