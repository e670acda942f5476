import copy
import inspect
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lightning_shard import DistributedFusedLamb, GroupShardedPrecision, GroupShardedStrategy
from tests import ranks, training

# No value here is its argument's default.
STRATEGY = {
    "stage": 3,
    "dtype": "fp16",
    "reduce_dtype": "bf16",
    "bucket_size": 400,
    "overlap": False,
    "fuse_grad_accumulation": False,
    "sync_buffers": False,
    "offload": True,
    "shard_size": "node",
    "tensor_parallel_size": 2,
    "unit_classes": ["tests.training.Block"],
    "replicated_classes": ["*.head"],
    "persist_below": 0,
    "reshard_after_forward": False,
    "activation_checkpointing": ["Block"],
    "checkpoint_format": "sharded",
    "save_in_background": True,
    "start_method": "spawn",
    "process_group_backend": "gloo",
    "timeout": "0:05:00",
    "state_dtype": "int8",
    "replay": False,
    "activation_offload": True,
    "context_parallel_size": 2,
    "expert_parallel_size": 2,
}
STRATEGY_PLUGINS = {
    "parallel_devices": ["cpu", "cpu"],
    "cluster_environment": {"class_path": "lightning.pytorch.plugins.environments.LightningEnvironment"},
    "checkpoint_io": {"class_path": "lightning.pytorch.plugins.TorchCheckpointIO"},
}
PRECISION = {
    "dtype": "fp16",
    "level": "O1",
    "master_grad": False,
    "promote": False,
    "keep_fp32": ["*.stem"],
    "init_scale": 64.0,
    "growth_interval": 7,
    "growth_factor": 4.0,
    "backoff_factor": 0.25,
    "backoff_after": 2,
    "dynamic_scale": False,
}
LAMB = {
    "lr": 0.02,
    "betas": [0.8, 0.9],
    "eps": 1e-4,
    "weight_decay": 0.5,
    "max_grad_norm": 0.1,
    "clip_after_allreduce": False,
    "use_master_param_norm": False,
    "exclude_from_weight_decay_fn": f"{__name__}.is_vector",
}


def is_vector(parameter):
    return parameter.ndim == 1


class Model(training.Module):
    def __init__(self):
        super().__init__()

    def train_dataloader(self):
        return training.loader(training.batches(3))


def configured(path, arguments):
    return {"class_path": path, "init_args": copy.deepcopy(arguments)}


def every_argument():
    precision = configured("lightning_shard.GroupShardedPrecision", PRECISION)
    strategy = configured(
        "lightning_shard.GroupShardedStrategy", {**STRATEGY, **STRATEGY_PLUGINS, "precision_plugin": precision}
    )
    return {
        "trainer": {"strategy": strategy, "logger": False},
        "optimizer": configured("lightning_shard.DistributedFusedLamb", LAMB),
    }


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Builds everything from a YAML text and flags, and runs nothing."""

    def build(config, *flags):
        (tmp_path / "config.yaml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
        monkeypatch.setattr(sys, "argv", ["train.py", f"--config={tmp_path / 'config.yaml'}", *flags])
        return LightningCLI(Model, run=False, seed_everything_default=False)

    return build


def as_in_yaml(value):
    return list(value) if isinstance(value, tuple) else value


def assert_every_argument_arrived(built):
    strategy, optimizer = built.trainer.strategy, built.model.configure_optimizers()
    precision = strategy.precision_plugin
    held = {**vars(strategy.settings), **{name.lstrip("_"): value for name, value in vars(strategy).items()}}
    assert {name: as_in_yaml(held[name]) for name in STRATEGY} == {**STRATEGY, "timeout": timedelta(minutes=5)}
    assert strategy.parallel_devices == [torch.device("cpu")] * 2
    held = {**vars(precision.settings), **vars(precision.scaling)}
    assert {name: as_in_yaml(held[name]) for name in PRECISION} == PRECISION
    held = {**vars(optimizer), **optimizer.defaults}
    assert {name: as_in_yaml(held[name]) for name in LAMB} == {**LAMB, "exclude_from_weight_decay_fn": is_vector}


def test_yaml_sets_every_argument(cli):
    for cls, given in [
        (GroupShardedStrategy, {*STRATEGY, *STRATEGY_PLUGINS, "precision_plugin", "accelerator", "ddp_arguments"}),
        (GroupShardedPrecision, {*PRECISION}),
        (DistributedFusedLamb, {*LAMB, "params"}),
    ]:
        assert set(inspect.signature(cls).parameters) == given
    assert_every_argument_arrived(cli(every_argument()))
    # Lightning takes an accelerator or parallel_devices from a strategy, but not both.
    strategy = configured("lightning_shard.GroupShardedStrategy", {"accelerator": {"class_path": "CPUAccelerator"}})
    built = cli({"trainer": {"strategy": strategy, "logger": False}})
    assert built.config.trainer.strategy.init_args.accelerator.class_path.endswith(".CPUAccelerator")
    assert built.trainer.strategy.root_device == torch.device("cpu")


def printed_config(cli, capsys, config):
    with pytest.raises(SystemExit) as stop:
        cli(config, "--print_config")
    assert stop.value.code == 0
    return capsys.readouterr().out


def test_a_printed_config_keeps_every_argument(cli, capsys):
    assert_every_argument_arrived(cli(printed_config(cli, capsys, every_argument())))


def test_a_printed_config_keeps_the_defaults(cli, capsys):
    config = {
        "trainer": {
            "strategy": configured("lightning_shard.GroupShardedStrategy", {}),
            "plugins": [configured("lightning_shard.GroupShardedPrecision", {})],
            "logger": False,
        },
        "optimizer": configured("lightning_shard.DistributedFusedLamb", {}),
    }
    built = cli(printed_config(cli, capsys, config))
    assert built.trainer.strategy.settings == GroupShardedStrategy().settings
    assert built.trainer.precision_plugin.settings == GroupShardedPrecision().settings
    assert built.model.configure_optimizers().defaults == DistributedFusedLamb(Model().parameters()).defaults


def test_flags_take_a_registered_name_or_a_class_and_its_arguments(cli):
    config = {"trainer": {"logger": False, "accelerator": "cpu"}}
    for name, expected in {"group_sharded_bf16": (2, "bf16"), "group_sharded_fp16_stage_3": (3, "fp16")}.items():
        strategy = cli(config, f"--trainer.strategy={name}").trainer.strategy
        assert (strategy.stage, strategy.dtype) == expected
    flags = ["--trainer.strategy=GroupShardedStrategy", "--trainer.strategy.stage=3", "--trainer.strategy.shard_size=1"]
    strategy = cli(config, *flags, "--trainer.strategy.unit_classes=[Block]").trainer.strategy
    assert (strategy.stage, strategy.shard_size, strategy.settings.unit_classes) == (3, 1, ("Block",))


def test_the_manuals_config_builds(cli):
    manual = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
    built = cli(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1], "--trainer.logger=false")
    assert built.trainer.strategy.stage == 3
    assert built.trainer.precision_plugin.settings.keep_fp32 == ("*.head",)
    assert built.model.configure_optimizers().max_grad_norm == 1.0


@pytest.mark.parametrize("key", ["bucket_size", "init_scale", "max_grad_norm"])
def test_a_misspelt_key_fails_by_name(cli, capsys, key):
    misspelt = key.replace("_", "")
    with pytest.raises(SystemExit) as stop:
        cli(yaml.safe_dump(every_argument()).replace(key, misspelt))
    assert stop.value.code == 2
    assert f"Option '{misspelt}' is not accepted" in capsys.readouterr().err


def fit_by_cli_and_by_hand():
    quiet = ["--trainer.max_epochs=1", "--trainer.use_distributed_sampler=false", "--trainer.enable_progress_bar=false"]
    quiet += ["--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.logger=CSVLogger"]
    quiet += ["--trainer.logger.save_dir=logs", "--trainer.enable_checkpointing=false"]

    def fit(*arguments):
        sys.argv = ["train.py", "fit", *arguments]
        return LightningCLI(Model).model.state_dict()

    by_name = fit(*quiet, "--trainer.strategy=group_sharded_bf16")
    lamb = {**LAMB, "clip_after_allreduce": True}
    config = {
        "trainer": {
            "strategy": configured("lightning_shard.GroupShardedStrategy", training.small(3)),
            "plugins": [configured("lightning_shard.GroupShardedPrecision", {"keep_fp32": ["*.stem"]})],
        },
        "optimizer": configured("lightning_shard.DistributedFusedLamb", lamb),
    }
    by_yaml = fit(f"--config={yaml.safe_dump(config, default_flow_style=True)}", *quiet)
    by_saved_config = fit("--config=logs/lightning_logs/version_1/config.yaml")

    lamb["exclude_from_weight_decay_fn"] = is_vector
    by_hand = training.Module(make_optimizer=lambda parameters: DistributedFusedLamb(parameters, **lamb))
    trainer = training.trainer(training.strategy(3), plugins=[GroupShardedPrecision(keep_fp32=["*.stem"])])
    trainer.fit(by_hand, training.loader(training.batches(3)))
    return by_name, by_yaml, by_saved_config, by_hand.state_dict()


def test_fit_trains_as_python_would_and_its_saved_config_runs_again():
    expected = training.master_weight_loop(training.Module(), training.sgd, world=2, steps=3, dtype=torch.bfloat16)
    for by_name, by_yaml, by_saved_config, by_hand in ranks.run(2, fit_by_cli_and_by_hand):
        # One bf16 rounding of a gradient near 1, times the rate.
        torch.testing.assert_close(by_name, expected, rtol=0, atol=0.05 * 2**-8)
        torch.testing.assert_close(by_yaml, by_hand, rtol=0, atol=0)
        torch.testing.assert_close(by_saved_config, by_hand, rtol=0, atol=0)
