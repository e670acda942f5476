"""Runs the manual's code, as it stands on the pages, on two CPU ranks."""

import copy
import math
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from torch.utils.data import DataLoader

import lightning_shard
from lightning_shard import describe, full_state_dict, shard_optimizer
from lightning_shard.checkpoint.loading import load_checkpoint
from lightning_shard.cli import main
from tests import ranks, training
from tests.marks import slow_except
from tests.plugin.habits import told

ranks.preload("transformers.models.llama.modeling_llama", "peft", "bitsandbytes")

DOCS = Path(__file__).parent.parent / "docs"
# The ranks are started as torchrun would, and the pages' own code connects them.
AS_A_SCRIPT = {"backend": None, "env": {"CUDA_VISIBLE_DEVICES": ""}, "limit": 240}


def sections(page):
    """By heading. The text above the first has the heading ""."""
    parts = re.split(r"^## (.*)\n", (DOCS / page).read_text(), flags=re.MULTILINE)
    return dict(zip(["", *parts[1::2]], parts[::2], strict=True))


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def edited(script, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert script.count(old) == 1, old
    return script.replace(old, new)


def tutorial_scripts():
    """train.py, after each section that changes it."""
    scripts = []
    for text in sections("tutorial.md").values():
        scripts += blocks(text, "python")
        if diffs := blocks(text, "diff"):
            scripts.append(scripts[-1])
            for diff in diffs:
                scripts[-1] = edited(scripts[-1], diff)
    return scripts


def follow_the_tutorial(folder):
    os.chdir(folder)
    losses, said = [], []
    for script in tutorial_scripts():
        with told() as lines:
            exec(script, names := {"__name__": "__main__"})
        losses.append(names["trainer"].callback_metrics["loss"].item())
        said.append("\n".join(lines))
    return losses, said


@pytest.mark.slow
def test_the_tutorial_can_be_followed(tmp_path, monkeypatch, capsys):
    page = (DOCS / "tutorial.md").read_text()
    (ddp, stage_2, stage_3, on_meta), said = ranks.run(2, follow_the_tutorial, tmp_path, **AS_A_SCRIPT)[0]
    assert [ddp, on_meta] == pytest.approx([3, 3], abs=0.5)
    assert [stage_2, stage_3] == pytest.approx([ddp, ddp], rel=0.02)
    assert " ".join(blocks(page, "text")[0].split()) in said[1]
    assert "stage 3, bf16" in said[2] and "built on the meta device" in said[3]

    monkeypatch.chdir(tmp_path)
    for command in "".join(blocks(page, "bash")).splitlines():
        program, *arguments = shlex.split(command)
        assert program == "lightning-shard" and not main(arguments)
    printed = capsys.readouterr().out
    assert "Recommended: stage 3," in printed and "sharded, version 1" in printed

    exec(tutorial_scripts()[0].partition("trainer = ")[0], names := {})
    model, batch = names["GPT"](), names["windows"][:16]
    model.load_state_dict(safetensors.torch.load_file("gpt.safetensors"))
    assert F.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:]) < 4


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The matrices of its MLP are just large enough for stage 3 to shard them by default."""
    sizes = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return str(folder)


TOKENS = torch.randint(32, (12, 8), generator=torch.Generator().manual_seed(0))


def pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


class Cooked:
    """A recipe that has run. Its variables are attributes, and `shown` is `describe` in the middle of the fit."""

    def __init__(self, heading, folder):
        recipes, mask = sections("recipes.md"), torch.arange(8) >= 2
        pairs = [((tokens, mask), (torch.cat([tokens[:2], 31 - tokens[2:]]), mask)) for tokens in TOKENS]
        names = vars(self)
        names.update(name=folder, loader=DataLoader(TOKENS, batch_size=2), pairs=DataLoader(pairs, batch_size=2))
        exec("".join(blocks(recipes[""], "python")), names)
        watcher = LambdaCallback(on_train_end=lambda trainer, module: names.update(shown=describe(module)))
        self.LanguageModel.configure_callbacks = lambda module: watcher
        self.given = pretrained(folder)
        exec("".join(blocks(recipes[heading], "python")), names)

    def assert_learnt(self, model):
        assert model(TOKENS, labels=TOKENS).loss < self.given(TOKENS, labels=TOKENS).loss

    def last_checkpoint(self):
        return load_checkpoint(self.trainer.checkpoint_callback.best_model_path)


def lora(run):
    from peft import PeftModel

    assert run.shown.units
    run.assert_learnt(PeftModel.from_pretrained(pretrained(run.name), "adapter"))


def qlora(run):
    assert run.base.is_loaded_in_4bit and not [name for name in run.shown.whole if "up_proj.base_layer" in name]
    lora(run)


def ema(run):
    saved, key = run.last_checkpoint(), "model.lm_head.weight"
    assert_close(pretrained("tuned").lm_head.weight, saved["state_dict"][key], rtol=0, atol=0)
    assert not torch.equal(saved["state_dict"][key], saved["current_model_state"][key])
    run.assert_learnt(pretrained("tuned"))


def dpo(run):
    assert_close(full_state_dict(run.module.reference), run.given.state_dict(), rtol=0, atol=0)
    assert any("reference" in name for unit in run.shown.units for name in unit.modules)
    assert run.module.training_step(next(iter(run.pairs))) < math.log(2)


def muon(run):
    assert {bucket.whole_tensors for bucket in run.shown.buckets} == {True, False}
    assert not any(map(torch.equal, pretrained("tuned").parameters(), run.given.parameters()))
    run.assert_learnt(pretrained("tuned"))


def int8(run):
    assert run.shown.device_bytes < 6 * run.given.num_parameters()  # 8 with fp32 state
    run.assert_learnt(pretrained("tuned"))


def fabric(run):
    assert describe(run.model).units
    assert_close((trained := pretrained("tuned")).state_dict(), torch.load("last.ckpt")["model"], rtol=0, atol=0)
    run.assert_learnt(trained)


def slurm(run):
    assert isinstance(run.trainer.strategy.cluster_environment, SLURMEnvironment) and run.trainer.num_nodes == 2
    assert Path(run.trainer.checkpoint_callback.best_model_path).is_dir()
    run.assert_learnt(pretrained("tuned"))


CHECKS = {
    "LoRA": lora,
    "QLoRA": qlora,
    "An EMA": ema,
    "DPO with a reference model": dpo,
    "Muon with AdamW": muon,
    "8-bit optimizer state": int8,
    "Fabric": fabric,
    "SLURM": slurm,
}


def enter_a_slurm_job():
    """The variables that srun sets, for two nodes of one task each."""
    rank = os.environ.pop("RANK")
    for name in ("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    os.environ.update(SLURM_JOB_NAME="train", SLURM_NNODES="2", SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="1")
    os.environ.update(SLURM_PROCID=rank, SLURM_NODEID=rank, SLURM_LOCALID="0")


def cook(heading, folder):
    if heading == "SLURM":
        enter_a_slurm_job()
    run = Cooked(heading, folder)
    dist.barrier()  # rank 0 has written its files
    CHECKS[heading](run)


@pytest.mark.parametrize("heading", slow_except(["LoRA", "Fabric"], list(CHECKS)))
def test_a_recipe_trains(heading, llama):
    ranks.run(2, cook, heading, llama, **AS_A_SCRIPT)


def edit_on_rank_0(run, folder):
    model = training.Net()
    shard_optimizer(model, training.sgd(model.parameters()), **training.small(3))
    run(model=model, trainer=SimpleNamespace(is_global_zero=dist.get_rank() == 0))
    assert not full_state_dict(model)["head.weight"].any()


def plan_a_module(run, folder):
    result = run(MyModel=training.Module, batch=training.batch(0, 0))["result"]
    assert 0 < result["stage 3"].peak_bytes < 80e9 and result.recommended


def evenly_divisible_net():
    net = training.Net()
    for block in net.blocks:
        block.up = nn.Linear(12, 24)
        block.down = nn.Linear(24, 12)
    return net


def split_the_blocks(run, folder):
    styles = {"ColwiseParallel": ColwiseParallel, "RowwiseParallel": RowwiseParallel}
    hook = run(DTensor=DTensor, parallelize_module=parallelize_module, **styles)["configure_model"]

    class Module(training.Module):
        blocks = property(lambda self: self.net.blocks)
        configure_model = hook

        def on_train_start(self):
            assert isinstance(self.blocks[0].up.weight, DTensor)

    module = Module(evenly_divisible_net())
    trainer = training.trainer(training.strategy(3, tensor_parallel_size=2))
    trainer.fit(module, training.loader(training.batches(2, rank=0)))
    expected = training.one_process(training.Module(evenly_divisible_net()), training.sgd, world=1, steps=2)
    assert_close(full_state_dict(module), expected)


def roll_out(run, folder):
    model, reference, received = pretrained(folder), pretrained(folder), {}
    shard_optimizer(model, training.sgd(model.parameters()), stage=3)
    names = run(model=model, prompts=TOKENS[:2], engine=SimpleNamespace(update_weight=received.__setitem__))
    assert torch.equal(names["answers"], reference.generate(TOKENS[:2], max_new_tokens=16))
    assert_close(received, reference.bfloat16().state_dict() if dist.get_rank() == 0 else {}, rtol=0, atol=0)


def defer_the_logits(run, folder):
    head, hidden = nn.Linear(8, 32), torch.randn(*TOKENS.shape, 8)
    loss = run(self=SimpleNamespace(head=head), hidden=hidden, tokens=TOKENS, F=F)["loss"]
    assert_close(loss, F.cross_entropy(head(hidden)[:, :-1].transpose(1, 2), TOKENS[:, 1:]))


class Attention(nn.Linear):
    def forward(self, x, split):
        heads = super().forward(x).unflatten(2, (2, -1)).transpose(1, 2)
        mixed = split.attend(F.scaled_dot_product_attention, heads, heads, heads, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


def split_a_sequence(run, folder):
    torch.manual_seed(0)
    model = type("Model", (nn.Module,), {"forward": run()["forward"]})()
    model.embed = nn.Embedding(32, 8)
    model.positions = nn.Parameter(torch.randn(16, 8))
    model.blocks = nn.ModuleList([Attention(8, 8), Attention(8, 8)])
    unsplit = copy.deepcopy(model)
    shard_optimizer(model, training.sgd(model.parameters()), context_parallel_size=2)
    assert lightning_shard.split_sequence(model, TOKENS).count == TOKENS.size(1) // 2
    assert_close(model(TOKENS), unsplit(TOKENS))


# Each check gives a section's block the names that it takes for granted.
EXCERPTS = {
    ("rules.md", "What needs all ranks"): edit_on_rank_0,
    ("large-models.md", "The planner"): plan_a_module,
    ("large-models.md", "Tensor parallelism"): split_the_blocks,
    ("hugging-face.md", "Rollouts"): roll_out,
    ("long-sequences.md", "A loss without logits"): defer_the_logits,
    ("long-sequences.md", "Split sequences"): split_a_sequence,
}


def try_excerpt(page, heading, folder):
    def run(**given):
        [code] = blocks(sections(page)[heading], "python")
        exec(code, names := {"torch": torch, "lightning_shard": lightning_shard, **given})
        return names

    EXCERPTS[page, heading](run, folder)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "heading"), EXCERPTS)
def test_an_excerpt_runs(page, heading, llama):
    ranks.run(2, try_excerpt, page, heading, llama)


@pytest.mark.slow
def test_the_planner_prints_what_its_page_shows(tmp_path, monkeypatch, capsys):
    command, _, shown = blocks(sections("large-models.md")["The planner"], "console")[0].partition("\n")
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "llama-8b")
    monkeypatch.chdir(tmp_path)
    assert not main(shlex.split(command)[2:])
    assert shown in capsys.readouterr().out


def test_every_python_block_has_a_test():
    tested = {*EXCERPTS, *(("recipes.md", heading) for heading in ("", *CHECKS))}
    tested.add(("long-sequences.md", "float8"))  # in tests/long_sequences/test_float8.py
    pages = [page.name for page in DOCS.glob("*.md") if page.name != "tutorial.md"]
    found = {(page, heading) for page in pages for heading, text in sections(page).items() if blocks(text, "python")}
    assert found == tested
