"""Each test fails when one of the private names in `_compat/arrival_private.py` moves."""

import copy
import gc
import multiprocessing
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_shard._compat import arrival_private
from lightning_shard._compat.arrival_private import CALL_SLOT
from tests.marks import needs_torchscript


def test_the_call_slot_runs_in_place_of_hooks_and_forward_and_is_not_copied():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    assert torch.equal(arrival_private.call_past_slot(layer)(x), layer(x)) and not arrival_private.is_compiled(layer)
    vars(layer)[CALL_SLOT] = lambda x: "ours"
    assert layer(x) == "ours" and CALL_SLOT not in vars(copy.deepcopy(layer))


def test_compiled_modules_are_known_and_compiling_is_announced():
    layer, calls = nn.Linear(2, 2), []
    assert arrival_private.is_compiled(torch.compile(layer, backend="eager"))
    layer.compile(backend="eager")
    assert arrival_private.is_compiled(layer)
    arrival_private.before_compiling(calls.append)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    arrival_private.not_before_compiling(calls.append)
    torch.compile(lambda x: x + 2, backend="eager")(torch.ones(1))
    assert len(calls) == 1


KEPT = []


def register(path):
    KEPT.append(nn.Identity())
    arrival_private.at_collection_or_exit(KEPT[-1], Path(path).touch)


def test_a_callback_runs_at_collection_and_at_the_end_of_a_forked_process(tmp_path):
    child = multiprocessing.get_context("fork").Process(target=register, args=[tmp_path / "exit"])
    child.start(), child.join()
    register(tmp_path / "collection")
    assert [path.name for path in tmp_path.iterdir()] == ["exit"]
    KEPT.clear(), gc.collect()
    assert (tmp_path / "collection").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@needs_torchscript
def test_torchscript_passes_over_the_slot():
    layer = nn.Linear(2, 2)
    vars(layer)[arrival_private.CALL_SLOT] = object()
    arrival_private.hide_slot_from_torchscript()
    assert torch.jit.script(layer)(torch.ones(2)).shape == (2,)
