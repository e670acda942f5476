"""The demo's real model, which is downloaded on the first run."""

import ctypes
import gc
import sys

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.compare.matmul import multiply_bf16_in_fp32
from lightning_shard.kernels.cpu_matmul import cpu_multiplies
from tests import ranks, training

pytestmark = pytest.mark.slow

STEPS = 4


def losses_of(strategy, precision):
    from finetune_lm import LanguageModel
    from text_files import read_documents

    model, losses = LanguageModel(), []
    text = read_documents(None)[0][:20_000]
    tokens = model.tokenizer(text, return_tensors="pt").input_ids[0, : (STEPS - 1) * 2 * 48]
    batches = list(tokens.view(STEPS - 1, 2, 1, 48)[:, dist.get_rank()])
    batches.append(batches[0])
    record = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: losses.append(trainer.callback_metrics["loss"].item())
    )
    trainer = training.trainer(strategy, precision=precision, gradient_clip_val=1.0, callbacks=[record])
    trainer.fit(model, training.loader(batches))
    return losses


def keep_freed_memory():
    """glibc gives large blocks back to the system, and faulting them in again would take a third of the test's time."""
    if sys.platform == "linux":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def ours_and_ddps():
    keep_freed_memory()
    ours = losses_of("group_sharded_bf16", None)
    gc.collect()
    if not cpu_multiplies(torch.bfloat16):
        multiply_bf16_in_fp32()  # or DDP's steps would take minutes
    return ours, losses_of("ddp", "bf16-mixed")


def test_the_loss_stays_within_two_percent_of_ddp_at_every_step():
    for ours, reference in ranks.run(2, ours_and_ddps, limit=280, fresh=True):
        assert len(ours) == STEPS
        assert ours == pytest.approx(reference, rel=0.02)
        # The control: the last batch is the first again, so a run that never updated would repeat its first loss.
        assert ours[-1] < 0.95 * ours[0]
