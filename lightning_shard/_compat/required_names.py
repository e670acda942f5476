"""The private names of torch that this folder uses. A torch that lacks one is refused before anything is changed."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

NEWEST_TESTED = "2.16.0"
_NAMES = {
    "torch.Tensor": "_backward_hooks _make_subclass _make_wrapper_subclass _post_accumulate_grad_hooks _version",
    "torch._C": "DisableTorchFunction DisableTorchFunctionSubclass DispatchKeySet TensorBase "
    "_AutoDispatchBelowAutograd _AutoDispatchBelowADInplaceOrView "
    "_DisableTorchDispatch _ExcludeDispatchKeyGuard _IncludeDispatchKeyGuard "
    "_SetExcludeDispatchKeyGuard _are_functorch_transforms_active _current_autograd_node "
    "_current_graph_task_id _disabled_torch_function_impl _dispatch_get_registrations_for_dispatch_key "
    "_dispatch_keys _has_storage _set_throw_on_mutable_data_ptr _is_torch_function_mode_enabled _is_tracing "
    "_len_torch_dispatch_stack _parse_dispatch_key _storage_address "
    "_swap_tensor_impl _will_engine_execute_node",
    "torch._C.DispatchKey": "AutocastCPU AutocastIPU CompositeImplicitAutograd Python",
    "torch._C._autograd": "_enable_record_function _pop_saved_tensors_default_hooks _profiler_enabled "
    "_push_saved_tensors_default_hooks _top_saved_tensors_default_hooks",
    "torch._C._dynamo.eval_frame._FrameAction": "SKIP",
    "torch._C._dynamo.eval_frame": "_FrameExecStrategy set_code_exec_strategy",
    "torch._functorch.pyfunctorch": "temporarily_clear_interpreter_stack",
    "torch": "_fused_adam_ _fused_adamw_ _lazy_clone _neg_view",
    "torch._inductor.config.triton": "cudagraphs",
    "torch._guards.CompileContext": "try_get",
    "torch._subclasses.fake_tensor": "DataDependentOutputException DynamicOutputShapeException FakeTensorMode "
    "UnsupportedOperatorException",
    "torch._subclasses.fake_tensor.FakeTensor": "__module__",
    "torch._utils": "_rebuild_parameter _rebuild_tensor_v2 _rebuild_tensor_v3",
    "torch.autograd.Variable._execution_engine": "is_checkpoint_valid queue_callback",
    "torch.cpu": "_is_amx_fp16_supported _is_avx512_bf16_supported",
    "torch.default_generator": "_cdata",
    "torch.distributed.ProcessGroup": "_get_sequence_number_for_group",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.distributed_c10d": "_get_default_group _get_default_store _pg_map _pg_names",
    "torch.distributed.tensor.DTensor": "_local_tensor _spec",
    "torch.library": "_scoped_library",
    "torch.nn.Module": "_apply",
    "torch.nn.Module._load_from_state_dict": "__code__",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.ops.aten": "_has_same_storage_numel _new_zeros_with_same_feature_meta",
    "torch.ops.aten._local_scalar_dense": "default",
    "torch.ops.aten._to_copy": "default",
    "torch.overrides": "_get_current_function_mode_stack",
    "torch.storage": "_dtype_to_storage_type_map",
    "torch.utils._device": "DeviceContext",
    "torch.utils._foreach_utils._foreach_supported_types": "append",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    "torch.utils._pytree": "tree_leaves tree_map tree_map_only",
}
PATHS = [f"{owner}.{name}" for owner, names in _NAMES.items() for name in names.split()]


def require_private_names() -> None:
    if missing := [path for path in PATHS if not _exists(path)]:
        raise ImportError(
            f"lightning_shard needs {', '.join(missing)}, which torch {torch.__version__} does not have. Upgrade "
            f"lightning-shard, or go back to a tested torch: pip install 'torch>=2.11,<={NEWEST_TESTED}'."
        )


def _exists(path: str) -> bool:
    try:
        functools.reduce(_member, path.split(".")[1:], torch)
    except (AttributeError, ImportError):
        return False
    return True


def _member(owner: Any, name: str) -> Any:
    return getattr(owner, name) if hasattr(owner, name) else importlib.import_module(f"{owner.__name__}.{name}")
