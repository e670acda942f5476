"""Lightning libraries, trained through their own APIs on two ranks, against DDP. `make test-libraries` runs this file.

Its name keeps it out of the default suite, which does not install them.
"""

import anndata
import darts
import darts.models
import lightning
import numpy as np
import pandas as pd
import pytest
import pytorch_forecasting
import scvi
import torch
import torch.distributed as dist
from torch.testing import assert_close

import lightning_shard
import lightning_shard.pytorch_lightning
from tests import ranks
from tests.engine.side_by_side import naming, on_ranks
from tests.plugin.habits import AS_DDP
from tests.training import STAGES, small

ranks.preload("darts.models.forecasting.nbeats", "pytorch_forecasting", "scvi")
QUIET = {"accelerator": "cpu", "devices": 2, "logger": False, "enable_progress_bar": False}
DDP = "ddp_find_unused_parameters_true"


def wave(length):
    return (np.sin(np.arange(length) / 3) + np.random.default_rng(0).normal(0, 0.1, length)).astype("float32")


def train_darts(strategy, **options):
    """N-BEATS, whose library imports `pytorch_lightning`."""
    series = darts.TimeSeries.from_values(wave(43))
    model = darts.models.NBEATSModel(
        input_chunk_length=8,
        output_chunk_length=4,
        num_stacks=2,
        num_layers=2,
        layer_widths=16,
        batch_size=4,
        n_epochs=2,
        random_state=0,
        optimizer_cls=torch.optim.SGD,
        optimizer_kwargs={"lr": 0.02, "momentum": 0.9},
        pl_trainer_kwargs={**QUIET, "strategy": strategy, **options},
    )
    model.fit(series, val_series=series)
    assert (model.trainer.world_size, model.trainer.global_step) == (2, 8)
    return model.model


def train_pytorch_forecasting(strategy, **options):
    """A Temporal Fusion Transformer, with its LSTMs, shared layers and gradient clipping."""
    lightning.seed_everything(0)
    frame = pd.DataFrame({"value": wave(43), "time": np.arange(43), "series": "a"})
    data = pytorch_forecasting.TimeSeriesDataSet(
        frame,
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=8,
        max_prediction_length=4,
        time_varying_unknown_reals=["value"],
        add_relative_time_idx=True,
    )
    model = pytorch_forecasting.TemporalFusionTransformer.from_dataset(
        data, hidden_size=8, attention_head_size=2, learning_rate=0.05, optimizer="SGD"
    )
    trainer = lightning.Trainer(
        **QUIET, strategy=strategy, max_epochs=2, gradient_clip_val=0.5, enable_checkpointing=False, **options
    )
    trainer.fit(model, data.to_dataloader(batch_size=4), data.to_dataloader(train=False, batch_size=8))
    assert trainer.global_step == 8
    return model


def train_scvi(strategy, **options):
    """scVI. It uses its distributed sampler only if the strategy is a DDPStrategy, or has "ddp" in its name."""
    scvi.settings.seed = 0
    cells = anndata.AnnData(np.random.default_rng(0).poisson(3, (64, 20)).astype("float32"))
    scvi.model.SCVI.setup_anndata(cells)
    model = scvi.model.SCVI(cells, n_hidden=16, n_latent=4)
    model.train(max_epochs=2, train_size=0.5, batch_size=4, strategy=strategy, accelerator="cpu", devices=2, **options)
    assert model.trainer.global_step == 8
    return model.module


LIBRARIES = {
    "darts": (train_darts, lightning_shard.pytorch_lightning.GroupShardedStrategy),
    "pytorch-forecasting": (train_pytorch_forecasting, lightning_shard.GroupShardedStrategy),
    "scvi-tools": (train_scvi, lightning_shard.GroupShardedStrategy),
}


def flat(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


@pytest.mark.parametrize("library", LIBRARIES)
@on_ranks(2, limit=280)
def test_every_stage_equals_ddp_and_bf16_follows_it(library):
    train, strategy = LIBRARIES[library]
    expected = train(DDP)
    for stage in STAGES:
        with naming(f"stage {stage}"):
            assert_close(train(strategy(**small(stage))).state_dict(), expected.state_dict(), **AS_DDP)
    with torch.backends.mkldnn.flags(enabled=False):  # oneDNN has no bf16 LSTM on many processors
        in_bf16 = train(strategy(dtype="bf16") if library == "scvi-tools" else "group_sharded_bf16")
        mixed = train(DDP, precision="bf16-mixed")
    ours, theirs = ((flat(model) - flat(expected)).norm() for model in (in_bf16, mixed))
    if dist.get_rank() == 0:
        print(
            f"{library}: the distance from the fp32 weights is {ours:.2g} in bf16, and {theirs:.2g} under DDP in bf16"
        )
    # Both round at the same places, but not the same values, so only the size of the error can agree.
    assert 0 < ours < 2 * theirs


@on_ranks(2)
def test_scvi_tools_is_refused_a_name():
    with pytest.raises(ValueError, match="Pass an instance"):
        train_scvi("group_sharded_bf16")
