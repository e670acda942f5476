"""What recording an initialisation needs from inside torch: local variables of its functions, and its generators."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import distribute_tensor

# These initialisers ask `is_meta` and return at once. Users import them by name, so a patch would miss calls.
_SKIPPED_ON_META = {
    function.__code__: function
    for name in ("_no_grad_trunc_normal_", "orthogonal_", "sparse_", "dirac_")
    if (function := getattr(nn.init, name, None)) is not None
}
_LOAD_STATE = nn.Module._load_from_state_dict.__code__


def skipped_initialiser(frame: FrameType) -> tuple[Callable[..., Any], list[Any]] | None:
    """If the frame, which has just asked `is_meta`, belongs to `nn.init`: its function and that call's arguments."""
    if frame.f_globals is not vars(nn.init):
        return None
    function = _SKIPPED_ON_META.get(frame.f_code)
    if function is None:
        raise _unsupported(f"nn.init.{frame.f_code.co_name} treats meta tensors in a way of its own")
    return function, [frame.f_locals[name] for name in inspect.signature(function).parameters]


def tensor_being_loaded(frame: FrameType) -> Tensor | None:
    """If the frame is that of `load_state_dict` at work on one module: the tensor that it is about to fill."""
    return _local(frame, "param") if frame.f_code is _LOAD_STATE else None


def tensor_being_distributed(frame: FrameType) -> Tensor | None:
    """If the frame is that of `distribute_tensor`: the whole tensor that it was given."""
    return _local(frame, "tensor") if frame.f_code is inspect.unwrap(distribute_tensor).__code__ else None


def _local(frame: FrameType, name: str) -> Any:
    code = frame.f_code
    if name not in (*code.co_varnames, *code.co_cellvars):
        raise _unsupported(f"{code.co_name} has no variable {name!r}")
    return frame.f_locals.get(name)


def is_default_generator(generator: torch.Generator) -> bool:
    """A dispatch mode is handed a new Python object for the same generator, so `is` cannot tell."""
    return generator._cdata == torch.default_generator._cdata  # type: ignore[attr-defined]


def last_seeding() -> Any:
    """A new object after each `torch.manual_seed`, even with the same seed. None before the first.

    The CPU's generator keeps no trace of such a call. But torch also seeds every kind of accelerator, and for a kind
    that is not in use it stores the request as a callback. No process uses both CUDA and XPU.
    """
    unused = torch.cuda if torch.xpu.is_initialized() else torch.xpu
    try:
        request = unused._lazy_seed_tracker.manual_seed_all_cb
    except AttributeError as error:
        raise _unsupported(f"{unused.__name__} does not keep its last seeding where it used to") from error
    return request and request[0]


def unmark_parameter(tensor: Tensor) -> bool:
    """Removes the mark by which an instance of a tensor subclass counts as a parameter. Returns whether it had one."""
    return vars(tensor).pop("_is_param", False)


def _unsupported(cause: str) -> RuntimeError:
    return RuntimeError(
        f"lightning_shard cannot record a model's initialisation on the meta device with torch {torch.__version__}: "
        f"{cause}. Build the model on the CPU, or use an earlier torch."
    )
