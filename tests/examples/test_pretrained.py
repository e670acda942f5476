"""The demo's real model, which is downloaded on the first run."""

import pytest

from tests.examples.scripts import logged_losses, run_example


def test_the_loss_stays_within_two_percent_of_ddp_at_every_step(tmp_path):
    short = [
        "--data.block_size=24",
        "--data.held_out=2",
        "--trainer.limit_train_batches=4",
        "--trainer.enable_checkpointing=false",
    ]
    ddp = ["--trainer.strategy=ddp", "--trainer.precision=bf16-mixed"]
    run_example("finetune_lm", tmp_path, short, [*short, *ddp], limit=280)
    ours, reference = (logged_losses(tmp_path / "outputs" / "finetune_lm" / f"version_{run}") for run in (0, 1))
    assert len(ours) == 4
    assert ours == pytest.approx(reference, rel=0.02)
