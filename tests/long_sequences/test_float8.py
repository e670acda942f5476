"""The recipe for torchao's float8 layers, as it stands in the manual. Their products are emulated here."""

import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from lightning_shard import GroupShardedStrategy, shard_optimizer
from lightning_shard.engine.params.reading import Reader
from tests import ranks
from tests.engine.side_by_side import on_ranks
from tests.long_sequences.models import assert_same_weights, build, sgd, train
from tests.marks import slow_except

ranks.preload("torchao.float8")
PAGE = Path(__file__).parents[2] / "docs/long-sequences.md"


def by_the_recipe(**changes):
    """The converted model, and the recipe's strategy."""
    from torchao import float8

    names = {"model": build("llama", intermediate_size=32, head_dim=8), "GroupShardedStrategy": GroupShardedStrategy}
    [recipe] = re.findall(r"```python\n(.*?)```", PAGE.read_text().partition("## float8")[2], re.DOTALL)
    with mock.patch.object(float8, "Float8LinearConfig", partial(float8.Float8LinearConfig, emulate=True, **changes)):
        exec(recipe, names)
    return names["model"], names["strategy"]


@pytest.mark.parametrize("stage", slow_except([3], [1, 2, 3]))
@on_ranks(2)
def test_the_recipe_trains_as_one_process_with_no_extra_gather(stage):
    (reference, _), (model, strategy) = by_the_recipe(), by_the_recipe()
    assert sum(type(module).__name__ == "Float8Linear" for module in model.modules()) == 2 * 7
    options = {
        "keep_fp32": strategy.precision_plugin.settings.keep_fp32,
        **({"persist_below": 0} if stage == 3 else {}),
    }
    train(reference, sgd(reference), range(2), half=torch.bfloat16, length=8)
    with mock.patch("lightning_shard.engine.plan.half_copies.LARGE_TENSOR", 256):
        optimizer = shard_optimizer(model, sgd(model), stage=stage, dtype="bf16", **options)
    with mock.patch.object(Reader, "masters", side_effect=AssertionError("a weight's masters are gathered")):
        train(model, optimizer, [dist.get_rank()], half=torch.bfloat16, length=8)
    assert_same_weights(model, reference)


def test_the_float8_all_gather_is_refused_with_its_remedy():
    from lightning_shard.engine.plan.inspection import inspect_model

    model, strategy = by_the_recipe(enable_fsdp_float8_all_gather=True)
    with pytest.raises(ValueError, match="Pass enable_fsdp_float8_all_gather=False"):
        inspect_model(model, strategy.settings)


@pytest.mark.slow
@on_ranks(2)
def test_with_split_sequences():
    """Each rank scales its own positions, so the loss is that of one process but for float8's rounding."""
    (reference, _), (model, _) = by_the_recipe(), by_the_recipe()
    expected = train(reference, sgd(reference), [0], length=8)
    losses = train(model, shard_optimizer(model, sgd(model), context_parallel_size=2), [0], length=8)
    torch.testing.assert_close(losses, expected, rtol=2**-4, atol=0)
