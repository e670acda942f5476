"""The private parts of transformers that the library needs. Only the functions for hub/ import transformers."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# The attribute that transformers sets on each module it has initialised, and that makes it skip the module next time.
INITIALISED_MARK = "_is_hf_initialized"


def no_split_class_names(module: nn.Module) -> frozenset[str]:
    """The class names of the blocks that a transformers model asks to keep whole. Empty for other modules."""
    return frozenset(getattr(module, "_no_split_modules", None) or ())


def fp32_module_names(module: nn.Module) -> list[str]:
    """Patterns for the submodules and parameters that a transformers model keeps in fp32. Empty for other modules."""
    in_fp16 = getattr(module, "_keep_in_fp32_modules", None) or ()
    in_both_halves = getattr(module, "_keep_in_fp32_modules_strict", None) or ()
    return sorted({*in_fp16, *in_both_halves})


def checkpointing_attributes(module: nn.Module, checkpoint_function: Callable[..., Any]) -> dict[str, Any] | None:
    """The attributes that make a transformers layer run through `checkpoint_function`. None for other modules.

    The layer's own switch also keeps it from filling its key-value cache a second time. Some versions of transformers
    checkpoint the layer's call, hooks included, and others only its `forward`.
    """
    if not is_layer(module):
        return None
    return {"gradient_checkpointing": True, "_gradient_checkpointing_func": checkpoint_function}


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of the blocks that a transformers model repeats."""
    return _base_named(type(module), "GradientCheckpointingLayer") is not None


def is_experts(module: nn.Module) -> bool:
    """Whether its forward takes tokens, their choices of experts and their scores, as transformers' experts do."""
    return "_is_expert_parallel" in vars(module) and "num_experts" in vars(module)


def is_cache(value: object) -> bool:
    """Whether it is one of transformers' key-value caches, which a layer adds to in its forward."""
    return _base_named(type(value), "Cache") is not None


def build_from_config(cls: Any, config: Any, dtype: torch.dtype) -> nn.Module:
    """Only the Auto classes have a public `from_config`. Eager attention needs no optional package."""
    return cls._from_config(config, dtype=dtype, attn_implementation="eager")


def is_model(module: nn.Module) -> bool:
    return _base_named(type(module), "PreTrainedModel") is not None


def model_base() -> Any:
    """`PreTrainedModel`, or None if it has not been imported. Asking the `transformers` package would import it."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def is_switched_off(init_weights: Callable[..., Any]) -> bool:
    """Whether this is the empty function that transformers' `no_init_weights()` puts in the method's place."""
    return getattr(init_weights, "__module__", None) == "transformers.initialization"


def in_from_pretrained() -> bool:
    """Whether `PreTrainedModel.from_pretrained` is among the callers."""
    method = getattr(model_base(), "from_pretrained", None)
    code = method and inspect.unwrap(method.__func__).__code__
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


def require_known_initialisation(model: nn.Module) -> None:
    """Raises unless this transformers model initialises its weights in the way that a recording expects.

    Otherwise a model built on the meta device would keep torch's default initialisation, and nothing would say so.
    """
    base = _base_named(type(model), "PreTrainedModel")
    methods = ("post_init", "init_weights", "initialize_weights", "from_pretrained")
    if base is None or base is not model_base():
        cause = "PreTrainedModel is not in transformers.modeling_utils"
    elif missing := [name for name in methods if not hasattr(base, name)]:
        cause = f"PreTrainedModel has no {missing[0]}"
    else:
        return
    raise RuntimeError(
        f"lightning_shard cannot record the initialisation of {type(model).__name__} on the meta device with "
        f"transformers {sys.modules['transformers'].__version__}: {cause}. "
        "Build the model on the CPU, or use an earlier transformers."
    )


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def loading_files_with(load: Callable[[Any, list[str] | None, Any], Any]) -> contextlib.AbstractContextManager[None]:
    """For a while, `from_pretrained` calls `load(model, files, load_config)` for its weights and their report."""
    from transformers import PreTrainedModel

    def replacement(model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **_: Any) -> tuple[Any, None]:
        return load(model, checkpoint_files, load_config), None

    return _replaced(PreTrainedModel, "_load_pretrained_model", staticmethod(replacement))


class _CpuWhileOnMeta:
    """transformers takes this for the model's device as long as it is true, and otherwise asks the model."""

    type = "cpu"

    def __init__(self, model: Any) -> None:
        self._model = model

    def __bool__(self) -> bool:
        return self._model.device.type == "meta"


def choose_cpu_kernels_while_on_meta(model: Any) -> None:
    """Each change between train and eval mode chooses kernels for the model's device, and refuses the meta device."""
    model._kernels_device = _CpuWhileOnMeta(model)


def convert_and_load(model: Any, weights: Mapping[str, Tensor], load_config: Any = None) -> Any:
    """Renames and converts the weights of a file, and makes them the model's tensors. Returns transformers' report."""
    from transformers import core_model_loading
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    load_config = load_config or LoadStateDictConfig(weight_mapping=get_model_conversion_mapping(model))
    with _replaced(core_model_loading, "tqdm", lambda items, **_: items):  # Its bar would claim that weights are read.
        return core_model_loading.convert_and_load_state_dict_in_model(model, dict(weights), load_config)[0]


def missing_and_unexpected(model: Any, report: Any) -> tuple[set[str], set[str]]:
    """The report's keys, less those that the model declares harmless, such as GPT-2's old attention masks."""
    report = copy.copy(report)
    model._adjust_missing_and_unexpected_keys(report)
    return report.missing_keys, report.unexpected_keys


def as_on_the_hub(model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights that the model saves, under the names and in the shapes of the files that it came from."""
    from transformers.core_model_loading import revert_weight_conversion

    ignored = model._keys_to_ignore_on_save or ()
    return revert_weight_conversion(model, {name: value for name, value in weights.items() if name not in ignored})


def kept_in_fp32(model: Any, dtype: torch.dtype | None) -> list[str]:
    """Patterns for the weights that stay in fp32 when the model is loaded in `dtype`."""
    plan = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else ()
    return [pattern.replace("*", ".*") for pattern in plan]


def apply_tensor_parallel_plan(model: Any, mesh: Any, mesh_manager: object, but: str) -> list[str]:
    """As `from_pretrained(distributed_config=...)` does, but on a mesh that exists.

    It leaves out the style `but`, and returns the names of the modules that have it.
    """
    from transformers.distributed import DistributedConfig
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    plan = model._resolve_parallel_plans(DistributedConfig(tp_size=mesh.size()))[0]
    model._tp_size = mesh.size()
    model._mesh_manager = mesh_manager
    apply_tensor_parallelism(model, mesh, {name: style for name, style in plan.items() if style != but})
    del model._mesh_manager
    for name, module in model.named_modules():
        if plan.get(name, but) != but:  # peft reads these marks, and splits the layer's adapter likewise
            vars(module).update(_hf_tp_plan=plan[name], _hf_device_mesh=mesh)
    return [name for name, style in plan.items() if style == but]


def _base_named(cls: type, name: str) -> type | None:
    for base in cls.__mro__:
        if base.__name__ == name and base.__module__.startswith("transformers."):
            return base
    return None
