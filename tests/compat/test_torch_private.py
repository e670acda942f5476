"""Fails when a private part of torch moves, or changes its meaning."""

from collections import namedtuple

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_shard._compat import torch_private
from tests.engine.side_by_side import on_ranks
from tests.marks import HAS_TORCHSCRIPT


class Untouchable(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} reached the subclass")


def test_the_fate_of_a_gradient():
    weight, x, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []

    def graph():
        product = weight * x
        accumulator = product.grad_fn.next_functions[0][0]
        product.register_hook(lambda _: seen.append(torch_private.grad_destination(accumulator)))
        return product.sum()

    graph().backward()
    torch.autograd.grad(graph(), weight)
    torch.autograd.grad(graph(), x)
    assert seen == ["accumulated", "returned", "unwanted"]


def test_callbacks_run_when_backward_ends():
    weight, seen = torch.ones(1, requires_grad=True), []

    def hook(_):
        seen.append((torch_private.in_backward(), torch_private.running_node().name()))
        torch_private.at_end_of_backward(lambda: seen.append((weight.grad.item(), torch_private.running_node())))

    weight.register_hook(hook)
    (2 * weight).sum().backward()
    assert seen == [(True, "torch::autograd::AccumulateGrad"), (2.0, None)] and not torch_private.in_backward()


def test_a_parameter_keeps_its_identity_on_other_memory():
    for device in ("cpu", "meta"):
        param, memory = nn.Parameter(torch.zeros(2, device=device)), torch.ones(2, dtype=torch.bfloat16)
        torch_private.point_at(param, memory)
        assert (param.data_ptr(), param.dtype, param.requires_grad) == (memory.data_ptr(), torch.bfloat16, True)


def test_the_innermost_saved_tensor_hooks_are_found():
    assert torch_private.saved_tensor_hooks() is None
    with saved_tensors_hooks(torch.neg, torch.abs):
        assert torch_private.saved_tensor_hooks() == (torch.neg, torch.abs)


def test_a_running_profiler_is_noticed():
    assert not torch_private.profiling()
    with torch.profiler.profile():
        assert torch_private.profiling()


def test_function_modes_are_noticed_but_not_a_default_device():
    with torch.device("cpu"):
        assert not torch_private.in_function_mode()
        with torch.overrides.BaseTorchFunctionMode():
            assert torch_private.in_function_mode()
    assert not torch_private.in_function_mode()


def test_readers_and_writers_get_around_a_subclass():
    param, grad = nn.Parameter(torch.zeros(2, 3)), torch.ones(2, 3)
    hook, address = param.register_post_accumulate_grad_hook(print), param.data_ptr()
    with torch.no_grad():
        param.add_(1)
    param.__class__ = Untouchable
    torch_private.set_grads([param], [grad])
    assert torch_private.read_all(torch_private.GRAD, [param])[0] is grad
    for reader, expected in (
        (torch_private.REQUIRES_GRAD, True),
        (torch_private.VERSION, 1),
        (torch_private.DATA_PTR, address),
        (torch_private.POST_ACCUMULATE_HOOKS, {hook.id: print}),
    ):
        assert torch_private.read_all(reader, [param]) == [expected]
    assert torch_private.version_of(param) == 1
    with torch_private.without_subclass_overrides():
        torch_private.SET_GRAD(param, None)
        torch_private.SET_DATA(param, grad)
        assert param.grad is None and param.data_ptr() == grad.data_ptr()
    with torch.inference_mode():
        assert torch_private.version_of(torch.ones(1)) == 0


def test_a_wrapper_subclass_gets_whole_lists_from_torchs_clipping():
    seen = []

    class Wrapper(Tensor):
        __torch_function__ = torch_private.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return [torch.tensor(3.0), torch.tensor(4.0)] if isinstance(args[0], list) else torch.tensor(1.0)

    wrappers = [torch_private.make_wrapper_subclass(Wrapper, (2, 3), dtype=torch.float32) for _ in range(2)]
    assert wrappers[0].shape == (2, 3) and type(wrappers[0].sum()) is Tensor
    supported = torch.utils._foreach_utils._foreach_supported_types
    torch_private.allow_foreach(Wrapper)
    try:
        assert nn.utils.get_total_norm(wrappers) == 5 and seen[1:] == [torch.ops.aten._foreach_norm.Scalar]
    finally:
        supported.remove(Wrapper)


def test_trees_are_walked():
    pair, one = namedtuple("pair", "first second"), torch.ones(())
    tree = {"a": [1, pair(one, 2)]}
    assert torch_private.tree_leaves(tree) == [1, one, 2]
    assert torch_private.tree_map(int, tree) == {"a": [1, pair(1, 2)]}
    assert torch_private.tree_map_only(Tensor, torch.neg, tree)["a"][1].first == -1


def test_each_backward_pass_has_a_number():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: seen.append(torch_private.backward_id()))
    weight.sum().backward(), weight.sum().backward()
    assert torch_private.backward_id() == -1 and len({-1, *seen}) == 3


def test_storages_are_told_apart():
    flat = torch.zeros(4)
    assert torch_private.storage_id(flat) == torch_private.storage_id(flat[2:]) != torch_private.storage_id(flat + 1)
    assert torch_private.has_storage(flat) and not torch_private.has_storage(flat.to_sparse())


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_tracing_and_function_transforms_are_noticed():
    seen = []

    def look(x):
        seen.append((torch_private.is_tracing(), torch_private.in_function_transform()))
        return x + 1

    look(torch.ones(1)), torch.vmap(look)(torch.ones(1))
    assert seen == [(False, False), (False, True)]
    if HAS_TORCHSCRIPT:
        torch.jit.trace(look, torch.ones(1), check_trace=False)
        assert seen[2:] == [(True, False)]


def test_a_function_is_kept_from_the_compiler():
    def plain(x):
        return x + 1, torch.compiler.is_dynamo_compiling()

    @torch_private.never_compiled
    def kept(x):
        return plain(x)

    assert not torch.compile(kept, backend="eager")(torch.ones(1))[1]
    assert torch.compile(plain, backend="eager")(torch.ones(1))[1]


def test_gradient_hooks_of_both_kinds_are_counted():
    param = nn.Parameter(torch.ones(1))
    assert torch_private.is_trained_with_hooks(param, 0)
    param.register_hook(print), param.register_post_accumulate_grad_hook(print)
    assert torch_private.is_trained_with_hooks(param, 2) and not torch_private.is_trained_with_hooks(param, 1)
    assert not torch_private.is_trained_with_hooks(param.requires_grad_(False), 2)


def test_grad_dtype_follows_the_dtype_again_and_hooks_stay():
    layer, seen = nn.Linear(1, 1), []
    layer.weight.register_hook(lambda _: seen.append("before"))
    layer.weight.register_post_accumulate_grad_hook(lambda _: seen.append("after"))
    layer.weight.grad_dtype = None
    torch_private.unset_grad_dtype(layer.weight)
    layer.weight.sum().backward()
    assert seen == ["before", "after"] and layer.weight.grad_dtype == torch.float32
    layer.zero_grad()
    assert layer.double().weight.grad_dtype == torch.float64


def test_a_modules_tables_of_hooks_and_parameters():
    layer = nn.Linear(1, 1)
    kinds = ("forward_pre", "forward", "full_backward_pre", "full_backward", "state_dict_pre", "load_state_dict_pre")
    handles = [getattr(layer, f"register_{kind}_hook")(print) for kind in kinds]
    keys = {key for name in torch_private.MODULE_HOOK_TABLES for key in vars(layer)[name]}
    assert keys == {handle.id for handle in handles}
    torch_private.own_parameters(layer)["bias"] = None
    assert layer.bias is None and torch_private.own_parameters(layer)["weight"] is layer.weight


@pytest.mark.parametrize("first", [False, True])
def test_our_forward_hooks_see_keywords_and_run_after_an_error(first):
    layer, seen = nn.Linear(2, 1), []
    layer.register_forward_pre_hook(lambda *_: seen.append("user"))
    remove = torch_private.add_forward_hooks(
        layer, -1, lambda module, args, kwargs: seen.extend(kwargs), lambda *_: seen.append("after"), first
    )
    with pytest.raises(RuntimeError, match="shapes"):
        layer(input=torch.ones(1, 3))
    remove()
    layer(torch.ones(2))
    assert seen == [*(["input", "user"] if first else ["user", "input"]), "after", "user"]


def test_all_but_the_given_parameters_are_moved():
    norm = nn.BatchNorm1d(2)
    torch_private.move_all_but(norm, {norm.weight}, torch.device("meta"))
    assert norm.running_mean.is_meta and norm.bias.is_meta and not norm.weight.is_meta


def test_every_batch_normalisation_has_one_base():
    kinds = (nn.BatchNorm1d, nn.BatchNorm3d, nn.LazyBatchNorm2d, nn.SyncBatchNorm)
    assert all(issubclass(kind, torch_private.BatchNorm) for kind in kinds)
    assert not issubclass(nn.InstanceNorm1d, torch_private.BatchNorm)


def test_ddps_ignore_list_is_found():
    layer = nn.Linear(1, 1)
    assert torch_private.ddp_ignored_names(layer) == set()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert torch_private.ddp_ignored_names(layer) == {"bias"}


@on_ranks(2)
def test_the_store_is_found():
    torch_private.default_store().set(f"from {dist.get_rank()}", "here")
    assert torch_private.default_store().get(f"from {1 - dist.get_rank()}") == b"here"


@on_ranks(2)
def test_a_dtensor_is_taken_apart_and_put_together():
    whole = torch.arange(6.0).view(3, 2)
    param = nn.Parameter(distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)]))
    local = torch_private.local_tensor(param)
    assert torch.equal(local, whole.chunk(2)[dist.get_rank()]) and torch_private.local_tensor(whole) is whole
    assert torch.equal(torch_private.placed(-local, torch_private.placement_of(param)).full_tensor(), -whole)
    doubles = torch_private.with_local_tensor(param, local.double())
    assert doubles.dtype == torch.float64 and torch.equal(doubles.full_tensor(), whole.double())
    torch_private.point_at(param, 2 * local.double())
    assert param.dtype == torch.float64 and torch.equal(param.full_tensor(), 2 * whole.double())
