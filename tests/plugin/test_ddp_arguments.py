"""A call of `DDPStrategy` whose class name has been changed works as before, or says what to change."""

import pytest
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.testing import assert_close

from lightning_shard import GroupShardedStrategy, fabric
from tests.engine.side_by_side import on_ranks
from tests.plugin.habits import AS_DDP, Whole, fit, weights
from tests.training import strategy


@on_ranks(2)
def test_hints_for_ddp_give_its_result():
    def trained(chosen):
        module = Whole()
        module.unused = nn.Linear(2, 2)
        return weights(fit(chosen, module, validation=0))

    for hints in ({"find_unused_parameters": True, "gradient_as_bucket_view": True}, {"static_graph": True}):
        assert_close(trained(strategy(2, **hints)), trained(DDPStrategy(**hints)), **AS_DDP)


@pytest.mark.parametrize("cls", [GroupShardedStrategy, fabric.GroupShardedStrategy])
def test_the_other_arguments_are_refused_with_what_to_pass(cls):
    cls(ddp_comm_hook=None)
    for arguments, remedy in [
        ({"bucket_cap_mb": 25}, "pass bucket_size"),
        ({"broadcast_buffers": False}, "Pass sync_buffers"),
        ({"ddp_comm_hook": print}, "reduce_dtype='bf16'"),
        ({"find_unused_parameters": "yes"}, "find_unused_parameters='yes' is not allowed"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            cls(**arguments)
    with pytest.raises(TypeError, match="unexpected keyword argument 'stages'"):
        cls(stages=3)
