"""The private parts of torch that the engine needs, in one place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.autograd.graph import Node
from torch.distributed import distributed_c10d
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _foreach_utils
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]
F = TypeVar("F", bound=Callable[..., Any])

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
# `call_without_overrides(function, (), args)` is `function(*args)` under `without_subclass_overrides`, all in C.
call_without_overrides: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass
make_subclass: Any = Tensor._make_subclass
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
# Whether the running backward pass will execute a node. It raises for a leaf whose gradient `autograd.grad` returns.
will_execute: Callable[[Any], bool] = torch._C._will_engine_execute_node
# True in a plain `backward()`. With `inputs`, and in `autograd.grad`, each node has to be asked for.
backward_reaches_all_leaves: Callable[[], bool] = torch.autograd.Variable._execution_engine.is_checkpoint_valid
profiling = torch._C._autograd._profiler_enabled
record_operations = torch._C._autograd._enable_record_function  # on this thread
MODULE_HOOK_TABLES = {name for name in vars(nn.Module()) if "_hooks" in name}
BatchNorm = _BatchNorm  # the base of all of torch's batch normalisations
# The number of the backward pass that this thread is running, or -1.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
# A number that tensors on one storage share. It raises for a tensor without a storage, such as a sparse one.
storage_id: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
is_tracing: Callable[[], bool] = torch._C._is_tracing
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
in_function_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active

# Readers for `read_all`. Unlike attribute access, they get round a subclass's own properties.
_BASE = vars(torch._C.TensorBase)
GRAD, REQUIRES_GRAD, VERSION, POST_ACCUMULATE_HOOKS = (
    _BASE[name].__get__ for name in ("grad", "requires_grad", "_version", "_post_accumulate_grad_hooks")
)
BACKWARD_HOOKS, GET_DATA = _BASE["_backward_hooks"].__get__, _BASE["data"].__get__
DATA_PTR, STORAGE_OFFSET = _BASE["data_ptr"], _BASE["storage_offset"]
SET_GRAD, SET_DATA = _BASE["grad"].__set__, _BASE["data"].__set__


def read_all(reader: Callable[[Tensor], Any], tensors: Iterable[Tensor]) -> list[Any]:
    """One attribute of many tensors, without a Python call for each."""
    with without_subclass_overrides():
        return list(map(reader, tensors))


def set_grads(params: Iterable[Tensor], grads: Iterable[Tensor | None]) -> None:
    with without_subclass_overrides():
        list(map(SET_GRAD, params, grads))


def never_compiled(function: F) -> F:
    """`torch.compiler.disable` without the cost of a wrapper, for hooks that only autograd calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python call for each argument, which only `torch.func` transforms need."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def version_of(tensor: Tensor) -> int:
    """It rises with each edit in place. Inference tensors keep none."""
    with without_subclass_overrides():
        return 0 if tensor.is_inference() else tensor._version


def allow_foreach(cls: type[Tensor]) -> None:
    """torch's clipping then hands this class whole lists, as it does DTensor."""
    _foreach_utils._foreach_supported_types.append(cls)


def in_backward() -> bool:
    return backward_id() != -1


def running_node() -> Node | None:
    return torch._C._current_autograd_node()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def grad_destination(accumulator: Node | None) -> Literal["accumulated", "returned", "unwanted"]:
    """What the running backward does with a leaf's gradient. `autograd.grad` returns it."""
    try:
        return "accumulated" if accumulator and will_execute(accumulator) else "unwanted"
    except RuntimeError:
        return "returned"


has_function_modes: Callable[[], bool] = torch._C._is_torch_function_mode_enabled


def in_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active, other than that of a default device."""
    if not torch._C._is_torch_function_mode_enabled():
        return False
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


# The innermost pair of saved-tensor hooks, or None.
saved_tensor_hooks: Callable[[], Any] = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
push_saved_tensor_hooks: Callable[[Any, Any], None] = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = torch._C._autograd._pop_saved_tensors_default_hooks


def hidden_from_selective_checkpointing(pack: F, outer: Any = None) -> F:
    """Marks a saved-tensor hook as none of the user's. `outer` is the pair of hooks that it passes tensors on to.

    torch 2.16 refuses selective checkpointing under a user's hooks, unless it is told whether to respect them. It looks
    past hooks with this mark, as it does past its own.
    """
    vars(pack).update(_checkpoint_internal=True, _user_hooks=outer)
    return pack


def is_trained_with_hooks(param: Tensor, count: int) -> bool:
    """Whether the parameter requires a gradient, and has just so many gradient hooks of both kinds."""
    with without_subclass_overrides():
        hooks = len(param._backward_hooks or ()) + len(param._post_accumulate_grad_hooks or ())
        return hooks == count and param.requires_grad


def local_tensor(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def placement_of(tensor: DTensor) -> Any:
    return tensor._spec


def placed(local: Tensor, placement: Any) -> DTensor:
    return DTensor(local, placement, requires_grad=False)


def with_local_tensor(like: DTensor, local: Tensor) -> DTensor:
    spec = like._spec
    return placed(local, spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=local.dtype)))  # type: ignore[union-attr]


def point_at(param: Tensor, memory: Tensor) -> None:
    """Gives a parameter other memory, of any dtype and device, and keeps its identity."""
    if isinstance(param, DTensor):
        if param.dtype != memory.dtype or param.device != memory.device:
            replacement = with_local_tensor(param, memory)
            _replace_data(param, replacement)
            param._spec = replacement._spec
        param._local_tensor = memory
    else:
        _replace_data(param, memory)


def _replace_data(param: Tensor, data: Tensor) -> None:
    with without_subclass_overrides():
        if param.is_meta:  # `.data =` refuses to leave the meta device
            spare = data if isinstance(data, DTensor) else data.data  # a DTensor is made for the purpose
            torch._C._swap_tensor_impl(param, spare.requires_grad_(param.requires_grad))
        else:
            SET_DATA(param, data)


def unset_grad_dtype(param: Tensor) -> None:
    """Lets `grad_dtype` follow the parameter's dtype again. Only a new TensorImpl forgets that it was ever set."""
    hooks = {name: getattr(param, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    fresh = placed(param._local_tensor, param._spec) if isinstance(param, DTensor) else param.data
    torch._C._swap_tensor_impl(param, fresh.requires_grad_(param.requires_grad))
    for name, table in hooks.items():
        setattr(param, name, table)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table of its parameters, which may be edited."""
    return module._parameters


def add_forward_hooks(
    module: nn.Module, key: int, before: Callable[..., Any], after: Callable[..., Any], first: bool = False
) -> Callable[[], None]:
    """Adds `before(module, args, kwargs)` and `after(module, args, output)`, and returns what removes them.

    `key` is negative, and the same for all modules. torch's own keys differ, and `torch.compile` checks them: it would
    compile each of a model's equal blocks anew, and give up after eight.
    """
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    tables += [module._forward_pre_hooks_with_kwargs, module._forward_hooks_always_called]
    for table, value in zip(tables, (before, after, True, True), strict=True):
        table[key] = value
    tables[0].move_to_end(key, last=not first)

    def remove() -> None:
        for table in tables:
            table.pop(key, None)

    return remove


def move_all_but(module: nn.Module, params: set[Tensor], device: torch.device) -> None:
    """`module.to(device)` for the rest: buffers, and whatever modules move with them, such as metric states."""
    module._apply(lambda tensor: tensor if tensor in params else tensor.to(device))


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def ddp_ignored_names(root: nn.Module) -> set[str]:
    return set(getattr(root, "_ddp_params_and_buffers_to_ignore", ()))
