"""`lightning.pytorch` and `pytorch_lightning` side by side. tests/standalone runs the Trainer's tests on the second."""

import importlib
import importlib.util
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import lightning.pytorch
import pytest
from torch.testing import assert_close

import lightning_shard
from lightning_shard.plugin import registry
from tests import ranks
from tests.plugin import habits
from tests.training import Module, batches, loader, strategy


def other_classes():
    return importlib.import_module("lightning_shard.pytorch_lightning")


def check_names_follow_the_import(first):
    assert importlib.util.find_spec("pytorch_lightning") is not None and "pytorch_lightning" not in sys.modules
    importlib.import_module(first)
    other = sys.modules["pytorch_lightning"]
    assert type(other.__loader__) is type(other.__spec__.loader) is type(lightning.__loader__)
    for name, arguments in registry.NAMES.items():
        entry = other.strategies.StrategyRegistry[name]
        assert entry["init_params"] == arguments and entry["strategy"].__module__ == "lightning_shard.pytorch_lightning"


@pytest.mark.parametrize("first", ["pytorch_lightning.cli", "lightning_shard.pytorch_lightning"])
def test_pytorch_lightning_is_not_loaded_and_gets_the_names_once_it_is(first):
    ranks.run(1, check_names_follow_the_import, first, backend=None)


IMPORTED_FIRST = """
import sys, pytorch_lightning as pl
from lightning_utilities.core import rank_zero
before = set(sys.modules)
import lightning_shard, lightning_shard.fabric
assert not {"transformers", "peft", "bitsandbytes", "torchao"} & (sys.modules.keys() - before)
assert rank_zero.log.name.startswith("pytorch_lightning."), rank_zero.log
assert pl.Trainer(strategy="group_sharded_bf16_stage_3", accelerator="cpu", logger=False).strategy.stage == 3
"""


@pytest.mark.slow
def test_pytorch_lightning_imported_first_gets_the_names_and_keeps_its_logger():
    result = subprocess.run([sys.executable, "-c", IMPORTED_FIRST], capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr


def test_another_release_of_pytorch_lightning_is_refused_only_when_a_name_is_used():
    other = importlib.import_module("pytorch_lightning")
    with mock.patch.dict(other.strategies.StrategyRegistry), mock.patch.object(other, "__version__", "2.4.0"):
        registry.register()
        with pytest.raises(ImportError, match=rf"2\.4\.0 is installed.*pytorch-lightning=={lightning.__version__}"):
            other.Trainer(accelerator="cpu", strategy="group_sharded_bf16")


def test_a_class_of_the_wrong_namespace_is_told_the_right_path():
    other, theirs = other_classes(), importlib.import_module("pytorch_lightning")
    for trainer, wrong, right, path in [
        (theirs.Trainer, lightning_shard, other, "from lightning_shard.pytorch_lightning for pytorch_lightning"),
        (lightning.Trainer, other, lightning_shard, "from lightning_shard for lightning.pytorch"),
    ]:
        with pytest.raises(ValueError, match=path):
            trainer(accelerator="cpu", strategy=wrong.GroupShardedStrategy())
        with pytest.raises(Exception, match=path):
            trainer(accelerator="cpu", strategy="group_sharded_bf16", plugins=[wrong.GroupShardedPrecision()])
        with pytest.raises(ValueError, match=path):
            right.GroupShardedStrategy(precision_plugin=wrong.GroupShardedPrecision())


def check_scvi_needs_an_instance():
    """tests/libraries has the same with scvi-tools itself."""
    theirs = type("Trainer", (lightning.Trainer,), {})
    options = {"accelerator": "cpu", "devices": 2, "barebones": True, "max_steps": 1}
    with mock.patch.dict(sys.modules, {"scvi.train": SimpleNamespace(Trainer=theirs)}):
        for kind, chosen in [(theirs, strategy(2)), (lightning.Trainer, "group_sharded_bf16")]:
            kind(strategy=chosen, **options).fit(Module(), loader(batches(1)))
        with pytest.raises(ValueError, match="Pass an instance"):
            theirs(strategy="group_sharded_bf16", **options).fit(Module(), loader(batches(1)))


def test_scvi_tools_needs_an_instance():
    ranks.run(2, check_scvi_needs_an_instance)


def check_checkpoints_move():
    other = importlib.import_module("tests.standalone.plugin.habits")
    expected = habits.fit(strategy(2, dtype="fp16"), max_epochs=2, validation=0)
    for first, second, form in [(habits, other, "sharded"), (other, habits, "full")]:
        saved = first.fit(first.strategy(3, dtype="fp16", checkpoint_format=form), validation=0)
        saved.save_checkpoint(f"{form}.ckpt")
        resumed = second.fit(second.strategy(2, dtype="fp16"), ckpt_path=f"{form}.ckpt", max_epochs=2, validation=0)
        assert type(saved) is not type(resumed)
        assert resumed.precision_plugin.state_dict() == expected.precision_plugin.state_dict()
        assert_close(habits.weights(resumed), habits.weights(expected), **habits.AS_DDP)


def test_a_checkpoint_moves_between_the_namespaces():
    ranks.run(2, check_checkpoints_move, fresh=False)
