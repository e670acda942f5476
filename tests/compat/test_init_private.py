import inspect
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.overrides import TorchFunctionMode

from lightning_shard import record_init
from lightning_shard._compat import dispatch_private
from lightning_shard._compat import init_private as private
from lightning_shard.meta_init import history
from tests import ranks


class Asking(TorchFunctionMode):
    """Whenever `watched` is called, puts `question` to every frame on the stack."""

    def __init__(self, watched, question):
        self.watched, self.question, self.answers = watched, question, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        frame = inspect.currentframe() if func == self.watched else None
        while frame is not None:
            if (answer := self.question(frame)) is not None:
                self.answers.append((args[0], answer))
            frame = frame.f_back
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "options"),
    [("trunc_normal_", {"mean": 0.5}), ("orthogonal_", {"gain": 3}), ("sparse_", {"sparsity": 0.5}), ("dirac_", {})],
)
def test_a_skipped_initialiser_can_be_called_again_with_its_arguments(name, options):
    shape = (4, 4, 3) if name == "dirac_" else (4, 4)
    with record_init():
        tensor = getattr(nn.init, name)(torch.empty(shape, device="meta"), **options)
    view = history.view_of(tensor)
    if view.step.function.__module__ == "torch.nn.init":  # Older releases of torch do not skip all four.
        torch.manual_seed(view.step.seed)
        assert torch.equal(history.replay(view), getattr(nn.init, name)(torch.empty(shape), **options))
    assert history.fault(view) is None


def test_every_initialiser_that_asks_is_meta_is_known():
    functions = [value for value in vars(nn.init).values() if inspect.isfunction(value)]
    assert {each for each in functions if "is_meta" in each.__code__.co_names} <= set(private._SKIPPED_ON_META.values())


def test_an_unknown_initialiser_that_skips_meta_tensors_is_refused(monkeypatch):
    monkeypatch.setattr(private, "_SKIPPED_ON_META", {})
    monkeypatch.setattr(nn.init, "newer_", eval("lambda tensor: tensor.is_meta", vars(nn.init)), raising=False)
    with record_init():
        nn.init.newer_(torch.empty(2))
        with pytest.raises(RuntimeError, match=r"nn.init.<lambda> treats meta tensors.*Build the model on the CPU"):
            nn.init.newer_(torch.empty(2, device="meta"))


def test_the_tensor_being_loaded():
    layer = nn.Linear(1, 1)
    with Asking(dispatch_private.GET_IS_META, private.tensor_being_loaded) as asking:
        layer.load_state_dict(nn.Linear(1, 1).state_dict())
    assert {id(asked) for asked, answer in asking.answers if asked is answer} == set(map(id, layer.parameters()))


def check_the_tensor_being_distributed():
    mesh, whole = init_device_mesh("cpu", (1,)), torch.ones(2, device="meta")
    with Asking(torch.Tensor.requires_grad_, private.tensor_being_distributed) as asking:
        distributed = distribute_tensor(whole, mesh, [Shard(0)])
    part, answer = asking.answers[-1]
    assert answer is whole and part.untyped_storage() is distributed.to_local().untyped_storage()


def test_the_tensor_being_distributed():
    ranks.run(1, check_the_tensor_being_distributed)


def test_a_renamed_variable_is_an_error(monkeypatch):
    frame = inspect.currentframe()
    monkeypatch.setattr(private, "_LOAD_STATE", frame.f_code)
    with pytest.raises(RuntimeError, match="test_a_renamed_variable_is_an_error has no variable 'param'"):
        private.tensor_being_loaded(frame)


def test_a_subclass_is_a_parameter_by_its_mark():
    marked = nn.Parameter(torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {})))
    assert isinstance(marked, nn.Parameter) and private.unmark_parameter(marked)
    assert not isinstance(marked, nn.Parameter) and not private.unmark_parameter(marked)


def test_the_default_generator_is_told_from_a_copy():
    assert private.is_default_generator(torch.default_generator)
    assert not private.is_default_generator(torch.default_generator.clone_state())


def test_each_seeding_is_a_new_object_and_nothing_else_is():
    torch.manual_seed(-3)
    first = private.last_seeding()
    torch.rand(1)
    torch.set_rng_state(torch.get_rng_state())
    torch.Generator().manual_seed(1)
    assert private.last_seeding() is first
    torch.manual_seed(-3)
    assert private.last_seeding() is not first


def test_a_moved_record_of_seeding_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.xpu, "_lazy_seed_tracker", SimpleNamespace())
    with pytest.raises(RuntimeError, match="last seeding"):
        private.last_seeding()
    with record_init(), torch.random.fork_rng():
        nn.Linear(1, 1)
