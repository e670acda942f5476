import pytest
import torch
from safetensors.torch import load_file
from text_files import read_documents, token_blocks
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.examples import EXAMPLES
from tests.examples.scripts import logged_losses, perplexities, run_example

pytestmark = pytest.mark.slow

TEXT = "".join(f"Line {number}: the quick brown fox jumps over the lazy dog.\n" for number in range(40))
CONFIGS = sorted(path.stem for path in (EXAMPLES / "configs").glob("*.yaml"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "notes.txt"
    path.write_text(TEXT, encoding="utf-16")
    return path


def tiny_options(model, text):
    return [
        f"--model.name={model}",
        "--model.lr=1e-2",
        f"--data.text={text}",
        "--data.block_size=16",
        "--data.held_out=4",
        "--trainer.limit_train_batches=6",
    ]


def held_out_perplexity(model, tokenizer_folder, text):
    _, blocks = token_blocks(read_documents(str(text)), AutoTokenizer.from_pretrained(tokenizer_folder), 16, 4)
    with torch.no_grad():
        return model(blocks, labels=blocks).loss.exp().item()


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_llama, text):
    """Each run's folder and what it printed."""
    folder = tmp_path_factory.mktemp("runs")
    options = {name: [f"--config={EXAMPLES / 'configs' / name}.yaml"] for name in CONFIGS}
    options["default"] = []
    options["ddp"] = ["--trainer.strategy=ddp", "--trainer.precision=bf16-mixed"]
    options["two_epochs"] = ["--trainer.max_epochs=2"]
    for name, source in [("resumed", "default"), ("resumed_on_meta", "stage3_meta")]:
        checkpoint = f"outputs/{source}/version_0/checkpoints/epoch=0-step=6.ckpt"
        options[name] = [*options[source], "--trainer.max_epochs=2", f"--ckpt_path={checkpoint}"]
    command_lines = [
        [*tiny_options(tiny_llama, text), f"--trainer.logger.init_args.name={name}", *extra]
        for name, extra in options.items()
    ]
    printed = run_example("finetune_lm", folder, *command_lines)
    return {name: (folder / "outputs" / name / "version_0", out) for name, out in zip(options, printed, strict=True)}


@pytest.mark.parametrize("name", ["default", *CONFIGS])
def test_each_config_follows_ddp_and_exports_the_trained_model(runs, tiny_llama, text, name):
    folder, printed = runs[name]
    assert logged_losses(folder) == pytest.approx(logged_losses(runs["ddp"][0]), rel=0.02)
    before, after = perplexities(printed)
    assert after < 0.7 * before
    for reported, model in [(before, tiny_llama), (after, folder / "model")]:
        measured = held_out_perplexity(AutoModelForCausalLM.from_pretrained(model), model, text)
        assert reported == pytest.approx(measured, rel=0.02)
    assert "Trained on 192 tokens" in printed
    assert 'Sample after:  \'The "with" statement' in printed


@pytest.mark.parametrize(("name", "source"), [("resumed", "default"), ("resumed_on_meta", "stage3_meta")])
def test_a_resumed_run_goes_on_where_the_first_stopped(runs, name, source):
    folder, printed = runs[name]
    assert perplexities(printed)[0] == perplexities(runs[source][1])[1]
    assert logged_losses(folder) == pytest.approx(logged_losses(runs["two_epochs"][0])[6:], rel=0.02)


def test_a_resumed_run_exports_the_weights_of_an_uninterrupted_one(runs):
    resumed, whole = (load_file(runs[name][0] / "model" / "model.safetensors") for name in ("resumed", "two_epochs"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_qlora_trains_an_adapter_on_a_sharded_4_bit_base(tmp_path, tiny_llama, text):
    from peft import PeftModel
    from transformers import BitsAndBytesConfig

    strategy = "{class_path: lightning_shard.GroupShardedStrategy, init_args: {stage: 3, persist_below: 0}}"
    options = [*tiny_options(tiny_llama, text), "--model.load_in_4bit=true", f"--trainer.strategy={strategy}"]
    [output] = run_example("finetune_lora", tmp_path, options)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = AutoModelForCausalLM.from_pretrained(tiny_llama, quantization_config=config, device_map="cpu")
    model = PeftModel.from_pretrained(base, tmp_path / "outputs" / "finetune_lora" / "version_0" / "adapter")
    before, after = perplexities(output)
    assert after < 0.9 * before
    # In eval mode bitsandbytes repacks its weights on some CPUs, for a kernel that needs wider layers.
    assert after == pytest.approx(held_out_perplexity(model.train(), tiny_llama, text), rel=0.02)


def test_lora_saves_an_adapter_that_peft_loads(tmp_path, tiny_llama, text):
    from peft import PeftModel

    options = [*tiny_options(tiny_llama, text), "--model.lora_rank=4"]
    printed = run_example("finetune_lora", tmp_path, options, [*options, "--model.meta_init=false"])
    for version, output in enumerate(printed):
        adapter = tmp_path / "outputs" / "finetune_lora" / f"version_{version}" / "adapter"
        model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_llama), adapter)
        before, after = perplexities(output)
        assert after < 0.9 * before
        assert after == pytest.approx(held_out_perplexity(model, tiny_llama, text), rel=0.02)
        assert model.peft_config["default"].r == 4
