"""`inspect`, `export` and `load_pretrained` take any file: they give the right result, or one line with the cause."""

import contextlib
import io
import json
import os
import pickle
import resource
import shutil
import tempfile
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from lightning_shard import CheckpointError, load_pretrained
from lightning_shard.checkpoint import index
from lightning_shard.checkpoint.files import Location
from lightning_shard.checkpoint.full import save_full
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.checkpoint.sharded_reader import read_contents
from lightning_shard.checkpoint.sharded_writer import save_sharded
from lightning_shard.cli import main
from tests import ranks
from tests.checkpoint.support import assert_same, cut, listing
from tests.marks import READS_OLD_FILES_SAFELY

W = torch.arange(4.0)


def run(*words):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        return main([str(word) for word in words]), printed.getvalue()


def refused(cause, path, out="out", *options):
    status, text = run("export", path, out, *options)
    assert (status, text.count("\n")) == (1, 1), text
    assert cause in text and str(path) in text, text
    assert not os.path.isfile(out) and not listing(out)


def with_pickle(path, data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + data + b".")
        archive.writestr("archive/version", "3\n")


def with_index(path, change):
    save_sharded({"state_dict": {"a": cut(W), "b": cut(W + 1)}}, path)
    contents = read_contents(Location.of(path))
    change(contents.tensors)
    Path(path, ".metadata").write_bytes(index.encode(contents, {}))


def with_file(path, name, data):
    save_sharded({"state_dict": {"a": cut(W)}}, path)
    Path(path, name).write_bytes(data)


def recompressed(path):
    torch.save({"w": torch.ones(500)}, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def _hopeless_files():
    cyclic, doubling = {"w": W}, [W]
    cyclic["again"] = [cyclic]
    for _ in range(50):
        doubling = [doubling, doubling]

    def saved(weights):
        return lambda path: torch.save({"state_dict": weights}, path)

    a, b = "state_dict.a", "state_dict.b"

    def grow(tensors):
        size = (2**40,)
        tensors[a] = index.Entry(size, W.dtype, [tensors[a].chunks[0]._replace(size=size)])

    def move(tensors):
        first, second = tensors[a].chunks
        tensors[a] = tensors[a]._replace(chunks=[first, second._replace(corner=(1,))])

    def borrow(tensors):
        tensors[a].chunks[1] = tensors[b].chunks[1]

    cases = [
        ("is cyclic", saved(cyclic)),
        ("repeats its own containers", saved({"w": doubling})),
        ("no values for state_dict.w", saved({"w": W.to("meta")})),
        ("expand to more than 100 times", saved({"w": W[:1].expand(10**7, 10**7)})),
        ("expand to more than 100 times", saved(dict.fromkeys(map(str, range(9000)), torch.ones(2**18)))),
        ("its state_dict is a NoneType", saved(None)),
        ("is compressed", recompressed),
        ("not a regular file", os.mkfifo),
        ("nested more than 100 levels", lambda path: with_pickle(path, b"]" * 5000 + b"a" * 4999)),
        # As keys, these tuples would overflow the C stack, or be hashed for ever.
        ("nested more than 100 levels", lambda path: with_pickle(path, b"}N" + b"\x85" * 500_000 + b"Ns")),
        ("repeats its own containers", lambda path: with_pickle(path, b"}N" + b"q\x00h\x00\x86" * 60 + b"Ns")),
        ("refers to entry", lambda path: with_file(path, ".metadata", pickle.dumps(1)[:-1] + b"r\xff\xff\xff\x7f.")),
        ("nested more than 100 levels", lambda path: with_file(path, "lightning_shard.json", b"[" * 10**5)),
        ("does not fit into the bytes", lambda path: with_index(path, grow)),
        ("parts of state_dict.a are not listed", lambda path: with_index(path, move)),
        ("misplaces state_dict.b", lambda path: with_index(path, borrow)),
    ]
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    for number, (cause, write) in enumerate(cases):
        write(path := f"{number}.ckpt")
        refused(cause, path)
        refused(cause, path, "out.ckpt")
        status, text = run("inspect", path, "--verify")
        assert status == 1 and cause in text, text


def test_hopeless_files_get_one_line_under_a_cap_on_memory_and_time():
    ranks.run(1, _hopeless_files, backend=None)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({"_orig_mod.w": W, "w": W + 1}, "'_orig_mod.w' and 'w'"),
        ({1: W, "1": W + 1}, "1 and '1'"),
        ({"__metadata__": W}, "cannot hold the key __metadata__"),
        ({"\udcff": W}, r"cannot hold the key \udcff"),
        ({"w": W, "s": torch.eye(2).to_sparse()}, "cannot hold s of"),
        ({"w": W.to(torch.complex128)}, "cannot hold w (torch.complex128)"),
    ],
)
def test_keys_that_would_be_lost_are_refused_by_name(tmp_path, weights, cause):
    torch.save({"state_dict": weights}, tmp_path / "a.ckpt")
    refused(cause, tmp_path / "a.ckpt", tmp_path / "out")


def test_names_are_printed_as_text(tmp_path):
    path = tmp_path / "a\x1b[2J.ckpt"
    torch.save({"state_dict": {"\x1b]0;x\x07": W, "größe\ncomplete   no": W, "\x9b31m\u202e": "text"}}, path)
    for words in (["inspect"], ["inspect", "--json"], ["export", tmp_path / "o"], ["export", "o", "--strip-prefix=x"]):
        _, text = run(words[0], path, *words[1:])
        assert all(line.isprintable() and not line.startswith("complete   no") for line in text.split("\n")), text
    assert r"größe\ncomplete   no" in run("inspect", path)[1]
    assert "größe\ncomplete   no" in load_file(tmp_path / "o/model.safetensors")


def test_files_without_checksums_are_exported_and_said_to_be_unverified(tmp_path):
    torch.save({"w": W}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    status, text = run("export", tmp_path / "old.pt", tmp_path / "out", *["--trust"] * (not READS_OLD_FILES_SAFELY))
    assert status == 0 and "has no checksums" in text
    assert_same(load_file(tmp_path / "out/model.safetensors"), {"w": W})


GOOD = {"a": torch.arange(300.0).view(20, 15), "b": -torch.arange(300.0).view(20, 15), "n": torch.arange(300).int()}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    save_full({"state_dict": GOOD}, folder / "full")
    save_sharded({"state_dict": {key: cut(value) for key, value in GOOD.items()}}, folder / "sharded")
    shutil.copytree(folder / "sharded", folder / "unchecked")
    os.truncate(folder / "unchecked/.metadata", os.path.getsize(folder / "sharded/.metadata") - len("\ncrc32 01234567"))
    (folder / "hub").mkdir()
    save_file({"weight": GOOD["a"]}, folder / "hub/a.safetensors")
    (folder / "hub/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"weight": "a.safetensors"}}))
    return folder


@contextlib.contextmanager
def damaged(good, pattern, random, within=None):
    """A copy of the checkpoint in which a bit is flipped, a run of bytes is overwritten, or the end is cut off."""
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(good, scratch, dirs_exist_ok=True)
        file = next(Path(scratch).glob(pattern))
        data = bytearray(file.read_bytes())
        at, kind = random.randrange(within or len(data)), random.random()
        if kind < 0.8:
            data[at] ^= 1 << random.randrange(8)
        else:
            data[at : at + 8 if kind < 0.95 else None] = random.randbytes(8)
        file.write_bytes(data)
        yield Path(scratch, pattern.partition("/")[0])


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["full", "sharded/*.distcp", "sharded/.metadata", "unchecked/.metadata"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_checkpoint_is_exported_exactly_or_not_at_all(good, pattern, random):
    with damaged(good, pattern, random) as path:
        out = path.with_name(random.choice(["out.safetensors", "out.ckpt"]))
        status, text = run("export", path, out)
        if status:
            assert text.count("\n") == 1 and str(path) in text and not out.exists(), text
            assert run("inspect", "--verify", path)[0] == 1
        else:
            assert_same(dict(torch.load(out)["state_dict"]) if out.suffix == ".ckpt" else load_file(out), GOOD)


@pytest.mark.parametrize("pattern", ["full", "sharded/*.distcp", "sharded/.metadata", "unchecked/.metadata"])
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_checkpoint_is_loaded_exactly_or_not_at_all(good, pattern, random):
    with damaged(good, pattern, random) as path:
        try:
            weights = load_checkpoint(path)["state_dict"]
        except CheckpointError as error:
            assert str(path) in str(error)
        else:
            assert_same(weights, GOOD)


@pytest.mark.parametrize("pattern", ["hub/a.safetensors", "hub/*.json"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(random=st.randoms(use_true_random=True))
def test_a_damaged_index_of_pretrained_weights_is_named(good, pattern, random):
    with damaged(good, pattern, random, 80 if pattern.endswith("safetensors") else None) as path:
        try:
            load_pretrained(layer := torch.nn.Linear(15, 20, bias=False), path)
            assert_same(layer.weight.data, GOOD["a"])
        except (CheckpointError, FileNotFoundError) as error:
            assert str(path) in str(error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"weight_map": {"weight": "../outside.safetensors"}}), "not a file within its folder"),
        (json.dumps({"weight_map": {"weight": "OUTSIDE"}}), "not a file within its folder"),
        (json.dumps({"weight_map": {"weight": None}}), "no 'weight_map'"),
        ("[]", "no 'weight_map'"),
        pytest.param("[" * 10**5, "nested more than", id="deep"),
    ],
)
def test_an_index_of_pretrained_weights_stays_in_its_folder(tmp_path, text, cause):
    save_file({"weight": torch.ones(2, 2)}, outside := tmp_path / "outside.safetensors")
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/model.safetensors.index.json").write_text(text.replace("OUTSIDE", str(outside)))
    with pytest.raises(CheckpointError, match=f"index.json .*{cause}"):
        load_pretrained(torch.nn.Linear(2, 2, bias=False), tmp_path / "hub")
    (tmp_path / "hub/model.safetensors").symlink_to("../outside.safetensors")  # as in the hub's cache
    assert load_pretrained(torch.nn.Linear(2, 2, bias=False), tmp_path / "hub") == []


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_codes_are_not_taken_for_weights(tmp_path, dtype):
    save_file({"weight": torch.ones(2, 2).to(dtype), "bias": torch.ones(2)}, tmp_path / "model.safetensors")
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match=rf"weight \({dtype}\)"):
        load_pretrained(layer, tmp_path)
    assert not layer.bias.eq(1).any()
