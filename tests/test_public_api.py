"""The strategy names keep their meaning, senseless values are refused, and all signatures have the same defaults."""

import inspect
from collections import defaultdict
from datetime import timedelta
from functools import partial

import pytest
from lightning.pytorch.strategies import StrategyRegistry

from lightning_shard import GroupShardedPrecision, GroupShardedStrategy, ShardedEMA, from_pretrained, plan, shard_optimizer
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


def test_defaults_agree():
    places = (
        GroupShardedStrategy,
        GroupShardedPrecision,
        shard_optimizer,
        plan,
        Settings,
        PrecisionSettings,
        LossScale,
    )
    defaults = defaultdict(dict)
    for place in places:
        for name, parameter in inspect.signature(place).parameters.items():
            if parameter.default is not parameter.empty:
                defaults[name][place.__name__] = parameter.default
    # `dtype` differs on purpose: the strategy follows the Trainer, and the plugin and the planner assume bf16.
    assert defaults.pop("dtype")["shard_optimizer"] == PrecisionSettings().dtype
    shared = {name: values for name, values in defaults.items() if len(values) > 1}
    assert {"stage", "persist_below", "level", "init_scale"} <= shared.keys()
    assert {name: values for name, values in shared.items() if len(set(values.values())) > 1} == {}
