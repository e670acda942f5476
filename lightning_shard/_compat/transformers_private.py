"""The private parts of transformers that the library needs. This module never imports transformers."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import nn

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
    if _base_named(type(module), "GradientCheckpointingLayer") is None:
        return None
    return {"gradient_checkpointing": True, "_gradient_checkpointing_func": checkpoint_function}


def is_cache(value: object) -> bool:
    """Whether it is one of transformers' key-value caches, which a layer adds to in its forward."""
    return _base_named(type(value), "Cache") is not None


def ignored_key_patterns(module: nn.Module, kind: Literal["missing", "unexpected"]) -> Sequence[str]:
    """Patterns for the keys that a transformers model does not mind missing from a file, or finding in one."""
    return getattr(module, f"_keys_to_ignore_on_load_{kind}", None) or ()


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
    code = getattr(init_weights, "__code__", None)
    return code is not None and not code.co_names and not code.co_freevars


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
    elif not _is_mentioned(base, "init_weights"):
        cause = "PreTrainedModel does not call init_weights"
    elif not _is_mentioned(base, INITIALISED_MARK):
        cause = f"PreTrainedModel does not set {INITIALISED_MARK}"
    else:
        return
    raise RuntimeError(
        f"lightning_shard cannot record the initialisation of {type(model).__name__} on the meta device with "
        f"transformers {sys.modules['transformers'].__version__}: {cause}. "
        "Build the model on the CPU, or use an earlier transformers."
    )


def _is_mentioned(cls: type, attribute: str) -> bool:
    functions = (value for base in cls.__mro__ for value in vars(base).values() if inspect.isfunction(value))
    return any(attribute in inspect.unwrap(function).__code__.co_names for function in functions)


def _base_named(cls: type, name: str) -> type | None:
    for base in cls.__mro__:
        if base.__name__ == name and base.__module__.startswith("transformers."):
            return base
    return None
