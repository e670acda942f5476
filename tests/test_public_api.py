"""The strategy names keep their meaning, senseless values are refused, and the plugins list every option."""

import inspect
from dataclasses import fields
from datetime import timedelta
from functools import partial

import pytest
from lightning.pytorch.strategies import StrategyRegistry

from lightning_shard import GroupShardedPrecision, GroupShardedStrategy, ShardedEMA, from_pretrained, shard_optimizer
from lightning_shard.engine.grads.loss_scale import LossScale
from lightning_shard.engine.plan.settings import PrecisionSettings, Settings


def test_the_strategy_names_keep_their_meaning():
    variants = {"": {}, "_spawn": {"start_method": "spawn"}, "_notebook": {"start_method": "fork"}}
    variants |= {f"_stage_{stage}": {"stage": stage} for stage in (1, 2, 3)}
    variants |= {f"_stage_{stage}_offload": {"stage": stage, "offload": True} for stage in (2, 3)}
    for dtype in ("bf16", "fp16"):
        for suffix, arguments in variants.items():
            entry = StrategyRegistry[f"group_sharded_{dtype}{suffix}"]
            assert (entry["strategy"], entry["init_params"]) == (GroupShardedStrategy, {"dtype": dtype, **arguments})


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (ShardedEMA, "decay", float("nan")),
        (ShardedEMA, "decay", 1.5),
        (ShardedEMA, "update_every_n_steps", 0),
        (ShardedEMA, "update_starting_at_step", -1),
        (partial(GroupShardedPrecision, "fp16"), "init_scale", 1e300),
        (GroupShardedStrategy, "timeout", timedelta(days=10**6)),
        (GroupShardedStrategy, "timeout", timedelta(0)),
        (partial(from_pretrained, object, "folder"), "tp_mesh", "none"),
    ],
)
def test_a_senseless_value_is_refused(make, name, value):
    with pytest.raises(ValueError, match=f"{name}=.* is not allowed"):
        make(**{name: value})


def test_the_plugins_list_every_option():
    """LightningCLI reads their signatures, and they refuse what they do not list."""
    listed = {*inspect.signature(GroupShardedStrategy).parameters, *inspect.signature(GroupShardedPrecision).parameters}
    declared = {field.name for kind in (Settings, PrecisionSettings, LossScale) for field in fields(kind)}
    assert declared - listed == {"precision", "enabled"}


@pytest.mark.parametrize("name", ["stages", "precision", "enabled"])
def test_shard_optimizer_refuses_an_unknown_option(name):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
        shard_optimizer(None, None, **{name: 1})
