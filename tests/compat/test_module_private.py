from collections import OrderedDict

import pytest
import torch
from torch import nn

from lightning_shard._compat import module_private as private


def test_the_tables_are_the_modules_own():
    module, child, buffer = nn.Module(), nn.ReLU(), torch.ones(1)
    private.own_children(module)["child"] = child
    private.own_buffers(module)["buffer"] = buffer
    assert list(module.children()) == [child] and dict(module.named_buffers()) == {"buffer": buffer}


def test_persistent_buffers_and_extra_state_are_in_the_state_dict():
    module = type("WithState", (nn.Module,), {"get_extra_state": lambda self: 1})()
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("dropped", torch.ones(1), persistent=False)
    persistent = [name for name, _ in module.named_buffers() if private.is_persistent(module, name)]
    assert list(module.state_dict()) == [*persistent, private.EXTRA_STATE_KEY]


def test_the_prefix_of_a_compiled_module():
    compiled = torch.compile(nn.Sequential(nn.Linear(1, 1, bias=False)), backend="eager")
    assert list(dict(compiled.named_parameters())) == [f"{private.COMPILED_PREFIX}0.weight"]


def test_the_reset_methods_initialise_torchs_modules():
    for module, name in zip((nn.Linear(4, 4), nn.MultiheadAttention(4, 1)), private.RESET_METHODS, strict=True):
        weight = next(module.parameters())
        weight.data.zero_()
        getattr(module, name)()
        assert weight.any()


def test_module_versions_reach_load_state_dict():
    """BatchNorm excuses a missing batch count only in a state dict from before its version 2."""
    norm = nn.BatchNorm1d(1)
    saved = norm.state_dict()
    copy = OrderedDict((key, value) for key, value in saved.items() if key != "num_batches_tracked")
    assert private.module_versions(copy) is None
    norm.load_state_dict(copy)
    private.set_module_versions(copy, private.module_versions(saved))
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(copy)


def test_a_copy_on_write_shares_memory_until_any_write():
    norm = nn.BatchNorm1d(2)
    # Neither of these raises the tensor's version.
    for write in (lambda: norm.running_var.data.add_(1), lambda: norm(torch.randn(4, 2))):
        before, copy = norm.running_var.clone(), private.copy_on_write(norm.running_var)
        assert torch._C._data_address(copy) == torch._C._data_address(norm.running_var)
        write()
        assert torch.equal(copy, before) and not torch.equal(norm.running_var, before)


def test_a_copy_on_write_leaves_memory_with_numpy():
    buffer = torch.zeros(2)
    array, copy = buffer.numpy(), private.copy_on_write(buffer)
    buffer.add_(1)
    assert array.tolist() == [1, 1] and copy.tolist() == [0, 0]
