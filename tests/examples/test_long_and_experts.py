import pytest

from tests.examples.scripts import logged_losses, perplexities, run_example

pytestmark = pytest.mark.slow


def run(script, folder, model, option, *arguments):
    """With the strategy's option at 2, and then at 1. Returns what each printed."""
    text = folder / "notes.txt"
    text.write_text("".join(f"{number} squared is {number**2}.\n" for number in range(60)))
    common = [f"--model.name={model}", f"--data.text={text}", "--data.block_size=33", "--data.held_out=2", *arguments]
    common += ["--trainer.limit_train_batches=6", "--trainer.strategy.dtype=fp32", "--model.lr=0.01"]
    return run_example(script, folder, common, [*common, *option], limit=280)


def test_long_documents(tmp_path, tiny_llama):
    split, whole = run("finetune_long", tmp_path, tiny_llama, ["--trainer.strategy.context_parallel_size=1"])
    before, after = perplexities(split)
    assert after < 0.8 * before and before == pytest.approx(perplexities(whole)[0], abs=0.02)
    assert "Trained on 198 tokens" in split and "Trained on 396 tokens" in whole


def test_experts(tmp_path, tiny_llama):
    spread, _ = run(
        "train_experts", tmp_path, tiny_llama, ["--trainer.strategy.expert_parallel_size=1"], "--model.width=32"
    )
    before, after = perplexities(spread)
    assert after < 0.8 * before
    first, second = (logged_losses(tmp_path / f"outputs/train_experts/version_{run}") for run in (0, 1))
    assert first == pytest.approx(second, rel=1e-3)
