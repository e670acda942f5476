"""Pretrained weights, saved folders, rollouts and random state, with the model on a device."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_shard import from_pretrained, save_pretrained
from tests import ranks
from tests.accelerator.test_lightning import rank_and_world, run, trainer
from tests.checkpoint.test_rank_state import BATCHES, Noisy, Stream
from tests.hub.families import write
from tests.hub.test_rollouts import gather_one_by_one, generate_between_steps
from tests.hub.test_sharded import Tuned, assert_trained, tokens
from tests.marks import slow_except
from tests.training import loader, strategy


def _in_and_out(hub):
    rank, world = rank_and_world()
    module = Tuned(
        lambda: from_pretrained(hf.AutoModelForCausalLM, hub, attn_implementation="eager", use_kernels=False)
    )
    trainer(strategy(3)).fit(module, loader([tokens(rank, step) for step in range(2)]))
    assert module.model.device.type == "cuda"
    save_pretrained(module.model, "out")
    assert_trained("out", hub, readers=world)


@pytest.mark.slow
def test_a_pretrained_model_is_trained_and_saved(tmp_path):
    write("llama", tmp_path)
    run(2, _in_and_out, tmp_path)


def _resumed():
    unbroken, resumed = Noisy(), Noisy()
    keeper = ModelCheckpoint(Path.cwd(), "{step}", save_top_k=-1, every_n_train_steps=2)
    trainer(strategy(3), callbacks=[keeper], enable_checkpointing=True).fit(unbroken, Stream())
    trainer(strategy(3)).fit(resumed, Stream(), ckpt_path="step=2.ckpt")
    assert resumed.losses == {step: unbroken.losses[step] for step in range(2, BATCHES)}
    assert [set(state["torch"]) for state in torch.load("step=2.ckpt")["rank_states"]] == [{"cpu", "cuda"}] * 2


def test_a_run_with_dropout_resumes_in_mid_epoch():
    """The simulated device draws from the CPU's generator, so this shows the calls, and not a second stream."""
    run(2, _resumed)


@pytest.mark.parametrize("rollout", slow_except([gather_one_by_one], [gather_one_by_one, generate_between_steps]))
def test_rollouts(rollout):
    ranks.run_simulated(2, rollout, 3, "cuda")
