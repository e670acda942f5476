from tests.examples.scripts import logged_losses, perplexities, run_example_on_simulated_gpus


def test_the_demo_learns_at_stages_2_and_3_without_a_race(tmp_path, tiny_llama):
    text = tmp_path / "notes.txt"
    text.write_text("The quick brown fox jumps over the lazy dog.\n" * 20)
    options = [
        f"--model.name={tiny_llama}",
        "--model.lr=2e-2",
        f"--data.text={text}",
        "--data.block_size=32",
        "--data.held_out=2",
        "--trainer.accelerator=cuda",
        "--trainer.devices=2",
        "--trainer.limit_train_batches=4",
        "--trainer.strategy=lightning_shard.GroupShardedStrategy",
        "--trainer.strategy.dtype=bf16",
    ]
    stage_2 = [*options, "--trainer.strategy.stage=2"]
    # By default, weights as small as these would stay whole.
    stage_3 = [*options, "--trainer.strategy.stage=3", "--trainer.strategy.persist_below=0"]
    printed = run_example_on_simulated_gpus("finetune_lm", tmp_path, stage_2, stage_3)
    for version, output in enumerate(printed):
        folder = tmp_path / "outputs" / "finetune_lm" / f"version_{version}"
        before, after = perplexities(output)
        losses = logged_losses(folder)
        assert after < 0.7 * before and losses[-1] < losses[0]
        assert (folder / "model" / "model.safetensors").exists()
