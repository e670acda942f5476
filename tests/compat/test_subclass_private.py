import pytest
import torch
from torch import Tensor, nn

from lightning_shard._compat import subclass_private, torch_private


class Ones(Tensor):
    __torch_function__ = torch_private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        with subclass_private.with_callers_autocast():
            cls.saw_autocast = torch.is_autocast_enabled("cpu")
            return func(torch.ones(args[0].shape))


def ones():
    return subclass_private.without_memory(Ones, (3, 3), (1, 3), torch.float32, torch.device("cpu"), 3)


def test_a_tensor_without_memory_has_its_layout_and_cannot_be_pointed_at():
    tensor = ones()
    assert (tensor.shape, tensor.stride(), tensor.storage_offset()) == ((3, 3), (1, 3), 3)
    with pytest.raises(RuntimeError, match=r"no memory that `.data =` could point at"):
        torch.zeros(1).data = tensor


def test_a_parameter_becomes_a_wrapper_and_an_ordinary_one_again():
    param = nn.Parameter(torch.zeros(2), requires_grad=False)
    param.note = "kept"
    subclass_private.become(param, ones(), Ones)
    assert subclass_private.is_wrapper(param) and param.shape == (3, 3)
    subclass_private.become(param, torch.full((2,), 4.0), nn.Parameter)
    assert not subclass_private.is_wrapper(param)
    assert (type(param), param.sum().item(), param.note) == (nn.Parameter, 8, "kept")


def test_an_operator_runs_under_its_callers_autocast():
    for enabled in (True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert ones().sum() == 9 and Ones.saw_autocast == enabled


def test_composite_operators_are_told_from_others():
    assert subclass_private.is_composite(torch.ops.aten.reshape.default)
    assert not subclass_private.is_composite(torch.ops.aten.view.default)
