"""The private parts of `torch.distributed`, and of CUDA's streams, still do what the package relies on."""

from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_shard._compat import distributed_private as private
from lightning_shard._compat import stream_private
from lightning_shard._compat.torch_private import default_store
from tests import ranks
from tests.engine.side_by_side import on_ranks


@on_ranks(2)
def test_groups_are_listed_and_counted():
    with private.store_prefix("apart"):
        group = dist.new_group()
        default_store().set("key", "")
    assert default_store().check(["apart/key"]) and not default_store().check(["key"])
    assert private.GROUP_NAMES[group] == group.group_name
    dist.recv(torch.ones(1), 0, group) if dist.get_rank() else dist.send(torch.ones(1), 1, group)
    dist.all_reduce(torch.ones(1), group=group)
    assert private.collectives_entered(group) == 2
    dist.destroy_process_group(group)
    assert group not in private.GROUP_NAMES


def _default_timeout():
    dist.init_process_group(timeout=timedelta(hours=3))
    return private.default_timeout()


def test_the_default_groups_timeout():
    assert ranks.run(1, _default_timeout, backend=None) == [timedelta(hours=3)]


def test_the_id_of_the_current_stream():
    if torch.cuda.is_available():
        assert stream_private.current_stream_id()(0) == torch.cuda.current_stream(0).cuda_stream
    assert "def _cuda_getCurrentRawStream(" in (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
